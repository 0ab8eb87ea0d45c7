"""Showing changes as a diff that `git apply` takes.

What git's format cannot hold gets a one-line notice, which git skips. Names are always quoted down
to printable ASCII. Content is written as it is, so escape it before it reaches a terminal.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from pinfold.trees.failures import failure
from pinfold.trees.hunks import hunks
from pinfold.trees.stack import Forest, StackEntry, lookup
from pinfold.trees.tree import join, split

MAX_FILE_BYTES = 4 << 20
MAX_FILE_LINES = 200_000
# For all files together. A line counts as 16 bytes more, since it is lines that take the time.
MAX_TOTAL_BYTES = 128 << 20

_ESCAPES = dict(zip(b'\t\n\r"\\', (b"\\t", b"\\n", b"\\r", b'\\"', b"\\\\"), strict=True))
_KINDS = {stat.S_IFDIR: b"Folder", stat.S_IFIFO: b"FIFO"}


def render_diff(
    before: list[str],
    after: list[str],
    changes: list[tuple[str, str]],
    out_path: str,
    *,
    overlay: bool = True,
) -> None:
    """Write to `out_path` the diff of `changes` between two stacks; `overlay` is as for them."""
    paths = [path for path, _ in changes]
    parents = {split(path)[0] for path in paths}
    path = str(out_path)
    try:
        with Forest() as forest, open(out_path, "wb") as out:
            new = lookup(forest.stack(after, overlay), paths)
            for tree in {node.tree for node in new.values()}:
                tree.repay()  # Or a folder that we opened up would show with our mode.
            old = lookup(forest.stack(before), paths)
            renderer = _Renderer()
            for path in paths:
                out.writelines(renderer.entry(path, old.get(path), new.get(path), path in parents))
    except OSError as error:
        raise failure(error, "show the change to", path) from None


def describe(
    before: list[str], after: list[str], changes: list[tuple[str, str]]
) -> tuple[dict[str, int], dict[str, bytes]]:
    """Each changed path's mode, or its last; and the text of every `.gitignore` above one."""
    folders = {""}
    for path, _ in changes:
        while (path := split(path)[0]) not in folders:
            folders.add(path)
    names = [join(folder, ".gitignore") for folder in folders]
    modes: dict[str, int] = {}
    rules: dict[str, bytes] = {}
    try:
        with Forest() as forest:
            removed = [path for path, kind in changes if kind == "removed"]
            for stack, paths in ((before, removed), (after, [path for path, _ in changes])):
                found = lookup(forest.stack(stack), paths + names)
                modes |= {path: found[path].info.st_mode for path in paths if path in found}
                for name in names:
                    if name in found and stat.S_ISREG(found[name].info.st_mode):
                        with open(found[name].tree.open_file(name), "rb") as file:
                            rules[name] = file.read(1 << 16)
    except OSError as error:
        raise failure(error, "read", error.filename or ".") from None
    return modes, rules


def _quote(prefix: str, path: str) -> bytes:
    raw = os.fsencode(prefix + path)
    parts = [_ESCAPES.get(c) or (b"%c" if 32 <= c < 127 else b"\\%03o") % c for c in raw]
    quoted = b"".join(parts)
    return raw if quoted == raw else b'"%s"' % quoted


def _git_mode(node: StackEntry | None) -> int:
    """0 for what git does not keep."""
    mode = node.info.st_mode if node else 0
    if stat.S_ISREG(mode):
        return 0o100755 if mode & 0o100 else 0o100644
    return stat.S_IFLNK if stat.S_ISLNK(mode) else 0


def _notice(text: bytes) -> bytes:
    # Without the empty line, git would take this for part of a header just before it.
    return b"\n" + text + b"\n"


def _mode_notices(
    path: str, old: StackEntry | None, new: StackEntry | None, implied: bool
) -> Iterator[bytes]:
    """What git has no words for: folders, FIFOs, devices and most of a mode."""
    was, now = (node.info.st_mode if node else 0 for node in (old, new))
    name = _quote("", path)
    if stat.S_IFMT(was) == stat.S_IFMT(now):
        if was != now and (was, now) != (_git_mode(old), _git_mode(new)):
            yield _notice(b"Mode of %s changes from %o to %o" % (name, was & 0o7777, now & 0o7777))
        return
    for node, mode, verb in ((old, was, b"removed"), (new, now, b"added")):
        if node and not _git_mode(node) and not (implied and node.layers):
            yield _notice(b"%s %s is %s" % (_KINDS.get(stat.S_IFMT(mode), b"Device"), name, verb))
    if now & 0o6002 and not stat.S_ISLNK(now):
        yield _notice(b"Mode of %s is %o" % (name, now & 0o7777))


class _Renderer:
    def __init__(self) -> None:
        self._budget = MAX_TOTAL_BYTES

    def entry(
        self, path: str, old: StackEntry | None, new: StackEntry | None, implied: bool
    ) -> Iterator[bytes]:
        """`implied`: there are changes inside `path`, which show that it is a folder."""
        yield from _mode_notices(path, old, new, implied)
        old, new = (node if _git_mode(node) else None for node in (old, new))
        if old and new and stat.S_IFMT(_git_mode(old)) != stat.S_IFMT(_git_mode(new)):
            yield from self._file(path, old, None)
            yield from self._file(path, None, new)
        elif old or new:
            yield from self._file(path, old, new)

    def _read(self, path: str, node: StackEntry | None) -> bytes | None:
        """None if it is too large to show."""
        if node is None:
            return b""
        if node.info.st_size > min(MAX_FILE_BYTES, self._budget):
            return None
        if stat.S_ISLNK(node.info.st_mode):
            return os.fsencode(node.tree.readlink(path))
        with node.tree.open_file(path) as fd, open(fd, "rb", closefd=False) as file:
            content = file.read(MAX_FILE_BYTES + 1)
        lines = content.count(b"\n")
        self._budget -= len(content) + 16 * min(lines, MAX_FILE_LINES)
        return content if len(content) <= MAX_FILE_BYTES and lines <= MAX_FILE_LINES else None

    def _file(self, path: str, old: StackEntry | None, new: StackEntry | None) -> Iterator[bytes]:
        a, b = _quote("a/", path), _quote("b/", path)
        names = (a if old else b"/dev/null", b if new else b"/dev/null")
        was, now = self._read(path, old), self._read(path, new)
        if was is None or now is None:
            yield _notice(b"Files %s and %s differ, and are too large to show" % names)
            return
        if was != now and (b"\0" in was or b"\0" in now):
            yield _notice(b"Binary files %s and %s differ" % names)
            return
        modes = _git_mode(old), _git_mode(new)
        if was == now and modes[0] == modes[1]:
            return
        yield b"diff --git %s %s\n" % (a, b)
        if not old or not new:
            yield b"%s file mode %o\n" % (b"new" if new else b"deleted", max(modes))
        elif modes[0] != modes[1]:
            yield b"old mode %o\nnew mode %o\n" % modes
        elif modes[0] == stat.S_IFLNK:
            yield b"index 0000000..0000000 120000\n"  # The only place to say that it is a link.
        if was != now:
            for mark, name in zip((b"---", b"+++"), names, strict=True):
                yield b"%s %s%s\n" % (mark, name, b"\t" * (b" " in name))
            yield from hunks(was, now)
