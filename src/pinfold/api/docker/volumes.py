"""The routes for volumes."""

from __future__ import annotations

from pinfold.api.docker import lifecycle, records, schema, times, views
from pinfold.api.docker.engine import Call, Engine, route
from pinfold.api.docker.filters import Filters, found_in
from pinfold.api.docker.http import ApiError
from pinfold.api.docker.schema import Json
from pinfold.spec.errors import printable


def add(engine: Engine, name: str, labels: dict[str, str], anonymous: bool) -> Json:
    """The caller holds the engine's lock."""
    record = engine.volumes.add(name, {"labels": labels, "anonymous": anonymous}, "_data")
    engine.events.add("volume", "create", name, {"driver": "local"})
    return record


def _described(engine: Engine, record: Json) -> Json:
    return {
        "Name": record["name"],
        "Driver": "local",
        "Mountpoint": views.mountpoint(engine, record["name"]),
        "CreatedAt": times.stamp(record["created"]),
        "Labels": record["labels"],
        "Options": None,
        "Scope": "local",
    }


def _matching(engine: Engine, filters: Filters, dangling: bool | None) -> list[Json]:
    used = {} if dangling is None else lifecycle.volume_users(engine)
    return [
        each
        for each in engine.volumes.all()
        if dangling != (each["name"] in used)
        and filters.match(each["labels"], name=found_in(each["name"]), driver="local".__eq__)
    ]


@route("POST /volumes/create")
def create(call: Call) -> None:
    given = schema.read({"Name": str, "Driver": str, "Labels": {str: str}}, call.json())
    schema.require_one_of("Driver", given["Driver"], "local")
    engine, name = call.engine, given["Name"] or records.new_id()
    with engine.lock:
        record = engine.volumes.get(name) or add(engine, name, given["Labels"], not given["Name"])
    call.answer(201, _described(engine, record))


@route("GET /volumes", "filters")
def list_(call: Call) -> Json:
    filters = Filters(call, "name label driver dangling")
    found = _matching(call.engine, filters, filters.truth("dangling"))
    return {"Volumes": [_described(call.engine, each) for each in found], "Warnings": None}


@route("GET /volumes/{}")
def inspect(call: Call, name: str) -> Json:
    if not (record := call.engine.volumes.get(name)):
        raise ApiError(404, "volume_not_found", f"get {printable(name, 300)}: no such volume")
    return _described(call.engine, record)


def _remove(engine: Engine, name: str) -> None:
    engine.volumes.remove(name)
    engine.events.add("volume", "destroy", name, {"driver": "local"})


@route("DELETE /volumes/{}", "force")
def remove(call: Call, name: str) -> None:
    with call.engine.lock:
        if users := lifecycle.volume_users(call.engine).get(name):
            message = f"remove {name}: volume is in use - [{', '.join(users)}]"
            raise ApiError(409, "volume_in_use", message)
        if call.engine.volumes.get(name):
            _remove(call.engine, name)
        elif not call.flag("force"):
            inspect(call, name)


@route("POST /volumes/prune", "filters")
def prune(call: Call) -> Json:
    filters = Filters(call, "label label! all")
    named_too = filters.truth("all") or call.version < (1, 42)
    with call.engine.lock:
        unused = _matching(call.engine, filters, True)
        names = [each["name"] for each in unused if named_too or each["anonymous"]]
        for name in names:
            _remove(call.engine, name)
    return {"VolumesDeleted": names, "SpaceReclaimed": 0}
