"""Keeps the host's git directory recognisable to git.

git passes over a `.git` whose `objects` or `refs` it cannot search, and then tries the checkout
itself as a bare repository, whose config the sandbox can write. Those two are the host's own
directories, and no mount forbids `chmod` while it allows writing. So they are reopened at once.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import stat

from pinfold.kernel.paths import Fd
from pinfold.spec.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.rootfs.git.directory import Directory

MAX_CLOSURES = 8  # A mistaken `chmod -R` closes each once. A loop would keep them closed.
_SEARCHED = ("objects", "refs")
_ACL = "system.posix_acl_access"


def reopen(git_dir: Directory) -> int:
    """Let the owner of `git_dir` search what git looks for. Gives how many were closed."""
    owner, closed = os.fstat(git_dir.fd).st_uid, 0
    for name in _SEARCHED:
        try:
            with Fd(git_dir.open(name, os.O_PATH | os.O_DIRECTORY)) as fd:
                closed += _reopen(f"/proc/self/fd/{fd}", owner)
        except OSError:
            pass  # It is missing, or is another user's, so the sandbox cannot have closed it.
    return closed


def _reopen(path: str, owner: int) -> bool:
    info = os.stat(path)
    given_away = info.st_uid != owner  # As `chown -R` does in an image.
    if has_acl := given_away and _ACL in os.listxattr(path):
        os.removexattr(path, _ACL)
    needed = 0o011 if given_away else 0o500
    if closed := info.st_mode & needed != needed:
        os.chmod(path, stat.S_IMODE(info.st_mode) | needed | 0o700)
    return closed or has_acl


def notice(git_dir: Directory, closures: int) -> str:
    return (
        f"the sandbox closed the objects or refs of {printable(git_dir.path)} to you, which makes "
        "git pass over that repository, so Pinfold reopened them"
        + ". It went on doing so, and was stopped"
        * (closures > MAX_CLOSURES)
    )


class Guard:
    """Reopens them on a signal, and so even in the middle of the process's other work.

    Once one git directory has been closed too often, it writes to `alarm`.
    """

    def __init__(self, git_dirs: list[Directory], alarm: int) -> None:
        self._closures, self._alarm = dict.fromkeys(git_dirs, 0), alarm
        self._told: set[str] = set()
        _signal.signal(_signal.SIGIO, self._check)
        for git_dir in git_dirs:
            for name in _SEARCHED:
                self._watch(git_dir, name)
        self._check()

    def _watch(self, git_dir: Directory, name: str) -> None:
        """With dnotify, since a user's inotify instances can run out."""
        for _ in range(MAX_CLOSURES + 2):
            try:
                fd = git_dir.open(name, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.fcntl(fd, fcntl.F_NOTIFY, fcntl.DN_ATTRIB | fcntl.DN_MULTISHOT)
            except PermissionError:
                self._check()
                continue
            except OSError:
                pass  # A linked worktree has neither.
            return

    def _check(self, *_: object) -> None:
        for git_dir in self._closures:
            if closed := reopen(git_dir):
                self._closures[git_dir] += closed
                if self._closures[git_dir] > MAX_CLOSURES and self._alarm >= 0:
                    alarm, self._alarm = self._alarm, -1
                    os.write(alarm, b"!")

    def news(self) -> list[str]:
        self._check()
        said = {notice(git_dir, count) for git_dir, count in self._closures.items() if count}
        news, self._told = sorted(said - self._told), said
        return news
