"""The routes that list containers and change their state."""

from __future__ import annotations

import signal
from contextlib import suppress

from pinfold.api.docker import config as configs
from pinfold.api.docker import lifecycle, records, schema, views
from pinfold.api.docker.attachments import LOOK_AGAIN
from pinfold.api.docker.creating import name_taken
from pinfold.api.docker.engine import Call, Container, Engine, route
from pinfold.api.docker.filters import Filters, found_in
from pinfold.api.docker.http import ApiError, bad
from pinfold.api.docker.schema import Json
from pinfold.spec.errors import StateError

_FILTERS = "id name label label! status exited health ancestor network volume before since"


def _matches(engine: Engine, filters: Filters, each: Container) -> bool:
    created, now = each.info.stored["created"], views.status(engine, each)
    health = engine.live(each.sandbox).health or {"Status": "none"}
    places, mounts = each.definition["endpoints"], each.definition["mounts"]

    def has_image(ref: str) -> bool:
        with suppress(ApiError):
            return bool(engine.images.get(ref).id == each.definition["image"])
        return False

    return filters.match(
        each.config["Labels"],
        created,
        id=each.id.startswith,
        name=found_in(each.name, f"/{each.name}"),
        status=now.__eq__,
        exited=lambda code: now == "exited" and code == str(views.exit_code(each)),
        health=health["Status"].__eq__,
        ancestor=has_image,
        network=lambda ref: any(p["name"] == ref or p["id"].startswith(ref) for p in places),
        volume=lambda ref: any(ref in (mount["source"], mount["target"]) for mount in mounts),
        before=lambda ref: created < engine.find(ref).info.stored["created"],
        since=lambda ref: created > engine.find(ref).info.stored["created"],
    )


@route("GET /containers/json", "all limit filters")
def list_(call: Call) -> list[Json]:
    engine, filters, limit = call.engine, Filters(call, _FILTERS), max(call.number("limit"), 0)
    everything = call.flag("all") or limit or "status" in filters.values
    found = [
        each
        for each in engine.containers()
        if (everything or each.is_running or engine.live(each.sandbox).is_restarting)
        and _matches(engine, filters, each)
    ]
    return [views.summary(engine, each) for each in found[: limit or None]]


@route("GET /containers/{}/json")
def inspect(call: Call, ref: str) -> Json:
    return views.inspect(call.engine, call.engine.find(ref))


@route("POST /containers/{}/start", "detachKeys")
def start(call: Call, ref: str) -> None:
    schema.read({}, call.json())
    if not lifecycle.start(call.engine, call.terms, call.engine.find(ref)):
        call.answer(304)


def _stop(call: Call, container: Container) -> bool:
    number = configs.signal_number(call.text("signal")) if call.text("signal") else 0
    seconds = call.number("t") if call.text("t") else None
    if stopped := lifecycle.stop(call.engine, container, number, seconds):
        call.engine.announce(container, "stop")
    return stopped


@route("POST /containers/{}/stop", "t signal")
def stop(call: Call, ref: str) -> None:
    if not _stop(call, call.engine.find(ref)):
        call.answer(304)


@route("POST /containers/{}/restart", "t signal")
def restart(call: Call, ref: str) -> None:
    live = call.engine.live((container := call.engine.find(ref)).sandbox)
    live.is_bouncing = True
    try:
        _stop(call, container)
    finally:
        live.is_bouncing = False
    lifecycle.start(call.engine, call.terms, container)
    call.engine.announce(container, "restart")


@route("POST /containers/{}/kill", "signal")
def kill(call: Call, ref: str) -> None:
    container, number = call.engine.find(ref), configs.signal_number(call.text("signal") or "KILL")
    if number == signal.SIGKILL and lifecycle.stop(call.engine, container, number):
        return
    with lifecycle.running(call.engine, container, paused=True) as resident:
        call.engine.announce(container, "kill", signal=str(number))
        lifecycle.send(resident, number)


@route("POST /containers/{}/pause")
def pause(call: Call, ref: str) -> None:
    with lifecycle.running(call.engine, container := call.engine.find(ref)) as resident:
        resident.do_pause()
    call.engine.announce(container, "pause")


@route("POST /containers/{}/unpause")
def unpause(call: Call, ref: str) -> None:
    container = call.engine.find(ref)
    if views.status(call.engine, container) != "paused":
        raise ApiError(409, "invalid_state", f"Container {container.id} is not paused")
    with lifecycle.running(call.engine, container, paused=True) as resident:
        resident.do_resume()
    call.engine.announce(container, "unpause")


@route("POST /containers/{}/rename", "name")
def rename(call: Call, ref: str) -> None:
    engine, container = call.engine, call.engine.find(ref)
    name = records.check_name("container", call.text("name").removeprefix("/"))
    if name == container.name:
        raise bad("Renaming a container with the same name as its current name")
    with engine.using(container.sandbox) as resident, resident.lock:
        try:
            resident.save(name=engine.prefix + name)
        except StateError as error:
            raise name_taken(engine, name) if error.code == "name_taken" else error from None
        lifecycle.rename_on_networks(engine, resident)
    engine.announce(engine.find(container.id), "rename", oldName=f"/{container.name}")


@route("POST /containers/{}/wait", "condition")
def wait(call: Call, ref: str) -> None:
    engine, condition = call.engine, call.text("condition") or "not-running"
    schema.require_one_of("condition", condition, "not-running", "next-exit", "removed")
    live = engine.live((container := engine.find(ref)).sandbox)
    exits, was_restarting = live.exits, live.is_restarting
    container = engine.find(container.id)
    at_once = condition == "not-running" and not (container.is_running or live.is_restarting)

    def is_over() -> bool:
        idle = not (live.is_running or live.is_restarting) and (
            was_restarting or live.exits > exits
        )
        ended = live.exits > exits if condition == "next-exit" else idle
        return at_once or live.is_removed or (ended and condition != "removed")

    call.begin()
    with live.changed:
        while not live.changed.wait_for(is_over, LOOK_AGAIN):
            if call.is_gone:
                return
    code = live.exit_code if live.exits else views.exit_code(container)
    call.tell({"StatusCode": code, "Error": None})


@route("DELETE /containers/{}", "v force")
def remove(call: Call, ref: str) -> None:
    container = call.engine.find(ref)
    volumes = call.flag("v") or container.host["AutoRemove"]
    lifecycle.remove(call.engine, container, call.flag("force"), volumes)


@route("POST /containers/prune", "filters")
def prune(call: Call) -> Json:
    filters, removed = Filters(call, "label label! until"), []
    for each in call.engine.containers():
        if not each.is_running and filters.match(
            each.config["Labels"], each.info.stored["created"]
        ):
            with suppress(StateError):  # It has started or gone meanwhile.
                lifecycle.remove(call.engine, each, volumes=False)
                removed.append(each.id)
    return {"ContainersDeleted": removed, "SpaceReclaimed": 0}
