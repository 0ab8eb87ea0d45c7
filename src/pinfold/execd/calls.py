"""A system call that the seccomp filter referred to execd, as its caller meant it."""

from __future__ import annotations

import errno

from pinfold.execd.context import Context, User
from pinfold.kernel import paths, process

_IS_64_BIT = 1 << 31  # In an architecture's number.


class Call:
    """A system call that waits for an answer."""

    def __init__(self, notification: list[int]) -> None:
        self.pid, self.number = notification[1] & 0xFFFFFFFF, notification[2] & 0xFFFFFFFF
        self.native = bool(notification[2] >> 32 & _IS_64_BIT)
        self.args = notification[4:10]

    def signed(self, index: int) -> int:
        return (self.args[index] + 2**31) % 2**32 - 2**31

    def path(self, folder: int, index: int) -> bytes:
        """A path that means to execd what argument `index` means to the caller, from `folder`."""
        if not (path := process.read_string(self.pid, self.args[index])):
            raise OSError(errno.ENOENT, "")
        if path.startswith(b"/proc/self/"):
            return b"/proc/%d/%s" % (self.pid, path[len(b"/proc/self/") :])
        start = b"cwd" if folder == paths.AT_FDCWD else b"fd/%d" % folder
        return b"/proc/%d/%s/%s" % (self.pid, b"root" if path[:1] == b"/" else start, path)

    def user(self, context: Context) -> User:
        status = f"/proc/{self.pid}/status"
        uids, gids, groups = (field(status, key) for key in ("Uid:", "Gid:", "Groups:"))
        return User((uids[3], gids[3], groups, "/"), context.switches_users)


def field(path: str, name: str) -> list[int]:
    with open(path, "rb") as file:
        line = next((line for line in file if line.startswith(name.encode())), b"")
    return [int(word) for word in line.split()[1:]]
