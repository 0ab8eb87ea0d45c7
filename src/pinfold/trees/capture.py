"""Copying a live tree to a new layer."""

from __future__ import annotations

import os
import stat

from pinfold.spec.errors import FileError
from pinfold.trees.delta import Delta, find_delta
from pinfold.trees.failures import GONE, UNLESS_GONE, failure
from pinfold.trees.index import Index, Stamp, settle, stamp, time_to_settle
from pinfold.trees.layer import Ids, LayerWriter
from pinfold.trees.scaffold import Scaffold, hide_scaffold
from pinfold.trees.stack import Forest
from pinfold.trees.tree import DiskTree, is_whiteout, join, open_file, read_link, split

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

# One wait settles a tree at rest. More would let a busy writer slow the capture down.
_WAITS = 2


def capture(
    live: str,
    layer: str,
    *,
    overlay: bool,
    previous: tuple[str, str] | None = None,
    beneath: Sequence[str] = (),
    as_delta: bool = False,
    index_path: str | None = None,
    scaffold: Scaffold = (),
    hidden: tuple[str, ...] = (),
    swap: Ids | None = None,
    owner: Ids | None = None,
    durable: bool = True,
) -> int | None:
    """Copy `live` to `layer`, which must be absent or empty, and give the bytes newly stored.

    `previous` is the layer and index of the last capture of `live`; what is unchanged since is
    linked from there, or from the layers `beneath` it if it was a delta. That only saves work, so
    they may have been removed. `swap` exchanges a uid and a gid with 0, and `owner` gives
    everything one owner. `hidden` paths are left out. Freeze the writers for a consistent copy.

    With `as_delta`, the layer holds only what has changed, and belongs on top of `previous`. If
    nothing has, none is made. Neither is one if no delta will do, and then the result is None.

    The stubs of an image's layer stay stubs, so its copy belongs beside it.
    """
    job = None
    try:
        with Forest() as forest:
            tree = forest.tree(live, overlay)
            hide_scaffold(tree, scaffold)
            tree.hidden.update(hidden)
            options = (overlay, swap and tuple(swap), owner and tuple(owner))
            job = _Capture(tree, Index(options), _WAITS if index_path else 0)
            if scaffold and any(path.endswith("/pinfold-sandbox.crt") for path in scaffold[1]):
                job.trusts_own_ca = True
            if previous:
                job.build_on(forest, [*beneath, previous[0]], previous[1])
            if as_delta and not (delta := job.narrow()):
                return None if delta is None else 0
            with LayerWriter(layer, durable, swap, owner) as writer:
                job.run(writer)
                writer.finish()
                if index_path:
                    job.index.save(index_path)
                return writer.stored
    except OSError as error:
        raise failure(error, "capture", os.path.join(live, job.current if job else "")) from None


class _Capture:
    def __init__(self, live: DiskTree, index: Index, waits: int) -> None:
        self._live = live
        self._waits = waits
        self._previous: tuple[list[DiskTree], Index] | None = None
        self._delta: Delta = {}
        self._linked: dict[tuple[int, int, int], str] = {}
        self.index = index
        self.current = ""
        self.trusts_own_ca = False  # Programs may then have spread it, and it is left out.

    def build_on(self, forest: Forest, layers: list[str], index_path: str) -> None:
        try:
            trees, index = [*map(forest.tree, layers)], Index.load(index_path)
        except (FileNotFoundError, FileError):
            return
        if (index.options, index.view) == (self.index.options, self.index.view):
            self._previous = trees, index

    def narrow(self) -> Delta | None:
        """From here on, copy only what has changed. The index still describes everything."""
        if not self._previous or (delta := find_delta(self._live, self._previous[1])) is None:
            return None
        self._delta, self.index, self._previous = delta, self._previous[1], None
        return delta

    def run(self, writer: LayerWriter) -> None:
        self._writer = writer
        self.index.top = stamp(self._live.info)
        pending = [("", self._live.info)]
        while pending:
            folder, info = pending.pop()
            self.current = folder
            try:
                opened = self._live.folder(folder)
            except OSError as error:
                if error.errno in GONE:
                    continue
                raise
            with opened as source:
                names = self._delta.get(folder)
                entries = self._live.entries(source, folder, names)
                opaque = bool(folder) and names is None and self._live.is_opaque(source)
                self.index.opaque |= {folder} if opaque else set()
                with writer.folder(folder, info, source, opaque) as target:
                    self._forget(folder, names or ())
                    self._fill(folder, entries, source, target)
                    for name in (names or set()) - self.index.folders[folder].keys():
                        os.mknod(name, stat.S_IFCHR, 0, dir_fd=target)
            pending += [(join(folder, n), i) for n, i in entries.items() if stat.S_ISDIR(i.st_mode)]
        self.current = ""

    def _forget(self, folder: str, names: Iterable[str]) -> None:
        """Drop from the index what a delta replaces."""
        doomed = []
        for name in names:
            self.index.folders[folder].pop(name, None)
            doomed += [] if (path := join(folder, name)) in self._delta else [path]
        while doomed:
            self.index.opaque.discard(path := doomed.pop())
            doomed += [join(path, name) for name in self.index.folders.pop(path, ())]

    def _earlier(self, folder: str, opened: list[int]) -> dict[str, tuple[int, Stamp]]:
        """For each name of the last capture, the newest layer's folder that has it."""
        trees, index = self._previous or ((), self.index)
        stamps = index.folders.get(folder, {})
        found: dict[str, tuple[int, Stamp]] = {}
        for tree in trees if stamps else ():
            with UNLESS_GONE:
                opened.append(fd := tree.folder(folder))
                found |= {n: (fd, stamps[n]) for n in os.listdir(fd) if n in stamps}
        return found

    def _fill(
        self, folder: str, entries: dict[str, os.stat_result], source: int, target: int
    ) -> None:
        stamps = self.index.folders.setdefault(folder, {})
        opened: list[int] = []
        try:
            earlier = self._earlier(folder, opened)
            for name, info in entries.items():
                now = stamps[name] = stamp(info)
                if stat.S_ISDIR(info.st_mode):
                    continue
                path = self.current = join(folder, name)
                # The ctime keeps a reused inode from passing for another name of the same file.
                inode = (info.st_dev, info.st_ino, info.st_ctime_ns)
                if not self._settled(info):
                    stamps[name] = (*now[:4], -1, *now[5:])
                twin = self._linked.get(inode)
                if twin and self._writer.link(self._writer.fd, twin, target, name):
                    continue
                stored, then = earlier.get(name, (-1, None))
                reused = then == now and self._writer.link(stored, name, target, name)
                if not reused and not self._copy(source, name, info, target):
                    del stamps[name]
                elif info.st_nlink > 1 and not is_whiteout(info):
                    self._linked[inode] = path
        finally:
            for fd in opened:
                os.close(fd)

    def _settled(self, info: os.stat_result) -> bool:
        """Whether a write after this moment would change the entry's stamp."""
        if not time_to_settle(info.st_ctime_ns):
            return True
        if not self._waits:
            return False
        self._waits -= 1
        settle(info.st_ctime_ns)
        return True

    def _copy(self, source: int, name: str, info: os.stat_result, target: int) -> bool:
        with UNLESS_GONE:
            if self.trusts_own_ca:
                return self._copy_without_ca(source, name, info, target)
            self._writer.copy(source, name, info, target, tree=self._live, as_stub=True)
            return True
        return False

    def _copy_without_ca(self, source: int, name: str, info: os.stat_result, target: int) -> bool:
        from pinfold.trees import truststores

        if truststores.holds_cas(split(self.current)[0]):
            link = read_link(source, name) if stat.S_ISLNK(info.st_mode) else ""
            if truststores.names_sandbox_ca(f"{name} {link}"):
                return False
        content = None
        if stat.S_ISREG(info.st_mode) and truststores.is_store(name):
            with open_file(source, name) as fd, open(fd, "rb", closefd=False) as file:
                store = file.read(truststores.MAX_STORE + 1)
            if len(store) <= truststores.MAX_STORE:
                content = truststores.without_sandbox_ca(store)
        self._writer.copy(source, name, info, target, content)
        return True
