"""`pinfold run`."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import os

from pinfold.cli.messages import report_failure, say
from pinfold.cli.reporting import OFFLINE, say_blocked, say_cause
from pinfold.host.keeper_client import dismiss, keeper
from pinfold.spec.errors import InvalidError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from pinfold.backends.local.handle import LocalHandle
    from pinfold.client.sandbox import AsyncSandbox


def run_and_exit(flags: dict[str, Any], command: list[str]) -> NoReturn:
    gc.set_threshold(50_000)  # What the imports make is not garbage.
    try:
        status = (_re_enter if "name" in flags else _run)(flags, command)
    except (Exception, KeyboardInterrupt) as error:
        dismiss()  # First, as an interrupt is reported by dying of it.
        status = report_failure(error)
    dismiss()
    os._exit(status)


def _re_enter(flags: dict[str, Any], command: list[str]) -> int:
    """A sandbox that exists has its own settings, whatever pinfold.toml is in this directory."""
    from pinfold.backends.named import locations, rpc
    from pinfold.host.state import state_dir
    from pinfold.spec.checks import check_name

    folder = locations.named(state := state_dir(), check_name(flags["name"]))
    if not (folder and locations.is_served(folder)):
        rpc.daemon(state).close()  # It starts while the rest is imported.
    from pinfold.cli import run_named

    if not folder or "config" in flags:
        from pinfold.cli.settings import with_config

        flags = with_config(flags)
    return run_named.run(flags, command)


def _run(flags: dict[str, Any], command: list[str]) -> int:
    keeper()  # It starts while the rest is imported.
    from pinfold.cli import settings as read

    settings = read.with_config(flags)
    if "name" in settings:
        from pinfold.cli import run_named

        return run_named.run(settings, command)
    if settings.get("detach"):
        raise InvalidError("--detach needs --name NAME, by which to find the sandbox again")
    if settings.get("docker"):
        from pinfold.cli import run_named

        return run_named.run_once(settings, command)
    arguments = read.sandbox_arguments(settings)
    timeout, ports = read.timeout(settings), read.published(settings)
    if not command and not ("image" in settings or "snapshot" in settings):
        raise InvalidError("give a command, as in: pinfold run -- pytest -q")
    handle = create(arguments, command[0] if command else "")
    from pinfold.backends.named.unnamed import ControlSocket
    from pinfold.cli.foreground import Foreground
    from pinfold.cli.run_notices import RunNotices
    from pinfold.concurrency.waiting import drive

    if "save-diff" in settings:
        from pinfold.cli.review import diff_path

        diff_path(settings)  # Refused now, and not after an hour's work.
    box, handle.awaits_deletion = start(handle), False
    foreground = Foreground(handle.channel(), handle.spec.runtime, handle.spec.env)
    control = ControlSocket(handle, command)
    try:
        for port, host_port in ports:
            chosen = drive(box.publish(port, host_port))
            if chosen != host_port:
                say(f"port {port} is published at 127.0.0.1:{chosen}")
        if "entrypoint" in settings and handle.about.host_root:
            raise InvalidError("entrypoint needs an image")
        words = handle.about.command(command, settings.get("entrypoint"))
        spec = handle.spec
        with RunNotices(
            handle.id, spec.workspace, spec.ask, spec.hold_config, spec.review
        ) as run_notices:
            result = foreground.run(
                words, timeout=timeout, ssh_agent=bool(settings.get("ssh-agent"))
            )
        offline = bool(result.exit_code) and _lacked_network(handle)
        if arguments["review"]:
            from pinfold.cli.review import review

            changes = drive(box.review())
            foreground.finish()
            review(changes, settings)
    finally:
        control.close()
        drive(box.close())
        foreground.finish()
    report(handle, settings, result.cause)
    run_notices.conclude(stopped=True)
    if offline:
        say(OFFLINE)
    if result.signal == _signal.SIGINT:
        dismiss()
        foreground.pass_on_interrupt()
    return result.exit_code or int(foreground.lost_output or not result.ok)


def _lacked_network(handle: LocalHandle) -> bool:
    from pinfold.backends.local.network import lacked_network

    return lacked_network(handle.spec, handle.instance)


def create(arguments: dict[str, Any], program: str = "") -> LocalHandle:
    """`program` is mounted too, if it is a path outside what is shared."""
    from pinfold.runtimes.base import runtime_named
    from pinfold.spec.sandbox import make_spec

    if "name" in arguments:
        raise InvalidError("name has no use here; give --no-config if it comes from pinfold.toml")
    runtime_named((spec := make_spec(**arguments)).runtime).prepare(spec)
    from pinfold.backends.local.backend import LocalBackend
    from pinfold.rootfs.plan import Extras

    extras = Extras(programs=[os.path.abspath(program)] if "/" in program else [])
    return LocalBackend().create(spec, arguments.get("snapshot"), extras=extras)


def start(handle: LocalHandle) -> AsyncSandbox:
    from pinfold.client.sandbox import sandbox_over
    from pinfold.concurrency.waiting import drive

    if handle.spec.network:
        from pinfold.kernel import process

        most = process.getrlimit(process.RLIMIT_NOFILE)[1]
        process.setrlimit(process.RLIMIT_NOFILE, most, most)  # The gateway's connections.
    if handle.spec.image is None:
        return drive(sandbox_over(handle).__aenter__())
    from pinfold.cli.progress import pull_progress

    with pull_progress(handle.spec.image) as handle.progress:
        return drive(sandbox_over(handle).__aenter__())


def report(handle: LocalHandle, settings: dict[str, Any], cause: str = "exited") -> None:
    say_cause(cause, settings)
    if not (handle.spec.network and handle.spec.network.policy):
        return
    import shlex

    from pinfold.network.report import learned

    say_blocked(log := handle.network_log())
    if settings.get("learn"):
        flags = " ".join(f"--allow {shlex.quote(target)}" for target in learned(log))
        say(f"this run needed: {flags}" if flags else "this run needed no network")
