"""What one agent needs.

A preset is a pinfold.toml with the further keys in docs/reference/agents.md.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from pinfold.cli.config import ConfigFile
from pinfold.cli.settings import check_values, config_home
from pinfold.spec.checks import shown
from pinfold.spec.errors import InvalidError

_BUILT_IN = os.path.join(os.path.dirname(__file__), "presets")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PATH = re.compile(r"~(/(?!\.\.?(/|$))[^/\0]+)+")
_IN_HOME = ("keep", "show", "copy")
_LISTS = ("command", "login", *_IN_HOME)


@dataclass(frozen=True)
class Provider:
    """Whichever of `keys` are set go to `host`, or to the URL in the variable `url`."""

    keys: list[str]
    host: str
    url: str = ""
    same: bool = False  # The keys are names for one thing, so those that are not set get it too.


@dataclass
class Preset:
    name: str
    path: str | None = None  # The user's own file.
    settings: dict[str, Any] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    login: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    show: list[str] = field(default_factory=list)
    copy: list[str] = field(default_factory=list)
    providers: list[Provider] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    seed: dict[str, str | dict[str, Any]] = field(default_factory=dict)


def _folders() -> tuple[str, str]:
    return _BUILT_IN, f"{config_home()}/agents"


def names() -> list[str]:
    files = [name for folder in filter(os.path.isdir, _folders()) for name in os.listdir(folder)]
    return sorted({name.removesuffix(".toml") for name in files if name.endswith(".toml")})


def load(name: str, workspace: str) -> Preset:
    """The user's file of that name is laid over the built-in one. Lists grow, but for `command`."""
    paths = [f"{folder}/{name}.toml" for folder in _folders()] if _NAME.fullmatch(name) else []
    if not any(map(os.path.lexists, paths)):
        raise InvalidError(
            f"there is no agent {shown(name)}, only {', '.join(names())}. A file in "
            f"{_folders()[1]} adds one.",
            "agent_unknown",
        )
    preset = Preset(name)
    for path in filter(os.path.lexists, paths):
        file = ConfigFile(path, workspace, more=(*_LISTS, "providers", "variables", "seed"))
        check_values(file)
        with file.naming():
            _add(preset, file.more)
        for key, value in file.settings.items():
            known = preset.settings.get(key, [])
            preset.settings[key] = known + value if isinstance(value, list) else value
        preset.path = path if path == paths[1] else None
    if not preset.command:
        raise InvalidError(f'{paths[1]}: give the command, as in command = ["{name}"]')
    return preset


def _strings(name: str, value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(v, str) and "\0" not in v for v in value):
        raise InvalidError(f"{name} is a list of strings")
    return value


def _add(preset: Preset, keys: dict[str, Any]) -> None:
    for name in _LISTS:
        values = _strings(name, keys.get(name, []))
        for value in values:
            if name in _IN_HOME and not _PATH.fullmatch(value):
                raise InvalidError(f"{name} takes paths that start with ~/, not {shown(value)}")
            if name == "login" and not re.match(r"https://[^/@?#\\]+/", value):
                raise InvalidError(f"login takes the start of https URLs, not {shown(value)}")
        if name == "command":
            preset.command = values or preset.command
        else:
            setattr(preset, name, [*dict.fromkeys([*getattr(preset, name), *values])])
    variables = keys.get("variables", {})
    if not isinstance(variables, dict) or not all(map(_VARIABLE.fullmatch, variables)):
        raise InvalidError("variables is a table of environment variables")
    _strings("each of variables", [*variables.values()])
    preset.variables |= variables
    seed = keys.get("seed", {})
    if not isinstance(seed, dict) or not all(
        _PATH.fullmatch(path) and isinstance(value, str | dict) for path, value in seed.items()
    ):
        raise InvalidError("seed maps paths that start with ~/ to text, or to a table for JSON")
    preset.seed |= seed
    providers = keys.get("providers", [])
    try:
        new = [Provider(**each) for each in providers]
        words = [word for p in new for word in (*_strings("keys", p.keys), p.url or "_")]
        if not all(map(_VARIABLE.fullmatch, words)) or not all(p.host.strip() for p in new):
            raise TypeError
    except (TypeError, AttributeError):
        raise InvalidError(
            "each of providers has keys and host, and may have url and same"
        ) from None
    preset.providers = new + preset.providers  # The first for a key wins.
