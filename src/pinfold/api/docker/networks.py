"""The routes for networks."""

from __future__ import annotations

from collections import Counter
from ipaddress import IPv4Network

from pinfold.api.docker import config as configs
from pinfold.api.docker import lifecycle, networking, records, schema, times, views
from pinfold.api.docker.engine import Call, Container, Engine, route
from pinfold.api.docker.filters import Filters, found_in
from pinfold.api.docker.http import ApiError, bad
from pinfold.api.docker.schema import Json, refusal, require_one_of
from pinfold.backends.local import networks as shared
from pinfold.backends.named.resident import Resident
from pinfold.spec.joins import check_count, parse_subnet
from pinfold.spec.network import Policy

_CREATE = {
    **dict.fromkeys(("Name", "Driver", "Scope"), str),
    **dict.fromkeys(("CheckDuplicate", "Internal", "Attachable"), bool),
    "EnableIPv4": schema.Maybe(bool),
    "IPAM": {"Driver": str, "Config": [{"Subnet": str, "Gateway": str}]},
    "Labels": {str: str},
}


def _announce(engine: Engine, action: str, network: Json, **more: str) -> None:
    engine.events.add(
        "network", action, network["id"], {"name": network["name"], "type": "bridge"} | more
    )


def _members(engine: Engine, network: Json) -> list[tuple[Container, Json]]:
    """Those that run."""
    return [
        (container, place)
        for container in engine.containers()
        for place in container.definition["endpoints"]
        if container.is_running and place["id"] == network["id"]
    ]


def _described(network: Json) -> Json:
    return {
        "Name": network["name"],
        "Id": network["id"],
        "Created": times.stamp(network["created"]),
        "Scope": "local",
        "Driver": networking.BUILT_IN.get(network["name"], "bridge"),
        "EnableIPv6": False,
        "IPAM": {
            "Driver": "default",
            "Config": [{"Subnet": network["subnet"]}] * bool(network["subnet"]),
        },
        "Internal": network["internal"],
        "Attachable": network["attachable"],
        "Containers": {},
        "Options": {},
        "Labels": network["labels"],
    }


def _subnet(engine: Engine, pools: list[Json]) -> str:
    taken = [IPv4Network(each["subnet"]) for each in networking.every(engine) if each["subnet"]]
    if not pools:
        return str(shared.choose_subnet(Counter(taken)))
    if len(pools) > 1:
        raise refusal("more than one entry in IPAM.Config")
    subnet = IPv4Network(parse_subnet(pools[0]["Subnet"]))
    require_one_of("IPAM.Config.Gateway", pools[0]["Gateway"], str(subnet[1]))
    if any(map(subnet.overlaps, taken)):
        raise ApiError(403, "subnet_overlaps", "Pool overlaps with other one on this address space")
    return str(subnet)


@route("POST /networks/create")
def create(call: Call) -> None:
    engine, given = call.engine, schema.read(_CREATE, call.json())
    require_one_of("Driver", given["Driver"], "bridge")
    require_one_of("Scope", given["Scope"], "local")
    require_one_of("IPAM.Driver", given["IPAM"]["Driver"], "default")
    if given["EnableIPv4"] is False:
        raise refusal("EnableIPv4=false")
    if (name := given["Name"]) in (*networking.BUILT_IN, "default"):
        raise ApiError(403, "forbidden", f"{name} is a pre-defined network and cannot be created")
    with engine.lock:
        if engine.networks.get(name):
            raise ApiError(409, "name_taken", f"network with name {name} already exists")
        fields = {key.lower(): given[key] for key in ("Internal", "Attachable", "Labels")}
        fields |= {"id": records.new_id(), "subnet": _subnet(engine, given["IPAM"]["Config"])}
        network = engine.networks.add(name, fields)
    _announce(engine, "create", network)
    call.answer(201, {"Id": network["id"], "Warning": ""})


def _matching(engine: Engine, filters: Filters) -> list[Json]:
    return [
        each
        for each in networking.every(engine)
        if filters.match(
            each["labels"],
            each["created"],
            name=found_in(each["name"]),
            id=each["id"].startswith,
            driver=networking.BUILT_IN.get(each["name"], "bridge").__eq__,
            type=("builtin" if each["name"] in networking.BUILT_IN else "custom").__eq__,
            scope="local".__eq__,
        )
    ]


@route("GET /networks", "filters")
def list_(call: Call) -> list[Json]:
    return [
        *map(_described, _matching(call.engine, Filters(call, "name id label driver type scope")))
    ]


@route("GET /networks/{}", "verbose scope")
def inspect(call: Call, ref: str) -> Json:
    network, members = networking.find(call.engine, ref), {}
    for container, place in _members(call.engine, network):
        facts = views.endpoint(call.engine, container, place)
        address = facts["IPAddress"] and f"{facts['IPAddress']}/{facts['IPPrefixLen']}"
        members[container.id] = {"Name": container.name, "IPv4Address": address, "IPv6Address": ""}
        members[container.id] |= {key: facts[key] for key in ("EndpointID", "MacAddress")}
    return _described(network) | {"Containers": members}


def close(network: Json) -> None:
    """Take its bridge down, if it has one."""
    if network["id"] in shared.ids():
        shared.find(network["id"]).close()


def _remove(engine: Engine, network: Json) -> None:
    engine.networks.remove(network["name"])
    close(network)
    _announce(engine, "destroy", network)


@route("DELETE /networks/{}")
def remove(call: Call, ref: str) -> None:
    with call.engine.lock:
        network = networking.find(call.engine, ref)
        if network["name"] in networking.BUILT_IN:
            message = f"{network['name']} is a pre-defined network and cannot be removed"
            raise ApiError(403, "forbidden", message)
        if _members(call.engine, network):
            message = f"network {network['name']} id {network['id']} has active endpoints"
            raise ApiError(403, "forbidden", message)
        _remove(call.engine, network)


@route("POST /networks/prune", "filters")
def prune(call: Call) -> Json:
    engine, removed = call.engine, []
    with engine.lock:
        for network in _matching(engine, Filters(call, "label label! until")):
            if network["name"] not in networking.BUILT_IN and not _members(engine, network):
                _remove(engine, network)
                removed.append(network["name"])
    return {"NetworksDeleted": removed}


def _store(call: Call, resident: Resident, endpoints: list[Json]) -> None:
    """The way out opens and closes with the networks that are not internal."""
    lifecycle.redefine(resident, endpoints=endpoints)
    if resident.is_running:
        network = networking.egress(endpoints, call.terms.spec.network)
        resident.set_policy((network and network.policy) or Policy())


@route("POST /networks/{}/connect")
def connect(call: Call, ref: str) -> None:
    given = schema.read({"Container": str, "EndpointConfig": configs.ENDPOINT}, call.json())
    engine = call.engine
    place = networking.endpoint(engine, ref, given["EndpointConfig"])
    with engine.using(engine.find(given["Container"]).sandbox) as resident, resident.lock:
        container = engine.loaded(resident)
        endpoints = container.definition["endpoints"]
        if any(each["id"] == place["id"] for each in endpoints):
            what = f"endpoint with name {container.name} already exists in network {place['name']}"
            raise ApiError(403, "already_joined", what)
        if endpoints and not all(each["subnet"] for each in (place, *endpoints)):
            raise bad("a container with the network none cannot be on another")
        check_count(len(endpoints) + 1)
        if resident.is_running and place["subnet"]:
            live = engine.live(container.sandbox)
            live.addresses |= {
                place["id"]: resident.handle.join(networking.join(engine, container, place))
            }
        _store(call, resident, [*endpoints, place])
    _announce(engine, "connect", place, container=container.id)
    call.answer(200)


@route("POST /networks/{}/disconnect")
def disconnect(call: Call, ref: str) -> None:
    engine, given = call.engine, schema.read({"Container": str, "Force": bool}, call.json())
    with engine.using(engine.find(given["Container"]).sandbox) as resident, resident.lock:
        container = engine.loaded(resident)
        endpoints, live = container.definition["endpoints"], engine.live(container.sandbox)
        # By its name too, so that a container can leave a network that has been removed.
        found = [each for each in endpoints if ref in (each["name"], each["id"])]
        found = found or [
            each for each in endpoints if each["id"] == networking.find(engine, ref)["id"]
        ]
        if not found:
            message = f"container {container.id} is not connected to that network"
            raise ApiError(403, "invalid_state", message)
        _store(call, resident, [each for each in endpoints if each is not found[0]])
        if found[0]["id"] in live.addresses:
            resident.handle.leave(found[0]["id"])
            live.addresses = {id: at for id, at in live.addresses.items() if id != found[0]["id"]}
    _announce(engine, "disconnect", found[0], container=container.id)
    call.answer(200)
