"""Showing what `--review` held back, and asking whether to apply it."""

from __future__ import annotations

import os
import shutil
import termios
from collections import Counter
from typing import Any

from pinfold.backends.local.review import AsyncReview, is_git_data
from pinfold.cli.messages import say, write_all
from pinfold.cli.settings import writable_folders
from pinfold.concurrency.waiting import drive
from pinfold.rootfs.mount import follow_links, within
from pinfold.spec.errors import FileError, InvalidError, PinfoldError, printable

_COLOURS = (("+++", 1), ("---", 1), ("diff ", 1), ("@@", 36), ("+", 32), ("-", 31))


def diff_path(settings: dict[str, Any]) -> str:
    """Where `--save-diff` may write."""
    path: str = os.path.abspath(os.path.expanduser(settings["save-diff"]))
    real, links = follow_links(path)
    if any(within(link.dest, top) for link in links for top in writable_folders(settings)):
        problem = "leads through a link that a sandbox could have made"
    elif os.path.isdir(path):
        problem = "is a folder"
    elif not os.access(path if os.path.exists(path) else os.path.dirname(real), os.W_OK):
        problem = "cannot be written: its folder is missing, or is not yours"
    else:
        return path
    raise InvalidError(f"save-diff {printable(path)} {problem}")


def review(held: AsyncReview, settings: dict[str, Any]) -> None:
    diff = held._diff_file()
    try:
        if "save-diff" in settings:
            with open(diff, "rb") as source, open(diff_path(settings), "wb") as target:
                shutil.copyfileobj(source, target)
        _decide(held, settings)
    except (PinfoldError, OSError) as error:
        # The overlay is about to go, and with it the only copy of the work.
        import tempfile

        fd, kept = tempfile.mkstemp(prefix="pinfold-", suffix=".diff")
        os.close(fd)
        shutil.copyfile(diff, kept)
        code = error.code if isinstance(error, PinfoldError) else None
        raise FileError(f"{error}\nThe diff, without binary files, is in {kept}.", code) from None


def _decide(held: AsyncReview, settings: dict[str, Any]) -> None:
    if not held.changes:
        say("the command changed nothing in the workspace")
        return
    _show(held)
    if not (settings.get("apply") or _ask()):
        hint = "" if _has_terminal() else "; without a terminal, give --apply"
        say(f"nothing was applied{hint}")
        return
    for name in drive(held.apply()):
        say(f"left {printable(name)} as it was")
    say("the changes were applied")


def _show(held: AsyncReview) -> None:
    coloured = os.isatty(2) and not os.environ.get("NO_COLOR")
    with open(2, "w", encoding="utf-8", closefd=False) as out:
        for raw in held._diff_lines():
            # An escape sequence or a carriage return could hide a line from the person deciding.
            pieces = os.fsdecode(raw).removesuffix("\n").split("\t")
            line = "\t".join(p if p.isprintable() else printable(p, len(p)) for p in pieces)
            colour = coloured and next((c for start, c in _COLOURS if line.startswith(start)), 0)
            out.write(f"\x1b[{colour}m{line}\x1b[m\n" if colour else line + "\n")
    counts = Counter("git" if is_git_data(path) else kind for path, kind in held.changes)
    parts = [f"{counts[kind]} {kind}" for kind in ("added", "changed", "removed") if counts[kind]]
    parts += [f"{counts['git']} in git's history and index, not shown"] * bool(counts["git"])
    say(", ".join(parts))


def _has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def _ask() -> bool:
    if not _has_terminal():
        return False
    # The command could have made the terminal type an answer ahead of the question.
    termios.tcflush(0, termios.TCIFLUSH)
    write_all(2, b"Apply these changes? [y/N] ")
    return os.read(0, 100).strip().lower() in (b"y", b"yes")
