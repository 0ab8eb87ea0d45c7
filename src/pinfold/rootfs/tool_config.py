"""Files in a checkout that agents, editors and shells on the host obey, without being asked to."""

from __future__ import annotations

import os
import stat
import time

_CLOCK_REALTIME_COARSE = 5
_AGENTS = ".claude .mcp.json .codex .gemini .opencode opencode.json opencode.jsonc .aider.conf.yml"
_EDITORS = ".cursor .vscode .zed .devcontainer .devcontainer.json"
_SHELLS = ".envrc mise.toml .mise.toml mise.local.toml"
NAMES = frozenset(f"{_AGENTS} {_EDITORS} {_SHELLS} pinfold.toml".split())
# These hold whole checkouts and packages, which are no settings.
_NOT_SETTINGS = ((".claude", "worktrees"), (".opencode", "node_modules"))


def is_obeyed(path: str) -> bool:
    """For a path in a workspace. Case is folded, because its file system may fold it."""
    parts = path.casefold().split("/")
    for at, part in enumerate(parts):
        if part == "node_modules":
            return False
        if part in NAMES and tuple(parts[at : at + 2]) not in _NOT_SETTINGS:
            return True
    return False


def now() -> int:
    """By the clock that files are stamped with, which may be a tick behind."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def changed_since(folder: str, moment: int) -> list[str]:
    """The names in `folder` itself that are obeyed, and were written since `moment`."""
    found = []
    for name in sorted(NAMES):
        paths = [f"{folder}/{name}"]
        for path in paths:
            try:
                if (info := os.lstat(path)).st_ctime_ns >= moment:
                    found.append(name)
                    break
                if stat.S_ISDIR(info.st_mode):
                    inside = (f"{path}/{each}" for each in os.listdir(path))
                    paths += (each for each in inside if is_obeyed(each[len(folder) + 1 :]))
            except OSError:
                continue
    return found
