"""execd's own seccomp filter, which refers some calls to execd and answers others by itself.

| Part           | What it does                                                                  |
|----------------|-------------------------------------------------------------------------------|
| `setuid_guard` | Refers each chmod that sets a setuid or setgid bit to `setuid_guard`          |
| `renames`      | Refers each rename to `renames`                                               |
| `high_ids`     | A chown to an id above 65535 succeeds, and does nothing                       |
| `one_id`       | So does every change of an owner or of a process's ids. See `emulation`       |
| `as_root`      | For `sudo`: a process is told that its ids are 0                               |
| `no_userns`    | Refuses mounts and user namespaces, which the first filter then leaves to it  |

execd is under the same filter. Its own calls carry a secret, the cookie, in an argument that they
do not use. So it must never call `os.rename`, or `os.chmod` with those bits: it would await itself.
"""

from __future__ import annotations

import errno
import os

from pinfold.execd.calls import Call
from pinfold.execd.context import Context
from pinfold.execd.loop import READ, Loop
from pinfold.kernel import paths, privileges
from pinfold.kernel.libc import NUMBERS, buffer, syscall, words
from pinfold.protocol import COOKIE_PLACEHOLDER, STAGED_PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_NEW_LISTENER, _CONTINUE, _SYNC_WAKE_UP = 8, 1, 1
_RECV, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104

listener: list[int] = []  # Once the filter is loaded.


def read(parts: list[str]) -> bytes:
    with open("-".join([f"{STAGED_PATH}/seccomp", *parts]), "rb", buffering=0) as file:
        return file.read()


def load(code: bytes) -> None:
    secret, placeholder = os.urandom(8), words(8, COOKIE_PLACEHOLDER)
    for half in (slice(0, 4), slice(4, 8)):
        code = code.replace(placeholder[half], secret[half])
    paths.cookie[0] = int.from_bytes(secret, "little", signed=True)
    listener.append(privileges.load_filter(code, _NEW_LISTENER))


def listen(loop: Loop, handle: Callable[[Call], bool]) -> None:
    """`handle` gives True if it has done the call, and False to let the kernel. Or it raises."""
    (fd,) = listener
    try:
        syscall("ioctl", fd, _SET_FLAGS, _SYNC_WAKE_UP)  # From Linux 6.6, the two share a CPU.
    except OSError:
        pass

    def answer(_: int) -> None:
        notification = buffer(80)
        try:
            syscall("ioctl", fd, _RECV, notification)
        except OSError:
            return  # The caller was interrupted.
        try:
            outcome = words(4, 0, 0 if handle(Call(notification[:])) else _CONTINUE)
        except OSError as error:
            outcome = words(4, -(error.errno or errno.EPERM) % 2**32, 0)
        try:
            syscall("ioctl", fd, _SEND, words(8, notification[0] % 2**64, 0) + outcome)
        except OSError:
            pass

    loop.watch(fd, READ, answer)


def serve(context: Context, parts: list[str]) -> None:
    """Load the filter, unless that was done while execd still had the right to, and answer it."""
    if not {*parts} & {"setuid_guard", "renames"}:  # Then there is nothing to answer.
        if parts:
            privileges.load_filter(read(parts), 0)
        return
    if not listener:
        load(read(parts))
    guard = None
    if "setuid_guard" in parts:
        from pinfold.execd.setuid_guard import SetuidGuard

        guard = SetuidGuard(context)
    chmods = (NUMBERS["fchmod"], NUMBERS["fchmodat"], NUMBERS.get("chmod"))

    def handle(call: Call) -> bool:
        if guard and call.number in chmods:
            return guard.chmod(call)
        from pinfold.execd.renames import prepare

        prepare(context, call)
        return False

    listen(context.loop, handle)
