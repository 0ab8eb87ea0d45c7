"""Starting a command."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os

from pinfold.execd.root import refusal
from pinfold.kernel.spawn import posix_spawn
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pinfold.execd.context import Context, User
    from pinfold.execd.terminal import Pty
    from pinfold.protocol import ops

# Python ignores the first two, and whoever started Pinfold may have ignored the rest.
_DEFAULT_SIGNALS = (_signal.SIGPIPE, _signal.SIGXFSZ, *range(1, 4), 10, 12, 14, 15, 20, 21, 22)
_SHELLS = ("/bin/bash", "/bin/sh", "/usr/bin/sh")
_MAX_ARGUMENT = 128 * 1024
_PIECE = _MAX_ARGUMENT // 4 - 1  # In characters, of up to four bytes each.


class NotStartedError(Exception):
    """The command could not start, which is its own failure. Holds an exit code and a message."""


class Invocation:
    """A request to run something, checked as far as it can be without running it."""

    def __init__(self, context: Context, fields: ops.Exec, user: User) -> None:
        if ("argv" in fields) == ("shell" in fields) or fields.get("argv") == []:
            raise Refusal("invalid_argument", "a command is either a shell string or a list")
        self._context, self._user = context, user
        self.argv: list[str] = fields.get("argv") or _through_shell(fields["shell"])
        self.env = dict(context.env)
        if "user" in fields and not context.home_declared and context.image:
            self.env["HOME"] = user.home
        if fields.get("terminal"):
            self.env.setdefault("TERM", "xterm-256color")
        self.env |= fields.get("env", {})
        self._cwd: str | None = fields.get("cwd")
        self._anywhere = context.image or bool(fields.get("whole"))
        if fields.get("git"):
            from pinfold.execd import git

            self.argv, self.env = git.confine(context, fields)
            self._cwd, self._anywhere = self._cwd or ".", False

    def enter_folder(self) -> None:
        context, path = self._context, self._cwd or self._context.cwd
        outside = path.startswith("/") and (self._anywhere or self._cwd is None)
        try:
            with (context.whole if outside else context.workspace).open(path, os.O_PATH) as fd:
                os.fchdir(fd)
        except OSError as error:
            raise refusal(error, f"cwd {path}") from None

    def start(self, stdio: list[int], terminal: Pty | None) -> int:
        actions: list[Any] = terminal.file_actions() if terminal else []
        actions += [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
        options: dict[str, Any] = {"file_actions": actions, "setsigdef": _DEFAULT_SIGNALS}
        options |= (
            {"setpgroup": terminal.group} if terminal and terminal.group else {"setsid": True}
        )
        name = self.argv[0]
        spawn: Callable[..., int] = terminal.spawn if terminal else posix_spawn
        if self._user.emulated:
            from pinfold.execd.emulation import spawn_as

            spawn, options["user"] = spawn_as, self._user
        try:
            path = self._find(name)
            try:
                return spawn(path, self.argv, self.env, **options)
            except OSError as error:
                if error.errno != errno.ENOEXEC or _is_binary(path):
                    raise
                return spawn("/bin/sh", ["sh", path, *self.argv[1:]], self.env, **options)
        except FileNotFoundError:
            reason = "command not found" if "/" not in name else os.strerror(errno.ENOENT)
            raise NotStartedError(127, f"{name}: {reason}") from None
        except OSError as error:
            raise NotStartedError(126, f"{name}: {error.strerror}") from None

    def _find(self, name: str) -> str:
        """As a shell would: the first executable on PATH, or else the first file."""
        if "/" in name:
            return name
        places = [f"{folder or '.'}/{name}" for folder in self.env.get("PATH", "").split(":")]
        for mode in (os.X_OK, os.F_OK):
            for path in places:
                if os.access(path, mode) and not os.path.isdir(path):
                    return path
        raise FileNotFoundError


def _through_shell(script: str) -> list[str]:
    shell = next((path for path in _SHELLS if os.access(path, os.X_OK)), "/bin/sh")
    if len(script) <= _PIECE or len(os.fsencode(script)) < _MAX_ARGUMENT:
        return [shell, "-c", script]
    # The kernel allows far more in all arguments than in one, so the shell joins it up again.
    pieces = [script[at : at + _PIECE] for at in range(0, len(script), _PIECE)]
    joined = "".join([f"${{{number + 1}}}" for number in range(len(pieces))])
    return [shell, "-c", f'eval "set --; {joined}"', shell, *pieces]


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(128)
