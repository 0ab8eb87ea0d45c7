"""`pinfold doctor`."""

from __future__ import annotations

import sys
import warnings
from functools import partial
from typing import TYPE_CHECKING

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json
from pinfold.cli.progress import working
from pinfold.spec.errors import PinfoldError
from pinfold.spec.runtimes import RUNTIMES
from pinfold.spec.sandbox import RuntimeName, check_runtime

if TYPE_CHECKING:
    from pinfold.host.doctor import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}


def _trial(runtime: RuntimeName, name: str) -> Finding:
    from pinfold.client.blocking import Sandbox
    from pinfold.host.doctor import Finding

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with Sandbox(runtime=runtime) as box:
                result = box.run(["true"])
    except PinfoldError as error:
        return Finding(name, "failure", str(error).partition("\n")[0])
    if not result.ok:
        return Finding(name, "failure", f"`true` ended with status {result.exit_code}")
    if caught:
        return Finding(name, "warning", str(caught[0].message))
    return Finding(name, "ok", "started one and ran a command in it")


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Check this machine, and say how to fix what it lacks.

    The exit status is 1 if no sandbox can start. A warning costs only the features that it names.

    \b
    Example:
      pinfold doctor
    """
    from pinfold.host.doctor import examine
    from pinfold.runtimes.base import runtime_named

    with working("Checking"):
        findings, chosen = examine(), check_runtime(None)
        for each in reversed(RUNTIMES):  # The default's trial is the last word.
            findings.append(runtime_named(each).examine(partial(_trial, each), each == chosen))
    if as_json:
        show_json([finding._asdict() for finding in findings])
    else:
        for name, status, detail, fix in findings:
            click.echo(f"{click.style(f'{status:8}', fg=_COLOURS[status])} {name}: {detail}")
            if fix:
                click.echo(f"         Fix: {fix}")
    sys.exit(any(finding.status == "failure" for finding in findings))
