"""The user's own paths in a sandbox, in the order that keeps their guards in force.

`home`, `volume_mounts`, `aliases` and `hiding` are each imported only for its own setting.
"""

from __future__ import annotations

import os
import pwd
import time
from collections.abc import Callable, Sequence
from typing import Any

from pinfold.rootfs.bind_mounts import BindMounts, existing
from pinfold.rootfs.git import config as git_config
from pinfold.rootfs.git import user
from pinfold.rootfs.git.repositories import Repositories
from pinfold.rootfs.mount import (
    Anchor,
    Bind,
    Empty,
    File,
    Mount,
    ReadOnly,
    Subtree,
    Writable,
    follow_links,
    in_order,
    outermost,
    rebase,
    within,
)
from pinfold.rootfs.scaffold import open_source
from pinfold.spec.errors import InvalidError, printable, raise_if_exhausted
from pinfold.spec.sandbox import Spec

WORKSPACE = "/workspace"
_GIT_CONFIGS = ("config", "config.worktree")
_NO_PROJECT = ("/bin", "/boot", "/etc", "/home", "/lib", "/opt", "/run", "/sbin", "/usr", "/var")


def real_workspace(given: str) -> str:
    real = existing("workspace", given, folder=True)
    if real == "/":
        raise InvalidError("/ cannot be the workspace", "unsafe_workspace")
    home = os.path.realpath(os.path.expanduser("~"))
    if not given.startswith("/") and (what := _why_no_project(real, home)):
        raise InvalidError(
            f"{printable(real)} {what}, and the sandbox could change all of it. Go to a project's "
            "directory, or, if you mean it, give the workspace by its absolute path.",
            "unsafe_workspace",
        )
    return real


def _why_no_project(folder: str, home: str) -> str | None:
    if within(home, folder):
        return "holds your home directory"
    if folder in _NO_PROJECT:
        return "is a system directory"
    try:  # Under sudo, HOME is root's.
        owners = pwd.getpwuid(os.stat(folder).st_uid).pw_dir
    except KeyError:
        return None
    return "is a home directory" if os.path.normpath(owners) == folder else None


class Shares(BindMounts):
    """The mounts for what `spec` shares, with the guards that those folders need.

    What is made in `scratch` is given to `owner`, if the sandbox's user is not the caller.
    """

    def __init__(
        self,
        spec: Spec,
        source: str | None,
        workspace: Mount,
        state: str,
        scratch: str,
        owner: tuple[int, int] | None,
    ) -> None:
        self._began = time.time_ns()
        super().__init__(spec, source, workspace)
        self.guarded: dict[str, Any] = {}  # For `guards`.
        self.git_dirs: list[str] = []
        self._git_settings: list[git_config.Entry] = []
        self._pins: list[Writable] = []
        self._is_private: Callable[[str], object] = lambda _: False
        self.home = None
        if spec.home:
            from pinfold.rootfs.home import share_in_home

            self.home = self.share(Writable, "home", os.path.abspath(spec.home), folder=True)
            share_in_home(self, self.home, state)
        # A read-only volume is one more view of its source, and does not protect it.
        self.read_only = [m.source for m in self.mounts if isinstance(m, ReadOnly)]
        if spec.volumes:
            from pinfold.rootfs import volume_mounts

            volume_mounts.add_mounts(self, state, scratch)
        self._pin_read_only()
        self._guard_repositories(state, f"{scratch}/git", owner)
        self._note_guarded()
        self._hide(state)
        self._finish(state, scratch)

    def _finish(self, state: str, scratch: str) -> None:
        """An alias repeats the guards, and what is hidden is so in every view."""
        spec, source, hidden = self.spec, self.source, {}
        if spec.alias:
            from pinfold.rootfs import aliases

            aliases.add_mounts(self)
        if spec.hide:
            from pinfold.rootfs import hiding

            hidden = hiding.add_mounts(self, self.git_dirs, blanks := f"{scratch}/blank")
            self.guarded = self.guarded or self._guarded([])
            self.guarded |= {"hidden": hidden, "blanks": blanks}
        if spec.hold_config and source and not spec.review:
            from pinfold.rootfs import held

            self.undo["held"] = held.begin(state, source, f"{scratch}/held", [*hidden])

    def _pin_read_only(self) -> None:
        """Or a folder above a read-only path could be renamed, and another put in its place."""
        for path in self.read_only:
            if self.in_workspace(path):
                self.protected.append(rebase(path, self.source or "", "") or ".")
            while (path := os.path.dirname(path)) != "/":
                if not (isinstance(self.workspace, Subtree) and self.in_workspace(path)):
                    pins = [Writable(path, view) for view in self.new_views(path)]
                    self._pins += pins
                    self.mounts += pins

    def _guard_repositories(self, state: str, folder: str, owner: tuple[int, int] | None) -> None:
        writable = [p for p in self.writable if os.path.isdir(p) and not self.in_workspace(p)]
        if self.source and os.path.isdir(self.source):
            self._git_settings = git_config.read(self.source)
            writable = list(dict.fromkeys([self.source, *writable]))
        found = Repositories(writable, self._git_settings, f"{folder}/bench")
        self.notices += found.notices
        self.git_dirs = list(found.git_dirs)
        held_back = isinstance(self.workspace, Subtree)
        for path in found.outside:
            # A commit there would get past the review, or be shared by every fork.
            self._reach(ReadOnly if held_back else Writable, path)
        for path in found.borrowed:
            self._reach(ReadOnly, path)
        guarded = found.frozen + found.absent + found.placeholders
        guarded += [link.dest for link in found.links]
        self.protected += [
            rebase(p, self.source or "", "") for p in guarded if self.in_workspace(p)
        ]
        shared = in_order(self.mounts)
        own = self._make_private(found, folder, owner, writable + found.outside)
        self._note_undo(found, state)
        for kind, paths in ((Anchor, found.anchored), (Writable, found.pinned)):
            for path in sorted(paths):
                if not (held_back and self.in_workspace(path)):
                    views = self.views(path, shared)
                    self.mounts += [kind(path, view) for view in views]
        self.mounts += own
        # An overlay keeps these from the host, and a review takes only what is harmless in them.
        configs = {f"{git_dir}/{name}" for git_dir in found.git_dirs for name in _GIT_CONFIGS}
        for path in outermost(found.frozen):
            if not (held_back and self.in_workspace(path) and path in configs):
                self.mounts += [ReadOnly(path, view) for view in self.views(path, shared)]
        for path in found.placeholders:
            self.mounts += [Empty(view) for view in self.views(path, shared)]
        config = found.rooted.get(self.source or "") if self.spec.image and held_back else None
        if config and (places := self._places(found.outside, config)):
            with open(open_source(config, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                text = os.fsdecode(file.read()) + f"\n[core]\n\tworktree = {WORKSPACE}\n"
            self.mounts += [File(text, place) for place in places]

    def _is_live(self, path: str) -> bool:
        return any(isinstance(m, Writable) and within(path, m.source) for m in self.mounts)

    def _make_private(
        self, found: Repositories, folder: str, owner: tuple[int, int] | None, writable: list[str]
    ) -> list[Mount]:
        """The mounts of the private git directories. What those guard is taken out of `found`."""
        if not (writable := list(filter(self._is_live, writable))):
            return []
        known = {path: (*rest, os.stat(path).st_ino) for path, rest in found.git_dirs.items()}
        git: dict[str, Any] = {
            "folder": folder,
            "writable": writable,
            "frozen": [*found.frozen],
            "known": known,
            "hooks": found.hooks,
            "mirrors": [],
            "parked": [],
        }
        self.undo["git"] = git
        if not known:
            return []
        from pinfold.rootfs.git.private import PrivateDirectories

        shared = in_order(self.mounts)

        def views(path: str) -> list[str]:
            held_back = isinstance(self.workspace, Subtree) and self.in_workspace(path)
            return [] if held_back else self.views(path, shared)

        private = PrivateDirectories(found, folder, owner, views, shared)
        private.make({self.source: WORKSPACE} if self.spec.image and self.source else {}, writable)
        git["mirrors"], git["parked"] = private.mirrors, private.parked
        self._is_private = holder = private.holder
        # A pin there would show the host's directory again.
        pins = [pin for pin in self._pins if holder(pin.source)]
        self.mounts = [m for m in self.mounts if m not in pins]
        found.pinned = [path for path in found.pinned if not holder(path)]
        found.frozen = [path for path in found.frozen if not holder(path) or os.path.isdir(path)]
        found.absent = [path for path in found.absent if not holder(path)]
        found.links = [link for link in found.links if not holder(link.dest)]
        return private.mounts

    def git_mounts(self, layers: Sequence[str] | None = None) -> list[Mount]:
        """The user's own git settings. An image, made of `layers`, gets them with a repository."""
        if not (self.git_dirs or (self._git_settings and layers is None)):
            return []
        mirrored = bool(self.guarded.get("mirrors"))
        return user.mounts(self._git_settings, self.writable, layers, mirrored)

    def _note_guarded(self) -> None:
        """A mount goes when the host replaces the file or folder that it is on."""
        tops = [m.source for m in self.mounts if isinstance(m, Writable)]
        views = {(each.mode, each.target) for each in self.spec.volumes}
        guards = [m for m in self.mounts if isinstance(m, ReadOnly) and ("ro", m.dest) not in views]
        paths = [m.source for m in guards if not self._is_private(m.source)]
        exposed = [p for p in paths if any(within(os.path.dirname(p), top) for top in tops)]
        if exposed or self.git_dirs:
            self.guarded = self._guarded(exposed)

    def _guarded(self, exposed: list[str]) -> dict[str, Any]:
        git = self.undo.get("git") or {"folder": "", "mirrors": []}
        return {
            "mounted": {path: os.lstat(path).st_ino for path in exposed},
            "folder": git["folder"],
            "mirrors": [[f"{folder}/private", host] for folder, host in git["mirrors"]],
            "since": self._began,
            "git_dirs": self.git_dirs,
            "writable": self.writable,
        }

    def _reach(self, kind: type[Bind], path: str) -> None:
        """Show a git folder wherever an absolute or a relative pointer would look for it."""
        self.mounts += [kind(path, place) for place in self._places([path], path)]
        if not self.spec.image and self.source:
            self.mounts += follow_links(f"{self.source}/.git")[1]

    def _places(self, outside: list[str], path: str) -> list[str]:
        if not self.source or not any(within(path, folder) for folder in outside):
            return []
        moved = os.path.join(self.workspace.dest, os.path.relpath(path, self.source))
        return list(dict.fromkeys([path, os.path.normpath(moved)]))

    def _note_undo(self, found: Repositories, state: str) -> None:
        def live(path: str) -> bool:
            return self._is_live(path) and not self._is_private(path)

        self.undo["absent"] += filter(live, dict.fromkeys(found.absent))
        self.undo["links"] += [(link.dest, link.target) for link in found.links if live(link.dest)]
        self.undo["placeholders"] += filter(live, found.placeholders + found.missing)
        empty = [p for p in found.frozen if p.endswith("/hooks") and live(p) and _is_empty(p)]
        empty += [p for p in found.vacant if p not in found.missing]
        if empty:  # Another sandbox's placeholder is removed by whichever of the two ends last.
            from pinfold.rootfs.undo import placeholders_in_use

            self.undo["placeholders"] += placeholders_in_use(f"{state}/run") & {*empty}

    def _hide(self, state: str) -> None:
        """Cover the state directory, where a sandbox could rewrite execd or what is trusted."""
        for mount in list(self.mounts):
            reviewed = self.source if mount is self.workspace and self.spec.review else None
            source = mount.source if isinstance(mount, Bind) else reviewed
            if source and within(state, source):
                self.mounts.append(Empty(rebase(state, source, mount.dest)))
                above = os.path.dirname(state)
                while isinstance(mount, Writable) and within(above, source) and above != source:
                    self.mounts.append(Writable(above, rebase(above, source, mount.dest)))
                    above = os.path.dirname(above)
        if self.source and within(state, self.source):
            self.protected.append(rebase(state, self.source, ""))


def _is_empty(folder: str) -> bool:
    try:
        return not os.listdir(folder)
    except OSError as error:
        raise_if_exhausted(error)
        return False
