"""The REST API's templates: their builds, uploads, logs and tags."""

from __future__ import annotations

import math
import time
from itertools import groupby
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import Field

from pinfold.api.auth import ServiceOf, TenantOf, admit
from pinfold.api.e2b import convert, recipes, views, wire
from pinfold.api.e2b.convert import Size
from pinfold.api.e2b.wire import Model
from pinfold.api.errors import HttpError
from pinfold.api.flow import allow_body
from pinfold.api.parsing import MAX_PAGE, Filled, Items
from pinfold.service.core import Service
from pinfold.service.managed.gauges import allowance
from pinfold.service.records.model import BuildRecord
from pinfold.service.resources import origins
from pinfold.service.resources.builds import DEFAULT_TAG, image_name, tagged
from pinfold.service.tenants import tokens
from pinfold.service.tenants.fairness import compute
from pinfold.spec.errors import InvalidError, PinfoldError, printable, suppress_code

router = APIRouter()

Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Token = Annotated[str | None, Query(alias="nextToken")]
Hash = Annotated[str, Path(pattern=recipes.HASH)]
_STATUS = {"Waiting": "waiting", "Building": "building", "Ready": "ready", "Failed": "error"}
_UPLOAD_SECONDS = 3600


class NewBuild(Model):
    name: Filled | None = None
    alias: Filled | None = None
    tags: Items[Filled] | None = None
    cpu_count: Size | None = None
    memory_mb: Size | None = Field(default=None, alias="memoryMB")
    max_cpu_count: Size | None = None
    max_memory_mb: Size | None = Field(default=None, alias="maxMemoryMB")
    min_free_disk_mb: Annotated[int, Field(ge=0)] | None = None


class AssignTags(Model):
    target: Filled
    tags: Items[Filled]


class RemoveTags(Model):
    name: Filled
    tags: Items[Filled]


def _missing(name: str) -> HttpError:
    return HttpError(404, "not_found", f"the template '{printable(name, 200)}' was not found")


async def _builds(service: Service, tenant: str, name: str) -> list[BuildRecord]:
    if not (builds := await service.builds.of(tenant, name)):
        raise _missing(name)
    return builds


def _build_view(build: BuildRecord) -> dict[str, Any]:
    cpus, memory = allowance(build.limits)
    return {
        "buildID": build.id,
        "status": _STATUS[build.state],
        "createdAt": wire.moment(build.created),
        "updatedAt": wire.moment(build.changed),
        "cpuCount": math.ceil(cpus),
        "memoryMB": memory >> 20,
        "diskSizeMB": 0,
        "envdVersion": wire.DAEMON_VERSION,
    } | ({"finishedAt": wire.moment(build.changed)} if build.state in ("Ready", "Failed") else {})


def _view(builds: list[BuildRecord]) -> dict[str, Any]:
    """`builds` are one template's, newest first."""
    usual = tagged(builds, "Ready").get(DEFAULT_TAG)
    shown = _build_view(usual or builds[0])
    return shown | {
        "templateID": builds[0].handle,
        "names": [builds[0].name],
        "aliases": [builds[0].name],
        "public": False,
        "isDefault": False,
        "createdAt": wire.moment(builds[-1].created),
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "buildCount": len(builds),
        "buildStatus": shown["status"],
        **({"defaultBuild": shown} if usual else {}),
    }


@router.post("/v3/templates")
async def announce(service: ServiceOf, tenant: TenantOf, body: NewBuild) -> Response:
    if body.max_cpu_count or body.max_memory_mb:
        instead = "Sandbox.create takes any cpu_count and memory_mb."
        raise wire.lacking("max_cpu_count and max_memory_mb", instead)
    if body.min_free_disk_mb:
        raise wire.lacking("min_free_disk_mb", "A sandbox has all of the server's free disk.")
    name, _, tag = (body.name or body.alias or "").partition(":")
    limits = convert.limits_for(service, body.cpu_count, body.memory_mb)
    build = await service.builds.announce(
        tenant, name, [*filter(None, [tag]), *(body.tags or ())], limits
    )
    ids = {"templateID": build.handle, "buildID": build.id, "public": False}
    return wire.reply(
        ids | {"names": [build.name], "aliases": [build.name], "tags": [*build.tags]}, 202
    )


@router.get("/templates/{name}/files/{hash}")
async def upload_link(
    request: Request, service: ServiceOf, tenant: TenantOf, name: str, hash: Hash
) -> Response:
    """A replica answers, as only it knows the URL. So a cluster is sent the files each time."""
    await _builds(service, tenant, name)
    expires = int(time.time()) + _UPLOAD_SECONDS
    signature = service.signer.digest("upload", f"{tenant} {hash} {expires}")
    base = request.base_url.replace(netloc=service.settings.public_host or request.base_url.netloc)
    url = f"{base}v3/uploads/{hash}?tenant={tenant}&expires={expires}&signature={signature}"
    present = not service.replica and service.builds.has_upload(tenant, hash)
    return wire.reply({"present": present, "url": url}, 201)


@router.put("/v3/uploads/{hash}", status_code=204)
async def upload(
    request: Request,
    service: ServiceOf,
    hash: str,
    tenant: str = "",
    expires: int = 0,
    signature: str = "",
) -> None:
    signed = tokens.same(signature, service.signer.digest("upload", f"{tenant} {hash} {expires}"))
    if not signed or expires < time.time():
        raise PinfoldError("this URL's signature is wrong, or has expired", "unauthorized")
    admit(request, tenant)
    assert service.images  # It is for the node that builds.
    allow_body(request.scope, None)
    await service.builds.upload(tenant, hash, request.stream())


async def _one(service: Service, tenant: str, name: str, id: str) -> BuildRecord:
    build = await service.store.builds.find(id)
    if (
        not build
        or build.hidden
        or build.tenant != tenant
        or name not in (build.name, build.handle)
    ):
        raise HttpError(404, "not_found", "the build was not found")
    return build


@router.post("/v2/templates/{name}/builds/{id}", status_code=202)
async def start(
    service: ServiceOf, tenant: TenantOf, name: str, id: str, body: recipes.BuildStart
) -> None:
    build, images = await _one(service, tenant, name, id), service.images
    if bool(body.from_image) == bool(body.from_template):
        raise InvalidError("give exactly one of fromImage and fromTemplate")
    image, user = body.from_image or "", None
    if base := body.from_template:
        if parent := await service.builds.find(tenant, base):
            image = image_name(parent)
            body.start_cmd, body.ready_cmd = (
                body.start_cmd or parent.start,
                body.ready_cmd or parent.ready,
            )
        elif base in convert.BUILT_IN and await convert.has_default_image(service, tenant):
            image = convert.DEFAULT_IMAGE
        else:
            instead = f"Build {convert.DEFAULT_IMAGE}, as docs/guides/e2b-opensandbox.md says."
            raise (
                wire.lacking("building on the host's root", instead)
                if base in convert.BUILT_IN
                else _missing(base)
            )
        user = (await images.get(tenant, image)).config.get("config", {}).get("User") or "0"
    recipe = await compute(len(body.steps), lambda: recipes.recipe(body, image, user))
    await service.builds.start(build, recipe)


def _entry(line: tuple[float, str]) -> dict[str, str]:
    return {"timestamp": wire.moment(line[0]), "message": line[1], "level": "info"}


@router.get("/templates/{name}/builds/{id}/status")
async def status(
    service: ServiceOf,
    tenant: TenantOf,
    name: str,
    id: str,
    offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0,
    limit: Limit = 100,
) -> Response:
    build = await _one(service, tenant, name, id)
    lines = (await service.builds.log(build))[offset : offset + limit]
    answer: dict[str, Any] = {
        "templateID": build.handle,
        "buildID": id,
        "status": _STATUS[build.state],
    }
    answer |= {"logs": [text for _, text in lines], "logEntries": [*map(_entry, lines)]}
    if build.state == "Failed":
        step = {0: "base", -1: "finalize"}.get(build.step, str(build.step))
        answer["reason"] = {"message": build.message, "step": step}
    return wire.reply(answer)


@router.get("/templates/{name}/builds/{id}/logs")
async def logs(
    service: ServiceOf, tenant: TenantOf, name: str, id: str, cursor: int = 0, limit: Limit = 100
) -> Response:
    """`cursor` is a time in milliseconds."""
    lines = await service.builds.log(await _one(service, tenant, name, id))
    return wire.reply(
        {"logs": [_entry(each) for each in lines if each[0] * 1000 >= cursor][:limit]}
    )


@router.get("/v2/templates")
@router.get("/templates")
async def list_templates(
    request: Request, service: ServiceOf, tenant: TenantOf, limit: Limit = 100, after: Token = None
) -> Response:
    rows = service.store.builds
    found = await service.store.run(lambda db: rows.where_in(db, tenant=tenant, hidden=False))
    found.sort(key=lambda each: (each.name, -each.created))
    builds = {name: [*same] for name, same in groupby(found, lambda each: each.name)}
    size = limit if request.scope["path"].startswith("/v2") else views.MAX_LISTED
    firsts = [same[-1] for same in builds.values()]
    return await views.page(firsts, lambda each: _view(builds[each.name]), size, after)


@router.get("/templates/aliases/{ref:path}")
async def find_template(service: ServiceOf, tenant: TenantOf, ref: str) -> Response:
    """One whose every build has failed does not exist, so that programs build it again."""
    name, _, tag = ref.partition(":")
    builds = await service.builds.of(tenant, name)
    if (
        tag in tagged(builds, "Ready")
        if tag
        else any(b.state in ("Building", "Ready") for b in builds)
    ):
        return wire.reply({"templateID": builds[0].handle, "public": False})
    if ref in convert.BUILT_IN or await origins.find(service.store, service.pools, tenant, ref):
        return wire.reply({"templateID": ref, "public": False})
    raise _missing(ref)


@router.post("/templates/tags")
async def assign_tags(service: ServiceOf, tenant: TenantOf, body: AssignTags) -> Response:
    if not (build := await service.builds.find(tenant, body.target)):
        raise _missing(body.target)
    await service.builds.add_tags(build, body.tags)
    return wire.reply({"tags": body.tags, "buildID": build.id}, 201)


@router.delete("/templates/tags", status_code=204)
async def remove_tags(service: ServiceOf, tenant: TenantOf, body: RemoveTags) -> None:
    await service.builds.remove_tags(await _builds(service, tenant, body.name), body.tags)


@router.get("/templates/{name:path}/tags")
async def list_tags(service: ServiceOf, tenant: TenantOf, name: str) -> Response:
    """A tag's first build has it while it runs, so that other clients wait for that one."""
    builds = await _builds(service, tenant, name)
    found = tagged(builds, "Building") | tagged(builds, "Ready")
    return wire.reply(
        [
            {"tag": tag, "buildID": b.id, "createdAt": wire.moment(b.tags[tag])}
            for tag, b in found.items()
        ]
    )


@router.get("/templates/{name:path}/builds")
async def list_builds(
    service: ServiceOf,
    tenant: TenantOf,
    name: str,
    statuses: Annotated[list[str] | None, Query()] = None,
    tags: Annotated[list[str] | None, Query()] = None,
    limit: Limit = 100,
    after: Token = None,
) -> Response:
    builds = await _builds(service, tenant, name)
    now = tagged(builds, "Ready")

    def view(build: BuildRecord) -> dict[str, Any]:
        return _build_view(build) | {"tags": [tag for tag in build.tags if now.get(tag) is build]}

    if statuses:
        builds = [each for each in builds if _STATUS[each.state] in ",".join(statuses).split(",")]
    if tags:
        builds = [each for each in builds if {*view(each)["tags"]} & {*",".join(tags).split(",")}]
    return await views.page(builds, view, limit, after)


@router.get("/v2/templates/{name:path}")
@router.get("/templates/{name:path}")
async def get_template(service: ServiceOf, tenant: TenantOf, name: str) -> Response:
    builds = await _builds(service, tenant, name)
    return wire.reply(_view(builds) | {"builds": [*map(_build_view, builds[:MAX_PAGE])]})


@router.delete("/templates/{name:path}", status_code=204)
async def delete(service: ServiceOf, tenant: TenantOf, name: str) -> None:
    """A template, or the snapshots of that name."""
    if name.startswith("tpl_"):
        return await service.templates.delete(tenant, name)
    if builds := await service.builds.of(tenant, name):
        return await service.builds.delete(builds)
    if not (found := await origins.snapshots_named(service.store, tenant, name)):
        raise _missing(name)
    for record in found:
        with suppress_code("snapshot_not_found"):
            await service.snapshots.delete(tenant, record.id)
    return None
