"""`pinfold run --name`."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from pinfold.backends.named import locations
from pinfold.backends.named.backend import NamedBackend
from pinfold.backends.named.handle import NamedHandle
from pinfold.cli import reporting
from pinfold.cli.messages import say, write_all
from pinfold.spec.errors import InvalidError, StateError

if TYPE_CHECKING:
    from pinfold.backends.named.store import Definition

SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
_DOCKER = "pinfold.api.docker.inside:Inside"
_REVIEWING = ("review", "apply", "save-diff")


def enter(settings: dict[str, Any], program: str = "", **more: Any) -> NamedHandle:
    """Create or re-enter the sandbox that `settings` name. `more` is added to its definition."""
    backend, name = NamedBackend(), settings["name"]
    if settings.get("learn"):
        raise InvalidError("--learn cannot go with --name, which would keep the network open")
    definition: Definition = {"programs": [os.path.abspath(program)] if "/" in program else []}
    given: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    exists = locations.named(backend.state, name)
    if not exists or settings.keys() - {"name", "detach", "cwd", "entrypoint", "no-config"}:
        from pinfold.cli import settings as read

        arguments = read.sandbox_arguments(settings) | {"track_changes": True}
        asked = {*read.as_arguments(settings)} - {"name", "cwd"}
        asked |= {"workspace"} if settings.get("no-workspace") else set()
        asked |= {"review"} if any(settings.get(flag) for flag in _REVIEWING) else set()
        given = {key: arguments[key] for key in asked}
        defaults = arguments | {"cwd": settings.get("cwd")}
        definition["ports"] = [[*pair, "127.0.0.1"] for pair in read.published(settings)]
        definition["passed"] = [entry for entry in settings.get("env", ()) if "=" not in entry]
    if settings.get("docker"):
        more["extensions"] = more.get("extensions", {}) | {_DOCKER: {}}
    handle = backend.enter(name, given, defaults, **definition | more)  # type: ignore[arg-type]
    if exists or not defaults.get("image"):
        handle.start()
        return handle
    from pinfold.cli.progress import pull_progress

    with pull_progress(defaults["image"]) as handle.progress:
        handle.start()
    return handle


def run(
    settings: dict[str, Any],
    command: list[str],
    before: Callable[[NamedHandle], object] = lambda _: None,
    **more: Any,
) -> int:
    """Gives the exit status. `before` is called once the sandbox runs."""
    timeout = None
    if settings.get("detach"):
        for flag in ("timeout", "apply", "save-diff", "ssh-agent"):
            if settings.get(flag):
                raise InvalidError(f"--{flag} cannot go with --detach, as nobody waits for the end")
    if "timeout" in settings or "save-diff" in settings:
        from pinfold.cli import settings as read
        from pinfold.cli.review import diff_path

        timeout = read.timeout(settings)
        if "save-diff" in settings:
            diff_path(settings)  # Refused now, and not after an hour's work.
    with closing(enter(settings, command[0] if command else "", **more)) as handle:
        if settings.get("docker") and "DOCKER_HOST" not in handle.about.env:
            raise InvalidError(f"it runs without --docker; run `pinfold stop {handle.name}` first")
        say_ports(handle)
        before(handle)
        about, entrypoint = handle.about, settings.get("entrypoint")
        if entrypoint is not None and about.host_root:
            raise InvalidError("entrypoint needs an image")
        if settings.get("detach"):
            return _detach(handle, settings, command)
        idle = not (command or entrypoint or about.entrypoint or about.cmd)
        words = SHELL if idle else about.command(command, entrypoint)
        cwd = settings.get("cwd") or place_inside(handle)
        return foreground(handle, settings, words, cwd=cwd, timeout=timeout)


def run_once(settings: dict[str, Any], command: list[str]) -> int:
    """For what only the daemon can serve: a named sandbox that goes with its command."""
    name = f"run-{os.urandom(4).hex()}"
    reviewed = any(settings.get(flag) for flag in ("review", *_REVIEWING))
    try:
        return run(settings | {"name": name}, command, auto_remove=not reviewed)
    finally:
        with suppress(StateError):  # It has gone by itself.
            NamedBackend().open(name).remove(force=True)


def _detach(handle: NamedHandle, settings: dict[str, Any], command: list[str]) -> int:
    about, entrypoint = handle.about, settings.get("entrypoint")
    own = handle.created and (about.entrypoint or about.cmd) and entrypoint is None
    words = about.command(command, entrypoint) if command or entrypoint or own else []
    handle.detach(entrypoint=True, command=words, cwd=settings.get("cwd") or place_inside(handle))
    write_all(1, f"{handle.id}\n".encode())
    return 0


def say_ports(handle: NamedHandle) -> None:
    for port, host_port, host in handle.ports:
        if host_port != port:
            say(f"port {port} is published at {host}:{host_port}")


def place_inside(handle: NamedHandle) -> str | None:
    """The current directory, if that is below the workspace and no other is stored."""
    top, here = handle.settings["workspace"], os.getcwd()
    below = top and here.startswith(f"{top}/") and not handle.settings["cwd"]
    return os.path.relpath(here, top) if below else None


def foreground(handle: NamedHandle, settings: dict[str, Any], words: list[str], **how: Any) -> int:
    """Run a command in a sandbox that has been entered, leave that, and say what is worth it."""
    from pinfold.cli.foreground import Foreground
    from pinfold.cli.run_notices import RunNotices

    own = handle.settings
    online = isinstance(own["network"], dict)
    earlier = handle.ask("verdicts")[0] if online else 0
    command = Foreground(handle.channel(), own["runtime"], own["env"], outlived=True)
    try:
        asks, holds = own.get("ask", False), own.get("hold_config", False)
        with RunNotices(handle.id, own["workspace"], asks, holds, own["review"]) as run_notices:
            result = command.run(words, ssh_agent=bool(settings.get("ssh-agent")), **how)
        stops = holds and handle.name is not None and handle.ask("is_last")[0]
        offline = bool(result.exit_code) and not online and handle.ask("lacked_network")[0]
        log = handle.network_log(earlier) if online else None
        if "name" in settings and own["review"] and handle.ask("is_last")[0]:
            from pinfold.cli.review import review

            held = handle.review()
            command.finish()
            review(held, settings)
        elif "name" in settings and own["review"]:
            say(f"the sandbox runs on; `pinfold apply {handle.name}` applies its changes")
    finally:
        handle.close()
        command.finish()
    limits = {"timeout": f"{how.get('timeout') or 0:g}", "disk": f"{own['disk']} bytes"}
    reporting.say_cause(result.cause, limits | settings)
    if log is not None:
        reporting.say_blocked(log)
    run_notices.conclude(stops)
    if offline:
        way = f"`pinfold allow {handle.name or handle.id} HOST` gives it one host"
        say(f"the command tried to use the network, and the sandbox has none; {way}")
    if result.signal == _signal.SIGINT:
        command.pass_on_interrupt()
    return result.exit_code or int(command.lost_output or not result.ok)
