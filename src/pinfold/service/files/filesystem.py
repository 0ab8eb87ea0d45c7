"""A sandbox's whole tree, as the server's clients see it: paths mean what they do to a command."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import NamedTuple

from pinfold.client.sandbox import AsyncSandbox, handle_of
from pinfold.service.tenants.fairness import ITEM, STEP, meter, pace
from pinfold.spec.checks import check_path
from pinfold.spec.errors import FileError, InvalidError, printable, suppress_code
from pinfold.spec.values import FileInfo

MAX_ENTRIES = 500_000
MAX_EDITED = 64 << 20
_MAX_ACCOUNTS = 1 << 20
_ACCOUNT = re.compile(rb"^([^:\n]*+):[^:\n]*+:([0-9]{1,10})(?![^:\r\n])", re.MULTILINE)
_ENTRY_BYTES = 400  # What one takes in memory.
_PAGE = 500  # Entries that are decoded at a time, which is as long as other requests wait.


class Rights(NamedTuple):
    """What is None is left as it is, and so is an empty name."""

    mode: int | None
    owner: str | None
    group: str | None


class Filesystem:
    def __init__(self, box: AsyncSandbox, user: str | None = None) -> None:
        self._box, self._user = box, user
        self.files = box.rootfs if user is None else box.rootfs.as_user(user)

    def absolute(self, path: str) -> str:
        """`..` is left for the kernel, since it may follow a link."""
        setup = handle_of(self._box).about
        if check_path("path", path) == "~" or path.startswith("~/"):
            path = setup.env.get("HOME", "/") + path[1:]
        parts = posixpath.join(setup.cwd, path).split("/")
        return "/" + "/".join(part for part in parts if part not in ("", "."))

    async def working_folder(self, cwd: str) -> str:
        """As `absolute`, for a command to start in. It must exist."""
        path = self.absolute(cwd)
        try:
            await self.files.stat(path.rstrip("/") + "/.")
        except FileError as error:
            if error.code != "permission_denied":  # The command may be another user's.
                raise InvalidError(f"cwd {error}".replace("/.: ", ": "), "cwd_invalid") from None
        return path

    async def _table(self, name: str) -> bytes:
        try:
            return await self._box.rootfs.read(f"/etc/{name}", length=_MAX_ACCOUNTS)
        except FileError:
            return b""

    async def names(self, table: str) -> dict[int, str]:
        """The names in the sandbox's /etc/passwd or /etc/group, by id."""
        found: dict[int, str] = {}
        for row in _ACCOUNT.finditer(await self._table(table)):
            found.setdefault(int(row[2]), row[1].decode("utf-8", "replace"))
            await pace()
        return found

    async def knows(self, table: str, name: str) -> bool:
        return b"\n%s:" % name.encode(errors="replace") in b"\n" + await self._table(table)

    async def _entries(self, folder: str) -> list[tuple[str, FileInfo]]:
        found: list[tuple[str, FileInfo]] = []
        offset, size = 0, _PAGE
        while True:
            page = await self.files.list(folder, offset=offset, limit=size)
            if page.total > MAX_ENTRIES:
                raise _too_many(folder)
            meter.get().require(_ENTRY_BYTES * len(page))
            await pace(ITEM * len(page))
            found += [(posixpath.join(folder, entry.name), entry) for entry in page]
            # execd sorts the folder again for each page, so a huge one takes larger pages.
            offset, size = offset + size, max(_PAGE, page.total // 50)
            if offset >= page.total:
                return found

    async def walk(self, top: str, depth: int | None = None) -> AsyncIterator[tuple[str, FileInfo]]:
        """Each path below `top`, in order and after its folder. Links are not followed.

        A folder below `top` that cannot be read, or that has gone, counts as empty.
        """
        levels, count = [iter(await self._entries(top))], 0
        while levels and depth != 0:
            if (found := next(levels[-1], None)) is None:
                levels.pop()
                continue
            if (count := count + 1) > MAX_ENTRIES:
                raise _too_many(top)
            yield found
            if found[1].is_dir and len(levels) != depth and len(found[0]) < 4096:
                try:
                    levels.append(iter(await self._entries(found[0])))
                except FileError as error:
                    if error.code == "too_large":
                        raise

    async def lines(self, path: str, first: int, count: int | None) -> AsyncGenerator[bytes, None]:
        """Lines from number `first` on, as they are, but without the last one's line break."""
        skip, held = first - 1, b""
        async with aclosing(self.files.stream(path)) as pieces:
            async for piece in pieces:
                await pace(len(piece))
                if skip:
                    parts = piece.split(b"\n", skip)
                    skip -= len(parts) - 1
                    piece = b"" if skip else parts[-1]
                if count is not None:
                    parts = piece.split(b"\n", count)
                    count -= len(parts) - 1
                    piece = piece if count else piece[: len(piece) - len(parts[-1])]
                piece = held + piece
                shown = piece.removesuffix(b"\n").removesuffix(b"\r")
                held = piece[len(shown) :]
                yield shown
                if count == 0:
                    return

    async def replace(self, path: str, old: bytes, new: bytes) -> int:
        """Replace each `old` in a file, and say how many there were."""
        pieces, count, read, held = [], 0, 0, b""
        async with aclosing(self.files.stream(path)) as stream:
            async for piece in stream:
                for at in range(0, len(piece), STEP):
                    await pace(len(held) + len(step := piece[at : at + STEP]))
                    parts = (held + step).split(old)
                    # Its end may be the start of an `old` that the next step completes.
                    keep = max(0, len(parts[-1]) - len(old) + 1)
                    parts[-1], held = parts[-1][:keep], parts[-1][keep:]
                    count, read = count + len(parts) - 1, read + len(step)
                    size = read + count * (len(new) - len(old))
                    if max(read, size) > MAX_EDITED:
                        why = "text is replaced only in files of up to 64 MiB"
                        raise FileError(f"{printable(path)}: {why}", "too_large")
                    pieces.append(new.join(parts))
                    meter.get().require(len(pieces[-1]))
        if count:
            await self.files.write(path, [*pieces, held])
        meter.get().release(sum(map(len, pieces)))
        return count

    async def remove(self, paths: list[str], folders: bool) -> None:
        """Those that exist. Unless `folders` is set, a folder among them spares them all."""
        present = []
        for path in paths:
            with suppress_code("not_found", "not_a_directory"):
                if (await self.files.stat(path, follow_symlinks=False)).is_dir and not folders:
                    message = f"{printable(path)} is a directory; DELETE /directories removes those"
                    raise FileError(message, "is_a_directory")
                present.append(path)
        for path in present:
            with suppress_code("not_found"):  # It may have been inside an earlier one.
                await self.files.remove(path, recursive=folders)

    async def move(self, source: str, target: str, overwrite: bool = False) -> None:
        with suppress_code("cross_device"):
            await self.files.move(source, target, overwrite=overwrite)
            return
        # Given a folder that exists, mv would move into it.
        taken = await self.files.exists(target)
        if taken and (not overwrite or (await self.files.stat(target)).is_dir):
            raise FileError(f"{printable(target)}: File exists", "already_exists")
        await self.files.stat(source, follow_symlinks=False)
        await self.files.mkdir(posixpath.dirname(target))
        # To a volume, or out of an image's layer, a move is a copy.
        done = await self._box.run(["mv", "--", source, target], cwd="/", user=self._user)
        if not done.ok:
            raise FileError(printable(done.stderr.strip()), "cross_device")

    async def _check_owner(self, rights: Rights) -> None:
        """Refuse an unknown name before anything is made for it."""
        names = (rights.owner, "passwd", "user"), (rights.group, "group", "group")
        for name, table, what in names:
            if name and not name.isdigit() and name != "root" and not await self.knows(table, name):
                message = f"the sandbox has no {what} named '{printable(name, 80)}'"
                raise InvalidError(message, "unknown_user")

    async def make_folder(self, path: str, rights: Rights) -> None:
        """One that exists keeps its mode: asking for /tmp must not take its sticky bit away."""
        await self._check_owner(rights)
        existed = await self.files.exists(path)
        await self.files.mkdir(path)
        await self.set_rights(path, rights._replace(mode=None) if existed else rights)

    async def write(self, path: str, content: AsyncIterator[bytes], rights: Rights) -> None:
        await self._check_owner(rights)
        mode = rights.mode
        await self.files.write(path, content, mode=mode and mode & 0o777)
        await self.set_rights(path, rights if mode and mode > 0o777 else rights._replace(mode=None))

    async def create(self, path: str, content: AsyncIterator[bytes], rights: Rights) -> None:
        """As `write`, but it fails if `path` exists by the time that all has arrived."""
        draft = posixpath.join(posixpath.dirname(path), f".pinfold-upload-{os.urandom(8).hex()}")
        try:
            await self.write(draft, content, rights)
            await self.files.move(draft, path, overwrite=False)
        except FileError as error:
            with suppress(FileError):
                await self.files.remove(draft)
            raise FileError(str(error).replace(draft, path), error.code) from None

    async def set_rights(self, path: str, rights: Rights) -> None:
        if rights.owner or rights.group:  # First, as it clears the setuid bit.
            await self.files.chown(path, rights.owner or None, rights.group or None)
        if rights.mode is not None:
            await self.files.chmod(path, rights.mode)


def _too_many(top: str) -> FileError:
    message = f"{printable(top)} holds over {MAX_ENTRIES} entries; start from a directory below it"
    return FileError(message, "too_large")
