"""POST /containers/create."""

from __future__ import annotations

import os
from contextlib import ExitStack

from pinfold.api.docker import config as configs
from pinfold.api.docker import lifecycle, mounts, networking, records, schema, volumes
from pinfold.api.docker.engine import EXTENSION, MAX_OWN_CONTAINERS, Call, Engine, route
from pinfold.api.docker.http import ApiError, bad
from pinfold.api.docker.images import require_platform
from pinfold.api.docker.schema import Json
from pinfold.backends.named import creating, locations, store
from pinfold.spec.errors import StateError, printable
from pinfold.spec.joins import check_count


def name_taken(engine: Engine, name: str) -> ApiError:
    folder = locations.named(engine.state, engine.prefix + name)
    holder = folder and engine.container_of(store.describe(folder))
    whom = f'container "{holder.id}"' if holder else "a sandbox"
    message = f'Conflict. The container name "/{name}" is already in use by {whom}.'
    return ApiError(409, "name_taken", message)


def _endpoints(engine: Engine, host: Json, given: Json) -> list[Json]:
    blank = schema.read(configs.ENDPOINT, None)
    first = networking.endpoint(engine, host["NetworkMode"], blank)
    found = {first["id"]: first}
    for ref, settings in given.items():
        place = networking.endpoint(engine, ref, settings)
        if place["id"] not in found and host["NetworkMode"] == "default" and first["id"] in found:
            del found[first["id"]]
        found[place["id"]] = place
    if len(found) > 1 and any(place["name"] == "none" for place in found.values()):
        raise bad("a container with the network none cannot be on another")
    check_count(len(found))
    places = [*found.values()]
    places[0]["links"] += networking.endpoint(engine, "none", blank | {"Links": host["Links"]})[
        "links"
    ]
    return places


def _inherited(engine: Engine, host: Json) -> list[Json]:
    found = []
    for entry in host["VolumesFrom"]:
        ref, _, mode = entry.partition(":")
        schema.require_one_of("HostConfig.VolumesFrom mode", mode, "ro", "rw")
        for mount in engine.find(ref).definition["mounts"]:
            if mount["type"] != "tmpfs":
                found.append(mount | {"rw": mount["rw"] and mode != "ro", "anonymous": False})
    return found


def _require_sources(engine: Engine, wanted: list[Json]) -> None:
    for mount in wanted:
        if (
            mount["type"] == "bind"
            and not mount["create"]
            and mount["source"] not in mounts.USUAL_SOCKETS
        ):
            if engine.lender:
                os.close(engine.lender.lend(mount["source"], False))
            elif not os.path.exists(mount["source"]):
                raise bad(f"bind source path does not exist: {printable(mount['source'])}")


def _warnings(call: Call, host: Json) -> list[str]:
    imposed = call.terms.spec.limits._asdict()
    return [
        f"The limit on {name} is {most:,}, which Pinfold imposes on every container."
        for name, asked in lifecycle.asked_limits(host).items()
        if (most := imposed[name]) and asked > most
    ]


@route("POST /containers/create", "name platform")
def create(call: Call) -> None:
    engine, id = call.engine, records.new_id()
    name = records.check_name("container", call.text("name").removeprefix("/") or id[:12])
    config, host, endpoints = configs.parse(call.json())
    image = engine.images.get(config["Image"])
    require_platform(call.text("platform"))
    configs.complete(config, image.config.raw.get("config") or {})
    config["Hostname"] = config["Hostname"] or id[:12]
    configs.published(config, host)
    definition: Json = {
        "format": records.FORMAT,
        "id": id,
        "owner": engine.owner,
        "image": image.id,
    }
    definition |= {"config": config, "host": host, "halted": False}
    definition["mounts"] = mounts.parse(config, host, _inherited(engine, host))
    _require_sources(engine, definition["mounts"])
    entrypoint = store.Entrypoint(
        command=configs.command(config),
        ends=True,
        terminal=config["Tty"],
        stdin=config["OpenStdin"],
        stop_signal=configs.signal_number(config["StopSignal"] or "TERM"),
        log_bytes=configs.log_bytes(host),
    )
    with engine.lock, ExitStack() as failing:
        if engine.owner and len(engine.names()) >= MAX_OWN_CONTAINERS:
            message = f"a sandbox has at most {MAX_OWN_CONTAINERS} containers"
            raise ApiError(403, "quota_exceeded", message)
        definition["endpoints"] = _endpoints(engine, host, endpoints)
        spec = lifecycle.spec_for(definition, call.terms.spec)
        for mount in definition["mounts"]:
            if mount["type"] == "volume" and not engine.volumes.get(mount["source"]):
                volumes.add(engine, mount["source"], mount["labels"], mount["anonymous"])
                failing.callback(engine.volumes.remove, mount["source"])
        own = store.Definition(entrypoint=entrypoint, extensions={EXTENSION: definition})
        own["labels"] = {store.OWNER: engine.owner} if engine.owner else {}
        try:
            creating.create(engine.state, id[:20], engine.prefix + name, spec, None, own, None)
        except StateError as error:
            raise name_taken(engine, name) if error.code == "name_taken" else error from None
        failing.pop_all()
    engine.announce(engine.find(id), "create")
    call.answer(201, {"Id": id, "Warnings": _warnings(call, host)})
