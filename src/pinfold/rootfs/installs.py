"""On the host's root, a place of the sandbox's own for what package managers install.

Their usual places are the host's, and read-only: /usr, and often ~/.local and ~/.cargo too.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from pinfold.protocol import STAGED_PATH
from pinfold.rootfs.mount import File, Mount, Subtree, Symlink, within

PREFIX = "/var/local"
_STAND_INS = "/var/lib/pinfold/bin"
_VARIABLES = {
    "PYTHONUSERBASE": PREFIX,  # pip goes there by itself when it cannot write Python's own folder.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "NPM_CONFIG_PREFIX": PREFIX,
    "CARGO_INSTALL_ROOT": PREFIX,
    "GOBIN": f"{PREFIX}/bin",
    "UV_TOOL_DIR": f"{PREFIX}/uv/tools",
    "UV_TOOL_BIN_DIR": f"{PREFIX}/bin",
    "PIPX_HOME": f"{PREFIX}/pipx",
    "PIPX_BIN_DIR": f"{PREFIX}/bin",
}


def had_one(layers: Sequence[str]) -> bool:
    """So that a snapshot or a fork of a named sandbox keeps its programs."""
    return any(os.path.lexists(layer + PREFIX) for layer in layers)


def variables(env: Mapping[str, str], workspace: str | None) -> dict[str, str]:
    """What is installed goes before the host's programs, but after a virtualenv's."""
    entries = env["PATH"].split(":")
    first = [top for top in (env.get("VIRTUAL_ENV"), workspace) if top]
    own = [entry for entry in entries if any(within(entry, top) for top in first)]
    path = [*own, f"{PREFIX}/bin", _STAND_INS, *entries]
    return _VARIABLES | {"PATH": ":".join(dict.fromkeys(path))}


def mounts(tools: Sequence[Mount], home: str) -> list[Mount]:
    """The packages of the host's `pip install --user` are still found."""
    found: list[Mount] = [Subtree("root", PREFIX[1:], PREFIX)]
    for name in ("apt", "apt-get", "sudo"):
        if os.path.exists(f"/usr/bin/{name}"):
            found.append(Symlink(f"{STAGED_PATH}/share/stand-ins/apt", f"{_STAND_INS}/{name}"))
    for mount in tools:
        if os.path.dirname(mount.dest) == f"{home}/.local/lib":
            packages = f"{PREFIX}/lib/{os.path.basename(mount.dest)}/site-packages"
            found.append(File(f"{mount.dest}/site-packages\n", f"{packages}/host.pth"))
    return found
