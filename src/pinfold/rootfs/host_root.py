"""The fresh root that a sandbox gets when it has no image."""

from __future__ import annotations

import os
import pwd

from pinfold.rootfs.mount import File, Mount, Symlink, System
from pinfold.spec.errors import raise_if_exhausted

HOSTNAME = "pinfold"

# Root runs as this id inside. It has no capabilities there, and programs that see uid 0 count on
# them: tar, for one, tries to restore owners and fails.
_ORDINARY_ID = 1000

_SYSTEM = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/gnu/store",
)

_SYSTEM_PREFIXES = tuple(f"{folder}/" for folder in _SYSTEM)


def is_system(path: str) -> bool:
    return f"{path}/".startswith(_SYSTEM_PREFIXES)


def account() -> tuple[str, int, int]:
    """The name and ids of the user inside."""
    if os.geteuid() == 0:
        return "pinfold", _ORDINARY_ID, _ORDINARY_ID
    try:
        name = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        name = "pinfold"
    return name, os.geteuid(), os.getegid()


def home_path() -> str:
    """Where the sandbox's empty home goes: at the user's own, so that tools there are found."""
    home = os.path.realpath(os.path.expanduser("~"))
    odd = home in ("/", "/tmp") or is_system(home) or home.startswith(("/dev", "/proc", "/etc"))
    return "/home/pinfold" if odd or ":" in home or "\n" in home else home


def system_mounts(more: list[str]) -> list[Mount]:
    mounts: list[Mount] = []
    for path in _SYSTEM:
        if os.path.islink(path):
            mounts.append(Symlink(os.readlink(path), path))
        elif os.path.isdir(path):
            mounts.append(System(path, path))
    return mounts + [System(path, path) for path in more]


def text_of(path: str | os.PathLike[str]) -> str:
    """Empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError as error:
        raise_if_exhausted(error)
        return ""


def account_files(home: str, name: str, uid: int, gid: int) -> list[Mount]:
    home = home if home.isprintable() and ":" not in home else "/"
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    passwd = (f"root:x:0:0:root:/root:{shell}\n" if uid else "") + (
        f"{name}:x:{uid}:{gid}:{name}:{home}:{shell}\n"
        "nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
    )
    group = ("root:x:0:\n" if gid else "") + f"{name}:x:{gid}:\nnogroup:x:65534:\n"
    return [File(passwd, "/etc/passwd"), File(group, "/etc/group")]
