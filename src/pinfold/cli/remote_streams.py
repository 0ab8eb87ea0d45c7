"""This process's standard streams, joined to a process in a remote sandbox."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pinfold.cli.messages import write_all
from pinfold.client.blocking import Process
from pinfold.spec.errors import PinfoldError
from pinfold.spec.values import Result

_EOF_SECONDS = 0.25


def feed(process: Process, *, terminal: bool = False) -> None:
    """Pass standard input on, from another thread."""

    def pump() -> None:
        with suppress(PinfoldError):
            with suppress(OSError):
                while data := os.read(0, 1 << 16):
                    process.write(data)
            process.close_stdin()
            while terminal:  # A Ctrl-D ends only one read, and a change of mode may drop it.
                time.sleep(_EOF_SECONDS)
                process.close_stdin()

    threading.Thread(target=pump, daemon=True).start()


def show(process: Process) -> Result:
    for stream, data in process:
        write_all(1 if stream == "stdout" else 2, data)
    return process.wait()


@contextmanager
def raw_terminal(process: Process) -> Iterator[None]:
    """Every key goes to `process`, and its terminal keeps the size of this one."""
    if sys.platform == "win32" or not os.isatty(0):
        yield  # Whole lines are passed on.
        return
    import termios
    import tty

    def resize() -> None:
        with suppress(PinfoldError):
            process.resize(*shutil.get_terminal_size())

    saved = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize, daemon=True).start())
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
