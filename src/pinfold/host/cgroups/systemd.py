"""Asking systemd for a cgroup of our own: a transient scope with Delegate=yes."""

from __future__ import annotations

import os
import select
import time

from pinfold.host.cgroups import files
from pinfold.spec.errors import HostError, printable

_TIMEOUT = 20
_SIGKILL = 9


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def has_delegated(folder: str) -> bool:
    """Whether systemd has promised to leave this cgroup's inside alone (marked since v251)."""
    for name in ("user.delegate", "trusted.delegate"):
        try:
            return os.getxattr(folder, name) == b"1"
        except OSError:
            continue
    return False


def manager_path() -> str:
    """The cgroup whose controllers a new scope of ours can have."""
    uid = os.geteuid()
    return f"/user.slice/user-{uid}.slice/user@{uid}.service" if uid else "/"


def obstacle() -> str | None:
    """Why systemd cannot be asked, with the fix, or None if it looks as if it can."""
    uid = os.geteuid()
    if _busctl() is None:
        return "systemd's `busctl` is not installed. Install it."
    if os.path.exists(_bus()):
        return None
    if uid == 0:
        return "the system bus is not running. Install and start dbus."
    return (
        f"this user has no systemd manager at {_bus()}. Run `pinfold setup`, or "
        f"`sudo loginctl enable-linger {uid}` "
        "(Debian and Ubuntu also need the package dbus-user-session), or give the service that "
        "runs Pinfold `Delegate=yes`."
    )


def enter_scope() -> str:
    """Move this process to a new scope, which ends with its last process. Returns its path."""
    pid = os.getpid()
    unit = f"pinfold-keeper-{pid}-{os.urandom(4).hex()}.scope"
    properties = (
        ("Description", "s", "Pinfold sandboxes"),
        ("PIDs", "au", "1", str(pid)),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        # Each sandbox has its own limit. Under a shared one, a fork bomb would stop the others.
        ("TasksMax", "t", str(2**64 - 1)),
    )
    _call_manager(
        *("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", str(len(properties))),
        *[word for entry in properties for word in entry],
        "0",
    )
    # The reply says only that a job is queued.
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline:
        for line in files.read("/proc/self/cgroup").splitlines():
            if line.startswith("0::") and line.endswith(f"/{unit}"):
                return line[3:]
        time.sleep(0.001)
    raise HostError(f"systemd did not start {unit}. Its journal says why.")


def _bus() -> str:
    uid = os.geteuid()
    # Not $XDG_RUNTIME_DIR, which cron lacks and `su` leaves pointing at another user's.
    return f"/run/user/{uid}/bus" if uid else "/run/dbus/system_bus_socket"


def _busctl() -> str | None:
    for folder in ("/usr/bin", "/bin", *os.environ.get("PATH", "").split(":")):
        if folder.startswith("/") and os.access(f"{folder}/busctl", os.X_OK):
            return f"{folder}/busctl"
    return None


def _call_manager(*call: str) -> None:
    service = "org.freedesktop.systemd1"
    argv = ["busctl", f"--address=unix:path={_bus()}", "--quiet", "call", service]
    argv += ["/org/freedesktop/systemd1", f"{service}.Manager", *call]
    reader, writer = os.pipe()
    try:
        try:
            actions = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, writer, 2)]
            pid = os.posix_spawn(_busctl() or "busctl", argv, {}, file_actions=actions)
        finally:
            os.close(writer)
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        said = b""
        while poller.poll(_TIMEOUT * 1000):
            if not (chunk := os.read(reader, 4096)):
                break
            said += chunk
        else:
            os.kill(pid, _SIGKILL)
            said = b"no answer"
    finally:
        os.close(reader)
    try:
        failed = os.waitpid(pid, 0)[1] != 0
    except ChildProcessError:  # SIGCHLD is ignored, so the status is lost.
        failed = bool(said)
    if failed:
        raise HostError(
            f"systemd gave no scope ({printable(os.fsdecode(said).strip(), 300)}). Start Pinfold "
            "in a unit with `Delegate=yes`, or set PINFOLD_CGROUP to an empty delegated cgroup."
        )
