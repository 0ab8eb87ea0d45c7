"""The command line."""

from __future__ import annotations

import gc as collector  # Importing the gc command makes `gc` here the name of its module.
import sys

from pinfold.cli.messages import fill_closed_streams, report_failure, show_warnings


def main() -> None:
    try:
        fill_closed_streams()
        show_warnings()
        _dispatch(sys.argv[1:])
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(report_failure(error))


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["run"] and sys.platform == "linux":
        # Importing Click takes longer than running a sandbox, so a well-formed `run` goes without.
        from pinfold.cli.run_options import parse_plain

        if (parsed := parse_plain(arguments[1:])) is not None:
            from pinfold.cli.run import run_and_exit

            run_and_exit(*parsed)
    collector.disable()  # What the imports make is not garbage, now or at the exit.
    from pinfold.cli.group import pinfold

    for name in arguments[:1]:
        pinfold.commands.get(name)
    collector.freeze()
    collector.enable()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Left to find them itself on Windows, Click would expand the * and $NAME meant for a sandbox.
    pinfold(arguments, prog_name="pinfold")
