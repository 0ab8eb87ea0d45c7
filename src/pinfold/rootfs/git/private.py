"""The private directories that a sandbox gets in place of the host's git directories."""

from __future__ import annotations

import os

from pinfold.host.ids import find_program
from pinfold.rootfs.git import rules
from pinfold.rootfs.git.mirror import LOCKED, PRIVATE, Mirror
from pinfold.rootfs.mount import Mount, ReadOnly, Writable, rebase, within
from pinfold.spec.errors import HostError, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold.rootfs.git.repositories import Repositories
    from pinfold.rootfs.git.rules import Setup


class PrivateDirectories:
    """Makes them under `folder`, for `owner` if that is not the caller.

    `views` gives the places inside where a host path would be writable, and `shared` are the mounts
    that make it so.
    """

    def __init__(
        self,
        found: Repositories,
        folder: str,
        owner: tuple[int, int] | None,
        views: Callable[[str], list[str]],
        shared: list[Mount],
    ) -> None:
        self._found, self._folder, self._owner, self._views = found, folder, owner, views
        self._read_only = [m.source for m in shared if isinstance(m, ReadOnly)]
        self._places = [(m.dest, m.source) for m in shared if isinstance(m, Writable)]
        self.mounts: list[Mount] = []
        self.mirrors: list[tuple[str, str]] = []  # Each one's folder, and the host's directory.
        self.parked: list[tuple[str, str]] = []
        closed = [path for path in found.frozen if os.path.isdir(path)]
        self._bound = {
            git_dir: _data_folders(git_dir)
            for git_dir in found.git_dirs
            if views(git_dir) and not any(within(git_dir, top) for top in closed)
        }

    def holder(self, path: str) -> str | None:
        """The git directory in whose stand-in `path` is private, if there is one."""
        top = path
        while top not in self._bound:
            if (top := os.path.dirname(top)) == "/":
                return None
        name = rebase(path, top, "")
        is_data = name.partition("/")[0] in self._bound[top]
        return top if not is_data or rules.is_under(name, self._caches(top)) else None

    def _caches(self, git_dir: str) -> tuple[str, ...]:
        """Alternates are named in `objects/info`. All else in it can be made again."""
        path = f"{git_dir}/objects/info"
        return ("objects/info",) if os.path.realpath(path) == path and os.path.isdir(path) else ()

    def make(self, moved: dict[str, str], writable: list[str]) -> None:
        """`moved` gives the path inside of each checkout that has another there."""
        found = self._found
        guarded = [*found.frozen, *found.absent, *found.placeholders, *self._read_only]
        held: dict[str | None, list[str]] = {}
        for path in guarded + [link.dest for link in found.links]:
            held.setdefault(self.holder(path), []).append(path)
        nested: dict[str | None, list[str]] = {}
        for git_dir in self._bound:
            nested.setdefault(self.holder(os.path.dirname(git_dir)), []).append(git_dir)
        for git_dir in self._bound:
            try:
                self._make(git_dir, held.get(git_dir, []), nested.get(git_dir, []), moved, writable)
            except OSError as error:
                message = f"cannot share the git directory {printable(git_dir)}: {error.strerror}"
                raise HostError(message, "bad_mount") from None
        for path in found.vacant:
            if views := self._views(path):
                self.parked.append((private := self._new(f"parked{len(self.parked)}"), path))
                self.mounts += [Writable(private, view) for view in views]

    def _new(self, name: str) -> str:
        os.makedirs(path := f"{self._folder}/{name}", 0o755)
        if self._owner:
            os.chown(path, *self._owner)
        return path

    def _make(
        self,
        git_dir: str,
        guarded: list[str],
        nested: list[str],
        moved: dict[str, str],
        writable: list[str],
    ) -> None:
        found = self._found
        checkout, common = found.git_dirs[git_dir]
        private = self._new(f"{len(self.mirrors)}/{PRIVATE}")
        frozen = [p for p in guarded if p in found.frozen and os.path.isdir(p)]
        empty = [p for p in guarded if p in found.placeholders]
        points = [rebase(path, git_dir, "") for path in (*frozen, *empty, *nested)]
        points += self._bound[git_dir]
        # git inside would not find this worktree where it is said to be, and would prune it.
        lock = git_dir != common and any(within(checkout or "", top) for top in moved)
        names = [rebase(path, git_dir, "") for path in guarded]
        asked = [rebase(path, git_dir, "") for path in guarded if path in self._read_only]
        rooted = moved.get(checkout or "") if checkout in found.rooted else None
        setup: Setup = {
            "host": git_dir,
            "common": common,
            "checkout": checkout or git_dir,
            "inode": os.stat(git_dir).st_ino,
            "bound": points + ["locked"] * lock,
            "sealed": [name for name in names if name not in rules.CONFIGS] + asked,
            "gitlinks": found.gitlinks.get(git_dir, []),
            "writable": writable,
            "views": sorted(self._places),
            "has_git": bool(find_program("git")),
            "own": ["core.worktree"] if rooted else [],
        }
        with Mirror(os.path.dirname(private), setup) as mirror:
            mirror.seed(f"\n[core]\n\tworktree = {rooted}\n".encode() if rooted else b"")
            for name in points:
                mirror.inside.make_folder(name)
            if lock:
                mirror.inside.write("locked", LOCKED, None)
            sources = {git_dir: private}
            sources |= {f"{git_dir}/{name}": f"{git_dir}/{name}" for name in self._bound[git_dir]}
            for name in self._caches(git_dir):
                sources[f"{git_dir}/{name}"] = cache = self._new(f"{len(self.mirrors)}/info")
                if alternates := mirror.host.read(f"{name}/alternates"):
                    with open(f"{cache}/alternates", "xb") as file:
                        file.write(alternates)
                        os.fchmod(file.fileno(), 0o644)
        self.mirrors.append((os.path.dirname(private), git_dir))
        for path, source in sources.items():
            self.mounts += [Writable(source, view) for view in self._views(path)]


def _data_folders(git_dir: str) -> list[str]:
    with os.scandir(git_dir) as scan:
        names = [entry.name for entry in scan if entry.is_dir(follow_symlinks=False)]
    return [name for name in names if rules.fold(name) not in rules.MIRRORED]
