"""What the host told execd at start, and what every request shares."""

from __future__ import annotations

import errno
import os

from pinfold.execd.ledger import Ledger
from pinfold.execd.limits import Limits
from pinfold.execd.loop import Loop
from pinfold.execd.root import Root
from pinfold.execd.timeouts import SharedClock
from pinfold.kernel import paths, process
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold.execd.processes import Process
    from pinfold.execd.terminal import Terminal
    from pinfold.protocol.accounts import Account
    from pinfold.protocol.frames import Fields

_OVERFLOW_ID = 65534


class Context:
    def __init__(self, loop: Loop, setup: Fields, fds: list[int], oom_score: int | None) -> None:
        for path, identity in setup["expected"]:
            found = os.stat(path)
            if f"{found.st_dev}:{found.st_ino}" != identity:
                raise Refusal("bad_mount", f"{path} was replaced while the sandbox was starting")
        self.loop = loop
        self.clock = SharedClock()
        self.oom_score = oom_score
        self.image: bool = setup["image"]
        self.env: dict[str, str] = setup["env"]
        self.home_declared: bool = setup["home_declared"]
        self.account: Account = tuple(setup["account"])
        self.whole = Root("/", True, self._shows)
        self.workspace = Root(os.path.realpath(setup["workspace"]), False, self._shows)
        self._shared: list[str] = setup["shared"]
        self.cwd: str = setup["cwd"]
        if not os.path.isdir(self.cwd):
            raise Refusal("invalid_argument", f"cwd {self.cwd} is not a folder in the sandbox")
        self.processes: dict[int, Process] = {}  # By action, for as long as the ledger has them.
        self.children: dict[int, Process] = {}  # By pid, while they run.
        self.ledger = Ledger(lambda action: self.processes.pop(action, None))
        self.held: set[int] = set()  # Processes that were already stopped when all were.
        self.check_setuid: Callable[[int], None] | None = None  # The guard's, if there is one.
        self.terminal_kind: type[Terminal] | None = None  # If not the usual one.
        self.under_gvisor = "gvisor" in setup
        self.switches_users: bool = setup["switches_users"]
        counters = dict(zip(setup["counters"], map(os.dup, fds), strict=True))
        self.limits = Limits(self, counters, setup["largest_file"])
        if self.switches_users:
            os.setgroups([])
        if self.under_gvisor:
            from pinfold.execd import gvisor

            gvisor.adapt(self, setup)

    def root(self, fields: Fields) -> Root:
        return self.whole if fields.get("whole") else self.workspace

    def _shows(self, fd: int) -> bool:
        """A file of the host's may have ids that are unmapped here. gVisor hides its ACL."""
        info = os.fstat(fd)
        if not self.under_gvisor and _OVERFLOW_ID not in (info.st_uid, info.st_gid):
            return True
        path = os.readlink(f"/proc/self/fd/{fd}") + "/"
        return not any(path.startswith(top.rstrip("/") + "/") for top in self._shared)

    def chmod(self, fd: int, mode: int) -> None:
        """execd must never use os.chmod with these bits: under the guard it would await itself."""
        if mode & 0o6000 and self.check_setuid:
            self.check_setuid(fd)
        paths.chmod(fd, mode)
        # gVisor may report success for a chmod that the host refused.
        if self.under_gvisor and (os.fstat(fd).st_mode ^ mode) & 0o6777:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    def account_of(self, user: str) -> Account:
        from pinfold.protocol import accounts

        passwd, group = (_read(f"/etc/{name}", accounts.MAX_FILE) for name in ("passwd", "group"))
        return accounts.resolve(user, passwd, group)

    def user(self, fields: Fields) -> User:
        """Who a request acts as."""
        if fields.get("user") is None:
            return User(self.account, self.switches_users)
        account = self.account_of(fields["user"])
        if not self.switches_users and account[:2] != self.account[:2]:
            why = "without subordinate ids" if self.image else "without an image"
            raise Refusal("unknown_user", f"a sandbox {why} has only uid {self.account[0]}")
        return User(account, self.switches_users)


class User:
    """Within `with`, execd has this user's ids and no capability that the user lacks."""

    def __init__(self, account: Account, switch: bool) -> None:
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
