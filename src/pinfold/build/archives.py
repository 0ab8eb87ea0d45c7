"""The names that the images in an archive have for themselves."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from pinfold.images import limits, reference
from pinfold.images.archives import Archive, index_tar
from pinfold.images.layout import explained
from pinfold.images.streams import Decompressed, chunks_of, compression_of
from pinfold.keeper import scratch
from pinfold.spec.errors import InvalidError

_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


@contextmanager
def named_images(
    source: str | BinaryIO, select: str | None, limit: int = 0
) -> Iterator[tuple[str, list[str]]]:
    """A path at which the archive can be read any number of times, and the names to take."""
    with scratch.temporary() as folder:
        with explained("read the archive", folder):
            archive = _seekable(source, f"{folder}/archive.tar", limit)
            names = [select] if select else _names(archive)
        yield archive.path, names


def _seekable(source: str | BinaryIO, spare: str, limit: int) -> Archive:
    limit = limit or limits.layer_bytes() * limits.MAX_LAYERS
    if isinstance(source, str) and os.path.isdir(source):
        return Archive(source)
    if not (isinstance(source, str) and os.path.isfile(source) and not compression_of(source)):
        with ExitStack() as files:
            file = files.enter_context(open(source, "rb")) if isinstance(source, str) else source
            files.enter_context(open(spare, "wb")).writelines(chunks_of(Decompressed(file, limit)))
        source = spare
    with open(source, "rb") as file:
        return Archive(source, index_tar(Decompressed(file, limit)))


def _names(archive: Archive) -> list[str]:
    labels: list[str] = []
    # The importer says what is wrong with a malformed one, once it is given a name.
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if archive.has("oci-layout"):
            for entry in json.loads(archive.read("index.json", limits.MAX_MANIFEST))["manifests"]:
                notes = (str(entry.get("annotations", {}).get(key, "")) for key in _NAMES)
                labels += [note for note in notes if ":" in note][:1]  # Any other is a bare tag.
        elif archive.has("manifest.json"):
            for entry in json.loads(archive.read("manifest.json", limits.MAX_MANIFEST)):
                labels += map(str, entry.get("RepoTags") or ())
    names = []
    for label in dict.fromkeys(labels):
        with suppress(InvalidError):
            names.append(str(reference.parse_tag(label)))
    return names
