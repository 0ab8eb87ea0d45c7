"""The routes for images, but for building them."""

from __future__ import annotations

import base64
import binascii
import fnmatch
import io
import tempfile
import threading
import time
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import BinaryIO

from pinfold.api.docker import schema, times
from pinfold.api.docker.engine import Call, Engine, route
from pinfold.api.docker.filters import Filters
from pinfold.api.docker.http import ApiError, bad, parse_json
from pinfold.api.docker.schema import Json, refusal
from pinfold.api.docker.uploads import spooled
from pinfold.build.archives import named_images
from pinfold.build.uploads import MAX_UPLOAD
from pinfold.host.keeper_client import owner
from pinfold.images import manifest, reference
from pinfold.images.model import Image, Progress
from pinfold.images.push import push_image
from pinfold.images.sweep import ListedImage
from pinfold.spec.errors import ImageError, printable

LOGIN = dict.fromkeys(("username", "password", "auth", "email", "serveraddress"), str)
_STAGES = {
    "waiting": "Waiting",
    "downloading": "Downloading",
    "unpacking": "Extracting",
    "uploading": "Pushing",
}
_PROGRESS_EVERY = 0.1


def require_platform(platform: str) -> None:
    """Docker's "linux" means this machine's own."""
    own = manifest.wanted_platform(None)
    if platform not in ("", "linux") and manifest.wanted_platform(platform) != own:
        raise refusal(f"the platform {platform}", f"this machine runs {own}")


def from_header(call: Call, name: str) -> object:
    try:
        text = base64.urlsafe_b64decode(call.headers.get(name.lower(), "") + "===")
    except (binascii.Error, ValueError):
        raise bad(f"{name} is not base64") from None
    return parse_json(name, text or b"null")


def login_from(given: Json) -> tuple[str, str] | None:
    if given["auth"] and not given["username"]:
        try:
            user, _, password = base64.b64decode(given["auth"]).decode().partition(":")
        except ValueError:
            raise bad("a login's auth is not base64") from None
        return user, password
    return (given["username"], given["password"]) if given["username"] else None


def _login(call: Call) -> tuple[str, str] | None:
    return login_from(schema.read(LOGIN, from_header(call, "X-Registry-Auth"), "X-Registry-Auth"))


def progress(call: Call, done: str) -> Progress:
    """It may be called from any thread."""

    lock, last = threading.Lock(), {"": 0.0}

    def report(layer: str, stage: str, so_far: int, total: int) -> None:
        with lock, suppress(OSError):
            if time.monotonic() - last.get(layer + stage, -1) > _PROGRESS_EVERY:
                last[layer + stage] = time.monotonic()
                detail = {"current": so_far, "total": total} if so_far and stage != "done" else {}
                call.tell(
                    {
                        "status": _STAGES.get(stage, done),
                        "id": layer[7:19],
                        "progressDetail": detail,
                    }
                )

    return report


def _name(repository: str, tag: str) -> str:
    return f"{repository}{'@' if ':' in tag else ':'}{tag}" if tag else repository


def name_from(call: Call) -> str:
    return _name(call.text("repo"), call.text("tag")) if call.text("repo") else ""


def pull(call: Call, name: str, login: tuple[str, str] | None, report: Progress | None) -> Image:
    images = call.engine.images
    fetch = partial(images.store.pull, name, report, login=login, route=call.terms.route)
    image = images.take(name, lambda hold: fetch(hold=hold))
    call.engine.events.add("image", "pull", name, {"name": name})
    return image


def _import(call: Call, source: str | BinaryIO, name: str, select: str | None) -> Image:
    fetch = call.engine.images.store.import_image
    return call.engine.images.take(name, lambda hold: fetch(source, name, select=select, hold=hold))


@route("POST /images/create", "fromImage fromSrc repo tag platform")
def create(call: Call) -> None:
    require_platform(call.text("platform"))
    if source := call.text("fromSrc"):
        if source != "-" or not name_from(call):
            raise refusal("an import from a URL, or without a name")
        with spooled(call, call.engine.state) as file:
            return call.tell({"status": _import(call, file, name_from(call), None).id})
    name = _name(call.text("fromImage"), call.text("tag"))
    if ":" not in name.rpartition("/")[2]:
        raise refusal("pulling every tag of a repository")
    shown, before = str(reference.parse(name)), None
    with suppress(ApiError):
        before = call.engine.images.get(name).id
    new = pull(call, name, _login(call), progress(call, "Pull complete")).id != before
    what = "Downloaded newer image" if new else "Image is up to date"
    return call.tell({"status": f"Status: {what} for {shown}"})


@route("POST /images/{*}/push", "tag")
def push(call: Call, repository: str) -> None:
    images, login = call.engine.images, _login(call)
    wanted = reference.parse_tag(_name(repository, call.text("tag")))
    names = [wanted]
    if not call.text("tag") and ":" not in repository.rpartition("/")[2]:
        known = (reference.parse(name) for row in images.rows() for name in row.names)
        names = [name for name in known if name[:2] == wanted[:2] and not name.digest] or names
    for name in names:
        id, root = images.get(name.full).id, f"{call.engine.state}/images"
        call.tell({"status": f"The push refers to repository [{name.registry}/{name.repository}]"})
        digest = push_image(
            root, owner, id, name.full, login, progress(call, "Pushed"), call.terms.route
        )
        call.tell({"status": f"{name.version}: digest: {digest}"})
        call.tell({"progressDetail": {}, "aux": {"Tag": name.version, "Digest": digest}})
        call.engine.events.add("image", "push", str(name), {"name": str(name)})


@route("POST /images/load", "quiet")
def load(call: Call) -> None:
    with (
        spooled(call, call.engine.state) as file,
        named_images(file, None, MAX_UPLOAD) as (path, names),
    ):
        if not names:
            raise refusal("loading an archive in which no image has a name")
        for name in names:
            id = _import(call, path, name, name).id
            call.engine.events.add("image", "load", id, {"name": name})
            call.tell({"stream": f"Loaded image: {reference.parse(name)}\n"})


@route("GET /images/get", "names")
def save_named(call: Call) -> None:
    if len(names := call.query.get("names", [])) != 1:
        raise refusal("saving several images in one archive")
    save(call, names[0])


@route("GET /images/{*}/get")
def save(call: Call, ref: str) -> None:
    images = call.engine.images
    with tempfile.TemporaryFile(dir=call.engine.state) as file:
        images.store.export(images.get(ref).id, file, name=ref)
        file.seek(0)
        call.begin("application/x-tar")
        while data := file.read(io.DEFAULT_BUFFER_SIZE * 32):
            call.write(data)


@route("POST /images/{*}/tag", "repo tag force")
def tag(call: Call, ref: str) -> None:
    id, name = call.engine.images.get(ref).id, str(reference.parse_tag(name_from(call)))
    call.engine.images.add(id, name)
    call.engine.events.add("image", "tag", id, {"name": name})
    call.answer(201)


def _names(row: ListedImage) -> Json:
    names = [*map(reference.parse, row.names)]
    return {
        "Id": row.id,
        "RepoTags": [str(name) for name in names if not name.digest],
        "RepoDigests": [str(name) for name in names if name.digest],
        "Size": row.size,
    }


def _created(document: Json, otherwise: float) -> float:
    try:
        return max(datetime.fromisoformat(document["created"]).timestamp(), 0)
    except (KeyError, TypeError, ValueError, OverflowError):
        return otherwise


def _matching(engine: Engine, filters: Filters) -> list[tuple[ListedImage, Json]]:
    """Unnamed steps of the build cache are not images to a client."""
    found, dangling = [], filters.truth("dangling")
    for row in engine.images.rows():
        if (row.cached and not row.names) or dangling == bool(row.names):
            continue
        with suppress(ImageError):  # It has just been removed.
            document = engine.images.store.get(row.id).config.raw
            labels = (document.get("config") or {}).get("Labels") or {}
            summary: Json = _names(row) | {
                "Created": int(_created(document, row.added)),
                "Labels": labels,
            }
            tags = summary["RepoTags"]
            spellings = [*tags, *(tag.rpartition(":")[0] for tag in tags), *row.names]
            like = partial(fnmatch.filter, spellings)
            if filters.match(labels, summary["Created"], reference=like):
                found.append((row, summary))
    return found


@route("GET /images/json", "all filters shared-size digests manifests")
def list_(call: Call) -> list[Json]:
    found = _matching(call.engine, Filters(call, "reference label dangling until"))
    return [summary | {"ParentId": "", "SharedSize": -1, "Containers": -1} for _, summary in found]


@route("GET /images/{*}/json", "manifests")
def inspect(call: Call, ref: str) -> Json:
    image = call.engine.images.get(ref)
    row, document = call.engine.images.row(image.id), image.config.raw
    return _names(row) | {
        "Parent": "",
        "Created": times.stamp(_created(document, row.added)),
        "Author": document.get("author", ""),
        "Config": {"Env": None, "Cmd": None, "Entrypoint": None, "Labels": None, "User": ""}
        | (document.get("config") or {}),
        "Architecture": document.get("architecture", ""),
        "Os": document.get("os", ""),
        "RootFS": {"Type": "layers", "Layers": document["rootfs"]["diff_ids"]},
        "Metadata": {"LastTagTime": times.stamp(row.added)},
    }


@route("GET /images/{*}/history")
def history(call: Call, ref: str) -> list[Json]:
    image = call.engine.images.get(ref)
    steps = [step for step in image.config.raw.get("history") or () if isinstance(step, dict)]
    return [
        {"Id": "<missing>" if number else image.id, "Created": int(_created(step, 0)), "Size": 0}
        | {
            "CreatedBy": step.get("created_by", ""),
            "Comment": step.get("comment", ""),
            "Tags": None,
        }
        for number, step in enumerate(reversed(steps))
    ]


def _remove(engine: Engine, row: ListedImage, name: str = "") -> list[Json]:
    engine.images.remove(row.id, name)
    told: list[Json] = [
        {"Untagged": str(reference.parse(each))} for each in ([name] if name else row.names)
    ]
    engine.events.add("image", "untag", row.id, {"name": row.id})
    if all(each.id != row.id or (each.cached and not each.names) for each in engine.images.rows()):
        told.append({"Deleted": row.id})
        engine.events.add("image", "delete", row.id, {"name": row.id})
    return told


@route("DELETE /images/{*}", "force noprune")
def remove(call: Call, ref: str) -> list[Json]:
    engine, shown = call.engine, printable(ref, 300)
    row = engine.images.row(engine.images.get(ref).id)
    name = "" if reference.id_prefix(ref) else reference.parse(ref).full
    users = [each for each in engine.containers() if each.definition["image"] == row.id]
    if not call.flag("force"):
        if users and not (name and len(row.names) > 1):
            whom = f"container {users[0].id[:12]} is using it"
            message = f"conflict: unable to remove {shown} (must force): {whom}"
            raise ImageError(message, "image_in_use")
        if not name and len({reference.parse(each)[:2] for each in row.names}) > 1:
            why = "image is referenced in multiple repositories"
            message = f"conflict: unable to delete {shown} (must be forced): {why}"
            raise ImageError(message, "image_in_use")
    return _remove(engine, row, name)


@route("POST /images/prune", "filters")
def prune(call: Call) -> Json:
    engine, filters = call.engine, Filters(call, "dangling label label! until")
    filters.values["dangling"] = [] if filters.truth("dangling") is False else ["true"]
    used = {each.definition["image"] for each in engine.containers()}
    unused = [
        row
        for row, _ in _matching(engine, filters)
        if not (row.id in used or row.holds or row.in_use)
    ]
    told = [each for row in unused for each in _remove(engine, row)]
    return {"ImagesDeleted": told, "SpaceReclaimed": sum(row.size for row in unused)}
