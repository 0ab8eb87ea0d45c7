"""Taking in a root filesystem, an OCI layout, or the output of `docker save`."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

from pinfold.images import limits, manifest, reference
from pinfold.images.archives import Archive, index_tar
from pinfold.images.commit import assemble
from pinfold.images.intake import Intake
from pinfold.images.layout import hex_of
from pinfold.images.manifest import Blob, ImagePlan, Layer
from pinfold.images.model import DEFAULT_PATH
from pinfold.images.pack import pack_rootfs
from pinfold.images.reference import Reference
from pinfold.images.streams import Decompressed, chunks_of, compression_of
from pinfold.images.sweep import oci_manifest
from pinfold.spec.errors import ImageError, InvalidError, printable

_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


def import_image(
    intake: Intake,
    source: str | BinaryIO,
    name: Reference,
    platform: str | None,
    select: str | None,
    hold: str | None = None,
) -> str:
    given = os.fspath(source) if isinstance(source, str | os.PathLike) else source
    intake.shown = set() if hold else None
    shown = printable(given) if isinstance(given, str) else "the stream"
    try:
        importer = _Importer(intake, name, manifest.wanted_platform(platform), select)
        plan = importer.read(given)
        intake.unpack(plan.layers)
    except ImageError as error:
        raise ImageError(f"cannot import {shown}: {error}", error.code) from None
    return intake.publish(plan, {"holds": hold} if hold else {"names": name.full})


def _same(label: str, wanted: str) -> bool:
    try:
        return label == wanted or reference.parse(label).full == reference.parse(wanted).full
    except InvalidError:
        return False


class _Importer:
    def __init__(self, intake: Intake, name: Reference, platform: str, select: str | None) -> None:
        self._intake = intake
        self._name = name
        self._platform = platform
        self._select = select
        self._whole = intake.limit * limits.MAX_LAYERS

    def read(self, source: str | BinaryIO) -> ImagePlan:
        if not isinstance(source, str):
            return self._tar(self._save(chunks_of(source), self._whole)[0])
        if os.path.isdir(source):
            return self._archive(Archive(source)) or self._folder(source)
        if os.path.isfile(source):
            return self._tar(source)
        if not os.path.exists(source):
            raise ImageError("there is no such file or directory", "image_not_found")
        with open(source, "rb") as pipe:
            return self.read(pipe)

    def _save(self, chunks: Iterable[bytes], limit: int) -> tuple[str, Blob]:
        path, digest, size = self._intake.scratch(), hashlib.sha256(), 0
        with open(path, "wb") as file:
            for chunk in chunks:
                if (size := size + len(chunk)) > limit:
                    raise limits.too_large(self._intake.limit)
                digest.update(chunk)
                file.write(chunk)
        return path, Blob(f"sha256:{digest.hexdigest()}", size)

    def _plain(self, path: str, limit: int) -> tuple[str, Blob]:
        with open(path, "rb") as file:
            return self._save(chunks_of(Decompressed(file, limit)), limit)

    def _layer(self, chunks: Iterable[bytes]) -> Blob:
        path, blob = self._save(chunks, self._intake.limit)
        if compression_of(path) in ("xz", "bzip2"):  # OCI has no media type for these.
            path, blob = self._plain(path, self._intake.limit)
        self._intake.pin([blob.digest])
        self._intake.adopt(path, blob.digest)
        return blob

    def _tar(self, path: str) -> ImagePlan:
        with open(path, "rb") as file:
            stream = Decompressed(file, self._whole)
            members = index_tar(stream)
            diff_id = stream.finish()
            if members.keys() & {"oci-layout", "manifest.json"}:
                plain = self._plain(path, self._whole)[0] if stream.compression else path
                if plan := self._archive(Archive(plain, members)):
                    return plan
            self._refuse_selection()
            file.seek(0)
            return self._rootfs(Layer(*self._layer(chunks_of(file)), diff_id))

    def _folder(self, folder: str) -> ImagePlan:
        self._refuse_selection()
        packed = self._intake.scratch()
        diff_id = pack_rootfs(folder, packed, self._intake.limit, self._intake.layout.root)
        size = os.path.getsize(packed)
        return self._rootfs(Layer(self._intake.adopt(packed), size, diff_id))

    def _refuse_selection(self) -> None:
        if self._select is not None:
            raise InvalidError(
                "--select picks from an image archive, and this is a root filesystem"
            )

    def _rootfs(self, layer: Layer) -> ImagePlan:
        # No creation time, so that the same tree is always the same image.
        platform = zip(("os", "architecture", "variant"), self._platform.split("/"), strict=False)
        config = {"Env": [f"PATH={DEFAULT_PATH}"]}
        history = [{"created_by": "pinfold image import"}]
        return assemble(self._intake, dict(platform, config=config, history=history), [layer])

    def _archive(self, archive: Archive) -> ImagePlan | None:
        if archive.has("oci-layout"):
            return self._oci(archive)
        if not archive.has("manifest.json"):
            return None
        try:
            images = json.loads(archive.read("manifest.json", limits.MAX_MANIFEST))
            saved = images[0].keys() >= {"Config", "Layers"}
        except (ImageError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            saved = False  # A root filesystem may have a manifest.json of its own.
        return self._docker(archive, manifest.objects({"all": images}, "all")) if saved else None

    def _pick(
        self, entries: list[dict[str, Any]], labels: Sequence[list[str]]
    ) -> list[dict[str, Any]]:
        """The entries that are the one image meant. An image may have one for each platform."""
        wanted = self._select or self._name.full
        chosen = [
            entry
            for entry, names in zip(entries, labels, strict=True)
            if any(_same(label, wanted) for label in names)
        ]
        if chosen or (self._select is None and len(entries) == 1):
            return chosen or entries
        if self._select is None:
            tagged = [e for e, n in zip(entries, labels, strict=True) if self._name.version in n]
            alike = all(names == labels[0] for names in labels)
            one = len({str(entry.get("digest", entry.get("Config"))) for entry in entries}) == 1
            if tagged or one or (alike and all("platform" in entry for entry in entries)):
                return tagged or entries
        known = ", ".join(names[0] if names else "one with no name" for names in labels)
        raise ImageError(
            f"choose one of its images with --select: {printable(known, 1000)}",
            "image_ambiguous" if self._select is None else "image_not_found",
        )

    def _oci(self, archive: Archive) -> ImagePlan:
        def read(_: str, blob: Blob) -> bytes:
            return archive.read(f"blobs/sha256/{hex_of(blob.digest)}", limits.MAX_CONFIG)

        marker = manifest.decode(archive.read("oci-layout", limits.MAX_MANIFEST), "oci-layout")
        if not str(version := marker.get("imageLayoutVersion")).startswith("1."):
            message = f"it is an OCI layout of version {printable(str(version), 50)}, not 1"
            raise ImageError(message, "image_unsupported")
        index = manifest.decode(archive.read("index.json", limits.MAX_MANIFEST), "index.json")
        entries = manifest.objects(index, "manifests")
        if not entries:
            raise ImageError("its index.json lists no image")
        notes: list[dict[str, Any]] = [
            e["annotations"] if isinstance(e.get("annotations"), dict) else {} for e in entries
        ]
        labels = [[str(note[key]) for key in _NAMES if key in note] for note in notes]
        top = manifest.encode({"schemaVersion": 2, "manifests": self._pick(entries, labels)})
        plan = self._intake.begin(manifest.resolve(top, self._platform, read))
        for layer in plan.layers:
            if not self._intake.has(layer):
                name = f"blobs/sha256/{hex_of(layer.digest)}"
                path, blob = self._save(archive.chunks(name), self._intake.limit)
                if blob != (layer.digest, layer.size):
                    raise ImageError(f"{name} does not match its digest", "layer_corrupt")
                self._intake.adopt(path, layer.digest)
        return plan

    def _docker(self, archive: Archive, images: list[dict[str, Any]]) -> ImagePlan:
        tags = [image.get("RepoTags") for image in images]
        labels = [list(map(str, each)) if isinstance(each, list) else [] for each in tags]
        image = self._pick(images, labels)[0]
        names = image.get("Layers") or []
        if not isinstance(names, list):
            raise ImageError("the Layers in its manifest.json are not a list")
        config = archive.read(str(image.get("Config")), limits.MAX_CONFIG)
        # Checks the config before gigabytes are copied for it.
        manifest.plan(b"", config, [Blob("", 0)] * len(names), self._platform)
        blobs = [self._layer(archive.chunks(str(name))) for name in names]
        composed = oci_manifest(self._intake.layout, config, blobs)
        return self._intake.begin(manifest.plan(composed, config, blobs, self._platform))
