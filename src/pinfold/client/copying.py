"""Files and folders between this machine and a sandbox, as `cp -r` would copy them.

What a sandbox lists is not trusted: nothing is written through a link, or outside the target.
"""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from pinfold.client.blocking import Sandbox
from pinfold.spec.errors import FileError, printable
from pinfold.spec.values import FileInfo

_CHUNK = 1 << 20


class Copier:
    """`progress` is told of each piece's size. Devices, sockets and FIFOs are `skipped`."""

    def __init__(self, box: Sandbox, progress: Callable[[int], object]) -> None:
        self._box, self._files, self._progress = box, box.rootfs, progress
        self.files = self.bytes = 0
        self.skipped: list[str] = []

    def _counted(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self.bytes += len(piece)
            self._progress(len(piece))
            yield piece
        self.files += 1

    def upload(self, source: str, target: str) -> None:
        """Into `target` if that is a folder, and otherwise as it. `FOLDER/.` is what it holds."""
        target = posixpath.join(self._box.workspace, target)
        info, name = os.stat(source), os.path.basename(source.rstrip("/" + os.sep))
        into = target.endswith("/") or self._files.exists(target + "/.")
        if into and name not in (".", ".."):
            target = posixpath.join(target, name)
        left = [(Path(source), target, info)]
        while left:
            here, there, info = left.pop()
            mode = None if os.name == "nt" else info.st_mode & 0o777
            if stat.S_ISDIR(info.st_mode):
                self._files.mkdir(there, mode=mode and mode | 0o700)
                left += [(p, posixpath.join(there, p.name), p.lstat()) for p in here.iterdir()]
            elif stat.S_ISREG(info.st_mode):
                with here.open("rb") as file:
                    pieces = iter(lambda: file.read(_CHUNK), b"")
                    self._files.write(there, self._counted(pieces), mode=mode)
            elif stat.S_ISLNK(info.st_mode):
                linked = self._box.run(["ln", "-sfn", "--", os.readlink(here), there])
                if not linked.ok:
                    raise FileError(printable(f"{there}: {linked.stderr.strip()}"))
            else:
                self.skipped.append(str(here))

    def download(self, source: str, target: str) -> None:
        source = posixpath.join(self._box.workspace, source)
        info, name = self._files.stat(source), posixpath.basename(source.rstrip("/"))
        place = Path(os.path.realpath(target))
        if target.endswith(("/", os.sep)):
            place.mkdir(parents=True, exist_ok=True)
        if place.is_dir() and name not in ("", ".", ".."):
            place /= name
        left, links = [(source, place, info)], []
        while left:
            there, here, info = left.pop()
            if info.kind == "other":
                self.skipped.append(there)
                continue
            if here.is_symlink():
                here.unlink()
            if info.is_dir:
                here.mkdir(info.mode & 0o777 | 0o700, exist_ok=True)
                entries = self._files.list(there)
                left += [(f"{there}/{e.name}", here / _plain(e.name), e) for e in entries]
            elif info.kind == "file":
                self._fetch(there, here, info)
            else:
                links.append((here, info.target or ""))
        # Last, so that two names which this disk takes for one cannot lead a write astray.
        for here, destination in links:
            if here.is_file() or here.is_symlink():
                here.unlink()
            here.symlink_to(destination)

    def _fetch(self, there: str, here: Path, info: FileInfo) -> None:
        if here.exists() and not here.is_file():  # Such as /dev/null, which must stay what it is.
            with here.open("wb") as file:
                return file.writelines(self._counted(self._files.stream(there)))
        staged = here.with_name(f".pinfold-{os.urandom(8).hex()}")
        try:
            with open(staged, "xb", opener=lambda p, f: os.open(p, f, info.mode & 0o777)) as file:
                file.writelines(self._counted(self._files.stream(there)))
            staged.replace(here)
        except OSError as error:
            raise FileError(printable(f"{here}: {error.strerror}")) from None
        finally:
            staged.unlink(missing_ok=True)
        return None


def _plain(name: str) -> str:
    if os.name == "nt" and (set(name) & set("\\:") or not name.strip(". ")):
        raise FileError(f"'{printable(name)}' cannot be a file's name on Windows")
    return name
