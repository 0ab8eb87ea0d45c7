"""Telling the user of something while a command, which may draw on all of it, has the terminal."""

from __future__ import annotations

import os
import shutil
import subprocess
import termios
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from pinfold.cli.messages import say, write_all
from pinfold.host.state import state_dir
from pinfold.network.questions import Questions
from pinfold.rootfs.tool_config import changed_since, now

_POLL_SECONDS = 0.25


def notify(text: str) -> None:
    """`text` is printable. It asks nothing, since the command could draw the same."""
    try:
        is_raw = not termios.tcgetattr(2)[3] & termios.ICANON
    except termios.error:
        say(text)
        return
    with suppress(OSError):
        # On the top row, where it does not move what the command has drawn.
        line = f"\x1b7\x1b[H\x1b[0;7m pinfold: {text} \x1b[m\x1b[K\x1b8" if is_raw else ""
        write_all(2, f"{line}\a".encode())
        if not is_raw:
            say(text)
        # Never from the user's PATH, which may lead into the workspace.
        program = shutil.which("notify-send", path=os.defpath)
        if program and os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            quiet = subprocess.DEVNULL
            argv = [program, "--app-name=Pinfold", "--", f"Pinfold: {text}"]
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(argv, stdin=quiet, stdout=quiet, stderr=quiet, timeout=5)


@contextmanager
def watching(sandbox: str | None, workspace: str | None) -> Iterator[None]:
    """Give notice of this sandbox's questions, and of changes to what is obeyed in `workspace`."""
    done, since, told = threading.Event(), now(), set[str]()
    with ExitStack() as stack:
        questions = None
        if sandbox and os.isatty(0) and os.isatty(2):
            questions = stack.enter_context(closing(Questions(state_dir())))
            questions.attend(sandbox)

        def news() -> Iterator[tuple[str, str]]:
            for each in questions.waiting() if questions else ():
                if each.sandbox == sandbox:
                    how = "run `pinfold approve` in another terminal"
                    yield each.id, f"{each.target} awaits approval; {how}"
            for name in changed_since(workspace, since) if workspace else ():
                yield (
                    name,
                    f"{name} has changed; tools on your host obey it until the sandbox stops",
                )

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                with suppress(OSError):
                    for key, text in news():
                        if key not in told:
                            told.add(key)
                            notify(text)

        (thread := threading.Thread(target=watch, name="pinfold-notices", daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(done.set)
        yield
