"""Strips the repositories that a sandbox made of whatever could run a program on the host.

Nothing is deleted. What git would obey is renamed, and a config keeps its harmless settings.
"""

from __future__ import annotations

import os

from pinfold.host.ids import find_program
from pinfold.kernel.paths import Fd
from pinfold.rootfs.git import config, formats, rules, settings
from pinfold.rootfs.git.directory import FOLDER, Directory
from pinfold.rootfs.git.formats import Unreadable
from pinfold.rootfs.git.search import looks_like_git_folder
from pinfold.rootfs.mount import aside_name, rebase
from pinfold.spec.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_STATE_FILES = (
    "rebase-merge/git-rebase-todo",
    "rebase-merge/strategy",
    "rebase-apply/apply-opt",
    "sequencer/todo",
    "sequencer/opts",
)


class Disarmer:
    """`writable` are the host's folders that the sandbox could write. `bench` is for git."""

    def __init__(self, writable: list[str], bench: str) -> None:
        self._writable, self._config = writable, formats.Config(bench)
        self.notices: list[str] = []

    def git_folder(self, path: str, called: str, trusted: str | None = None) -> list[str]:
        """Disarm the git directory at `path`, which is or will be `called` on the host.

        It may be an overlay's changes to the repository `trusted`. Gives the config files that are
        now fit to replace that one's.
        """
        done = []
        try:
            with Directory(path) as folder:
                folder.allow_owner()
                for name in rules.CONFIGS:
                    if folder.stamp(name) and self._trim(folder, name, called, trusted):
                        done.append(name)
                for name in ("hooks", "remotes", "branches")[bool(trusted) :]:
                    if _holds_something(folder, name):
                        self.set_aside(folder, name, called)
                for name in _STATE_FILES:
                    self._vet(folder, name, called, trusted)
                self.links(folder, called)
        except Exception as error:
            self.failed(called, error)
        return done

    def failed(self, path: str, error: Exception) -> None:
        """A sandbox can provoke any error, and none may keep the rest from being disarmed."""
        reason = printable(getattr(error, "strerror", None) or str(error) or "it is changing", 200)
        self.notices.append(
            f"cannot check {printable(path)} ({reason}); look at it before running git"
        )

    def set_aside(self, folder: Directory, name: str, called: str, why: str = "") -> None:
        folder.rename(name, aside := aside_name(os.path.basename(name)))
        self.notices.append(
            f"{printable(called)}/{printable(name)} appeared while the sandbox ran, and was "
            f"renamed to {printable(aside)}{why}. If it is yours, read it and rename it back."
        )

    def links(self, folder: Directory, called: str, since: int = 0) -> None:
        """git appends to a reflog through a link, and so to any file."""
        if not (stamp := folder.stamp("logs")):
            return
        if stamp != FOLDER:
            names = ["logs"]
        else:
            names = []
            for above in _folders(f"{folder.path}/logs"):
                with os.scandir(above) as scan:
                    names += [rebase(e.path, folder.path, "") for e in scan if e.is_symlink()]
        for name in names:
            info = os.lstat(f"{folder.path}/{name}")
            if info.st_ctime_ns >= since and os.path.islink(f"{folder.path}/{name}"):
                folder.remove(name, folder.stamp(name) or ())
                self.notices.append(f"removed the link {printable(called)}/{printable(name)}")

    def _trim(self, folder: Directory, name: str, called: str, trusted: str | None) -> bool:
        stamp = folder.stamp(name)
        if not find_program("git") or (trusted and stamp and stamp[0] != "file"):
            return False
        before = config.content(f"{trusted}/{name}", 1 << 24) if trusted else b""
        try:
            if not stamp or stamp[0] != "file":
                raise Unreadable
            folder.allow_owner(name)
            old, new = self._config.parse(before), self._config.parse(folder.read(name))
            if trusted and name == "config" and "core.repositoryformatversion" not in new:
                raise Unreadable
            changes = formats.differences(old, new)
            checkout = os.path.dirname(called) if called.endswith("/.git") else ""
            judge = settings.Judge(called, checkout, self._writable, old if trusted else None)
            allowed = judge.allowed(changes, old)
            held = sorted(changes.keys() - allowed)
            if not held:
                return True
            trimmed = self._config.patch(before, {k: v for k, v in changes.items() if k in allowed})
        except Unreadable:
            if not trusted:
                self.set_aside(folder, name, called)
            return False
        if trusted:
            self.notices.append(f"{printable(called)}/{name} {settings.withheld(held)}")
        else:
            self.set_aside(folder, name, called, f". The new one {settings.withheld(held)}")
        if lock := folder.stamp(f"{name}.lock"):
            folder.remove(f"{name}.lock", lock)
        folder.write(name, trimmed, folder.stamp(name))
        return True

    def _vet(self, folder: Directory, name: str, called: str, trusted: str | None) -> None:
        state = os.path.dirname(name)
        if (stamp := folder.stamp(state)) and stamp[0] == "link":
            return self.set_aside(folder, state, called)
        if stamp != FOLDER:
            return None
        folder.allow_owner(state)
        if (stamp := folder.stamp(name)) and not (trusted and stamp[0] == "other"):  # A whiteout.
            content = folder.read(name) if stamp[0] == "file" else None
            before = config.content(f"{trusted}/{name}", 1 << 24) if trusted else b""
            vetted = None if content is None else rules.vet(name, content, before)
            if vetted is None or vetted != content:
                self.set_aside(folder, name, called)
                if vetted:
                    folder.write(name, vetted, None)
        return None

    def tree(self, top: str, called: str, known: list[str]) -> list[str]:
        """Disarm all in a tree that the host has not seen yet, and that will be put over `called`.

        `known` are the host's own git directories. Gives their config files that may be replaced.
        """
        released = []
        for path in _folders(top):
            there = rebase(path, top, called)
            if there in known:
                released += [f"{there}/{name}" for name in self.git_folder(path, there, there)]
            elif _is_or_will_be_git_folder(path, there):
                self.git_folder(path, there)
        return released


def _folders(top: str) -> Iterator[str]:
    queue = [top]
    while queue:
        yield (path := queue.pop())
        try:
            if not os.access(path, os.R_OK | os.X_OK):
                os.chmod(path, os.stat(path).st_mode | 0o500)
            with os.scandir(path) as scan:
                queue += [entry.path for entry in scan if entry.is_dir(follow_symlinks=False)]
        except OSError:
            pass  # Deeper than a path can name, and so than git can go.


def _is_or_will_be_git_folder(path: str, there: str) -> bool:
    def has(name: str) -> bool:
        return os.path.lexists(f"{path}/{name}") or os.path.lexists(f"{there}/{name}")

    if path.endswith("/.git") or looks_like_git_folder(path):
        return True
    if not has("objects") or not has("refs"):
        return has("commondir") and has("HEAD")
    # One that another names as its common directory needs no HEAD.
    return has("HEAD") or os.path.isfile(f"{path}/config")


def _holds_something(folder: Directory, name: str) -> bool:
    if (stamp := folder.stamp(name)) != FOLDER:
        return bool(stamp and stamp[0] == "link")
    folder.allow_owner(name)
    with Fd(folder.open(name, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        return any(name != "hooks" or not each.endswith(".sample") for each in os.listdir(fd))


def held_back(
    upper: str, source: str, known: list[str], writable: list[str], bench: str
) -> tuple[list[str], list[str]]:
    """Disarm a review's changes. Gives the protected paths that may be applied, and notices."""
    disarmer = Disarmer(writable, bench)
    released = disarmer.tree(upper, source, known)
    return [rebase(path, source, "") for path in released], disarmer.notices
