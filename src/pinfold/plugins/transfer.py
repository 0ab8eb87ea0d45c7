"""Copying between the host and a sandbox, which needs no tar there."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from pinfold import AsyncFiles, AsyncSandbox, FileError

MAX_TRANSFER_DEPTH = 200


async def upload(box: AsyncSandbox, source: Path, target: str) -> None:
    """As root. A directory's content is added to `target`, and links in it stay links."""
    files = box.rootfs.as_user(0)
    if not source.is_dir():
        with open(source, "rb") as file:
            await files.write(target, file, mode=stat.S_IMODE(source.stat().st_mode) & 0o777)
        return
    await files.mkdir(target)
    for child in sorted(source.iterdir()):
        if child.is_symlink():
            done = await box.run(
                ["ln", "-sfn", "--", os.readlink(child), f"{target}/{child.name}"], user=0
            )
            if not done.ok:
                raise FileError(done.stderr, "io_error")
        else:
            await upload(box, child, f"{target}/{child.name}")


async def download(box: AsyncSandbox, source: str, target: Path) -> None:
    """As root. It makes no link on the host: one to a file is copied as that file."""
    await _download(box.rootfs.as_user(0), source, target, 0)


async def _download(files: AsyncFiles, source: str, target: Path, depth: int) -> None:
    if not (info := await files.stat(source)).is_dir:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target, "wb") as file:
            async for piece in files.stream(source):
                file.write(piece)
        target.chmod(info.mode & 0o755 | 0o600)
        return
    if depth > MAX_TRANSFER_DEPTH:
        raise FileError(f"it has over {MAX_TRANSFER_DEPTH} levels of directories", "io_error")
    target.mkdir(parents=True, exist_ok=True)
    for entry in await files.list(source):
        path, kind = f"{source}/{entry.name}", entry.kind
        if "/" in entry.name or entry.name in ("", ".", ".."):
            raise FileError("the sandbox listed a name that no file can have", "io_error")
        with suppress(FileError):  # It leads nowhere.
            kind = "file" if kind == "symlink" and (await files.stat(path)).kind == "file" else kind
        if kind in ("file", "directory"):
            await _download(files, path, target / entry.name, depth + 1)
