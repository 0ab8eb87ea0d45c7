"""How the command line speaks for itself: on standard error, under its own name."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
import warnings

from pinfold.spec.errors import PinfoldError, out_of_descriptors, printable

OWN_FAILURE, INTERRUPTED, READER_GONE = 125, 130, 141


def fill_closed_streams() -> None:
    """Or a socket of ours could take the number of a standard stream that is closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) < 3:
        stream = open(fd, "w" if fd else "r", encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, ("stdin", "stdout", "stderr")[fd], stream)
    os.close(fd)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # Another program that shares the descriptor made it non-blocking.
            import select

            select.select([], [fd], [])


def say(text: str) -> None:
    try:
        write_all(2, f"pinfold: {text}\n".encode("utf-8", "backslashreplace"))
    except OSError:
        pass


def show_warnings() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")


def report_failure(error: BaseException) -> int:
    """Say why a command cannot go on, and give its exit status. Only a bug shows a traceback."""
    _drop_unwritable_output()
    if isinstance(error, KeyboardInterrupt):
        if sys.platform != "win32":  # A shell leaves a loop only if its child died of the signal.
            _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
            os.kill(os.getpid(), _signal.SIGINT)
        return INTERRUPTED
    if isinstance(error, BrokenPipeError):
        return READER_GONE
    if isinstance(error := out_of_descriptors(error) or error, PinfoldError):
        say(str(error))
    elif isinstance(error, OSError):
        say(printable(_explain(error)))
    else:
        import traceback

        say(f"this is a fault in Pinfold:\n{''.join(traceback.format_exception(error))}")
    return OWN_FAILURE


def _explain(error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and not error.filename:
        try:
            os.getcwd()
        except FileNotFoundError:
            return "the current directory no longer exists; cd to one that does"
    return f"{error.filename or 'cannot go on'}: {error.strerror or error}"


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, complain, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
