"""A container in Docker's words."""

from __future__ import annotations

import hashlib
import ipaddress

from pinfold.api.docker import config as configs
from pinfold.api.docker import networking, times
from pinfold.api.docker.commands import KILLED
from pinfold.api.docker.engine import Container, Engine
from pinfold.api.docker.schema import Json
from pinfold.network.bridge import hardware_address
from pinfold.spec.states import State


def status(engine: Engine, container: Container) -> str:
    if engine.live(container.sandbox).is_restarting:
        return "restarting"
    return "exited" if container.info.state is State.STOPPED else container.info.state.value


def exit_code(container: Container) -> int:
    code = container.info.status.get("exit_code")
    return KILLED * (container.info.state is State.STOPPED) if code is None else code


def _state(engine: Engine, container: Container) -> Json:
    now, facts = status(engine, container), container.info.status
    health = engine.live(container.sandbox).health
    return {
        "Status": now,
        "Running": now in ("running", "paused", "restarting"),
        "Paused": now == "paused",
        "Restarting": now == "restarting",
        "OOMKilled": facts.get("cause") == "out_of_memory",
        "Dead": False,
        "Pid": 0 if engine.owner else facts.get("pid", 0),
        "ExitCode": exit_code(container),
        "Error": facts.get("error", ""),
        "StartedAt": times.stamp(facts.get("started")),
        "FinishedAt": times.stamp(facts.get("finished")),
    } | ({"Health": health} if health else {})


def _mounts(engine: Engine, container: Container) -> list[Json]:
    found = []
    for mount in container.definition["mounts"]:
        told = {"Type": mount["type"], "Source": mount["source"], "Destination": mount["target"]}
        told |= {
            "Mode": "",
            "RW": mount["rw"],
            "Propagation": "rprivate" * (mount["type"] == "bind"),
        }
        if mount["type"] == "volume":
            told |= {"Name": mount["source"], "Driver": "local"}
            told["Source"] = mountpoint(engine, mount["source"])
        if mount["target"] not in container.host["Tmpfs"]:
            found.append(told)
    return found


def mountpoint(engine: Engine, volume: str) -> str:
    """A sandbox is not told where its volumes are."""
    return f"{'/var/lib/docker/volumes' if engine.owner else engine.volumes.folder}/{volume}/_data"


def endpoint(engine: Engine, container: Container, place: Json) -> Json:
    address = engine.live(container.sandbox).addresses.get(place["id"], "")
    mac = hardware_address(ipaddress.IPv4Address(address)).hex(":") if address else ""
    return {
        "NetworkID": place["id"],
        "EndpointID": address
        and hashlib.sha256(f"{container.id}{place['id']}".encode()).hexdigest(),
        "Aliases": place["aliases"] or None,
        "DNSNames": networking.names(container, place) or None,
        "Links": [":".join(link) for link in place["links"]] or None,
        "IPAMConfig": place["address"] and {"IPv4Address": place["address"]},
        "IPAddress": address,
        "IPPrefixLen": int(place["subnet"].partition("/")[2]) if address else 0,
        "MacAddress": mac,
        "Gateway": "",
        "GlobalIPv6Address": "",
    }


def _networks(engine: Engine, container: Container) -> Json:
    places = container.definition["endpoints"]
    return {place["name"]: endpoint(engine, container, place) for place in places}


def _ports(engine: Engine, container: Container) -> Json:
    found: Json = dict.fromkeys(container.config["ExposedPorts"] if container.is_running else ())
    for port, address, at in engine.live(container.sandbox).ports:
        binding = {"HostIp": address, "HostPort": str(at)}
        found[f"{port}/tcp"] = [*(found.get(f"{port}/tcp") or ()), binding]
    return found


def _common(engine: Engine, container: Container) -> Json:
    return {"Id": container.id, "Mounts": _mounts(engine, container)}


def inspect(engine: Engine, container: Container) -> Json:
    path, *arguments = configs.command(container.config)
    networks, execs = _networks(engine, container), [*engine.execs.values()]
    settings = {"Networks": networks, "Ports": _ports(engine, container)}
    for key, none in (("IPAddress", ""), ("IPPrefixLen", 0), ("MacAddress", ""), ("Gateway", "")):
        settings[key] = networks.get("bridge", {}).get(key, none)
    return _common(engine, container) | {
        "Created": times.stamp(container.info.stored["created"]),
        "Path": path,
        "Args": arguments,
        "State": _state(engine, container),
        "Image": container.definition["image"],
        "Name": f"/{container.name}",
        "RestartCount": engine.live(container.sandbox).restarts,
        "Driver": "overlay2",
        "Platform": "linux",
        "ExecIDs": [e["id"] for e in execs if e["container"] == container.id and e["code"] is None]
        or None,
        "HostConfig": container.host | {"Privileged": False},
        "Config": container.config,
        "NetworkSettings": settings,
    }


def _how_long(engine: Engine, container: Container) -> str:
    now, facts = status(engine, container), container.info.status
    if now == "created":
        return "Created"
    if not container.is_running:
        ended = times.since(facts.get("finished") or facts.get("started", 0))
        return f"{now.title()} ({exit_code(container)}) {ended} ago"
    health = (engine.live(container.sandbox).health or {}).get("Status", "")
    note = "Paused" if now == "paused" else "health: starting" if health == "starting" else health
    return f"Up {times.since(facts['started'])}" + (note and f" ({note})")


def summary(engine: Engine, container: Container) -> Json:
    ports = []
    for key, bindings in _ports(engine, container).items():
        port, _, protocol = key.partition("/")
        inside = {"PrivatePort": int(port), "Type": protocol or "tcp"}
        outside = [{"IP": b["HostIp"], "PublicPort": int(b["HostPort"])} for b in bindings or ()]
        ports += [inside | each for each in outside or [{}]]
    return _common(engine, container) | {
        "Names": [f"/{container.name}"],
        "Image": container.config["Image"],
        "ImageID": container.definition["image"],
        "Command": " ".join(configs.command(container.config)),
        "Created": int(container.info.stored["created"]),
        "Ports": ports,
        "Labels": container.config["Labels"],
        "State": status(engine, container),
        "Status": _how_long(engine, container),
        "HostConfig": {"NetworkMode": container.host["NetworkMode"]},
        "NetworkSettings": {"Networks": _networks(engine, container)},
    }
