"""The routes about the engine itself."""

from __future__ import annotations

import os
import platform
import time

import pinfold
from pinfold.api.docker import images, schema, times, views
from pinfold.api.docker.attachments import LOOK_AGAIN
from pinfold.api.docker.engine import Call, route
from pinfold.api.docker.events import MAX_EVENTS
from pinfold.api.docker.filters import Filters
from pinfold.api.docker.http import API_VERSION, OLDEST_API, bad
from pinfold.api.docker.schema import Json
from pinfold.api.docker.usage import machine_memory
from pinfold.images import manifest, reference
from pinfold.images.registry import check_login

# Clients choose features by the engine's release, and this is the one that brought API_VERSION.
_RELEASE = "25.0.0"
_KINDS = ("container", "image", "network", "volume")


@route("GET /_ping")
@route("HEAD /_ping")
def ping(call: Call) -> None:
    call.answer(200, b"OK", {"Builder-Version": "1", "Swarm": "inactive"})


@route("GET /version")
def version(call: Call) -> Json:
    facts = {"ApiVersion": API_VERSION, "MinAPIVersion": OLDEST_API, "Os": "linux"}
    facts |= {
        "Arch": manifest.wanted_platform(None).split("/")[1],
        "KernelVersion": platform.release(),
    }
    parts = [{"Name": "Engine", "Version": _RELEASE, "Details": facts}]
    parts.append({"Name": "Pinfold", "Version": pinfold.__version__})
    return facts | {"Version": _RELEASE, "Platform": {"Name": "Pinfold"}, "Components": parts}


@route("GET /info")
def info(call: Call) -> Json:
    states = [views.status(call.engine, each) for each in call.engine.containers()]
    running, paused = states.count("running"), states.count("paused")
    return {
        "Containers": len(states),
        "ContainersRunning": running,
        "ContainersPaused": paused,
        "ContainersStopped": len(states) - running - paused,
        "Images": sum(bool(row.names) for row in call.engine.images.rows()),
        "Name": "pinfold",
        "ServerVersion": _RELEASE,
        "OperatingSystem": "Pinfold",
        "OSType": "linux",
        "Architecture": platform.machine(),
        "KernelVersion": platform.release(),
        "NCPU": len(os.sched_getaffinity(0)),
        "MemTotal": call.terms.spec.limits.memory or machine_memory(),
        "Driver": "overlay2",
        "LoggingDriver": "json-file",
        "Runtimes": {"runc": {}, "runsc": {}},
        "DefaultRuntime": "runc",
        "IndexServerAddress": "https://index.docker.io/v1/",
        "SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"],
        "Swarm": {"LocalNodeState": "inactive"},
        "Plugins": {
            "Volume": ["local"],
            "Network": ["bridge", "null"],
            "Log": ["json-file", "local"],
        },
        "SystemTime": times.stamp(time.time()),
        **dict.fromkeys(("MemoryLimit", "CpuCfsPeriod", "CpuCfsQuota", "PidsLimit"), True),
    }


@route("POST /auth")
def auth(call: Call) -> Json:
    given = schema.read(images.LOGIN, call.json())
    if not (login := images.login_from(given)):
        raise bad("username is missing")
    host = given["serveraddress"].split("//")[-1].split("/")[0] or "docker.io"
    check_login(reference.canonical_registry(host), login, call.terms.route)
    return {"Status": "Login Succeeded", "IdentityToken": ""}


def _matches(filters: Filters, event: Json) -> bool:
    id, facts = event["Actor"]["ID"], event["Actor"]["Attributes"]

    def is_it(ref: str) -> bool:
        return bool(id.startswith(ref) or ref == facts.get("name"))

    tests = dict.fromkeys(_KINDS, is_it)
    tests["image"] = lambda ref: ref in (facts.get("image"), facts.get("name"), id)
    return filters.match(
        facts,
        type=event["Type"].__eq__,
        event=lambda name: name in (event["Action"], event["Action"].partition(":")[0]),
        scope="local".__eq__,
        **tests,
    )


@route("GET /events", "since until filters")
def events(call: Call) -> None:
    filters, log = Filters(call, f"type event label scope {' '.join(_KINDS)}"), call.engine.events
    since, until = (times.moment(call.text(name)) for name in ("since", "until"))
    count = max(log.count - MAX_EVENTS, 0) if since or until else log.count
    call.begin()
    while not call.is_gone:
        left = until - time.time() if until else LOOK_AGAIN
        new, count = log.after(count, min(left, LOOK_AGAIN))
        for event in new:
            when = event["timeNano"] / 1e9
            if since <= when <= (until or when) and _matches(filters, event):
                call.tell(event)
        if left <= 0:
            return
