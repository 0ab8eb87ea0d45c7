"""Copying a live tree to a new layer."""

from __future__ import annotations

import os
import stat

from pinfold.kernel.paths import Fd
from pinfold.spec.errors import FileError
from pinfold.trees.failures import GONE, UNLESS_GONE, failure
from pinfold.trees.index import Index, Stamp, settle, stamp, time_to_settle
from pinfold.trees.layer import Ids, LayerWriter
from pinfold.trees.scaffold import Scaffold, hide_scaffold
from pinfold.trees.stack import Forest
from pinfold.trees.tree import DiskTree, is_whiteout, join, open_file, read_link, split

# One wait settles a tree at rest. More would let a busy writer slow the capture down.
_WAITS = 2


def capture(
    live: str,
    layer: str,
    *,
    overlay: bool,
    previous: tuple[str, str] | None = None,
    index_path: str | None = None,
    scaffold: Scaffold = (),
    hidden: tuple[str, ...] = (),
    swap: Ids | None = None,
    owner: Ids | None = None,
    durable: bool = True,
) -> int:
    """Copy `live` to `layer`, which must be absent or empty, and give the bytes newly stored.

    `previous` is the layer and index of the last capture of `live`; what is unchanged since is
    linked from there. It only saves work, so it may have been removed. `swap` exchanges a uid and
    a gid with 0, and `owner` gives everything one owner. `hidden` paths are left out. Freeze the
    writers for a consistent copy.

    The stubs of an image's layer stay stubs, so its copy belongs beside it.
    """
    job = None
    try:
        with Forest() as forest:
            tree = forest.tree(live, overlay)
            hide_scaffold(tree, scaffold)
            tree.hidden.update(hidden)
            with LayerWriter(layer, durable, swap, owner) as writer:
                options = (overlay, swap and tuple(swap), owner and tuple(owner))
                job = _Capture(tree, writer, Index(options), _WAITS if index_path else 0)
                if scaffold and any(path.endswith("/pinfold-sandbox.crt") for path in scaffold[1]):
                    job.trusts_own_ca = True
                if previous:
                    job.build_on(forest, *previous)
                job.run()
                writer.finish()
                if index_path:
                    job.index.save(index_path)
                return writer.stored
    except OSError as error:
        raise failure(error, "capture", os.path.join(live, job.current if job else "")) from None


class _Capture:
    def __init__(self, live: DiskTree, writer: LayerWriter, index: Index, waits: int) -> None:
        self._live = live
        self._writer = writer
        self._waits = waits
        self._previous: tuple[DiskTree, Index] | None = None
        self._linked: dict[tuple[int, int, int], str] = {}
        self.index = index
        self.current = ""
        self.trusts_own_ca = False  # Programs may then have spread it, and it is left out.

    def build_on(self, forest: Forest, layer: str, index_path: str) -> None:
        try:
            tree, index = forest.tree(layer), Index.load(index_path)
        except (FileNotFoundError, FileError):
            return
        if (index.options, index.view) == (self.index.options, self.index.view):
            self._previous = tree, index

    def run(self) -> None:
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
                entries = self._live.entries(source, folder)
                opaque = bool(folder) and self._live.is_opaque(source)
                with self._writer.folder(folder, info, source, opaque) as target:
                    self._fill(folder, entries, source, target)
            pending += [(join(folder, n), i) for n, i in entries.items() if stat.S_ISDIR(i.st_mode)]
        self.current = ""

    def _earlier(self, folder: str) -> tuple[Fd | None, dict[str, Stamp]]:
        if self._previous and (stamps := self._previous[1].folders.get(folder)):
            with UNLESS_GONE:
                return self._previous[0].folder(folder), stamps
        return None, {}

    def _fill(
        self, folder: str, entries: dict[str, os.stat_result], source: int, target: int
    ) -> None:
        stamps = self.index.folders[folder] = {}
        earlier, earlier_stamps = self._earlier(folder)
        try:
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
                reused = (
                    earlier is not None
                    and earlier_stamps.get(name) == now
                    and self._writer.link(earlier, name, target, name)
                )
                if not reused and not self._copy(source, name, info, target):
                    del stamps[name]
                elif info.st_nlink > 1 and not is_whiteout(info):
                    self._linked[inode] = path
        finally:
            if earlier is not None:
                os.close(earlier)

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
        try:
            if self.trusts_own_ca:
                return self._copy_without_ca(source, name, info, target)
            self._writer.copy(source, name, info, target, tree=self._live, as_stub=True)
        except OSError as error:
            if error.errno in GONE:
                return False
            raise
        return True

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
