"""The files that an item brings.

They are written as a folder's name or as a table of paths. A recording always stores the table, so
that it stands alone and an item's fingerprint covers their content.
"""

from __future__ import annotations

import base64
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pinfold.evals.formats.text import fault, quoted, read_file

MAX_FILES = 20_000
MAX_BYTES = 256 << 20


class File(NamedTuple):
    data: bytes
    executable: bool = False


def is_beneath(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies in it, once links are followed."""
    path, folder = os.path.realpath(path), os.path.realpath(folder)
    return os.path.commonpath([path, folder]) == folder


def is_relative(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."}.intersection(path.split("/"))


def walk(folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything but folders, by its relative path. No link is followed."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            entries = sorted(os.scandir(os.path.join(folder, prefix)), key=lambda entry: entry.name)
        except OSError as error:
            raise fault(os.path.join(folder, prefix), f"cannot read it: {error.strerror}") from None
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                pending.append(f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry


def read_folder(folder: str) -> dict[str, File]:
    files: dict[str, File] = {}
    size = 0
    for path, entry in walk(folder):
        if "__pycache__" in path.split("/") or entry.name == ".DS_Store":
            continue  # They come and go, and would change the fingerprint.
        if not entry.is_file(follow_symlinks=False):
            raise fault(entry.path, "links and special files cannot be copied into a sandbox")
        files[path] = File(read_file(entry.path, MAX_BYTES), bool(entry.stat().st_mode & 0o100))
        size += len(files[path].data)
        if len(files) > MAX_FILES or size > MAX_BYTES:
            raise fault(folder, f"it is over {MAX_FILES:,} files or 256 MiB; put it in an image")
    return files


def inline(value: Any, base: str, where: str) -> dict[str, Any] | None:
    """The table for a field that holds either form. A folder must lie beneath `base`."""
    if not value:
        return None
    if isinstance(value, str):
        folder = os.path.join(base, value)
        if not os.path.isdir(folder) or is_beneath(base, folder) or not is_beneath(folder, base):
            raise fault(where, f"{quoted(value)} is not a directory beneath that of the questions")
        files = read_folder(folder)
    else:
        files = unpack(value, where)
    return {path: _stored(files[path]) for path in sorted(files)}


def _stored(file: File) -> str | dict[str, Any]:
    try:
        if not file.executable:
            return file.data.decode()
    except UnicodeDecodeError:
        pass
    return {"base64": base64.b64encode(file.data).decode(), "executable": file.executable}


def unpack(table: Mapping[str, Any] | None, where: str) -> dict[str, File]:
    files = {}
    for path, value in (table or {}).items():
        if not is_relative(path):
            raise fault(where, f"the path {quoted(path)} must be relative, with no . or .. in it")
        try:
            if isinstance(value, str):
                files[path] = File(value.encode())
            elif set(value) <= {"base64", "executable"}:
                data = base64.b64decode(value["base64"], validate=True)
                files[path] = File(data, value.get("executable") is True)
            else:
                raise ValueError
        except (TypeError, KeyError, ValueError):
            why = f'{quoted(path)} must be text, or {{"base64": ..., "executable": ...}}'
            raise fault(where, why) from None
    return files
