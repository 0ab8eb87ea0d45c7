"""The state directory. docs/internals/state.md describes what is in it."""

from __future__ import annotations

import os
import sys

from pinfold.spec.errors import HostError, printable

FORMAT = 1
_PRIVATE = ("images", "layers", "run", "server", "volumes")


def state_path() -> str:
    data = os.environ.get("XDG_DATA_HOME", "")
    if not data.startswith("/"):
        data = os.path.expanduser("~/.local/share")
    chosen = os.environ.get("PINFOLD_HOME") or os.path.join(data, "pinfold")
    return os.path.realpath(os.path.expanduser(chosen))


def state_dir() -> str:
    """The state directory's real path. It is made on first use, and its format is checked."""
    path = state_path()
    marker = os.path.join(path, "format")
    try:
        if not os.path.exists(marker):
            os.makedirs(path, 0o700, exist_ok=True)
            _check_owner(path)
            if not os.listdir(path):  # One with other things in it is not ours to close.
                os.chmod(path, 0o700)
            # These hold setuid programs and world-writable folders, which no one else may reach.
            for name in _PRIVATE:
                os.makedirs(f"{path}/{name}", 0o700, exist_ok=True)
            write_whole(marker, b"%d\n" % FORMAT)
        _check_owner(path)
        with open(marker, "rb") as file:
            found = file.read(32).strip()
    except OSError as error:
        raise HostError(
            f"cannot use the state directory {printable(path)}: {error.strerror}. "
            "Set PINFOLD_HOME to a directory that you can write.",
            "state_unusable",
        ) from None
    if found != b"%d" % FORMAT:
        raise HostError(
            f"the state directory {printable(path)} has format "
            f"{printable(found.decode('latin-1'))}, and this Pinfold reads format {FORMAT}. "
            "Upgrade Pinfold, or set PINFOLD_HOME.",
            "state_unusable",
        )
    return path


def _check_owner(path: str) -> None:
    if sys.platform != "win32" and os.stat(path).st_uid != os.geteuid():
        raise OSError(0, "it belongs to another user")


def write_whole(path: str, data: bytes, mode: int = 0o666, durable: bool = True) -> None:
    """Replace a small file, so that a reader sees the old content or the new."""
    staged = f"{path}.{os.urandom(6).hex()}.new"
    try:
        with open(staged, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(staged, path)
    except BaseException:
        if os.path.exists(staged):
            os.unlink(staged)
        raise
