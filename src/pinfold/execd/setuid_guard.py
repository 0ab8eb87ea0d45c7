"""Keeps setuid and setgid programs out of the host's folders when root runs Pinfold.

What such a sandbox writes in a shared folder is root's on the host, where any user could run it.
A filter cannot tell one file from another, and package managers do set these bits inside an image.
So the filter refers each such chmod to execd, which does it on the caller's behalf if it is on a
folder or in the sandbox's own root, and refuses it otherwise. The call itself never goes ahead, so
changing a path after the check gains nothing.

execd is under the same filter. Its own calls carry a secret in an argument that they do not use.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd.context import Context, User
from pinfold.execd.loop import READ, Loop
from pinfold.kernel import paths, privileges
from pinfold.kernel.libc import NUMBERS, buffer, syscall, words
from pinfold.protocol import COOKIE_PLACEHOLDER

_FLAG_NEW_LISTENER = 8
_NOTIF_RECV, _NOTIF_SEND = 0xC0502100, 0xC0182101


class ChmodFilter:
    """Loads the filter, and answers for each call that it refers."""

    def __init__(self, loop: Loop) -> None:
        with open(os.path.join(os.environ["PYTHONHOME"], "seccomp-guard"), "rb") as file:
            code = file.read()
        secret, placeholder = os.urandom(8), words(8, COOKIE_PLACEHOLDER)
        for half in (slice(0, 4), slice(4, 8)):
            code = code.replace(placeholder[half], secret[half])
        paths.cookie[0] = int.from_bytes(secret, "little", signed=True)
        self._listener = privileges.load_filter(code, _FLAG_NEW_LISTENER)
        loop.watch(self._listener, READ, self._answer)

    def _answer(self, _: int) -> None:
        call = buffer(80)
        try:
            syscall("ioctl", self._listener, _NOTIF_RECV, call)
        except OSError:
            return  # The caller was interrupted.
        try:
            self._chmod(call[1] & 0xFFFFFFFF, call[2] & 0xFFFFFFFF, call[4:7])
            failure = 0
        except OSError as error:
            failure = error.errno or errno.EPERM
        try:
            reply = words(8, call[0] % 2**64, 0) + words(4, -failure % 2**32, 0)
            syscall("ioctl", self._listener, _NOTIF_SEND, reply)
        except OSError:
            pass

    def _chmod(self, pid: int, number: int, args: list[int]) -> None:
        raise NotImplementedError


class SetuidGuard(ChmodFilter):
    def __init__(self, context: Context) -> None:
        self._context = context
        context.check_setuid = self._check
        self._own_mount = _mount_id(context.whole.fd) if context.image else None
        super().__init__(context.loop)

    def _chmod(self, pid: int, number: int, args: list[int]) -> None:
        with _user_of(pid, self._context):
            if number == NUMBERS["fchmod"]:
                fd, mode = os.open(f"/proc/{pid}/fd/{_int(args[0])}", os.O_PATH), args[1]
            elif number == NUMBERS["fchmodat"]:
                fd, mode = _open_as(pid, _int(args[0]), args[1]), args[2]
            else:
                fd, mode = _open_as(pid, paths.AT_FDCWD, args[0]), args[1]
            with paths.Fd(fd):
                self._context.chmod(fd, mode)

    def _check(self, fd: int) -> None:
        if not stat.S_ISDIR(os.fstat(fd).st_mode) and _mount_id(fd) != self._own_mount:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))


def _int(register: int) -> int:
    return (register + 2**31) % 2**32 - 2**31


def _field(path: str, name: str) -> list[int]:
    with open(path, "rb") as file:
        line = next((line for line in file if line.startswith(name.encode())), b"")
    return [int(word) for word in line.split()[1:]]


def _mount_id(fd: int) -> int:
    return _field(f"/proc/self/fdinfo/{fd}", "mnt_id:")[0]


def _user_of(pid: int, context: Context) -> User:
    uids, gids, groups = (_field(f"/proc/{pid}/status", key) for key in ("Uid:", "Gid:", "Groups:"))
    return User((uids[3], gids[3], groups, "/"), context.switches_users)


def _open_as(pid: int, folder: int, pointer: int) -> int:
    """What a path in the memory of `pid` means to that process."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        path = os.pread(memory.fileno(), 4096, max(pointer, 0)).partition(b"\0")[0]
    if not path:
        raise OSError(errno.ENOENT, "")
    if path.startswith(b"/proc/self/"):
        return os.open(b"/proc/%d/" % pid + path[len(b"/proc/self/") :], os.O_PATH)
    start = (
        "root" if path.startswith(b"/") else "cwd" if folder == paths.AT_FDCWD else f"fd/{folder}"
    )
    return os.open(f"/proc/{pid}/{start}/".encode() + path, os.O_PATH)
