"""Shell sessions, which keep their state from one command to the next.

No shell lives between commands. Each command gets a new one, which loads the state from a file and
writes it back at its end. So there is no marker in the output to forge, and `exit`, `exec`, a
timeout or a restart of the server costs at most that one command's changes.
"""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import string
from collections import deque
from typing import Any

from pinfold.client.processes import AsyncProcess
from pinfold.service.processes.commands import Commands
from pinfold.service.processes.table import ProcessTable, TrackedProcess
from pinfold.spec.checks import check_path, check_text
from pinfold.spec.errors import StateError, printable, suppress_code

MAX_SESSIONS = 1024
_SWEPT = 256  # How many of a session's commands have their leftovers killed with it.

# Every variable's name, without the subshell that compgen would need.
_NAMES = " ".join(f"${{!{letter}@}}" for letter in string.ascii_letters + "_")
_BASH_OWN = (
    "BASH|BASH_[A-DF-Z]*|BASH_EX*|BASHOPTS|BASHPID|COMP_WORDBREAKS|DIRSTACK|EPOCH*|EUID|FUNCNAME|"
    "GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID|_|"
    "__pinfold_*"
)
# Options come before the functions whose syntax needs them, and functions and aliases come last,
# as they could replace what the earlier lines call.
_SAVE_BASH = rf"""
    builtin local IFS=$' \t\n' __pinfold_name
    builtin printf 'cd -- %q\n' "$PWD"
    builtin umask -p; builtin shopt -p; builtin set +o
    for __pinfold_name in $__pinfold_inherited; do
      builtin declare -p "$__pinfold_name" >/dev/null || builtin echo "unset $__pinfold_name"
    done
    for __pinfold_name in {_NAMES}; do
      case $__pinfold_name in
        {_BASH_OWN}|IFS) ;;
        *) builtin echo "unset -v $__pinfold_name"; builtin declare -p "$__pinfold_name" ;;
      esac
    done
    builtin printf 'IFS=%q\n' "$__pinfold_ifs"
    builtin declare -f; builtin alias -p
"""
_SAVE_POSIX = r"""
    IFS=$__pinfold_space
    for __pinfold_name in $__pinfold_inherited; do
      eval "[ -n \"\${$__pinfold_name+x}\" ]" || echo "unset $__pinfold_name"
    done
    IFS=$__pinfold_ifs
    set; export -p; set +o
    echo 'cd -- "$PWD"'; printf 'umask '; umask
"""
# The shell reads all that is in the braces before it runs any, so no alias can change it. $1 is the
# command, and $2 is a folder for this command alone.
_SCRIPT = r"""{
__pinfold_save() {
  __pinfold_code=$? __pinfold_on=$- __pinfold_ifs=${IFS-$__pinfold_space} __pinfold_flags=
  set +aefuvx
  trap - EXIT
  for __pinfold_name in a e f u v x; do
    case $__pinfold_on in *$__pinfold_name*) __pinfold_flags=$__pinfold_flags$__pinfold_name; esac
  done
  case $PWD in "$__pinfold_visit") command cd -- "$__pinfold_home"; esac
  case ${BASH_VERSION-} in
    '') __pinfold_posix ;;
    *) __pinfold_bash ;;
  esac >|@STATE@
  command echo "__pinfold_flags=$__pinfold_flags" >>@STATE@
}
__pinfold_posix() {@POSIX@}
__pinfold_space=$IFS __pinfold_flags=
if [ -n "${BASH_VERSION-}" ]; then
  eval @BASH@
  shopt -s expand_aliases
else
  __pinfold_inherited=$(export -p | while IFS=' =' read -r a b c; do
    case $a:$b in export:*[!A-Za-z0-9_]*) ;; export:[A-Za-z_]*) echo "$b"; esac
  done)
fi
command . @STATE@ 2>/dev/null
__pinfold_home=$PWD __pinfold_visit=
case $2 in ?*) eval "command cd -- $2" || exit; __pinfold_visit=$PWD; esac
trap '{ __pinfold_save; } 2>/dev/null' EXIT
eval "set --; ${__pinfold_flags:+set -$__pinfold_flags; }$1"
{ __pinfold_save; } 2>/dev/null
exit "$__pinfold_code"
}"""
_BASH_ONLY = shlex.quote(
    f'__pinfold_inherited=({_NAMES}); __pinfold_inherited="${{__pinfold_inherited[*]}}"\n'
    f"__pinfold_bash() {{{_SAVE_BASH}}}"
)
_SCRIPT = _SCRIPT.replace("@POSIX@", _SAVE_POSIX).replace("@BASH@", _BASH_ONLY)


def _state_file(id: str) -> str:
    # /dev/shm is in no snapshot, and is not what a tidy command empties.
    return f"/dev/shm/.pinfold-session-{id}"


def _as_word(path: str) -> str:
    """Quoted for the shell, but for a first `~` and each `$NAME`, which the session fills in."""
    parts = re.split(r"(^~(?=/|$)|\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", path, flags=re.ASCII)
    parts[::2] = [part and shlex.quote(part) for part in parts[::2]]
    parts[1::2] = ['"${' + name.strip("${}").replace("~", "HOME") + '?}"' for name in parts[1::2]]
    return "".join(parts)


class ShellSession:
    """Its commands run one after another."""

    def __init__(self, id: str, commands: Commands) -> None:
        self.id, self._commands = id, commands
        self.latest: TrackedProcess | None = None
        self.deleted = False
        self._turn = asyncio.Lock()
        self._processes: deque[AsyncProcess] = deque(maxlen=_SWEPT)

    async def run(self, command: str, cwd: str | None = None, **how: Any) -> TrackedProcess:
        """The caller reads its `output`. `env` is beneath the session's own variables."""
        place = _as_word(check_path("cwd", cwd)) if cwd else ""
        words = shlex.join([check_text("the command", command, empty=True), place])
        script = f"set -- {words}; " + _SCRIPT.replace("@STATE@", _state_file(self.id))
        async with self._turn:
            if self.latest:
                await self.latest.settled.wait()
            if self.deleted:
                raise _missing(self.id)
            self.latest = await self._commands.start(script, text=command, **how)
            self._processes.append(self.latest.process)
            return self.latest

    async def end(self) -> None:
        self.deleted = True
        while self._processes:
            await self._processes.pop().kill()


def _missing(id: str) -> StateError:
    return StateError(f"there is no session '{printable(id, 80)}'", "session_not_found")


class Shells:
    """The sessions of one sandbox."""

    def __init__(self, table: ProcessTable) -> None:
        self._box, self._commands = table.box, Commands(table)
        self._sessions: dict[str, ShellSession] = {}

    async def create(self, cwd: str | None = None) -> ShellSession:
        if len(self._sessions) >= MAX_SESSIONS:
            message = f"a sandbox has at most {MAX_SESSIONS} sessions; delete some"
            raise StateError(message, "too_many_requests")
        session = ShellSession(os.urandom(16).hex(), self._commands)
        first = f"cd -- {shlex.quote(cwd)}\n" if cwd else ""
        await self._box.rootfs.write(_state_file(session.id), first, mode=0o600)
        self._sessions[session.id] = session
        return session

    async def find(self, id: str) -> ShellSession:
        if id not in self._sessions:  # An earlier server may have made it.
            if not (
                re.fullmatch(r"[0-9a-f]{32}", id) and await self._box.rootfs.exists(_state_file(id))
            ):
                raise _missing(id)
            self._sessions.setdefault(id, ShellSession(id, self._commands))
        return self._sessions[id]

    async def delete(self, id: str) -> None:
        await (await self.find(id)).end()
        with suppress_code("not_found"):
            await self._box.rootfs.remove(_state_file(id))
        self._sessions.pop(id, None)
