"""From the flags of `pinfold run` and pinfold.toml to the arguments of a sandbox."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from pinfold.rootfs.mount import within
from pinfold.spec.checks import check_name, check_timeout, shown
from pinfold.spec.errors import ImageError, InvalidError, printable
from pinfold.spec.sandbox import make_spec
from pinfold.spec.settings import ARGUMENTS, FLAGS, NETWORK, having

if TYPE_CHECKING:
    from pinfold.cli.config import ConfigFile

CONFIG_NAME = "pinfold.toml"


def config_home() -> str:
    chosen = os.environ.get("XDG_CONFIG_HOME", "")
    return f"{chosen if os.path.isabs(chosen) else os.path.expanduser('~/.config')}/pinfold"


def with_config(
    flags: dict[str, Any], defaults: dict[str, Any] | None = None, local: bool = True
) -> dict[str, Any]:
    """The flags, over pinfold.toml, the user's config.toml and `defaults`. Lists are joined.

    The user's file is for sandboxes that are `local`, and not a server's.
    """
    merged = _layered(flags, defaults or {}, local)
    if local and merged.get("allow-packages"):
        from pinfold.cli.packages import with_indexes

        merged = with_indexes(merged, writable_folders(merged))
    return merged


def _layered(flags: dict[str, Any], below: dict[str, Any], local: bool) -> dict[str, Any]:
    if flags.get("no-config"):
        if "config" in flags:
            raise InvalidError("--config and --no-config contradict each other")
        return _over(below, flags)
    folder = _path(flags.get("workspace", "."))
    path = _absolute(flags["config"]) if "config" in flags else os.path.join(folder, CONFIG_NAME)
    own_path = f"{config_home()}/config.toml"
    has_own = local and os.path.lexists(own_path)
    if not (has_own or "config" in flags or os.path.lexists(path)):
        return _over(below, flags)
    from pinfold.cli.config import ConfigFile

    own = ConfigFile(own_path, os.path.abspath(folder)) if has_own else None
    project = ConfigFile(path) if "config" in flags or os.path.lexists(path) else None
    if own:
        check_values(own)
        below = _over(below, own.settings)
    merged = _over(_over(below, project.settings if project else {}), flags)
    tops = [os.path.realpath(folder), *writable_folders(merged)]
    alone = merged.get("no-workspace") or "snapshot" in merged
    shared = None if alone else os.path.realpath(folder)
    for config in filter(None, (own, project)):
        places = (config.path, os.path.realpath(config.path))
        exposed = any(within(place, top) for top in tops for place in places)
        came_along = config is project and "config" not in flags
        if not (exposed or came_along) or config.is_trusted():
            continue
        if keys := config.widening(shared):
            check_values(config)
            name = "" if config is project else f" {printable(config.path)}"
            raise InvalidError(
                f"{printable(config.path)} widens the sandbox's access with {', '.join(keys)}, and "
                f"you have not trusted it as it is now. Read it and run `pinfold trust{name}`, "
                "or give --no-config.",
                "config_untrusted",
            )
        if config is project:  # It adds to what the user has set, and changes none of it.
            added = {
                k: v for k, v in config.settings.items() if isinstance(v, list) or k not in below
            }
            merged = _over(_over(below, added), flags)
    return merged


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    overruled = [key for name in above if above[name] for key in FLAGS[name].overrules]
    overruled += [row.flag for row in having(NETWORK)] if above.get("network") == "deny" else []
    merged = {name: value for name, value in below.items() if name not in overruled}
    for name, value in above.items():
        merged[name] = merged.get(name, []) + value if isinstance(value, list) else value
    return merged


def check_values(config: ConfigFile) -> None:
    """Refuse a value that is wrong in itself. Nobody should be asked to trust one."""
    with config.naming():
        for name, value in config.settings.items():
            check_value(name, value)


def check_value(name: str, value: Any) -> None:
    """Whatever the other settings and the environment are."""
    row, alone = FLAGS[name], {name: value}
    timeout(alone)
    published(alone)
    if row.kind == "env":
        make_spec(env=dict(entry.partition("=")[::2] for entry in value))
    elif row.kind == "name":
        check_name(value)
    elif row.kind == "secrets":
        from pinfold.spec.secrets import parse_secrets

        parse_secrets(value, {entry.rpartition("@")[0]: "set" for entry in value})
    elif row.kind == "snapshot":
        from pinfold.backends.local.snapshots import Snapshot

        try:
            Snapshot(value)
        except ImageError as error:  # It need not exist yet.
            if isinstance(error, InvalidError):
                raise
    elif row.kind == "image":
        from pinfold.images import reference

        if not reference.id_prefix(value):
            reference.parse(value)
    elif row.arity != "switch" and alone != {"network": "allowlist"}:  # Its hosts are another key.
        make_spec(**{"network": "open"} | as_arguments(alone))


def writable_folders(settings: dict[str, Any]) -> list[str]:
    """The real paths that this command, or an earlier one with these settings, can write."""
    given = [_workspace(settings), settings.get("home"), *settings.get("rw", ())]
    if "volume" in settings:
        from pinfold.spec.volumes import parse_volumes

        volumes = parse_volumes(settings["volume"])
        given += [each.source for each in volumes if each.mode == "rw" and not each.is_named]
    given += ["/"] * (settings.get("filesystem") == "host")
    return [os.path.realpath(_path(path)) for path in given if path]


def _path(given: str) -> str:
    # The shell leaves the ~ in --home=~/x alone.
    return os.path.expanduser(given)


def _absolute(given: str) -> str:
    if not given:
        raise InvalidError("a path is empty")
    return os.path.abspath(_path(given))


def as_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """The library's arguments for these flags, and no others."""
    readers: dict[str, Callable[[Any], Any]] = {
        "path": _absolute,
        "paths": lambda paths: [*map(_absolute, paths)],
        "hidden": lambda paths: [*map(_absolute, paths)],
        "aliases": lambda entries: dict(map(_alias, entries)),
        "env": variables,
    }
    arguments = {}
    for name, row in ARGUMENTS.items():
        if (value := settings.get(row.flag)) is not None:
            value = readers[row.kind](value) if row.kind in readers else value
            arguments[name] = not value if row.default is True else value
    return arguments


def sandbox_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    arguments = as_arguments({"ro": [], "rw": []} | settings | {"workspace": None})
    arguments |= {
        "workspace": _workspace(settings),  # It stays relative, which makes it suspect.
        "review": bool(settings.get("review") or settings.get("apply") or "save-diff" in settings),
        "track_changes": False,
    }
    if settings.get("learn"):
        if settings.get("network", "open") != "open":
            raise InvalidError("--learn opens the network, so it cannot go with another --network")
        arguments["network"] = "open"
    if arguments["workspace"] and "cwd" not in arguments:
        here, top = os.getcwd(), os.path.realpath(arguments["workspace"])
        if here != top and within(here, top):
            arguments["cwd"] = os.path.relpath(here, top)
    return arguments


def _workspace(settings: dict[str, Any]) -> str | None:
    if settings.get("no-workspace") and "workspace" in settings:
        raise InvalidError("--workspace and --no-workspace contradict each other")
    if "workspace" in settings:
        return _path(settings["workspace"])
    return None if settings.get("no-workspace") or "snapshot" in settings else "."


def _alias(entry: str) -> tuple[str, str]:
    path, equals, target = entry.partition("=")
    if not equals:
        raise InvalidError(f"alias {shown(entry)} is not PATH=TARGET")
    return path, _path(target)


def variables(entries: Iterable[str]) -> dict[str, str]:
    return dict(map(_variable, entries))


def _variable(entry: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    if not equals and name not in os.environ:
        # Unquoted, since `--env $TOKEN` puts the secret itself here.
        what = name if name.isidentifier() and name.isupper() and len(name) < 20 else "a variable"
        raise InvalidError(
            f"env names {what}, which is not set here. Export it, or give NAME=VALUE."
        )
    return name, value if equals else os.environ[name]


def timeout(settings: dict[str, Any]) -> float | None:
    if "timeout" not in settings:
        return None
    try:
        return check_timeout(float(settings["timeout"]))
    except ValueError:
        return check_timeout(settings["timeout"])


def published(settings: dict[str, Any]) -> list[tuple[int, int]]:
    """Each port inside, and the host's port for it."""
    pairs = []
    for entry in settings.get("publish", ()):
        ports = entry.split(":")
        if len(ports) > 2 or not all(p.isascii() and p.isdigit() and len(p) < 6 for p in ports):
            raise InvalidError(f"publish {shown(entry)} is not PORT or HOST_PORT:PORT")
        pairs.append((int(ports[-1]), int(ports[0])))
        if not (pairs[-1][0] and max(pairs[-1]) < 65536):
            raise InvalidError(f"publish {shown(entry)}: a port is from 1 to 65535", "port_invalid")
    return pairs
