"""A home of its own for whichever uid this is, even one with no passwd entry.

IPython and Jupyter run the code that they find in their folders, so no other uid may write there.
This runs inside a sandbox or a container, on Python 3.8 or later, with the standard library alone.
"""

from __future__ import annotations

import os
import stat

_HOMES = ("/var/lib/pinfold/homes", "/var/tmp", "/tmp", "/dev/shm")
# An image may point these at one folder for everybody. Unset, they all lead into HOME.
_FOLDER_VARIABLES = (
    "IPYTHONDIR",
    "JUPYTER_CONFIG_DIR",
    "JUPYTER_DATA_DIR",
    "JUPYTER_RUNTIME_DIR",
    "MPLCONFIGDIR",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
)


def _is_ours(path: str, follow: bool = True) -> bool:
    try:
        info = os.stat(path, follow_symlinks=follow)
    except OSError:
        return False
    # Group write is what a umask of 002 gives, where each user has a group of the same number.
    shared = info.st_mode & (0o002 if info.st_gid == info.st_uid != 0 else 0o022)
    mine = stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid()
    return mine and not shared and os.access(path, os.W_OK | os.X_OK)


def _claim(path: str, follow: bool = True) -> bool:
    try:
        os.mkdir(path, 0o700)
    except OSError:
        pass
    return _is_ours(path, follow)


def private_folder(name: str, parents: tuple[str, ...] = _HOMES) -> str:
    """A folder that only this uid can write, and the same one each time."""
    for parent in parents:
        for attempt in range(100):  # Another uid may have taken the name, or put a link there.
            path = f"{parent}/{name}-{os.geteuid()}" + (f".{attempt}" if attempt else "")
            if _claim(path, follow=False):
                return path
            if not os.path.lexists(path):
                break
    raise OSError(f"uid {os.geteuid()} can make no directory in {', '.join(parents)}")


def prepare(if_possible: bool = False) -> None:
    """Point this process's environment at folders that are its user's alone."""
    try:
        _prepare()
    except OSError:
        if not if_possible:
            raise


def _prepare() -> None:
    home = os.environ.get("HOME", "")
    if home == "/" or not _is_ours(home):
        home = os.environ["HOME"] = private_folder("pinfold-home")
    for name in _FOLDER_VARIABLES:
        path = os.environ.get(name)
        if path is not None and not _is_ours(path):
            below_ours = not os.path.lexists(path) and _is_ours(os.path.dirname(path))
            if not below_ours:
                del os.environ[name]
    usual = f"{home}/.ipython"
    if "IPYTHONDIR" not in os.environ and os.path.lexists(usual) and not _is_ours(usual):
        os.environ["IPYTHONDIR"] = private_folder("pinfold-ipython")
    if "USER" not in os.environ and "LOGNAME" not in os.environ:
        import pwd

        try:
            pwd.getpwuid(os.geteuid())
        except KeyError:
            os.environ["USER"] = f"uid{os.geteuid()}"  # getpass.getuser() would raise.
