"""What the host told execd at start, and what every request shares."""

from __future__ import annotations

import os

from pinfold.execd.root import Root
from pinfold.kernel import process
from pinfold.protocol import Refusal
from pinfold.protocol.clock import Clock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold.execd.loop import Loop
    from pinfold.execd.platform import Platform
    from pinfold.protocol import ops
    from pinfold.protocol.accounts import Account

_OVERFLOW_ID = 65534


class Context:
    def __init__(self, loop: Loop, setup: ops.Setup, platform: Platform) -> None:
        for path, identity in setup["expected"]:
            found = os.stat(path)
            if f"{found.st_dev}:{found.st_ino}" != identity:
                raise Refusal("bad_mount", f"{path} was replaced while the sandbox was starting")
        self.loop, self.platform, self.clock = loop, platform, SharedClock()
        self.image = setup["image"]
        self.account, self.switches_users = setup["account"], setup["switches_users"]
        self.emulates_users = "one_id" in setup["intercepts"]
        self.whole = Root("/", True, self._shows, platform.openat)
        workspace = os.path.realpath(setup["workspace"])
        self.workspace = Root(workspace, workspace == "/", self._shows, platform.openat)
        self._take(setup)
        self._groups: list[int] = []
        self.held: set[int] = set()  # Processes that were already stopped when all were.
        self.check_setuid: Callable[[int], None] | None = None  # The guard's, if there is one.
        if self.switches_users:
            try:
                os.setgroups([])
            except PermissionError:
                raise Refusal("permission_denied", "the image's root has no capabilities") from None

    def _take(self, setup: ops.Setup) -> None:
        self.env, self.cwd = setup["env"], setup["cwd"]
        self.home_declared, self._shared = setup["home_declared"], setup["shared"]
        if not os.path.isdir(self.cwd):
            raise Refusal("invalid_argument", f"cwd {self.cwd} is not a directory in the sandbox")

    def renew(self, setup: ops.Setup) -> None:
        """After a checkpoint is restored, the settings are those of the new sandbox."""
        self._take(setup)
        self.platform.renew(setup)

    def add_groups(self, groups: list[int]) -> None:
        self._groups, self.account = groups, self._with_groups(self.account, groups)

    @staticmethod
    def _with_groups(account: Account, groups: list[int]) -> Account:
        return account[0], account[1], sorted({*account[2], *groups}), account[3]

    def root(self, fields: ops.Scope) -> Root:
        return self.whole if fields.get("whole") else self.workspace

    def _shows(self, fd: int) -> bool:
        """A file of the host's may have ids that are unmapped here, or a hidden ACL."""
        info = os.fstat(fd)
        if self.platform.shows_attributes and _OVERFLOW_ID not in (info.st_uid, info.st_gid):
            return True
        path = os.readlink(f"/proc/self/fd/{fd}") + "/"
        return not any(path.startswith(top.rstrip("/") + "/") for top in self._shared)

    def chmod(self, fd: int, mode: int) -> None:
        """execd must never use os.chmod with these bits: under the guard it would await itself."""
        if mode & 0o6000 and self.check_setuid:
            self.check_setuid(fd)
        self.platform.chmod(fd, mode)

    def account_of(self, user: str) -> Account:
        from pinfold.protocol import accounts

        passwd, group = (_read(f"/etc/{name}", accounts.MAX_FILE) for name in ("passwd", "group"))
        return accounts.resolve(user, passwd, group)

    def user(self, fields: ops.Scope) -> User:
        """Who a request acts as."""
        if (name := fields.get("user")) is None:
            return User(self.account, self.switches_users)
        account = self._with_groups(self.account_of(name), self._groups)
        if not self.switches_users and [*account[:2]] != [*self.account[:2]]:
            if self.emulates_users:
                return User(account, False, emulated=True)
            why = "without subordinate ids" if self.image else "without an image"
            raise Refusal("unknown_user", f"a sandbox {why} has only uid {self.account[0]}")
        return User(account, self.switches_users)


class SharedClock(Clock):
    """A command with timeouts of its own, such as a notebook's bridge, reads it from a file."""

    _file = -1

    def fileno(self) -> int:
        if self._file < 0:
            self._file = process.memfd_create()
            os.set_inheritable(self._file, False)
            self.publish()
        return self._file

    def publish(self) -> None:
        if self._file >= 0:
            os.pwrite(self._file, b"%24.6f%24.6f" % self.state, 0)


class User:
    """Within `with`, execd has this user's ids and no capability that the user lacks.

    An `emulated` user has execd's own ids, by other numbers. See `emulation`.
    """

    def __init__(self, account: Account, switch: bool, emulated: bool = False) -> None:
        self.emulated = emulated
        self.uid, self.gid, self.groups, self.home = account
        self._switch = switch

    def __enter__(self) -> None:
        if self._switch:
            # The saved ids stay 0, which is the way back. An exec overwrites them.
            os.setgroups(self.groups)
            os.setresgid(self.gid, self.gid, 0)
            os.setresuid(self.uid, self.uid, 0)
            self._harden()

    def __exit__(self, *_: object) -> None:
        if self._switch:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            self._harden()

    def _harden(self) -> None:
        if self.uid or self.gid:  # A change of ids resets both.
            process.prctl(process.PR_SET_DUMPABLE, 0)
            process.prctl(process.PR_SET_PDEATHSIG, 9)


def _read(path: str, limit: int) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return os.fsdecode(file.read(limit) or b"")
    except OSError:
        return ""
