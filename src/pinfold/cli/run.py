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

    from pinfold.client.sandbox import AsyncSandbox
    from pinfold.spec.values import Result

_MAX_BLOCKED_SHOWN = 20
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
    from pinfold.client.sandbox import AsyncSandbox
    from pinfold.concurrency.waiting import drive

    settings = read.with_config(flags)
    arguments = read.sandbox_arguments(settings)
    timeout, ports = read.timeout(settings), read.published(settings)
    if not command and not ("image" in settings or "snapshot" in settings):
        raise InvalidError("give a command, as in: pinfold run -- pytest -q")
    box = AsyncSandbox(**arguments)
    if "save-diff" in settings:
        from pinfold.cli.review import diff_path

        diff_path(settings)  # Refused now, and not after an hour's work.
    _start(box, settings, command)
    box._current.get().awaits_deletion = False
    foreground = Foreground(box._current.get())
    try:
        for port, host_port in ports:
            chosen = drive(box.publish(port, host_port))
            if chosen != host_port:
                say(f"port {port} is published at 127.0.0.1:{chosen}")
        result = foreground.run(_with_entrypoint(box, settings, command), timeout)
        if arguments["review"]:
            from pinfold.cli.review import review

            changes = drive(box.review())
            foreground.finish()
            review(changes, settings)
    finally:
        drive(box.close())
        foreground.finish()
    _report(box, settings, result)
    if result.signal == _signal.SIGINT:
        dismiss()
        foreground.pass_on_interrupt()
    return result.exit_code or int(foreground.lost_output or not result.ok)


def _start(box: AsyncSandbox, settings: dict[str, Any], command: list[str]) -> None:
    from pinfold.concurrency.waiting import drive

    if command and "/" in command[0]:
        box._programs = (os.path.abspath(command[0]),)
    if box._spec.network:
        from pinfold.kernel import process

        most = process.getrlimit(process.RLIMIT_NOFILE)[1]
        process.setrlimit(process.RLIMIT_NOFILE, most, most)  # The gateway's connections.
    if "image" not in settings:
        drive(box.__aenter__())
        return
    from pinfold.cli.progress import pull_progress

    with pull_progress(settings["image"]) as box._progress:
        drive(box.__aenter__())


def _with_entrypoint(box: AsyncSandbox, settings: dict[str, Any], command: list[str]) -> list[str]:
    """As under Docker, the command replaces CMD, and follows ENTRYPOINT."""
    lease = box._current.get().start.lease
    if "entrypoint" in settings:
        if lease is None:
            raise InvalidError("entrypoint needs an image")
        command = [*filter(None, [settings["entrypoint"]]), *command]
    elif lease:
        command = [*lease.image.config.entrypoint, *(command or lease.image.config.cmd)]
    if not command:
        raise InvalidError("give a command, as there is no ENTRYPOINT or CMD to run")
    return command


def _report(box: AsyncSandbox, settings: dict[str, Any], result: Result) -> None:
    if result.cause in _CAUSES:
        values = {name: printable(settings.get(name, "")) for name in ("timeout", "disk")}
        say(_CAUSES[result.cause].format(**values))
    if not (box._spec.network and box._spec.network.policy):
        return
    import shlex

    from pinfold.concurrency.waiting import drive
    from pinfold.network import report

    log = drive(box.network_log())
    blocked = report.blocked(log)
    for denial in blocked[:_MAX_BLOCKED_SHOWN]:
        say(f"blocked {denial}")
    if len(blocked) > _MAX_BLOCKED_SHOWN:
        say(f"blocked {len(blocked) - _MAX_BLOCKED_SHOWN} more; --audit FILE lists them all")
    if settings.get("learn"):
        flags = " ".join(f"--allow {shlex.quote(target)}" for target in report.learned(log))
        say(f"this run needed: {flags}" if flags else "this run needed no network")
