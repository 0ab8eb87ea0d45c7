"""The user's own paths in a sandbox: the workspace, ro, rw, home, volumes and aliases."""

from __future__ import annotations

import os
import pwd
import stat
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pinfold.rootfs.git import config as git_config
from pinfold.rootfs.git import user
from pinfold.rootfs.git.repositories import Repositories
from pinfold.rootfs.host_root import is_system
from pinfold.rootfs.mount import (
    Anchor,
    Bind,
    Empty,
    File,
    Mount,
    ReadOnly,
    Subtree,
    Symlink,
    Writable,
    covering,
    follow_links,
    in_order,
    outermost,
    rebase,
    within,
)
from pinfold.rootfs.scaffold import open_source
from pinfold.rootfs.undo import placeholders_in_use
from pinfold.spec.errors import InvalidError, printable, raise_if_exhausted
from pinfold.spec.sandbox import Spec

if TYPE_CHECKING:
    from pinfold.spec.volumes import Volume

WORKSPACE = "/workspace"
_GIT_CONFIGS = ("config", "config.worktree")
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_NO_PROJECT = ("/bin", "/boot", "/etc", "/home", "/lib", "/opt", "/run", "/sbin", "/usr", "/var")


def real_workspace(given: str) -> str:
    real = _existing("workspace", given, folder=True)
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


def _existing(what: str, path: str, folder: bool = False) -> str:
    try:
        real = os.path.realpath(path, strict=True)
        mode = os.stat(real).st_mode
    except OSError as error:
        raise InvalidError(f"{what} {printable(path)}: {error.strerror}", "bad_mount") from None
    if folder and not stat.S_ISDIR(mode):
        raise InvalidError(f"{what} {printable(path)} is not a directory", "bad_mount")
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        raise InvalidError(f"{what} {printable(path)} is a device", "bad_mount")
    _check_place(what, real)
    return real


def _check_place(what: str, path: str) -> None:
    if any(within(path, top) for top in _KERNEL_FOLDERS) and not path.startswith("/dev/shm/"):
        message = f"{what} {printable(path)}: a sandbox has its own /proc, /sys and /dev"
        raise InvalidError(message, "bad_mount")


class Shares:
    """The mounts for what `spec` shares, with the guards that those folders need.

    The workspace is `source` on the host, if anywhere, and is mounted by `workspace`. What is made
    in `scratch` is given to `owner`, if the sandbox's user is not the caller.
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
        self._spec, self._source, self._workspace = spec, source, workspace
        self.mounts = [workspace]
        self.undo: dict[str, Any] = {"absent": [], "placeholders": [], "links": []}
        self.notices: list[str] = []
        self.guarded: dict[str, Any] = {}  # For `guards`.
        self.git_dirs: list[str] = []
        self._git_settings: list[git_config.Entry] = []
        self._pins: list[Writable] = []
        self._is_private: Callable[[str], object] = lambda _: False
        self._began = time.time_ns()
        self.protected: list[str] = []
        self.home = None
        if spec.workspace and not spec.image:
            self.mounts += follow_links(os.path.abspath(spec.workspace))[1]
        given = [*spec.rw, *([os.path.abspath(spec.home)] if spec.home else [])]
        given += [each.source for each in spec.volumes if each.mode == "rw" and not each.is_named]
        self._reals = {path: os.path.realpath(path) for path in given}
        self._writable = [*self._reals.values(), *([source] if source else [])]
        for path in spec.ro:
            self._share(ReadOnly, "ro", path)
        for path in spec.rw:
            self._share(Writable, "rw", path)
        if spec.home:
            self.home = self._share(Writable, "home", os.path.abspath(spec.home), folder=True)
            self._share_in_home(self.home, state)
        # A read-only volume is one more view of its source, and does not protect it.
        self._read_only = [m.source for m in self.mounts if isinstance(m, ReadOnly)]
        if spec.volumes:
            self._mount_volumes(state, scratch)
        self._pin_read_only()
        self._guard_repositories(state, f"{scratch}/git", owner)
        self._note_guarded()
        self._hide(state)
        shared = in_order(self.mounts)
        for path, target in spec.alias.items():
            self._alias(path, target, shared)
        hidden = self._cover_hidden(f"{scratch}/blank") if spec.hide else []
        if spec.hold_config and source and not spec.review:
            from pinfold.rootfs import held

            self.undo["held"] = held.begin(state, source, f"{scratch}/held", hidden)

    def _in_workspace(self, path: str) -> bool:
        return self._source is not None and within(path, self._source)

    def _inside(self, path: str) -> str:
        """What the sandbox calls a real host path."""
        if self._source is not None and within(path, self._source):
            return rebase(path, self._source, self._workspace.dest)
        return path

    def _links_to(self, what: str, path: str, real: str, may_be_planted: bool) -> list[Symlink]:
        reached, links = follow_links(path)
        if not real == reached == self._reals.get(path, real):  # Or a link could go unseen.
            message = f"{what} {printable(path)} was replaced while the sandbox was starting"
            raise InvalidError(message, "bad_mount")
        planted = any(within(link.dest, top) for link in links for top in self._writable)
        if planted and not may_be_planted:
            raise InvalidError(
                f"{what} {printable(path)} leads through a link in a writable directory, which a "
                f"sandbox could have made. If you mean {printable(real)}, give that path.",
                "bad_mount",
            )
        return links

    def _share(self, kind: type[Bind], what: str, path: str, folder: bool = False) -> str:
        real = _existing(what, path, folder)
        if real == "/":
            raise InvalidError(f'{what} cannot be /; filesystem="host" shows all of the host')
        links = self._links_to(what, path, real, may_be_planted=self._in_workspace(real))
        dest = path if self._spec.image and not self._in_workspace(real) else self._inside(real)
        if kind is Writable and any(
            isinstance(m, ReadOnly) and m.source == real for m in self.mounts
        ):
            raise InvalidError(f"{printable(real)} is given as both read-only and writable")
        if kind is ReadOnly or not self._in_workspace(real):
            self.mounts += [kind(real, dest), *([] if self._spec.image else links)]
        elif isinstance(covering(in_order(self.mounts), dest), ReadOnly):
            if isinstance(self._workspace, Subtree):
                raise InvalidError(
                    f"{what} {printable(path)} is in a read-only part of the workspace, "
                    "where review cannot hold changes back"
                )
            self.mounts.append(kind(real, dest))
        return dest

    def _share_in_home(self, home: str, state: str) -> None:
        own, kept = os.path.expanduser("~"), os.path.realpath(self._spec.home or "")
        if self._in_workspace(kept) and self._spec.review:
            return
        for path in sorted((*self._spec.ro, *self._spec.rw)):
            real, rest = os.path.realpath(path), rebase(path, own, "")
            if not within(path, own) or not rest or within(own, kept) or within(real, kept):
                continue
            if self._in_workspace(real) or within(kept, real):
                continue
            from pinfold.rootfs.home import mount_point

            under = covering(in_order(self.mounts), dest := f"{home}/{rest}")
            if under and within(under.dest, home) and under.dest != home:
                found = "empty"  # It is within another of these.
            else:
                found = mount_point(kept, rest, os.path.isdir(real))
            if found == "taken":
                self.notices.append(
                    f"{printable(path)} is only at that path, since home has its own "
                    f"{printable(rest)}"
                )
                continue
            if found == "made" or f"{kept}/{rest}" in placeholders_in_use(f"{state}/run"):
                self.undo["placeholders"].append(f"{kept}/{rest}")
            self.mounts.append((ReadOnly if path in self._spec.ro else Writable)(real, dest))

    def _cover_hidden(self, blanks: str) -> list[str]:
        """Gives their real paths."""
        from pinfold.rootfs import hiding

        hiding.make_blanks(blanks)
        reviewed = self._source if self._spec.review else None
        hidden = {}
        for real in outermost([*filter(None, map(self._check_hidden, self._spec.hide))]):
            above = real
            while (above := os.path.dirname(above)) != "/":  # Or a later sandbox would not find it.
                if os.path.isdir(above) and not (reviewed and self._in_workspace(above)):
                    self.mounts += [Anchor(above, view) for view in self._new_views(above)]
            views = hiding.views(real, self.mounts, reviewed)
            if exists := hiding.identity(real):
                self.mounts[:] = [
                    m for m in self.mounts if not any(within(m.dest, v) for v in views)
                ]
                blank = f"{blanks}/{'directory' if os.path.isdir(real) else 'file'}"
                self.mounts += [ReadOnly(blank, view) for view in views]
            if self._in_workspace(real):
                self.protected.append(rebase(real, self._source or "", ""))
                hidden[real] = exists, views
        self.guarded = (self.guarded or self._guarded([])) | {"hidden": hidden, "blanks": blanks}
        return [*hidden]

    def _check_hidden(self, path: str) -> str:
        real, links = follow_links(path)
        links = [link for link in links if self._in_workspace(link.dest)]
        if self._source:  # A fork has none, and its copy was made without these.
            inside = self._in_workspace(os.path.dirname(real))
            if not (inside or links) or real == self._source:
                raise InvalidError(f"hide {printable(path)} is not in the workspace", "bad_mount")
            if any(within(real, top) or within(top, real) for top in self.git_dirs):
                raise InvalidError(f"hide {printable(path)} overlaps a git directory", "bad_mount")
        elif is_system(real) or within(real, "/etc"):
            raise InvalidError(f"hide {printable(path)} is not in a workspace", "bad_mount")
        self.protected += [rebase(link.dest, self._source or "", "") for link in links]
        self.undo["links"] += [(each.dest, each.target) for each in links if not self._spec.review]
        return real

    def _mount_volumes(self, state: str, scratch: str) -> None:
        from pinfold.rootfs import volumes

        checked = [(each, self._check_volume(each)) for each in self._spec.volumes]
        for volume, real in sorted(checked, key=lambda pair: pair[0].target.split("/")):
            if volume.is_named:
                real = volumes.Volumes(state).claim(volumes.DEFAULT_TENANT, volume.source, scratch)
            else:
                above = real
                while not os.path.lexists(above):
                    above = os.path.dirname(above)
                if above != real:
                    volumes.beneath(above, rebase(real, above, ""), volume.mode == "rw", None)
                if _existing("volume", real) != real:
                    raise InvalidError(f"volume {printable(real)} was replaced", "bad_mount")
            under = covering(in_order(self.mounts), volume.target)
            if isinstance(under, Writable) and os.path.isdir(real):
                point = rebase(volume.target, under.dest, under.source)
                if not os.path.lexists(point) or point in placeholders_in_use(f"{state}/run"):
                    self.undo["placeholders"].append(point)
            self.mounts.append((Writable if volume.mode == "rw" else ReadOnly)(real, volume.target))
        # The same guards again, or a volume would be a way around them.
        for path in self._read_only:
            self.mounts += [ReadOnly(path, view) for view in self._new_views(path)]

    def _check_volume(self, volume: Volume) -> str:
        """The real path of a bind mount's source, which may not exist yet."""
        real = "" if volume.is_named else os.path.realpath(volume.source)
        again = (real, volume.mode, type(self._workspace)) == (self._source, "rw", Writable)
        if self._source and volume.target == self._workspace.dest and not again:
            message = f"no volume can be mounted at {printable(volume.target)}, which"
            raise InvalidError(f"{message} is the workspace", "volume_invalid")
        if volume.is_named:
            return real
        if real == "/":
            raise InvalidError('a volume cannot be /; filesystem="host" shows all of the host')
        _check_place("volume", real)
        self._links_to("volume", volume.source, real, may_be_planted=False)
        if volume.mode == "rw" and real in self._read_only:
            raise InvalidError(f"{printable(real)} is given as both read-only and writable")
        overlaps = self._in_workspace(real) or within(self._source or "/", real)
        if volume.mode == "rw" and self._spec.review and overlaps:
            message = f"volume {printable(real)} would let changes get around the review"
            raise InvalidError(f"{message}. Make it read-only, or use alias.", "volume_invalid")
        return real

    def _pin_read_only(self) -> None:
        """Or a folder above a read-only path could be renamed, and another put in its place."""
        for path in self._read_only:
            if self._in_workspace(path):
                self.protected.append(rebase(path, self._source or "", "") or ".")
            while (path := os.path.dirname(path)) != "/":
                if not (isinstance(self._workspace, Subtree) and self._in_workspace(path)):
                    pins = [Writable(path, view) for view in self._new_views(path)]
                    self._pins += pins
                    self.mounts += pins

    def _new_views(self, path: str) -> list[str]:
        views = self._views(path, in_order(self.mounts))
        return [view for view in views if all(m.dest != view for m in self.mounts)]

    def _views(self, path: str, ordered: list[Mount]) -> list[str]:
        """Where a host path is writable inside, given these mounts."""
        views = [
            rebase(path, mount.source, mount.dest)
            for mount in ordered
            if isinstance(mount, Writable) and within(path, mount.source)
        ]
        if self._spec.review and self._in_workspace(path):
            views.append(self._inside(path))
        targets = [each.target for each in self._spec.volumes]

        def shows(mount: Mount | None, view: str) -> bool:
            if isinstance(mount, Writable) and mount.dest in targets:
                return rebase(view, mount.dest, mount.source) == path  # Or a volume hides it.
            return mount is not None and not isinstance(mount, ReadOnly)

        return [view for view in dict.fromkeys(views) if shows(covering(ordered, view), view)]

    def _guard_repositories(self, state: str, folder: str, owner: tuple[int, int] | None) -> None:
        writable = [p for p in self._writable if os.path.isdir(p) and not self._in_workspace(p)]
        if self._source and os.path.isdir(self._source):
            self._git_settings = git_config.read(self._source)
            writable = list(dict.fromkeys([self._source, *writable]))
        found = Repositories(writable, self._git_settings, f"{folder}/bench")
        self.notices += found.notices
        self.git_dirs = list(found.git_dirs)
        held_back = isinstance(self._workspace, Subtree)
        for path in found.outside:
            # A commit there would get past the review, or be shared by every fork.
            self._reach(ReadOnly if held_back else Writable, path)
        for path in found.borrowed:
            self._reach(ReadOnly, path)
        guarded = found.frozen + found.absent + found.placeholders
        guarded += [link.dest for link in found.links]
        self.protected += [
            rebase(p, self._source or "", "") for p in guarded if self._in_workspace(p)
        ]
        shared = in_order(self.mounts)
        own = self._make_private(found, folder, owner, writable + found.outside)
        self._note_undo(found, state)
        for kind, paths in ((Anchor, found.anchored), (Writable, found.pinned)):
            for path in sorted(paths):
                if not (held_back and self._in_workspace(path)):
                    views = self._views(path, shared)
                    self.mounts += [kind(path, view) for view in views]
        self.mounts += own
        # An overlay keeps these from the host, and a review takes only what is harmless in them.
        configs = {f"{git_dir}/{name}" for git_dir in found.git_dirs for name in _GIT_CONFIGS}
        for path in outermost(found.frozen):
            if not (held_back and self._in_workspace(path) and path in configs):
                self.mounts += [ReadOnly(path, view) for view in self._views(path, shared)]
        for path in found.placeholders:
            self.mounts += [Empty(view) for view in self._views(path, shared)]
        config = found.rooted.get(self._source or "") if self._spec.image and held_back else None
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
            held_back = isinstance(self._workspace, Subtree) and self._in_workspace(path)
            return [] if held_back else self._views(path, shared)

        private = PrivateDirectories(found, folder, owner, views, shared)
        private.make(
            {self._source: WORKSPACE} if self._spec.image and self._source else {}, writable
        )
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
        return user.mounts(self._git_settings, self._writable, layers, mirrored)

    def _note_guarded(self) -> None:
        """A mount goes when the host replaces the file or folder that it is on."""
        tops = [m.source for m in self.mounts if isinstance(m, Writable)]
        views = {(each.mode, each.target) for each in self._spec.volumes}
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
            "writable": self._writable,
        }

    def _reach(self, kind: type[Bind], path: str) -> None:
        """Show a git folder wherever an absolute or a relative pointer would look for it."""
        self.mounts += [kind(path, place) for place in self._places([path], path)]
        if not self._spec.image and self._source:
            self.mounts += follow_links(f"{self._source}/.git")[1]

    def _places(self, outside: list[str], path: str) -> list[str]:
        if not self._source or not any(within(path, folder) for folder in outside):
            return []
        moved = os.path.join(self._workspace.dest, os.path.relpath(path, self._source))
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
            self.undo["placeholders"] += placeholders_in_use(f"{state}/run") & {*empty}

    def _hide(self, state: str) -> None:
        """Cover the state directory, where a sandbox could rewrite execd or what is trusted."""
        for mount in list(self.mounts):
            reviewed = self._source if mount is self._workspace and self._spec.review else None
            source = mount.source if isinstance(mount, Bind) else reviewed
            if source and within(state, source):
                self.mounts.append(Empty(rebase(state, source, mount.dest)))
                above = os.path.dirname(state)
                while isinstance(mount, Writable) and within(above, source) and above != source:
                    self.mounts.append(Writable(above, rebase(above, source, mount.dest)))
                    above = os.path.dirname(above)
        if self._source and within(state, self._source):
            self.protected.append(rebase(state, self._source, ""))

    def _alias(self, path: str, target: str, shared: list[Mount]) -> None:
        _check_place("alias", path)
        if any(
            within(m.dest, path) or within(path, m.dest)
            for m in shared
            if not isinstance(m, Symlink)
        ):
            raise InvalidError(f"alias {printable(path)} overlaps a shared directory", "bad_mount")
        if self._source is None:
            place = os.path.normpath(os.path.join(self._workspace.dest, target))
        else:
            place = self._inside(_existing("alias target", os.path.join(self._source, target)))
        under = covering(shared, place)
        if not isinstance(under, Subtree | Bind):
            raise InvalidError(
                f"alias {printable(path)}: its target {printable(target)} is outside the workspace "
                "and has no mapping. Give that path as rw or ro too.",
                "unmapped_path",
            )
        self.mounts.append(part := under.at(path))
        if isinstance(part, Subtree):
            part.path = rebase(place, under.dest, part.path)
        else:
            part.source = rebase(place, under.dest, part.source)
        # The same guards again, or the alias would be a way around them.
        for mount in shared:
            if mount.dest != place and within(mount.dest, place) and not isinstance(mount, Symlink):
                self.mounts.append(mount.at(rebase(mount.dest, place, path)))


def _is_empty(folder: str) -> bool:
    try:
        return not os.listdir(folder)
    except OSError as error:
        raise_if_exhausted(error)
        return False
