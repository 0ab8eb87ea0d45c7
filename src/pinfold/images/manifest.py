"""OCI manifests, indexes and configs, checked as the untrusted input that they are. No I/O."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pinfold.images import limits
from pinfold.images.reference import DIGEST
from pinfold.spec.errors import ImageError, InvalidError, printable

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"
ACCEPT = (
    INDEX,
    MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_CONFIGS: tuple[str, ...] = (CONFIG, "application/vnd.docker.container.image.v1+json")
_CONFIGS += ("application/octet-stream", "application/json", "text/html", "")  # As Docker takes.
_LAYERS = [
    f"application/vnd.{family}.tar{compression}"
    for family, compressions in [
        ("oci.image.layer.v1", ("", "+gzip", "+zstd")),
        ("oci.image.layer.nondistributable.v1", ("", "+gzip", "+zstd")),
        ("docker.image.rootfs.diff", ("", ".gzip", ".zstd")),
        ("docker.image.rootfs.foreign.diff", ("", ".gzip")),
    ]
    for compression in compressions
]
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386", "i686": "386"}
_BASE_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}


class Blob(NamedTuple):
    digest: str
    size: int


class Layer(NamedTuple):
    digest: str
    size: int
    diff_id: str


class ImagePlan(NamedTuple):
    """An image whose documents are in hand and checked. Its layers may be anywhere."""

    manifest: bytes
    config: bytes
    layers: list[Layer]

    @property
    def id(self) -> str:
        return digest_of(self.config)


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def encode(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":"), sort_keys=True).encode()


def decode(data: bytes, what: str) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ImageError(f"{what} is not a JSON object")
    return document


def chain_ids(layers: Sequence[Layer]) -> list[str]:
    """For each layer, the start of OCI's ChainID: a name for it together with all beneath it.

    Cut short so that it is never a blob's name too, as a plain bottom layer's whole one is.
    """
    chain: list[str] = []
    for layer in layers:
        chain.append(digest_of(f"{chain[-1]} {layer.diff_id}".encode()) if chain else layer.diff_id)
    return [digest.removeprefix("sha256:")[:48] for digest in chain]


def host_architecture() -> str:
    machine = os.uname().machine
    return _ARCHITECTURES.get(machine, machine)


def _platform(system: object, architecture: object, variant: object = None) -> str:
    architecture = _ARCHITECTURES.get(str(architecture), str(architecture))
    plain = not variant or variant == _BASE_VARIANTS.get(architecture)
    return f"{system}/{architecture}" + ("" if plain else f"/{variant}")


def wanted_platform(text: str | None) -> str:
    if text is None:
        return _platform("linux", host_architecture())
    parts = text.split("/")
    if len(parts) not in (2, 3) or not all(parts) or parts[0] != "linux":
        raise InvalidError(f"the platform '{printable(text)}' is not linux/ARCH[/VARIANT]")
    return _platform(*parts)


def platform_of(document: dict[str, Any]) -> str:
    system = document.get("os") or "linux"
    architecture = document.get("architecture") or host_architecture()
    return _platform(system, architecture, document.get("variant"))


def _digest(value: object) -> str:
    if not isinstance(value, str) or not DIGEST.fullmatch(value):
        raise ImageError(f"'{printable(str(value), 150)}' is not a sha256 digest")
    return value


def descriptor(value: object) -> Blob:
    if not isinstance(value, dict) or type(value.get("size")) is not int or value["size"] < 0:
        raise ImageError("the manifest has a descriptor with no valid size")
    return Blob(_digest(value.get("digest")), value["size"])


def objects(document: dict[str, Any], field: str) -> list[dict[str, Any]]:
    values = document.get(field) or []
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise ImageError(f"'{field}' is not a list of objects")
    return values


def choose(entries: list[dict[str, Any]], platform: str) -> Blob:
    """The first entry of an index that is for `platform`, or else one that names none."""
    offered = [
        platform_of(entry["platform"]) if isinstance(entry.get("platform"), dict) else ""
        for entry in entries
    ]
    for acceptable in (platform, ""):
        if acceptable in offered:
            return descriptor(entries[offered.index(acceptable)])
    raise _wrong_platform(", ".join(sorted(set(offered) - {"unknown/unknown"})), platform)


def _wrong_platform(offered: str, platform: str) -> ImageError:
    return ImageError(
        f"it is built for {printable(offered, 500) or 'no platform'}, not {platform}; "
        "--platform takes another, which runs only under emulation",
        "image_platform",
    )


def resolve(top: bytes, platform: str, read: Callable[[str, Blob], bytes]) -> ImagePlan:
    """Follow indexes down to one image. `read` gets "manifests" or "blobs", and a descriptor."""

    def verified(kind: str, blob: Blob, limit: int) -> bytes:
        if blob.size > limit:
            raise ImageError(f"{blob.digest} is larger than the limit of {limit:,} bytes")
        data = read(kind, blob)
        check_digest(data, blob.digest)
        return data

    for _ in range(limits.MAX_INDEX_DEPTH + 1):
        document = decode(top, "the manifest")
        if document.get("schemaVersion") != 2:
            raise ImageError(
                "its manifest is not schema 2; push the image again with a current tool",
                "image_unsupported",
            )
        if "manifests" not in document:
            config, blobs = _contents(document)
            return plan(top, verified("blobs", config, limits.MAX_CONFIG), blobs, platform)
        if "layers" in document:  # Two clients could each take it for a different image.
            raise ImageError("its manifest is both an index and an image")
        chosen = choose(objects(document, "manifests"), platform)
        top = verified("manifests", chosen, limits.MAX_MANIFEST)
    raise ImageError(f"its indexes nest more than {limits.MAX_INDEX_DEPTH} deep")


def check_digest(data: bytes, digest: str) -> None:
    if digest_of(data) != digest:
        raise ImageError(f"the content of {digest} has another digest", "digest_mismatch")


def _contents(document: dict[str, Any]) -> tuple[Blob, list[Blob]]:
    config = descriptor(document.get("config"))
    layers = objects(document, "layers")
    for part, known in [(document["config"], _CONFIGS), *((layer, _LAYERS) for layer in layers)]:
        if part.get("mediaType") not in known:
            kind = printable(str(part.get("mediaType")), 200)
            raise ImageError(
                f"it holds {kind}, which is no part of a plain container image",
                "image_unsupported",
            )
    return config, [descriptor(layer) for layer in layers]


def plan(manifest: bytes, config: bytes, blobs: Sequence[Blob], platform: str) -> ImagePlan:
    check_layer_count(len(blobs))
    document = decode(config, "the config")
    found = platform_of(document)
    # Builders often leave the variant out of the config, so only an index decides by it.
    if found.split("/")[:2] != platform.split("/")[:2]:
        raise _wrong_platform(found, platform)
    check_run(document.get("config") or {})
    rootfs = document.get("rootfs")
    diff_ids = (rootfs.get("diff_ids") or []) if isinstance(rootfs, dict) else None
    if not isinstance(diff_ids, list) or len(diff_ids) != len(blobs):
        raise ImageError("its config and its manifest do not list the same number of layers")
    layers = [Layer(*blob, _digest(diff)) for blob, diff in zip(blobs, diff_ids, strict=True)]
    return ImagePlan(manifest, config, layers)


def check_layer_count(count: int) -> None:
    if count > limits.MAX_LAYERS:
        raise ImageError(
            f"it has {count} layers, and overlayfs stacks at most {limits.MAX_LAYERS}",
            "too_many_layers",
        )


def check_run(run: object) -> None:
    if not isinstance(run, dict):
        raise ImageError("the config's 'config' is not an object")
    for field, shapes in [
        ("User", (str,)),
        ("WorkingDir", (str,)),
        ("Env", (list,)),
        ("Entrypoint", (list, str)),
        ("Cmd", (list, str)),
        ("Shell", (list, str)),
    ]:
        value = run.get(field)
        words = value if isinstance(value, list) else [value]
        if value is not None and not (isinstance(value, shapes) and all(map(_is_argument, words))):
            shape = "a list of strings" if list in shapes else "a string"
            raise ImageError(f"the config's {field} must be {shape}: valid Unicode with no NUL")


def _is_argument(word: object) -> bool:
    return isinstance(word, str) and not re.search("[\0\ud800-\udfff]", word)


def compose(config: bytes, blobs: Sequence[Blob], compressions: Sequence[str]) -> bytes:
    """An OCI manifest. A compression is "gzip", "zstd" or ""."""
    layers = [
        {"mediaType": f"{LAYER}+{how}" if how else LAYER, **blob._asdict()}
        for blob, how in zip(blobs, compressions, strict=True)
    ]
    described = {"mediaType": CONFIG, "digest": digest_of(config), "size": len(config)}
    document = {"schemaVersion": 2, "mediaType": MANIFEST, "config": described, "layers": layers}
    return encode(document)


def is_oci(manifest: bytes) -> bool:
    document = decode(manifest, "the manifest")
    kinds = {layer["mediaType"] for layer in objects(document, "layers")}
    ours = {kind for kind in _LAYERS if kind.startswith("application/vnd.oci.")}
    outer = document.get("mediaType", MANIFEST), document["config"]["mediaType"]
    return outer == (MANIFEST, CONFIG) and kinds <= ours
