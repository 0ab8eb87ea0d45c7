"""A record of each entry's status, which later tells that it is unchanged without reading it.

No one can set a ctime, so an equal stamp means an unchanged file, with one exception: the clock
that stamps files moves in ticks, and a second write in the tick of the first leaves no trace. So
an entry of the current tick is recorded with its content, or the tick is waited out.

A write through a shared memory map to a page that is already dirty leaves no trace either.
"""

from __future__ import annotations

import errno
import marshal
import os
import stat
import time

from pinfold.spec.errors import FileError
from pinfold.trees.failures import GONE, Explaining, failure
from pinfold.trees.tree import DiskTree, join, split

# Mode, inode, size, mtime, ctime; then uid and gid, which depend on the reader's namespace.
Stamp = tuple[int, int, int, int, int, int, int]

_FORMAT = 1
_CLOCK_REALTIME_COARSE = 5
_SECOND = 1_000_000_000
_MAX_WITNESSES = 32
_MAX_WITNESS_BYTES = 4096


def stamp(i: os.stat_result) -> Stamp:
    return i.st_mode, i.st_ino, i.st_size, i.st_mtime_ns, i.st_ctime_ns, i.st_uid, i.st_gid


def time_to_settle(ctime: int) -> int:
    """Nanoseconds until a write is sure to give another ctime than this."""
    grain = 2 * _SECOND if ctime % _SECOND == 0 else 1  # Some filesystems keep only seconds.
    wait = ctime + grain - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
    return wait if 0 < wait < grain + _SECOND // 20 else 0  # The far future is as safe as the past.


def settle(ctime: int) -> None:
    while wait := time_to_settle(ctime):
        time.sleep(max(wait / _SECOND, 0.0005))


def id_view() -> bytes:
    """Equal in two processes that see the same owners on files."""
    with open("/proc/self/uid_map", "rb", buffering=0) as file:
        return file.read()


class Index:
    def __init__(self, options: tuple[bool | tuple[int, ...] | None, ...] = ()) -> None:
        self.folders: dict[str, dict[str, Stamp]] = {}
        self.witnesses: dict[str, bytes] = {}
        self.view = id_view()
        # The rest is only in the index of a capture.
        self.options = options
        self.top: Stamp | None = None
        self.opaque: set[str] = set()

    @classmethod
    def load(cls, path: str) -> Index:
        """Read an index. It is the host's own file, which no sandbox can reach."""
        index = cls()
        try:
            with open(path, "rb") as file:
                version, *fields = marshal.loads(file.read())
            if version != _FORMAT:
                raise ValueError
            index.folders, index.witnesses, index.view, index.options = fields[:4]
            index.top, index.opaque = fields[4:] or (None, set())
        except OSError as error:
            raise failure(error, "read the index", str(path)) from None
        except (EOFError, ValueError, TypeError):
            raise FileError(f"the index {path} is damaged or of another version") from None
        return index

    def save(self, path: str, durable: bool = False) -> None:
        staged = f"{path}.{os.urandom(6).hex()}"
        fields = (_FORMAT, self.folders, self.witnesses, self.view, self.options)
        of_capture = (self.top, self.opaque) if self.top else ()
        try:
            with open(staged, "xb") as file:
                file.write(marshal.dumps(fields + of_capture))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.rename(staged, path)
        except BaseException:
            if os.path.exists(staged):
                os.unlink(staged)
            raise

    def get(self, path: str) -> Stamp | None:
        folder, name = split(path)
        return self.folders.get(folder, {}).get(name)

    def unchanged(self, tree: DiskTree, path: str, now: Stamp) -> bool:
        """Whether an entry is as recorded. For a folder, that is its mode."""
        then = self.get(path)
        if then is None or stat.S_ISDIR(now[0]):
            return then is not None and then[0] == now[0]
        if then[:5] != now[:5]:
            return False
        return path not in self.witnesses or self.witnesses[path] == _witness(tree, path, now[0])


def _witness(tree: DiskTree, path: str, mode: int) -> bytes | None:
    try:
        if stat.S_ISLNK(mode):
            return os.fsencode(tree.readlink(path))
        with tree.open_file(path) as fd:
            return os.read(fd, _MAX_WITNESS_BYTES + 1)
    except OSError:
        return None


def scan(tree: DiskTree, baseline: Index | None = None) -> dict[str, dict[str, Stamp]]:
    """Stamp everything.

    A new baseline leaves out folders that are closed to us or too deep, so that nothing can stop
    a sandbox from starting. Against a `baseline`, only those that it left out may be.
    """
    folders: dict[str, dict[str, Stamp]] = {}
    pending = [""]
    while pending:
        folder = pending.pop()
        try:
            with tree.folder(folder) as fd:
                entries = tree.entries(fd, folder)
        except OSError as error:
            excused = not baseline or (baseline.get(folder) and folder not in baseline.folders)
            unreadable = error.errno in (errno.EACCES, errno.ENAMETOOLONG)
            if folder and (error.errno in GONE or (unreadable and excused)):
                continue
            raise
        folders[folder] = {name: stamp(info) for name, info in entries.items()}
        pending += [join(folder, n) for n, info in entries.items() if stat.S_ISDIR(info.st_mode)]
    return folders


def write_index(live: str, index_path: str, durable: bool = False) -> None:
    """Record a live tree. Any change made after this returns will show against the index."""
    with Explaining("index", str(live)):
        with DiskTree(live, overlay=False) as tree:
            index = Index()
            index.folders = scan(tree)
            _secure_recent(tree, index)
        index.save(index_path, durable)


def extend_index(live: str, index_path: str, paths: list[str]) -> list[str]:
    """Record `paths` of a live tree anew, and give every path that the index then has.

    An index that is missing, or that a power cut has damaged, starts empty.
    """
    try:
        index = Index.load(index_path)
    except FileError:
        index = Index()
    fresh = Index()
    with Explaining("index", str(live)):
        with DiskTree(live, overlay=False) as tree:
            for path in paths:
                index.witnesses.pop(path, None)
                while path and (path in paths or not index.get(path)):
                    folder, name = split(path)
                    with tree.folder(folder) as fd:
                        fresh.folders.setdefault(folder, {})[name] = stamp(
                            os.lstat(name, dir_fd=fd)
                        )
                    path = folder
            _secure_recent(tree, fresh)
        for folder, stamps in fresh.folders.items():
            index.folders.setdefault(folder, {}).update(stamps)
        index.witnesses |= fresh.witnesses
        index.save(index_path)
    return [join(folder, name) for folder, stamps in index.folders.items() for name in stamps]


def _secure_recent(tree: DiskTree, index: Index) -> None:
    horizon = time.time_ns() - 3 * _SECOND
    for folder, stamps in index.folders.items():
        for name, (mode, _, size, _, ctime, _, _) in stamps.items():
            if ctime < horizon or not size or stat.S_ISDIR(mode) or not time_to_settle(ctime):
                continue
            # A sandbox's scaffolding is always this fresh. Reading it saves a tick at each start.
            cheap = size <= _MAX_WITNESS_BYTES and len(index.witnesses) < _MAX_WITNESSES
            content = _witness(tree, join(folder, name), mode) if cheap and mode & 0o400 else None
            if content is None:
                settle(ctime)
            else:
                index.witnesses[join(folder, name)] = content
