"""Writing an image out as an OCI layout, with the manifest.json that `docker load` looks for."""

from __future__ import annotations

import hashlib
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from pinfold.images import manifest
from pinfold.images.contents import Contents
from pinfold.images.intake import Intake
from pinfold.images.layout import StoreLayout, explained, hex_of, unlink
from pinfold.images.reference import Reference
from pinfold.images.streams import chunks_of
from pinfold.images.sweep import damaged_blob, oci_manifest, stored_plan
from pinfold.images.tar import BLOCK
from pinfold.spec.errors import InvalidError, printable


class _File(NamedTuple):
    name: str
    size: int
    chunks: Iterable[bytes]


def export_image(
    intake: Intake, image_id: str, name: Reference | None, target: str | BinaryIO, folder: bool
) -> None:
    """The caller keeps the image from removal. A failure leaves nothing at a target path."""
    files = _files(intake, image_id, None if name and name.digest else name)
    if not isinstance(target, str | os.PathLike):
        if folder:
            raise InvalidError("a layout directory cannot be written to a stream")
        with explained("write the export", "the output"):
            _write_tar(files, target)
        return
    path = os.path.realpath(target)
    with explained(f"write {target}", os.fspath(target)):
        if folder:
            _write_folder(files, path)
        elif os.path.isdir(path):
            raise InvalidError(f"{printable(path)} is a directory; name a file, or pass --folder")
        elif os.path.exists(target) and not os.path.isfile(target):  # A pipe or a device.
            with open(target, "wb") as file:
                _write_tar(files, file)
        else:
            _replace(files, path)


def _blob_name(digest: str) -> str:
    return f"blobs/sha256/{hex_of(digest)}"


def _files(intake: Intake, image_id: str, name: Reference | None) -> list[_File]:
    top, config, stored = stored_plan(layout := intake.layout, image_id)
    layers, paths = Contents(intake).as_blobs(stored)
    # Readers of OCI layouts know only OCI's media types.
    if layers != stored or not manifest.is_oci(top):
        top = oci_manifest(layout, config, layers, paths)
    digest = manifest.digest_of(top)
    notes = {"org.opencontainers.image.ref.name": name.version if name else "latest"}
    if name:
        notes["io.containerd.image.name"] = name.full
    entry = {
        "mediaType": manifest.MANIFEST,
        "digest": digest,
        "size": len(top),
        "annotations": notes,
    }
    index = {"schemaVersion": 2, "mediaType": manifest.INDEX, "manifests": [entry]}
    docker = {
        "Config": _blob_name(image_id),
        "RepoTags": [str(name)] if name else [],
        "Layers": [_blob_name(layer.digest) for layer in layers],
    }
    documents = {
        "oci-layout": manifest.encode({"imageLayoutVersion": "1.0.0"}),
        "index.json": manifest.encode(index),
        "manifest.json": manifest.encode([docker]),
        _blob_name(digest): top,
        _blob_name(image_id): config,
    }
    files = [_File(path, len(data), [data]) for path, data in documents.items()]
    for blob, path in paths.items():
        files.append(_File(_blob_name(blob), os.path.getsize(path), _verified(layout, blob, path)))
    return files


def _verified(layout: StoreLayout, digest: str, path: str) -> Iterator[bytes]:
    seen = hashlib.sha256()
    with open(path, "rb") as file:
        for chunk in chunks_of(file):
            seen.update(chunk)
            yield chunk
    if seen.hexdigest() != hex_of(digest):
        unlink(layout.blob(digest))  # So that the next pull fetches it again.
        raise damaged_blob(digest)


def _write_tar(files: list[_File], output: BinaryIO) -> None:
    for folder in ("blobs", "blobs/sha256"):
        info = tarfile.TarInfo(folder)
        info.type, info.mode = tarfile.DIRTYPE, 0o755
        output.write(info.tobuf())
    for file in files:
        info = tarfile.TarInfo(file.name)
        info.size = file.size
        output.write(info.tobuf())
        for chunk in file.chunks:
            output.write(chunk)
        output.write(bytes(-file.size % BLOCK))
    output.write(bytes(2 * BLOCK))
    output.flush()


def _beside(path: str) -> str:
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        raise InvalidError(f"there is no directory {printable(parent)} to export into")
    return os.path.join(parent, f".pinfold-export-{os.urandom(6).hex()}")


def _replace(files: list[_File], path: str) -> None:
    temporary = _beside(path)
    try:
        with open(temporary, "xb") as output:
            _write_tar(files, output)
        os.rename(temporary, path)
    finally:
        unlink(temporary)


def _write_folder(files: list[_File], path: str) -> None:
    existed = os.path.exists(path)
    if existed and (not os.path.isdir(path) or os.listdir(path)):
        raise InvalidError(f"{printable(path)} is in the way; name a new or empty directory")
    os.makedirs(f"{path}/blobs/sha256")
    try:
        # Backwards, so that it is marked as a layout only when it is whole.
        for file in reversed(files):
            with open(f"{path}/{file.name}", "xb") as output:
                output.writelines(file.chunks)
    except BaseException:
        shutil.rmtree(f"{path}/blobs", ignore_errors=True)
        for file in files:
            unlink(f"{path}/{file.name}")
        if not existed:
            os.rmdir(path)
        raise
