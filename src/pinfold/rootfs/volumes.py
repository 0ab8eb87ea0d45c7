"""Named volumes, and the host's folders. Everything here blocks, and needs no server.

A volume is `volumes/TENANT/NAME` in the state directory. It holds `data`, a file in `users` for
each sandbox that has it mounted, and the file `temporary` if it goes when its last user does. A
server removes its own users' files. The library's are links to their sandboxes' scratch folders,
and count for as long as those exist.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from pinfold.host.keeper_client import owner
from pinfold.kernel.atfork import FileLock
from pinfold.kernel.paths import RESOLVE_BENEATH, Fd, openat2
from pinfold.rootfs.mount import within
from pinfold.spec.checks import check_path, shown
from pinfold.spec.errors import FileError, InvalidError, StateError, printable
from pinfold.spec.volumes import NAME
from pinfold.trees.remove import remove_tree

DEFAULT_TENANT = "default"
_LOCAL = "local-"


class StoredVolume(NamedTuple):
    tenant: str
    name: str
    created: float
    temporary: bool
    users: list[str]


class Volumes:
    def __init__(self, state: str) -> None:
        self._root = f"{state}/volumes"

    def _locked(self) -> FileLock:
        os.makedirs(f"{self._root}/.work", 0o700, exist_ok=True)
        return FileLock(f"{self._root}/.lock", fcntl.LOCK_EX, os.O_WRONLY | os.O_CREAT)

    def _folder(self, tenant: str, name: str) -> str:
        if len(tenant) > 253 or not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", tenant):
            message = f"{shown(tenant)} is not a name of lower-case letters, digits and hyphens"
            raise InvalidError(message, "volume_invalid")
        if not re.fullmatch(NAME, name):
            message = f"{shown(name)} is not a name of letters, digits, _ . and -"
            raise InvalidError(message, "volume_invalid")
        return f"{self._root}/{tenant}/{name}"

    @contextmanager
    def _workplace(self) -> Iterator[str]:
        """A path for a volume that is on its way in or out. What is left there is removed."""
        os.makedirs(f"{self._root}/.work", 0o700, exist_ok=True)
        path = f"{self._root}/.work/{os.getpid()}-{os.urandom(6).hex()}"
        try:
            yield path
        finally:
            if os.path.exists(path):
                _destroy(path)

    def all(self, tenant: str | None = None) -> list[StoredVolume]:
        found = []
        for whose in [tenant] if tenant else _names(self._root):
            for name in _names(f"{self._root}/{whose}"):
                folder = self._folder(whose, name)
                with suppress(FileNotFoundError):
                    created = os.stat(folder).st_mtime
                    temporary = os.path.exists(f"{folder}/temporary")
                    found.append(StoredVolume(whose, name, created, temporary, _users(folder)))
        return found

    def create(self, tenant: str, name: str, source: str | None = None) -> None:
        folder = self._folder(tenant, name)
        _require_absent(folder)
        with self._workplace() as draft:
            _lay_out(draft)
            if source is not None:
                self._copy(source, f"{draft}/data")
            with self._locked():
                _require_absent(folder)
                os.renames(draft, folder)

    def _copy(self, source: str, data: str) -> None:
        if within(data, os.path.realpath(source)):
            raise InvalidError(f"{printable(source)} holds the volume itself", "volume_invalid")
        try:
            shutil.copytree(source, data, True, copy_function=_copy_file, dirs_exist_ok=True)
        except OSError as error:
            why = error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror
            raise FileError(printable(f"cannot copy {source}: {why}")) from None
        os.chmod(data, 0o777)

    def remove(self, tenant: str, name: str) -> None:
        folder = self._folder(tenant, name)
        with self._workplace() as trash, self._locked():
            if not os.path.isdir(folder):
                raise _missing(name)
            if users := _users(folder):
                message = f"the volume {name} is in use by the sandbox {users[0]}"
                raise StateError(message, "volume_in_use")
            os.rename(folder, trash)

    def claim(
        self,
        tenant: str,
        name: str,
        user: str,
        create: bool = True,
        temporary: bool = False,
        most: int | None = None,
    ) -> str:
        """Note that `user`, an id or a scratch folder, has the volume. Gives its files' folder."""
        folder = self._folder(tenant, name)
        with self._workplace() as draft, self._locked():
            if not os.path.isdir(folder):
                if not create:
                    raise _missing(name)
                if most is not None and len(_names(f"{self._root}/{tenant}")) >= most:
                    message = f"this would pass your quota, max_volumes = {most}"
                    raise StateError(message, "quota_exceeded")
                _lay_out(draft)
                if temporary:
                    _touch(f"{draft}/temporary")
                os.renames(draft, folder)
            for gone in {*_names(f"{folder}/users")} - {*_users(folder)}:
                os.unlink(f"{folder}/users/{gone}")
            if "/" not in user:
                _touch(f"{folder}/users/{user}")
            elif not os.path.exists(link := f"{folder}/users/{_LOCAL}{os.path.basename(user)}"):
                os.symlink(user, link)
        return f"{folder}/data"

    def release(self, tenant: str, name: str, user: str) -> None:
        folder = self._folder(tenant, name)
        with self._workplace() as trash, self._locked():
            with suppress(FileNotFoundError):
                os.unlink(f"{folder}/users/{user}")
            if os.path.exists(f"{folder}/temporary") and not _users(folder):
                os.rename(folder, trash)

    def keep_only(self, users: Collection[str]) -> None:
        """Release what sandboxes that are gone still hold, and finish interrupted removals."""
        for volume in self.all():
            for user in set(volume.users) - set(users):
                if not user.startswith(_LOCAL):
                    self.release(volume.tenant, volume.name, user)
        for name in _names(f"{self._root}/.work"):
            if not os.path.exists(f"/proc/{name.partition('-')[0]}"):
                _destroy(f"{self._root}/.work/{name}")


def _missing(name: str) -> InvalidError:
    return InvalidError(f"there is no volume '{name}'", "volume_not_found")


def _require_absent(folder: str) -> None:
    if os.path.exists(folder):
        raise StateError(f"the volume {os.path.basename(folder)} exists already", "volume_exists")


def _names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name[0] != ".")
    except FileNotFoundError:
        return []


def _users(folder: str) -> list[str]:
    return [name for name in _names(f"{folder}/users") if os.path.exists(f"{folder}/users/{name}")]


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def _lay_out(folder: str) -> None:
    os.makedirs(f"{folder}/users")
    os.mkdir(f"{folder}/data")
    os.chmod(f"{folder}/data", 0o777)  # For whichever user an image runs as.


def _copy_file(source: str, target: str) -> None:
    if not stat.S_ISREG(mode := os.stat(source).st_mode):
        raise OSError(f"{source} is not a file, a directory or a link")
    shutil.copy2(source, target)
    os.chmod(target, mode & 0o777)


def _destroy(path: str) -> None:
    if os.geteuid() == 0:
        remove_tree(path)
    else:
        owner(remove_tree, path)  # A sandbox's other users left files under subordinate ids.


def host_folder(path: str, allowed: Sequence[str], state: str, create: bool) -> str:
    """The real path of a folder or file of the host that the operator lets sandboxes have."""
    if re.match(r"[A-Za-z]:[\\/]", path):
        message = f"{shown(path)} is a Windows path, and this server runs on Linux"
        raise InvalidError(message, "volume_invalid")
    real = os.path.realpath(check_path("a volume's host path", path))
    top = next((top for top in map(os.path.realpath, allowed) if within(real, top)), None)
    if top is None or not path.startswith("/"):
        raise InvalidError(
            f"the host path {shown(path)} is not, with its links followed, under a prefix that "
            "the server's operator allowed with --allow-host-path",
            "host_path_not_allowed",
        )
    if within(real, state) or within(state, real):
        message = f"the host path {shown(path)} overlaps the server's own state"
        raise InvalidError(message, "host_path_not_allowed")
    return beneath(top, os.path.relpath(real, top), create, None)


def beneath(top: str, path: str, create: bool, mode: int | None) -> str:
    """The real path of `path` in `top`. A sandbox may have put links there, and none leads out."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    try:
        with ExitStack() as opened:
            here = root = opened.enter_context(Fd(os.open(top, os.O_PATH)))
            for depth, part in enumerate(parts, 1):
                made = create and _make_folder(here, part)
                here = openat2(root, "/".join(parts[:depth]), os.O_PATH, RESOLVE_BENEATH)
                opened.callback(os.close, here)
                if made and mode is not None:
                    os.chmod(f"/proc/self/fd/{here}", mode)
            if stat.S_IFMT(os.fstat(here).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
                raise OSError(0, "it is neither a directory nor a file")
            return os.readlink(f"/proc/self/fd/{here}")
    except OSError as error:
        why = "a link leads out of the volume" if error.errno == errno.EXDEV else error.strerror
        what = shown(path) if parts else "the volume's own directory on the host"
        raise InvalidError(f"cannot mount {what}: {why}", "volume_invalid") from None


def _make_folder(parent: int, name: str) -> bool:
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        return False
    return True
