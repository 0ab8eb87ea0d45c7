"""Files in a checkout that agents, editors and shells on the host obey, without being asked to."""

from __future__ import annotations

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
