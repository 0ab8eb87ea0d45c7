"""`pinfold notebook`."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from pinfold.cli import settings as read
from pinfold.cli.flags import PATH, given, run_option
from pinfold.cli.messages import INTERRUPTED, say, write_all
from pinfold.cli.progress import counting
from pinfold.rootfs.mount import follow_links, within
from pinfold.spec.errors import FileError, InvalidError, StateError, printable, suppress_code
from pinfold.spec.limits import parse_size
from pinfold.spec.settings import FLAGS, FOREGROUND

if TYPE_CHECKING:
    from pinfold.client.blocking import Process, Sandbox
    from pinfold.client.notebook.document import Document
    from pinfold.client.notebook.values import CellText, CodeContext, Display

_SHARED = [name for name in FLAGS if name not in ("entrypoint", "timeout", *FOREGROUND)]
_LAB_PATIENCE = 120


@contextmanager
def _sandbox(settings: dict[str, Any]) -> Iterator[Sandbox]:
    """As `pinfold run` makes it. Being told to end is like Ctrl-C, so that work is saved."""
    from pinfold.cli import run
    from pinfold.cli.review import diff_path, review
    from pinfold.client.blocking import wrap_sandbox

    arguments, ports = read.sandbox_arguments(settings), read.published(settings)
    handle = run.create(arguments)
    if "save-diff" in settings:
        diff_path(settings)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with wrap_sandbox(run.start(handle)) as box:
        for port, host_port in ports:
            if (chosen := box.publish(port, host_port)) != host_port:
                say(f"port {port} is published at 127.0.0.1:{chosen}")
        yield box
        if arguments["review"]:
            review(handle.review(), settings)
    run.report(handle, settings)


@click.group()
def notebook() -> None:
    """Run a Jupyter notebook, or JupyterLab, in a sandbox.

    \b
    Examples:
      pinfold notebook run report.ipynb -o done.ipynb
      pinfold notebook lab --image code-interpreter
    """


@notebook.command()
@click.argument("source", metavar="IN.ipynb", type=PATH)
@click.option(
    "--out",
    "-o",
    "output",
    metavar="OUT.ipynb",
    type=PATH,
    required=True,
    help="Where to save it, which may be IN. Use - for standard output.",
)
@click.option("--kernel", metavar="NAME", help="A kernel or a language. Default: the notebook's.")
@click.option("--timeout", metavar="SECONDS", help="The longest that one cell may take.")
@click.option("--allow-errors", is_flag=True, help="Go on after a cell fails, and exit with 0.")
@click.option("--max-output", metavar="SIZE", default="64Mi", help="For one cell. Default: 64Mi.")
def run(
    source: str, output: str, kernel: str | None, allow_errors: bool, max_output: str, **flags: Any
) -> None:
    """Run a notebook's cells, and save it with their outputs.

    The sandbox is that of `pinfold run`. The notebook is saved even if a cell fails. The exit
    status is then 1, or 124 if it timed out, 130 after Ctrl-C, and 125 if Pinfold itself fails.

    \b
    Examples:
      pinfold notebook run report.ipynb -o done.ipynb
      pinfold notebook run train.ipynb -o train.ipynb --image code-interpreter --memory 4g
    """
    from pinfold.client.notebook.document import MAX_FILE, Document

    settings = read.with_config(given(flags))
    limits = {"timeout": read.timeout(settings), "max_output": parse_size("max-output", max_output)}
    try:
        with open(source, "rb") as file:
            size = min(os.fstat(file.fileno()).st_size or 1 << 26, MAX_FILE)
            document = Document(file.read(size + 1), source)
    except OSError as error:
        raise FileError(f"cannot read {printable(source)}: {error.strerror}") from None
    _start_beside(source, settings)
    try:
        with _saver(output, settings) as save, _sandbox(settings) as box:
            context = _context(box, [kernel] if kernel else document.kernels)
            try:
                status = _run_cells(box, context, document, limits, allow_errors)
            finally:
                save(document.to_bytes())
    except KeyboardInterrupt:
        status = INTERRUPTED
    sys.exit(status)


def _start_beside(source: str, settings: dict[str, Any]) -> None:
    """As in Jupyter, a notebook's relative paths start from its own folder."""
    workspace = read.sandbox_arguments(settings)["workspace"]
    folder = os.path.realpath(os.path.dirname(source) or ".")
    if workspace and within(folder, top := os.path.realpath(workspace)):
        settings.setdefault("cwd", os.path.relpath(folder, top))


@contextmanager
def _saver(output: str, settings: dict[str, Any]) -> Iterator[Callable[[bytes], None]]:
    """The folder is opened before any cell runs, so no link that a cell makes is followed."""
    if output == "-":
        yield lambda data: write_all(1, data)
        return
    real, links = follow_links(os.path.abspath(output))
    folder, name = os.path.split(real)
    problem = None
    if any(within(link.dest, top) for link in links for top in read.writable_folders(settings)):
        problem = "leads through a link that a sandbox could have made"
    elif os.path.exists(real) and not os.path.isfile(real):
        problem = "is not a plain file"
    elif not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        problem = "cannot be written: its directory is missing, or is not yours"
    if problem:
        raise InvalidError(f"the output {printable(output)} {problem}")
    mode = os.stat(real).st_mode & 0o777 if os.path.exists(real) else 0o666
    fd = os.open(folder, os.O_PATH)

    def save(data: bytes) -> None:
        draft = f".pinfold-{os.urandom(8).hex()}.ipynb"
        try:
            with open(draft, "xb", opener=lambda p, f: os.open(p, f, mode, dir_fd=fd)) as file:
                file.write(data)
            os.replace(draft, name, src_dir_fd=fd, dst_dir_fd=fd)
        except OSError as error:
            raise FileError(f"cannot save {printable(output)}: {error.strerror}") from None

    try:
        yield save
    finally:
        os.close(fd)


def _context(box: Sandbox, names: list[str]) -> CodeContext:
    for name in names[:-1]:
        with suppress_code("unknown_language"):
            return box.create_context(name)
    return box.create_context(names[-1])


def _run_cells(
    box: Sandbox, context: CodeContext, document: Document, limits: dict[str, Any], lenient: bool
) -> int:
    from pinfold.client.notebook.document import tagged

    with counting() as show:
        for number, cell in enumerate(document.cells, 1):
            first_line = cell.source.strip().splitlines()[0]
            show(number - 1, len(document.cells), printable(first_line, 40))
            so_far: list[CellText | Display] = []
            try:
                done = box.run_code(cell.source, context, on_output=so_far.append, **limits)
            except BaseException:
                document.record(cell, so_far)
                raise
            document.record(cell, done.outputs, done.error, done.count)
            if (error := done.error) and not (lenient or tagged(cell, "raises-exception")):
                break
        else:
            return 0
    why = printable(f"{error.name}: {error.value}")
    say(f"code cell {number} of {len(document.cells)} failed: {why}")
    return 124 if error.cause == "timeout" else 1


@notebook.command()
@click.option(
    "--port",
    metavar="PORT",
    type=click.IntRange(0, 65535),
    default=0,
    help="On 127.0.0.1. Default: a free one.",
)
def lab(port: int, **flags: Any) -> None:
    """Start JupyterLab in a sandbox, and print a link to it.

    The link has its token, and Ctrl-C ends it. The sandbox is that of `pinfold run`. JupyterLab
    must be in it: in the image, or installed beside Pinfold.

    \b
    Examples:
      pinfold notebook lab
      pinfold notebook lab --image code-interpreter --port 8888 --allow example.com
    """
    settings, token = read.with_config(given(flags)), os.urandom(24).hex()
    with _sandbox(settings) as box, ExitStack() as stack:
        inside = _free_port()
        if settings.get("network") == "host":
            inside = outside = port or inside
        else:
            outside = box.publish(inside, port)
        try:
            process = _start_lab(box, inside, token)
            stack.callback(process.kill)
            click.echo(f"http://127.0.0.1:{outside}/lab?token={token}")
            for piece in process:
                for line in piece.data.decode("utf-8", "replace").splitlines():
                    say(printable(line.replace(token, "…")))
            if not (result := process.wait()).ok:
                raise StateError(f"JupyterLab ended with status {result.exit_code}", "lab_failed")
        except KeyboardInterrupt:
            pass


def _free_port() -> int:
    import socket

    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def _start_lab(box: Sandbox, port: int, token: str) -> Process:
    from pinfold.client.blocking import twin_of
    from pinfold.client.notebook import kernel
    from pinfold.client.sandbox import interpreter_of

    pythons = interpreter_of(twin_of(box)).pythons
    for python in pythons.candidates():
        process = box.start([python, kernel.MAIN, "lab", str(port)], env={"JUPYTER_TOKEN": token})
        for _ in range(_LAB_PATIENCE * 10):
            with suppress_code("still_running"):
                result = process.wait(0.1)
                break
            if _listens(box, port):
                return process
        else:
            raise StateError(f"JupyterLab did not start within {_LAB_PATIENCE} s", "lab_failed")
        if result.exit_code not in kernel.NO_SUCH_PYTHON:
            said = printable(result.stderr.replace(token, "…").strip()[-1000:])
            raise StateError(f"JupyterLab did not start: {said}", "lab_failed")
    raise pythons.lacking("jupyterlab")


def _listens(box: Sandbox, port: int) -> bool:
    try:
        box.connect(port).close()
    except (OSError, StateError):
        return False
    return True


for _command in (run, lab):
    _command.params += map(run_option, _SHARED)
