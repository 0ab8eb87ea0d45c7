"""A bundle's checksums. The bytes that are hashed are the ones that get parsed."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping

from pinfold.evals.formats.payload import walk
from pinfold.evals.formats.text import fault, quoted, read_file, to_json, write_file
from pinfold.spec.errors import FileError, printable

CHECKSUMS = "checksums.json"
INTEGRITY = "eval_integrity"
MAX_FILES = 200_000
MAX_BYTES = 4 << 30
_HEAD = {"format": "plumbline-checksums", "format_version": 1, "algorithm": "sha256"}


def _broken(folder: str, why: str) -> FileError:
    return FileError(f"{printable(folder)} fails its integrity check: {why}", INTEGRITY)


def read_bundle(folder: str) -> dict[str, bytes]:
    if not os.path.isdir(folder):
        raise fault(folder, "there is no such bundle directory; `pinfold eval record` makes one")
    files: dict[str, bytes] = {}
    size = 0
    for path, entry in walk(folder):
        if not entry.is_file(follow_symlinks=False):
            raise _broken(folder, f"{quoted(path)} is a link or a special file")
        if "\n" in path:  # It could pass for two lines of the list that is hashed.
            raise _broken(folder, f"the name {quoted(path)} has a line break")
        files[path] = read_file(entry.path)
        size += len(files[path])
        if len(files) > MAX_FILES or size > MAX_BYTES:
            raise fault(folder, f"a bundle may have {MAX_FILES:,} files and 4 GiB")
    return files


def _hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    names = sorted(path for path in files if path != CHECKSUMS)
    return {path: hashlib.sha256(files[path]).hexdigest() for path in names}


def _whole(hashes: Mapping[str, str]) -> str:
    lines = "".join(f"{path}={hashes[path]}\n" for path in sorted(hashes))
    return hashlib.sha256(lines.encode("utf-8", "surrogateescape")).hexdigest()


def seal(folder: str, files: Mapping[str, bytes]) -> str:
    """Write the checksums of `files`, which are the folder's, and give the bundle's hash."""
    hashes = _hashes(files)
    record = {**_HEAD, "files": hashes, "bundle_sha256": _whole(hashes)}
    write_file(os.path.join(folder, CHECKSUMS), to_json(record, 2))
    return _whole(hashes)


def verify(folder: str, files: Mapping[str, bytes]) -> str:
    if CHECKSUMS not in files:
        raise _broken(folder, f"it has no {CHECKSUMS}; if it is new, run `pinfold eval seal`")
    try:
        record = json.loads(files[CHECKSUMS])
        sealed, whole = dict(record["files"]), record["bundle_sha256"]
        known = all(record[key] == value for key, value in _HEAD.items())
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _broken(folder, f"{CHECKSUMS} is damaged") from None
    if not known:
        raise _broken(folder, f"{CHECKSUMS} is not version 1 of plumbline-checksums, with sha256")
    hashes = _hashes(files)
    problems = [f"{quoted(path)} is missing" for path in sealed if path not in hashes]
    for path, found in hashes.items():
        if path not in sealed:
            problems.append(f"{quoted(path)} was added")
        elif found != sealed[path]:
            unix = hashlib.sha256(files[path].replace(b"\r\n", b"\n")).hexdigest()
            hint = " to CRLF line ends (mark it -text in .gitattributes)" * (unix == sealed[path])
            problems.append(f"{quoted(path)} was changed{hint}")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise _broken(folder, "; ".join(problems[:5]) + more)
    if _whole(hashes) != whole:
        raise _broken(folder, "bundle_sha256 does not match the list of files")
    return _whole(hashes)
