"""`pinfold doctor`."""

from __future__ import annotations

import os
import sys
import warnings
from functools import partial
from typing import TYPE_CHECKING

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json
from pinfold.cli.progress import working
from pinfold.spec.errors import PinfoldError, printable
from pinfold.spec.runtimes import RUNTIMES
from pinfold.spec.sandbox import RuntimeName, check_runtime

if TYPE_CHECKING:
    from pinfold.host.doctor import Finding

_SHARING = {
    "overlay": "each file's content is stored and cached once",
    "reflink": "each file's content is stored once, and cached for each layer",
    "links": "files that are the same in every way are stored once",
    "none": "only whole layers are shared; more takes Linux 6.16, XFS or Btrfs",
}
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


def _image_trial() -> Finding:
    """An image of one file, in which execd's own Python uses a capability of the image's root."""
    import tempfile
    from contextlib import ExitStack
    from pathlib import Path

    from pinfold import Sandbox
    from pinfold.backends.local.origin import image_store
    from pinfold.host import staged_python
    from pinfold.host.doctor import Finding
    from pinfold.host.state import state_dir

    name = f"pinfold-doctor:{os.urandom(6).hex()}"
    try:
        with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            Path(folder, "name").write_text(name)
            store = image_store(state_dir())
            store.import_image(folder, name)
            stack.callback(store.remove, name, force=True)
            python = staged_python.command(staged_python.folder(state_dir()))[:-1]
            with Sandbox(image=name) as box:
                code = "import posix; posix.chroot('/')"
                result = box.run([*python, "-c", code], env=staged_python.ENVIRONMENT)
    except PinfoldError as error:
        return Finding("images", "warning", str(error).partition("\n")[0])
    if not result.ok:
        said = printable(result.stderr.strip().rpartition("\n")[2])
        return Finding("images", "warning", f"an image's root cannot use its capabilities: {said}")
    return Finding("images", "ok", "started one, and its root used a capability")


def _sharing() -> Finding:
    from pinfold.backends.local.origin import image_store
    from pinfold.host.doctor import Finding
    from pinfold.host.state import state_dir

    try:
        mode = image_store(state_dir()).sharing()
    except PinfoldError as error:
        return Finding("image sharing", "warning", str(error).partition("\n")[0])
    return Finding("image sharing", "ok", f"{mode}: {_SHARING[mode]}")


def show_findings(findings: list[Finding]) -> None:
    for name, status, detail, fix in findings:
        click.echo(f"{click.style(f'{status:8}', fg=_COLOURS[status])} {name}: {detail}")
        if fix:
            click.echo(f"         Fix: {fix}")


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
        findings, chosen = [*examine(), _image_trial(), _sharing()], check_runtime(None)
        for each in RUNTIMES:  # The default's trial is the last word.
            found = runtime_named(each).examine(partial(_trial, each))
            spared = found.status == "failure" and each != chosen  # Nothing gets it unasked.
            findings.append(found._replace(status="warning") if spared else found)
    if as_json:
        show_json([finding._asdict() for finding in findings])
    else:
        show_findings(findings)
    sys.exit(any(finding.status == "failure" for finding in findings))
