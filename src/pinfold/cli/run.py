"""`pinfold run`."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from pinfold.cli.messages import report_failure, say
from pinfold.host.keeper_client import dismiss, keeper
from pinfold.spec.errors import InvalidError, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from pinfold.backends.local.handle import LocalHandle
    from pinfold.client.sandbox import AsyncSandbox

_MAX_BLOCKED_SHOWN = 20
_OFFLINE = (
    "the command tried to use the network, and the sandbox has none; --allow HOST gives it one "
    "host, and --network open any public one"
)
_CAUSES = {
    "timeout": "the command was ended after {timeout} s",
    "out_of_memory": "the command ran out of memory; --memory sets the limit",
    "too_many_processes": "the command started too many processes; --pids sets the limit",
    "disk_full": "the command wrote more than the {disk} that --disk allows",
}


def run_and_exit(flags: dict[str, Any], command: list[str]) -> NoReturn:
    try:
        keeper()  # It starts while the rest is imported.
        status = _run(flags, command)
    except (Exception, KeyboardInterrupt) as error:
        dismiss()  # First, as an interrupt is reported by dying of it.
        status = report_failure(error)
    dismiss()
    os._exit(status)


def _run(flags: dict[str, Any], command: list[str]) -> int:
    from pinfold.cli import settings as read
    from pinfold.cli.foreground import Foreground
    from pinfold.concurrency.waiting import drive

    settings = read.with_config(flags)
    arguments = read.sandbox_arguments(settings)
    timeout, ports = read.timeout(settings), read.published(settings)
    if not command and not ("image" in settings or "snapshot" in settings):
        raise InvalidError("give a command, as in: pinfold run -- pytest -q")
    handle = create(arguments, command[0] if command else "")
    if "save-diff" in settings:
        from pinfold.cli.review import diff_path

        diff_path(settings)  # Refused now, and not after an hour's work.
    box, handle.awaits_deletion = start(handle), False
    foreground = Foreground(handle)
    try:
        for port, host_port in ports:
            chosen = drive(box.publish(port, host_port))
            if chosen != host_port:
                say(f"port {port} is published at 127.0.0.1:{chosen}")
        if "entrypoint" in settings and handle.about.host_root:
            raise InvalidError("entrypoint needs an image")
        result = foreground.run(handle.about.command(command, settings.get("entrypoint")), timeout)
        offline = bool(result.exit_code) and _lacked_network(handle)
        if arguments["review"]:
            from pinfold.cli.review import review

            changes = drive(box.review())
            foreground.finish()
            review(changes, settings)
    finally:
        drive(box.close())
        foreground.finish()
    report(handle, settings, result.cause)
    if offline:
        say(_OFFLINE)
    if result.signal == _signal.SIGINT:
        dismiss()
        foreground.pass_on_interrupt()
    return result.exit_code or int(foreground.lost_output or not result.ok)


def _lacked_network(handle: LocalHandle) -> bool:
    from pinfold.backends.local.network import lacked_network

    return lacked_network(handle.spec, handle.instance)


def create(arguments: dict[str, Any], program: str = "") -> LocalHandle:
    """`program` is mounted too, if it is a path outside what is shared."""
    from pinfold.backends.local.backend import LocalBackend
    from pinfold.rootfs.plan import Extras
    from pinfold.spec.sandbox import make_spec

    extras = Extras(programs=[os.path.abspath(program)] if "/" in program else [])
    return LocalBackend().create(make_spec(**arguments), arguments.get("snapshot"), extras=extras)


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
    if cause in _CAUSES:
        values = {name: printable(settings.get(name, "")) for name in ("timeout", "disk")}
        say(_CAUSES[cause].format(**values))
    if not (handle.spec.network and handle.spec.network.policy):
        return
    import shlex

    from pinfold.network.report import blocked as denials
    from pinfold.network.report import learned

    log = handle.network_log()
    blocked = denials(log)
    for denial in blocked[:_MAX_BLOCKED_SHOWN]:
        say(f"blocked {denial}")
    if len(blocked) > _MAX_BLOCKED_SHOWN:
        say(f"blocked {len(blocked) - _MAX_BLOCKED_SHOWN} more; --audit FILE lists them all")
    if settings.get("learn"):
        flags = " ".join(f"--allow {shlex.quote(target)}" for target in learned(log))
        say(f"this run needed: {flags}" if flags else "this run needed no network")
