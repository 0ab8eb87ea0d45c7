"""Starting, stopping and removing containers, for a client or by their own policies."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pinfold.api.docker import config as configs
from pinfold.api.docker import networking
from pinfold.api.docker.engine import EXTENSION, Container, Engine, SocketPolicy
from pinfold.api.docker.http import bad
from pinfold.api.docker.schema import Json, refusal
from pinfold.backends.base import ENTRYPOINT
from pinfold.backends.local import networks
from pinfold.backends.named import background, settings
from pinfold.backends.named.resident import STOP_SECONDS, Resident
from pinfold.protocol import ops
from pinfold.spec.errors import PinfoldError, StateError, printable
from pinfold.spec.runtimes import can
from pinfold.spec.sandbox import Spec, make_spec
from pinfold.spec.states import State

_FIRST_BACKOFF, _LONGEST_BACKOFF, _STEADY = 0.1, 60, 10


def asked_limits(host: Json) -> dict[str, Any]:
    cpus = host["NanoCpus"] / 1e9 or max(host["CpuQuota"], 0) / (host["CpuPeriod"] or 100_000)
    return {"memory": host["Memory"], "cpus": cpus, "pids": max(host["PidsLimit"], 0)}


def spec_for(definition: Json, imposed: Spec) -> Spec:
    """All but the secrets, which are never stored, and the networks."""
    config, host = definition["config"], definition["host"]
    if host["Runtime"] == "runsc" and not can(imposed.runtime, "own_kernel"):
        raise refusal("HostConfig.Runtime=runsc", "give `pinfold docker` a --runtime instead")
    limits = imposed.limits._asdict()
    for name, asked in asked_limits(host).items():
        limits[name] = min(filter(None, (asked, limits[name])), default=None)
    spec = make_spec(
        image=definition["image"],
        env=configs.variables(["TERM=xterm"] * config["Tty"] + config["Env"]),
        user=config["User"] or "0",
        runtime=imposed.runtime,
        userns="SYS_ADMIN" in configs.capabilities(host["CapAdd"]),
        no_new_privileges=configs.no_new_privileges(host) or imposed.no_new_privileges,
        **limits,
    )
    if network := networking.egress(definition["endpoints"], imposed.network):
        return spec._replace(
            network=network, allow_private=imposed.allow_private, audit=imposed.audit
        )
    return spec


def redefine(resident: Resident, **changes: Any) -> None:
    all = resident.stored["extensions"]
    resident.save(extensions=all | {EXTENSION: all[EXTENSION] | changes})


@contextmanager
def running(engine: Engine, container: Container, paused: bool = False) -> Iterator[Resident]:
    """With `paused`, a paused one will do."""
    with engine.using(container.sandbox) as resident:
        if not resident.is_running:
            raise StateError(f"Container {container.id} is not running", "sandbox_stopped")
        if resident.status["state"] == State.PAUSED and not paused:
            raise StateError(
                f"Container {container.id} is paused; unpause it first", "sandbox_paused"
            )
        yield resident


def _set_halted(resident: Resident, container: Container, halted: bool) -> None:
    if container.host["RestartPolicy"]["Name"] != "no":
        redefine(resident, halted=halted)


def start(engine: Engine, terms: SocketPolicy, container: Container, again: bool = False) -> bool:
    """False if it runs already. `again` is for its restart policy, which a client may overrule."""
    live = engine.live(container.sandbox)
    with engine.using(container.sandbox) as resident, resident.lock:
        resident.await_turn()  # From here on the lock is never let go, so the terms stay fresh.
        if resident.is_running or (again and not live.is_restarting):
            return False
        container = engine.loaded(resident)
        terms = engine.lender.terms() if engine.lender else terms  # They may just have changed.
        live.terms, live.restarts = terms, live.restarts + 1 if again else 0
        try:
            own = settings.to_store(spec_for(container.definition, terms.spec))[0]
            _set_halted(resident, container, False)
            resident.start(terms.route.environ, change={"settings": own})
            resident.do_detach(entrypoint=True)
            engine.announce(container, "start")
        except PinfoldError as error:
            failure, live.is_restarting = str(error), False
            if resident.is_running:
                resident.do_kill()
            elif container.host["AutoRemove"]:
                _remove_later(engine, container)
            resident.note(error=failure, exit_code=128)
            raise
        if resident.commands and resident.commands.pid:
            return True
        resident.lock.wait_for(lambda: not resident.is_running, STOP_SECONDS)
        resident.note(error=_not_executed(container, resident.status.get("exit_code")))
        raise bad(resident.status["error"])


def _not_executed(container: Container, code: int | None) -> str:
    """Docker's CLI chooses its exit code by these words."""
    program = printable(configs.command(container.config)[0], 200)
    missing = (
        "no such file or directory" if "/" in program else "executable file not found in $PATH"
    )
    return f'exec: "{program}": {missing if code == 127 else "permission denied"}'


def rename_on_networks(engine: Engine, resident: Resident) -> None:
    container, addresses = engine.loaded(resident), engine.live(resident.id).addresses
    for place in container.definition["endpoints"]:
        if place["id"] in addresses:
            networks.find(place["id"]).rename(
                resident.id, networking.join(engine, container, place).names
            )


def send(resident: Resident, number: int) -> None:
    fields: ops.Signal = {"process": ENTRYPOINT.to_bytes(8), "signal": number, "group": False}
    resident.channel().tell(ops.SIGNAL(fields))


def stop(engine: Engine, container: Container, number: int = 0, seconds: int | None = None) -> bool:
    """False if it did not run. With negative `seconds`, it is never killed."""
    config, live = container.config, engine.live(container.sandbox)
    number = number or configs.signal_number(config["StopSignal"] or "TERM")
    seconds = next(s for s in (seconds, config["StopTimeout"], STOP_SECONDS) if s is not None)
    with engine.using(container.sandbox) as resident, resident.lock:
        was_restarting, live.is_restarting, exits = live.is_restarting, False, live.exits
        if resident.is_running or was_restarting:
            _set_halted(resident, container, True)
        if not resident.is_running:
            return was_restarting
        engine.announce(container, "kill", signal=str(number))
        if number != signal.SIGKILL:
            with suppress(PinfoldError):
                if resident.status["state"] == State.PAUSED:
                    resident.do_resume()
                send(resident, number)
                limit = None if seconds < 0 else min(seconds, threading.TIMEOUT_MAX / 2)
                resident.lock.wait_for(lambda: live.exits > exits, limit)
        if live.exits == exits:
            resident.do_kill()
    return True


def remove(engine: Engine, container: Container, force: bool = False, volumes: bool = True) -> None:
    live = engine.live(container.sandbox)
    with engine.using(container.sandbox) as resident, resident.lock:
        if (resident.is_running or live.is_restarting) and not force:
            raise StateError(
                f"You cannot remove a running container {container.id}. "
                "Stop the container before attempting removal or force remove",
                "sandbox_running",
            )
        live.is_bouncing = True
        stop(engine, container, signal.SIGKILL)
        resident.do_remove(force=True)
    anonymous = {m["source"] for m in container.definition["mounts"] if m.get("anonymous")}
    if volumes and anonymous:
        with engine.lock:
            for name in anonymous - volume_users(engine).keys():
                engine.volumes.remove(name)
                engine.events.add("volume", "destroy", name, {"driver": "local"})
    engine.announce(container, "destroy")
    engine.forget(container.sandbox)


def volume_users(engine: Engine) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for container in engine.containers():
        for mount in container.definition["mounts"]:
            if mount["type"] == "volume":
                found.setdefault(mount["source"], []).append(container.id)
    return found


def later(engine: Engine, container: Container, work: Callable[[], object]) -> None:
    background.start(work, engine.using, container.sandbox)


def _remove_later(engine: Engine, container: Container) -> None:
    later(engine, container, partial(remove, engine, container))


def follow_policy(engine: Engine, container: Container, was_asked: bool) -> None:
    """It has just ended. `was_asked` is true if Pinfold itself stopped it."""
    live, status = engine.live(container.sandbox), container.info.status
    policy = container.host["RestartPolicy"]
    if container.host["AutoRemove"] and not live.is_bouncing:
        return _remove_later(engine, container)
    has_tries = not 0 < policy["MaximumRetryCount"] <= live.restarts
    wanted = policy["Name"] != "on-failure" or (live.exit_code and has_tries)
    if policy["Name"] == "no" or not wanted or was_asked or container.definition["halted"]:
        return None
    if not live.terms:  # It was started by `pinfold start`.
        return None
    steady = status["finished"] - status["started"] > _STEADY or not live.restarts
    live.backoff = _FIRST_BACKOFF if steady else min(live.backoff * 2, _LONGEST_BACKOFF)
    live.is_restarting = True

    def restart() -> None:
        with engine.using(container.sandbox):  # So that the daemon stays.
            deadline = time.monotonic() + live.backoff
            while live.is_restarting and (left := deadline - time.monotonic()) > 0:
                if background.ending.wait(min(left, _FIRST_BACKOFF)):
                    return
            if live.terms:
                start(engine, live.terms, container, again=True)

    return later(engine, container, restart)


def recover(engine: Engine, terms: SocketPolicy) -> None:
    """Do what Docker's engine does when it starts."""
    for container in engine.containers():
        if container.info.state is State.STOPPED and not engine.live(container.sandbox).exits:
            policy = container.host["RestartPolicy"]["Name"]
            if container.host["AutoRemove"]:
                _remove_later(engine, container)
            elif policy in ("always", "unless-stopped") and not container.definition["halted"]:
                later(engine, container, partial(start, engine, terms, container))
