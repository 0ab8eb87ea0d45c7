"""What a sandbox is. Every edge builds one of these, and nothing below checks the values again."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pinfold.spec.checks import (
    MAX_PATHS,
    check_env,
    check_flag,
    check_path,
    check_text,
    check_user,
    shown,
)
from pinfold.spec.errors import HostError, InvalidError, PinfoldWarning, printable
from pinfold.spec.limits import Gpus, Limits, parse_gpus, parse_limits
from pinfold.spec.runtimes import DEFAULT, RUNTIMES, can
from pinfold.spec.settings import ARGUMENTS, CONFINES, GATEWAY, having

if TYPE_CHECKING:
    from pinfold.spec.joins import Join
    from pinfold.spec.network import Network
    from pinfold.spec.runtimes import RuntimeName as RuntimeName
    from pinfold.spec.secrets import Vault
    from pinfold.spec.volumes import Volume
else:
    RuntimeName = Literal[*RUNTIMES]

_FILESYSTEMS = ("workspace", "host")


class Spec(NamedTuple):
    workspace: str | None
    ro: tuple[str, ...]
    rw: tuple[str, ...]
    alias: dict[str, str]
    volumes: tuple[Volume, ...]
    home: str | None
    env: dict[str, str]
    cwd: str | None
    review: bool
    track_changes: bool
    tools: bool
    userns: bool
    filesystem: str
    image: str | None
    user: str | None
    limits: Limits
    gpus: Gpus | None
    network: Network | None  # None is no network, without the cost of importing the policy.
    vault: Vault | None
    allow_private: bool
    audit: str | None
    runtime: RuntimeName = DEFAULT
    hide: tuple[str, ...] = ()
    hold_config: bool = False
    ask: bool = False
    join: tuple[Join, ...] = ()
    no_new_privileges: bool = False
    any_runtime: bool = False  # None was asked for, so a live snapshot may bring its own.


def require_linux(what: str = "a sandbox on this machine") -> None:
    if sys.platform != "linux":
        raise HostError(
            f"{what} needs Linux. From here, use a server that runs `pinfold serve`, with "
            "pinfold.connect(), `pinfold exec` or `pinfold mcp --url`."
        )


def make_spec(**given: Any) -> Spec:
    """Check the settings of a sandbox, which are the table's ARGUMENTS."""
    if unknown := given.keys() - ARGUMENTS.keys():
        raise InvalidError(f"there is no setting {shown(min(unknown))}")
    values: dict[str, Any] = {}
    limits: dict[str, Any] = {}
    network: dict[str, Any] = {}
    parts = {"limit": limits, "mode": network, "rules": network, "snapshot": {}}
    parts["name"] = {}
    for name, row in ARGUMENTS.items():
        value = given.get(name, row.default)
        if row.kind in parts:  # These are checked together, or by whoever stores them.
            parts[row.kind][name] = value
        else:
            values[name] = _CHECKS[row.kind](name, value)
    values["track_changes"] |= values["review"]
    values["audit"] = values["audit"] and os.path.abspath(values["audit"])
    values["hide"] = _in_workspace(values["hide"], values["workspace"])
    values["vault"] = values.pop("secrets")
    if values["ask"] and network["network"] in (None, "allowlist"):
        from pinfold.spec.network import Policy

        network["network"] = Policy()  # An allowlist, though it may start empty.
    values["any_runtime"] = given.get("runtime") is None and given.get("snapshot") is not None
    spec = Spec(**values, limits=parse_limits(**limits), network=_network(network))
    _check_together(spec, values | limits)
    return spec


def warn_of_slips(spec: Spec) -> None:
    """For a new sandbox: what is honoured, but may not be what was meant."""
    for path in spec.hide:
        if not os.path.lexists(path):
            message = f"hide {printable(path)}: the host has no such path yet"
            warnings.warn(message, PinfoldWarning, stacklevel=2)


def _filesystem(name: str, value: object) -> str:
    if value not in _FILESYSTEMS:
        raise InvalidError(f'{name} must be "workspace" or "host", not {shown(value)}')
    return str(value)


def check_runtime(value: object) -> RuntimeName:
    """The runtime that was asked for, or else the one that PINFOLD_RUNTIME names."""
    name = "runtime"
    if value is None:
        name, value = "PINFOLD_RUNTIME", os.environ.get("PINFOLD_RUNTIME") or DEFAULT
    for known in RUNTIMES:
        if isinstance(value, str) and value.lower() == known:
            return known
    choices = " or ".join(f'"{known}"' for known in RUNTIMES)
    raise InvalidError(f"{name} must be {choices}, not {shown(value)}")


def _network(settings: dict[str, Any]) -> Network | None:
    given = {name: value for name, value in settings.items() if value not in (None, ())}
    if given in ({}, {"network": "deny"}):
        return None
    from pinfold.spec.network import Network

    return Network.parse(**given)


def _volumes(entries: object) -> tuple[Volume, ...]:
    if entries in (None, (), []):
        return ()
    from pinfold.spec.volumes import parse_volumes

    return parse_volumes(entries)


def _joins(value: object) -> tuple[Join, ...]:
    if value in (None, {}):
        return ()
    from pinfold.spec.joins import parse_joins

    return parse_joins(value)


def _vault(secrets: Any) -> Vault | None:
    if secrets in (None, (), []):
        return None
    from pinfold.spec.secrets import Vault, parse_secrets

    if not isinstance(secrets, Vault):
        listed = isinstance(secrets, Iterable) and not isinstance(secrets, str | bytes)
        secrets = list(secrets) if listed else [None]
        if not all(isinstance(entry, str) for entry in secrets):
            raise InvalidError(
                'secrets is a Vault, or a list like ["TOKEN@example.com"]', "secret_invalid"
            )
    return parse_secrets(secrets, os.environ)


def _check_together(spec: Spec, values: dict[str, Any]) -> None:
    for row in having(GATEWAY):
        if values[row.name] and not (spec.network and spec.network.policy):
            raise InvalidError(f'{row.name} needs a gateway: give allow, or network "open"')
    if spec.join and spec.network and spec.network.mode == "host":
        raise InvalidError('join cannot be used with network "host"')
    if spec.gpus and not can(spec.runtime, "gpus"):
        raise InvalidError(f"gpus cannot be used with the {spec.runtime} runtime")
    if spec.filesystem == "host" and not can(spec.runtime, "host_filesystem"):
        raise InvalidError(f'filesystem="host" cannot be used with the {spec.runtime} runtime')
    if both := set(spec.ro) & set(spec.rw):
        raise InvalidError(f"{printable(min(both))} is given as both ro and rw")
    if spec.review and spec.workspace is None:
        raise InvalidError("review needs a workspace whose changes it can hold back")
    for row in having(CONFINES) if spec.filesystem == "host" else ():
        if values[row.name]:
            raise InvalidError(f'{row.name} cannot be used with filesystem="host"')


def _absolute(name: str, value: object) -> str:
    path = check_path(name, value)
    if not path.startswith("/"):
        raise InvalidError(f"{name} must be an absolute path, not {shown(path)}")
    return "/" + os.path.normpath(path).lstrip("/")


def _in_workspace(paths: tuple[str, ...], workspace: str | None) -> tuple[str, ...]:
    if workspace is None and not all(map(os.path.isabs, paths)):
        raise InvalidError("hide needs a workspace, which its paths are relative to")
    return tuple(os.path.abspath(os.path.join(workspace or "", path)) for path in paths)


def _paths(name: str, values: object, check: Callable[[str, object], str]) -> tuple[str, ...]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidError(f"{name} must be a list of paths, not a {type(values).__name__}")
    paths = tuple(dict.fromkeys(check(name, value) for value in values))
    if len(paths) > MAX_PATHS:
        raise InvalidError(f"{name} has {len(paths)} paths, and the limit is {MAX_PATHS}")
    return paths


def _aliases(alias: object) -> dict[str, str]:
    if alias is None:
        return {}
    if not isinstance(alias, Mapping):
        raise InvalidError("alias must map each path inside to its target in the workspace")
    if len(alias) > MAX_PATHS:
        raise InvalidError(f"alias has {len(alias)} paths, and the limit is {MAX_PATHS}")
    return {_absolute("alias", k): check_path("an alias's target", v) for k, v in alias.items()}


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "switch": check_flag,
    "path": lambda name, value: None if value is None else check_path(name, value),
    "inner path": lambda name, value: None if value is None else check_path(name, value),
    "paths": lambda name, values: _paths(name, values, _absolute),
    "hidden": lambda name, values: _paths(name, values, check_path),
    "aliases": lambda _, value: _aliases(value),
    "volumes": lambda _, value: _volumes(value),
    "env": lambda _, value: check_env(value),
    "filesystem": _filesystem,
    "runtime": lambda _, value: check_runtime(value),
    "image": lambda name, value: None if value in (None, "host") else check_text(name, value),
    "user": lambda _, value: check_user(value),
    "gpus": lambda _, value: parse_gpus(value),
    "joins": lambda _, value: _joins(value),
    "secrets": lambda _, value: _vault(value),
}
