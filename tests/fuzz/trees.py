"""Diffs and layers, which are written to a real folder beside a canary."""

import difflib
import hashlib
import io
import json
import os
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold.execd.patch import apply_patch
from pinfold.execd.patch.model import split_lines
from pinfold.execd.root import Root, is_staged
from pinfold.images import manifest, reference
from pinfold.images.streams import Decompressed
from pinfold.images.tar import Reader
from pinfold.images.unpack import unpack_layers
from pinfold.protocol import Refusal
from pinfold.spec.errors import ImageError, InvalidError
from pinfold.trees.remove import remove_tree
from tests.images import rig
from tests.trees.rig import build, picture

_TREE = {"f": b"1\n2\n3\n", "d/g": b"a\r\nb", "e": b"", "l": "f", "m": "d", "out": "../beside"}
_LIMIT = 1 << 20


@contextmanager
def _beside_a_canary(entries):
    """Gives a folder that may change, while nothing around it does."""
    top = Path(tempfile.mkdtemp())
    try:
        build(top, {"beside/canary": b"canary\n", "lower": None})
        build(top / "lower", entries)
        before = picture(top, exact=True)
        yield top
        remove_tree(str(top / "ours"))
        assert picture(top, exact=True) == before, "something outside has changed"
    finally:
        remove_tree(str(top))


def _patch(folder, diff):
    root = Root(str(folder))
    try:
        return apply_patch(root, diff)
    finally:
        os.close(root.fd)


def diffs(data):
    """A diff is refused and changes nothing, or is applied and reports what it changed."""
    with _beside_a_canary({}) as top:
        before = picture(work := build(top / "ours", _TREE))
        try:
            changes = _patch(work, data)
        except Refusal as refusal:
            assert picture(work) == before, "a refused diff has changed something"
            assert refusal.code != "read_only", refusal
            return
        after = picture(work)
        assert changes and after != before, changes
        assert not any(is_staged(os.path.basename(name)) for name in after)


diffs.seeds = lambda: [
    b"--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n 1\n-2\n+two\n 3\n",
    b"```diff\n--- l\t1970-01-01 00:00:00 +0000\n+++ l\n@@ x @@\n-3\n+4\n```\n",
    b"--- /dev/null\n+++ b/out/new\n@@ -0,0 +1 @@\n+x\n",
    b"--- a/d/g\n+++ /dev/null\n@@ -1,2 +0,0 @@\n-a\n-b\n\\ No newline at end of file\n",
    b'diff --git a/f "b/n\\303/x"\nold mode 100644\nnew mode 100755\n'
    b"rename from f\nrename to n/x\n",
    b"diff --git a/m/g b/h\ncopy from m/g\ncopy to h\n"
    b"diff --git a/e b/e\ndeleted file mode 100644\n",
    b"diff --git a/k b/k\nnew file mode 120000\n--- /dev/null\n+++ b/k\n@@ -0,0 +1 @@\n+../beside\n"
    b"--- /dev/null\n+++ b/k/x\n@@ -0,0 +1 @@\n+x\n",
    b"diff --git a/e b/e\nindex 0..1 100644\nGIT binary patch\nliteral 1\nIcmZPo000310RR91\n\n"
    b"literal 0\nHcmV?d00001\n\n",
    b"*** Begin Patch\n*** Delete File: d/g\n*** Add File: d\n+x\n*** Update File: f\n"
    b"*** Move to: n/z\n@@\n-3\n+x\n*** End of File\n*** End Patch\n",
]


def diffs_of_texts(data):
    """Of any two texts, difflib's diff takes the first to the second."""
    old, _, new = data[1:].partition(b"\xff")
    # A file's BOM and its kind of line ending are kept on purpose, where the diff is silent.
    if old == new or b"\r" in data or b"\xef\xbb\xbf" in data:
        return
    rows = difflib.diff_bytes(
        difflib.unified_diff, *map(split_lines, (old, new)), b"a/f", b"b/f", n=data[0] % 4
    )
    unended = b"\n\\ No newline at end of file\n"
    diff = b"".join(row if row.endswith(b"\n") else row + unended for row in rows)
    with tempfile.TemporaryDirectory() as work:
        Path(work, "f").write_bytes(old)
        _patch(work, diff)
        assert Path(work, "f").read_bytes() == new, diff


diffs_of_texts.seeds = lambda: [
    b"\0a\nb\nc\n\xffa\nx\nc",
    b"\3-- a\n\n@@ b\n```\n\xff++ a\n\n\\ c\n- \n",
]


def _unpack(top, blobs):
    (top / "ours").mkdir()
    jobs = []
    for number, blob in enumerate(blobs):
        (path := top / f"ours/blob{number}").write_bytes(blob)
        diff_id = rig.digest(blob)
        with suppress(ImageError):
            diff_id = Decompressed(io.BytesIO(blob), _LIMIT).finish()
        source = {
            "name": "",
            "path": str(path),
            "diff_id": diff_id,
            "objects": None,
            "mode": "none",
        }
        jobs.append([source, str(top / f"ours/tree{number}")])
    try:
        unpack_layers([str(top / "lower")], jobs, 1, _LIMIT)
    except ImageError as error:
        assert str(error).isprintable() and "Read-only" not in str(error), error


def layers(data):
    """Any bytes are unpacked or refused. Checksums are put right, to get past them."""
    blob = bytearray(data)
    for at in range(0, len(blob) - 511, 512):
        if blob[at + 257 : at + 262] == b"ustar":
            blob[at + 148 : at + 156] = b" " * 8
            blob[at + 148 : at + 156] = b"%06o\0 " % sum(blob[at : at + 512])
    with _beside_a_canary(_TREE) as top:
        _unpack(top, [bytes(blob)])


def _layer_seeds():
    sparse = {"GNU.sparse.map": "0,1,9,1", "GNU.sparse.size": "10"}
    sparser = {"GNU.sparse.major": "1", "GNU.sparse.realsize": "99", "GNU.sparse.name": "s"}
    for entries in (
        [rig.folder("d", xattrs={"user.a": "b"}), rig.file("m/x", b"data")],
        [rig.symlink("s", "../../beside"), rig.file("s/canary"), rig.hardlink("h", "f")],
        [rig.file("d/.wh..wh..opq"), rig.file(".wh.f"), rig.entry("p", tarfile.FIFOTYPE, 0o600)],
        [rig.file("s", b"ab", pax_headers=sparse)],
        [rig.file("s", b"1\n5\n1\n".ljust(512, b"\0") + b"x", pax_headers=sparser)],
    ):
        yield rig.tar(*entries).rstrip(b"\0") + bytes(512)
    yield (gnu := rig.tar(rig.file("n" * 120, b"x", uid=2**30), format=tarfile.GNU_FORMAT))[:2560]
    yield from (compress(gnu) for compress in rig.COMPRESS.values())


layers.seeds = _layer_seeds
_NAMES = [
    "f",
    "d",
    "g",
    "l",
    "m",
    "out",
    "x",
    "..",
    ".",
    ".wh.d",
    ".wh.f",
    ".wh.m",
    ".wh..wh..opq",
    "beside",
    "canary",
    "lower",
]
_KINDS = b"0011222556333"


def layer_stacks(data):
    """Sound archives of entries that overlap, link and delete. Each five bytes are one entry."""

    def path(pair, top):
        names = [_NAMES[n] for byte in pair[1:] for n in divmod(byte, 16)][: 1 + pair[0] % 3]
        return ["", "", "/", f"{top}/"][pair[0] // 3 % 4] + "/".join(names)

    with _beside_a_canary(_TREE) as top:
        stack = [[]]
        for at in range(0, min(len(data), 200) - 4, 5):
            how, *row = data[at : at + 5]
            if how >= 224:
                stack.append([])
            kind = bytes([_KINDS[how % len(_KINDS)]])
            name, link = path([*row[:2], row[0]], top), path([*row[2:], row[2]], top)
            body = b"content" * (kind == b"0")
            stack[-1].append(rig.entry(name, kind, how * 37 & 0o7777, body, linkname=link))
        blobs = [rig.tar(*entries) for entries in stack]
        for blob, entries in zip(blobs, stack, strict=True):
            read = [(e.name.rstrip(b"/"), e.link, e.mode) for e in Reader(io.BytesIO(blob))]
            assert read == [(i.name.encode(), i.linkname.encode(), i.mode) for i, _ in entries]
        _unpack(top, blobs)


layer_stacks.seeds = lambda: [hashlib.sha256(bytes([n])).digest() for n in range(20)]


def manifests(data):
    """A registry's documents are taken or refused, and an image's name reads back as itself."""
    top, _, config = data.partition(b"\n")
    top = top.replace(b"CONFIG", rig.digest(config).encode())
    with suppress(ImageError):
        plan = manifest.resolve(top, "linux/amd64", lambda *_: config)
        assert all(
            reference.DIGEST.fullmatch(d) for a in plan.layers for d in (a.digest, a.diff_id)
        )
    with suppress(InvalidError):
        name = reference.parse(data.decode("utf-8", "surrogateescape"))
        try:
            assert reference.parse(str(name)).full == name.full
        except InvalidError as error:
            raise AssertionError(name.full) from error


def _manifest_seeds():
    image = rig.Made([], run={"Env": ["A=b"], "User": "1"}, architecture="amd64")
    yield image.manifest.replace(image.id.encode(), b"CONFIG") + b"\n" + image.blobs[image.id]
    entry = {"digest": "CONFIG", "size": 1, "platform": {"os": "linux", "architecture": "amd64"}}
    yield json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode() + b"\n" + image.manifest
    yield from (b"a.test:5000/b/c:d", b"docker.io/library/b", b"Build/x@" + image.id.encode())


manifests.seeds = _manifest_seeds
