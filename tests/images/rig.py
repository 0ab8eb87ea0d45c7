"""Hand-made images, and ways to look at what the store made of them."""

import gzip
import hashlib
import io
import json
import os
import tarfile
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import pytest
import zstandard

from pinfold.host.keeper_client import owner
from pinfold.images.manifest import host_architecture
from pinfold.images.store import ImageStore
from pinfold.spec.errors import PinfoldError
from tests.images import inside

Row = namedtuple("Row", "mode uid gid mtime content xattrs")
MTIME = 1_600_000_000
OCI = "application/vnd.oci.image"
COMPRESS = {
    "+gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "+zstd": zstandard.compress,
    "": lambda data: data,
}


def entry(name, kind, mode, data=b"", xattrs=None, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.size, info.mtime = kind, mode, len(data), MTIME
    info.pax_headers = {f"SCHILY.xattr.{k}": v for k, v in (xattrs or {}).items()}
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def file(name, data=b"", mode=0o644, **fields):
    return entry(name, tarfile.REGTYPE, mode, data, **fields)


def folder(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, 0o777, linkname=target, **fields)


def hardlink(name, target):
    return entry(name, tarfile.LNKTYPE, 0o644, linkname=target)


def tar(*entries, format=tarfile.PAX_FORMAT):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=format) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return output.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Made:
    """An OCI image of plain tars, or of lists of entries."""

    def __init__(self, *layers, run=None, compression="+gzip", packed=None, **config):
        plain = [layer if isinstance(layer, bytes) else tar(*layer) for layer in layers]
        self.blobs = {}
        self.layers = [
            self.add(blob, f"{OCI}.layer.v1.tar{compression}")
            for blob in packed or map(COMPRESS[compression], plain)
        ]
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in plain]}
        base = {"os": "linux", "architecture": host_architecture(), "config": run or {}}
        config = self.add({**base, "rootfs": rootfs, **config}, f"{OCI}.config.v1+json")
        self.id = config["digest"]
        self.document = {"schemaVersion": 2, "config": config, "layers": self.layers}
        self.seal(f"{OCI}.manifest.v1+json")

    def add(self, data, kind):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.blobs[digest(data)] = data
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def seal(self, kind=f"{OCI}.manifest.v1+json"):
        self.descriptor = self.add({**self.document, "mediaType": kind}, kind)
        self.manifest = self.blobs[self.descriptor["digest"]]
        return self

    def index(self, *platforms):
        """Become an index of (image, "os/architecture[/variant]") pairs."""
        entries = []
        for image, text in platforms:
            self.blobs |= image.blobs
            platform = dict(zip(("os", "architecture", "variant"), text.split("/"), strict=False))
            entries.append({**image.descriptor, "platform": platform})
        self.document = {"schemaVersion": 2, "manifests": entries}
        return self.seal(f"{OCI}.index.v1+json")

    def layout(self, path, tag="latest"):
        """Write an OCI layout, or add to one."""
        (path / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        for name, data in self.blobs.items():
            (path / "blobs/sha256" / name[7:]).write_bytes(data)
        index = path / "index.json"
        entries = json.loads(index.read_text())["manifests"] if index.exists() else []
        entries += [{**self.descriptor, "annotations": {"org.opencontainers.image.ref.name": tag}}]
        index.write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        return path


class Bench(ImageStore):
    """A store in a test's folder."""

    def __init__(self, path):
        self.path = path
        self.root = path / "store"
        super().__init__(str(self.root), owner)

    def scratch(self):
        return self.path / os.urandom(4).hex()

    def put(self, *layers, name="test", **options):
        return self.import_image(str(Made(*layers, **options).layout(self.scratch())), name)

    def within(self, ref, job, *args, scratch=None):
        with self.acquire(ref, pull=False) as lease:
            return owner(job, lease.layers, str(scratch or self.scratch()), *args)

    def view(self, ref="test"):
        """What a real overlay mount of the image shows."""
        return rows(self.within(ref, inside.view))

    def contents(self, ref="test"):
        return {path: row.content for path, row in self.view(ref).items() if path != "."}

    def stored(self):
        """Everything that the store holds, complete or not."""
        kinds = ["blobs", "partial", "images", "names", "work", "trash", "trees/*", "ready/*"]
        kinds += ["objects/*", "recipes", "pulled"]
        return {str(p.relative_to(self.root)) for k in kinds for p in self.root.glob(f"{k}/*")}

    def trees(self):
        return list(Path(self.root).glob("trees/*/*"))


def rows(listing):
    return {path: Row(*row) for path, row in listing.items()}


@contextmanager
def fails(code, *phrases):
    with pytest.raises(PinfoldError) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for phrase in phrases:
        assert phrase in str(caught.value)
