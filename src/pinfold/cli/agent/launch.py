"""From a preset, the flags and the checkout to `pinfold run --name`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from pinfold.backends.named import locations, store
from pinfold.backends.named.handle import NamedHandle
from pinfold.backends.named.settings import policy_of
from pinfold.cli import run_named
from pinfold.cli import settings as read
from pinfold.cli.agent import checkout, home, login
from pinfold.cli.agent.preset import Preset, load
from pinfold.cli.messages import say
from pinfold.host.state import state_dir
from pinfold.rootfs import reviews
from pinfold.rootfs.mount import within
from pinfold.rootfs.shares import real_workspace
from pinfold.spec.checks import check_name
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.network import SCHEME_PORTS, Network, Rule, format_endpoint, parse_endpoint
from pinfold.spec.settings import FLAGS
from pinfold.spec.volumes import parse_volume

_MODULE = "pinfold.backends.named.supplement"
_SUPPLEMENT = f"{_MODULE}:Supplement"
_PASSED = ("COLORTERM", "TERM_PROGRAM", "NO_COLOR", "TZ")
_BROUGHT = "/opt/pinfold-agent"
# The image's own agent comes first, and so does its Node.js.
_IN_IMAGE = f'PATH=$PATH:{_BROUGHT}/bin; own=$(command -v "$1") || own=$0; shift; exec "$own" "$@"'


def launch(
    name: str, flags: dict[str, Any], arguments: list[str], branch: str | None, show_env: bool
) -> int:
    """Gives the exit status."""
    here = os.getcwd()
    top = flags.get("workspace") or os.path.relpath(checkout.top_of(here))
    workspace = real_workspace(os.path.expanduser(top))
    preset = load(name, workspace)
    if branch is not None:
        _settings(preset, flags, workspace)  # So that a wrong flag makes no worktree.
        flags, former = _anchored(flags), workspace
        workspace = checkout.worktree(former, branch)
        same = os.path.join(workspace, os.path.relpath(here, former))
        os.chdir(same if within(here, former) and os.path.isdir(same) else workspace)
        preset = load(name, workspace)
    settings, supplement, stored = _settings(preset, flags, workspace)
    writable = read.writable_folders(settings)
    keeps = not (settings.get("home") or (stored and stored["settings"]["home"]))
    if not keeps:  # There, a mount point may be several directories deep.
        shown = (os.path.expanduser(path) for path in preset.show)
        settings["ro"] = [*filter(os.path.isdir, shown), *settings.get("ro", ())]
    supplement["volumes"] = home.volumes(preset, writable) if keeps else []
    command = [*preset.command, *arguments]
    if _has_image(settings, stored):
        command, brought = _bring(command, writable)
        supplement["volumes"] += brought
    earlier = stored["extensions"].get(_SUPPLEMENT, {}) if stored else {}
    # What was hidden stays so, or the agent could uncover a file by having git track it.
    known = {*earlier.get("hide", ()), *earlier.get("shown", ()), *checkout.env_files(workspace)}
    env_files = sorted(filter(os.path.isfile, known))
    supplement |= {"hide": [], "shown": env_files} if show_env else {"hide": env_files}
    with ExitStack() as stack:

        def before(handle: NamedHandle) -> None:
            from pinfold.client.blocking import wrap_sandbox
            from pinfold.client.sandbox import sandbox_over

            _announce(handle, supplement, workspace)
            box = wrap_sandbox(sandbox_over(handle))
            home.copy_in(preset, box.rootfs, inside := _own_home(box, handle, preset), writable)
            home.seed(preset, box.rootfs, inside)
            if preset.login and os.isatty(0) and not settings.get("detach"):
                stack.enter_context(login.Logins(box, preset.login, writable))

        return run_named.run(settings, command, before, extensions={_SUPPLEMENT: supplement})


def _anchored(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, as they must be given from another directory. `hide` moves along."""
    flags = {name: value for name, value in flags.items() if name != "workspace"}
    for name, value in flags.items():
        if (kind := FLAGS[name].kind) == "path":
            flags[name] = os.path.abspath(os.path.expanduser(value))
        elif kind == "paths":
            flags[name] = [os.path.abspath(os.path.expanduser(path)) for path in value]
        elif kind == "volumes":
            flags[name] = [*map(parse_volume, value)]
    return flags


def _settings(
    preset: Preset, flags: dict[str, Any], workspace: str
) -> tuple[dict[str, Any], dict[str, Any], store.Stored | None]:
    """What is stored with the sandbox, what is not, and its record if it exists."""
    own = {key: value for key, value in preset.settings.items() if key not in ("allow", "deny")}
    defaults = {"ask": True, "hold-config": True} | own
    settings = read.with_config(flags | {"workspace": workspace}, defaults)
    settings.setdefault("name", checkout.sandbox_name(preset.name, workspace))
    for key, value in settings.items():
        read.check_value(key, value)
    tops, guarded = read.writable_folders(settings), read.as_arguments(settings).get("ro", ())
    for place in [preset.path, os.path.realpath(preset.path)] if preset.path else ():
        if any(within(place, t) for t in tops) and not any(within(place, g) for g in guarded):
            why = f"the agent could change its own preset; give --ro {os.path.dirname(place)}"
            raise InvalidError(printable(why), "config_untrusted")
    folder = locations.named(state_dir(), check_name(settings["name"]))
    stored = store.load(folder) if folder else None
    if not _has_image(settings, stored) and not shutil.which(preset.command[0]):
        program = printable(preset.command[0])
        raise InvalidError(f"{program} is not on your PATH; install it first", "agent_missing")
    env = {name: os.environ[name] for name in _PASSED if name in os.environ}
    env |= {"BROWSER": login.BROWSER} if preset.login else {}
    supplement: dict[str, Any] = {"env": env | preset.variables, "secrets": [], "copies": {}}
    hosts = [*preset.settings.get("allow", ()), *_providers(preset, supplement)]
    mode = settings.get("network") or (stored and stored["settings"]["network"])
    if mode in ("deny", "host") or (stored and mode is None):
        settings.pop("ask", None)
    else:
        _add_rules(settings, hosts, preset.settings.get("deny", []), stored)
    return settings, supplement, stored


def _has_image(settings: dict[str, Any], stored: store.Stored | None) -> bool:
    if stored or "snapshot" not in settings:
        return bool(stored["base"]["image"]) if stored else settings.get("image", "host") != "host"
    from pinfold.backends.local.snapshots import record_of

    return bool(record_of(settings["snapshot"])["image"])


def _providers(preset: Preset, supplement: dict[str, Any]) -> list[str]:
    """Make a secret of each key that is set. Gives the hosts that those and the URLs need."""
    hosts, taken = [], set[str]()
    for provider in preset.providers:
        keys = [key for key in provider.keys if os.environ.get(key) and key not in taken]
        where = f"https://{provider.host}"
        if url := os.environ.get(provider.url):
            if "@" in (parts := urlsplit(url)).netloc or parts.scheme not in SCHEME_PORTS:
                raise InvalidError(f"{provider.url} must be an http(s) URL without a login in it")
            where, supplement["env"][provider.url] = f"{parts.scheme}://{parts.netloc}", url
        if keys or url:
            scheme, _, authority = where.partition("://")
            host, port = parse_endpoint(authority)
            hosts.append(format_endpoint(host, port or SCHEME_PORTS[scheme]))
        taken.update(keys)
        supplement["secrets"] += [f"{key}@{where}" for key in keys]
        if provider.same and keys:
            supplement["copies"] |= {key: keys[0] for key in provider.keys if key not in keys}
    return hosts


def _add_rules(
    settings: dict[str, Any], allow: list[str], deny: list[str], stored: store.Stored | None
) -> None:
    """The preset's rules give way to the user's: those given now, and those that are stored."""
    rules = _rules(settings.get("allow", ()), settings.get("deny", ()))
    if stored and stored["settings"]["network"] != "host":
        rules += policy_of(stored["settings"]).rules
    for new in dict.fromkeys(_rules(allow, deny)):
        ports = (old.port for old in rules if old.host == new.host)
        if not any(new.port is None or port in (None, new.port) for port in ports):
            settings[new.action] = [*settings.get(new.action, ()), new.target]


def _rules(allow: Iterable[str], deny: Iterable[str]) -> list[Rule]:
    policy = Network.parse("open", allow=allow, deny=deny).policy
    return [*policy.rules] if policy else []


def _bring(command: list[str], writable: list[str]) -> tuple[list[str], list[list[str]]]:
    """For an image that lacks the agent: the host's, with the host's Node.js if it is a script."""
    found = shutil.which(command[0])
    real = os.path.realpath(found) if found else ""
    if not real or any(within(path, top) for top in writable for path in (real, found or "")):
        return command, []
    above, modules, rest = real.partition("/node_modules/")
    place = f"{_BROUGHT}/node_modules" if modules else f"{_BROUGHT}/{os.path.basename(real)}"
    volumes = [[(above + modules).rstrip("/"), place, "ro"]]
    with open(real, "rb") as file:
        first = file.readline(200)
    if first.startswith(b"#!") and b"node" in first and (node := shutil.which("node")):
        volumes.append([os.path.realpath(node), f"{_BROUGHT}/bin/node", "ro"])
    return ["/bin/sh", "-c", _IN_IMAGE, f"{place}/{rest}".rstrip("/"), *command], volumes


def _own_home(box: Any, handle: NamedHandle, preset: Preset) -> str:
    """In an image, root has made the directories above each mount."""
    top = handle.about.env["HOME"]
    if not handle.about.host_root and handle.about.uid:
        for path in (*preset.keep, *preset.show):
            while (path := os.path.dirname(path)) != "~":
                inside = top.rstrip("/") + path[1:]
                if path not in preset.keep and box.rootfs.exists(inside):
                    box.rootfs.as_user(0).chown(inside, str(handle.about.uid))
    return top


def _announce(handle: NamedHandle, supplement: dict[str, Any], workspace: str) -> None:
    """What is so, which in a sandbox that was running may not be what was asked for."""
    restart = f"`pinfold stop {handle.name}`, and start the agent again"
    if handle.created:
        say(f"made the sandbox {handle.name}, which keeps its files until `pinfold rm`")
    hidden = handle.call(f"{_MODULE}:hidden")

    def listed(paths: list[str]) -> str:
        names = [printable(os.path.relpath(path, workspace), 100) for path in paths[:10]]
        return ", ".join(names) + f" and {len(paths) - 10} more" * (len(paths) > 10)

    if open_ones := [path for path in supplement["hide"] if path not in hidden]:
        raise InvalidError(
            f"the sandbox is running, and can read {listed(open_ones)}. Give --show-env, or to "
            f"hide that, {restart}.",
            "setting_conflict",
        )
    if supplement["hide"]:
        say(f"hiding {listed(supplement['hide'])} from the agent; --show-env shows that")
    elif still := [path for path in supplement.get("shown", ()) if path in hidden]:
        say(f"{listed(still)} stays hidden, by --hide or since the sandbox was running")
    keys = (entry.rpartition("@")[0] for entry in supplement["secrets"])
    if missing := [key for key in keys if key not in handle.about.env]:
        why = "its host is not allowed, or the sandbox was running already"
        say(f"the agent does not get {', '.join(missing)}: {why}")
    for kept in reviews.made_since(handle.state, workspace, 0)[-3:]:
        say(f"earlier changes are still held back: pinfold review {kept.id}")
