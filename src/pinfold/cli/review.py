"""Showing what was held back, and asking what to do with it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import termios
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from pinfold.backends.local.pending import KeptPending, Pending
from pinfold.backends.local.review import AsyncReview, is_git_data
from pinfold.backends.local.summary import Item, Summary
from pinfold.cli.messages import say, write_all
from pinfold.cli.settings import writable_folders
from pinfold.host.state import state_dir
from pinfold.rootfs import reviews
from pinfold.rootfs.git.ignored import tracked
from pinfold.rootfs.mount import follow_links, within
from pinfold.spec.errors import FileError, InvalidError, PinfoldError, printable

_COLOURS = (("+++", 1), ("---", 1), ("diff ", 1), ("@@", 36), ("+", 32), ("-", 31))
_ROWS = 40
_MENU = "Apply these changes? [y]es, [n]ot now, [d]iff, {more}[c]hoose by file, or discard: "
_WORDS = {"y": "yes", "n": "no", "not now": "no", "d": "diff", "i": "ignored", "c": "choose"}
_WORDS |= {"a": "all", "q": "quit"}


def diff_path(settings: dict[str, Any]) -> str:
    """Where `--save-diff` may write."""
    path: str = os.path.abspath(os.path.expanduser(settings["save-diff"]))
    real, links = follow_links(path)
    if any(within(link.dest, top) for link in links for top in writable_folders(settings)):
        problem = "leads through a link that a sandbox could have made"
    elif os.path.isdir(path):
        problem = "is a directory"
    elif not os.access(path if os.path.exists(path) else os.path.dirname(real), os.W_OK):
        problem = "cannot be written: its directory is missing, or is not yours"
    else:
        return path
    raise InvalidError(f"save-diff {printable(path)} {problem}")


def review(held: AsyncReview, settings: dict[str, Any]) -> None:
    """The sandbox is about to go, so what is neither applied nor discarded is kept."""
    pending = held._pending
    with _kept_unless_decided(pending):
        if "save-diff" in settings:
            with open(held._diff_file(), "rb") as source, open(diff_path(settings), "wb") as target:
                shutil.copyfileobj(source, target)
        if not pending.changes:
            say("the command changed nothing in the workspace")
            return
        rest = _decide(pending, bool(settings.get("apply")))
    _put_away(pending, rest)


def resume(pending: Pending, apply: bool) -> None:
    """For changes that are kept already."""
    _put_away(pending, _decide(pending, apply))


def offer_held(workspace: str, since: float) -> None:
    """Ask about what `hold_config` has set aside since then."""
    for kept in reviews.made_since(state_dir(), workspace, since):
        resume(KeptPending(kept), apply=False)


@contextmanager
def _kept_unless_decided(pending: Pending) -> Iterator[None]:
    everything = [path for path, _ in pending.changes]
    ending = (signal.SIGHUP, signal.SIGTERM)  # A closed window is no answer.
    before = [signal.signal(number, signal.default_int_handler) for number in ending]
    try:
        yield
    except BaseException as error:
        for number in ending:
            signal.signal(number, signal.SIG_IGN)
        if everything and isinstance(error, PinfoldError | OSError):
            code = error.code if isinstance(error, PinfoldError) else None
            way_back = pending.way_back(pending.keep(everything))
            raise FileError(f"{error}\n{way_back}", code) from None
        _put_away(pending, everything)
        raise
    finally:
        for number, handler in zip(ending, before, strict=True):
            signal.signal(number, handler)


def _put_away(pending: Pending, rest: list[str]) -> None:
    if rest:
        say(pending.way_back(pending.keep(rest)))
    else:
        pending.forget()


def _decide(pending: Pending, apply: bool) -> list[str]:
    """Gives the paths that are still undecided."""
    with tempfile.TemporaryDirectory(prefix="pinfold-") as bench:
        modes, ignored = pending.survey(bench)
        known = tracked(pending.source) if ignored else set()
        summary = Summary(pending.changes, modes, ignored, known, pending.conflicts())
        dialogue = _Dialogue(pending, summary, f"{bench}/diff")
        if has_terminal() and not apply:
            return dialogue.hold()
        dialogue.print_all()
        if apply:
            dialogue.apply_all()
            return []
        say("nothing was applied; without a terminal, give --apply")
        return summary.paths(summary.items)


class _Dialogue:
    def __init__(self, pending: Pending, summary: Summary, diff_file: str) -> None:
        self._pending, self._summary, self._file = pending, summary, diff_file
        self._open = [item for item in summary.items if not item.folded]
        self._folded = [item for item in summary.items if item.folded]

    def _diff(self, items: list[Item]) -> Iterator[str]:
        paths = [path for item in items for path in item.paths if not is_git_data(path)]
        self._pending.write_diff(paths, self._file)
        coloured = os.isatty(2) and not os.environ.get("NO_COLOR")
        with open(self._file, "rb") as file:
            for raw in file:
                # An escape sequence or a carriage return could hide a line from the reader.
                pieces = os.fsdecode(raw).removesuffix("\n").split("\t")
                line = "\t".join(p if p.isprintable() else printable(p, len(p)) for p in pieces)
                colour = coloured and next((c for s, c in _COLOURS if line.startswith(s)), 0)
                yield f"\x1b[{colour}m{line}\x1b[m" if colour else line

    def _print_summary(self, rows: int | None) -> int:
        say(self._summary.totals())
        _print(lines := self._summary.rows(rows))
        return len(lines) + 1

    def print_all(self) -> None:
        self._print_summary(None)
        _print(self._diff(self._open))

    def apply_all(self) -> None:
        if names := sorted(self._summary.conflicts):
            shown = ", ".join(printable(name, 200) for name in names[:20])
            more = f" and {len(names) - 20} more" * (len(names) > 20)
            where = f"{printable(self._pending.source)} has changed meanwhile at {shown}{more}"
            raise FileError(f"nothing was applied: {where}", "conflict")
        self._apply(self._summary.items, overwrite=False)
        say("the changes were applied")

    def _apply(self, items: list[Item], overwrite: bool) -> None:
        for name in self._pending.apply(self._summary.paths(items), overwrite):
            say(f"left {printable(name)} as it was")

    def _print_if_short(self, items: list[Item], used: int) -> None:
        room = (os.get_terminal_size(2).lines or 24) - used - 2
        if len(lines := [*islice(self._diff(items), max(room, 0) + 1)]) <= room:
            _print(lines)

    def hold(self) -> list[str]:
        summary = self._summary
        self._print_if_short(self._open, self._print_summary(_ROWS))
        while True:
            answer = _ask(_MENU.format(more="[i]gnored files, " * bool(self._folded)))
            summary.conflicts = self._pending.conflicts()  # The host may go on working.
            if answer == "yes":
                try:
                    self.apply_all()
                    return []
                except FileError as error:
                    if error.code != "conflict":
                        raise
                    say(f"{error}. Choose by file, to leave or to overwrite those.")
            elif answer in ("no", "quit"):
                say("nothing was applied")
                return summary.paths(summary.items)
            elif answer == "discard":
                say("the changes were discarded")
                return []
            elif answer == "diff":
                _page(chain(summary.rows(None), [""], self._diff(self._open)))
            elif answer == "ignored":
                _page(chain(summary.names(self._folded), [""], self._diff(self._folded)))
            elif answer == "choose":
                return self._choose()

    def _choose(self) -> list[str]:
        summary, standing = self._summary, ""
        chosen: list[Item] = []
        rest: list[Item] = []
        for number, item in enumerate(summary.items, 1):
            in_conflict = not summary.conflicts.isdisjoint(item.paths)
            answer = "" if in_conflict and standing == "all" else standing
            if not answer:
                _print([f"({number}/{len(summary.items)}) {summary.row(item)}"])
                if not item.folded:
                    self._print_if_short([item], 1)
            while answer not in ("yes", "no", "all", "quit"):
                verb = "Overwrite your version" if in_conflict else "Apply it"
                answer = _ask(f"{verb}? [y]es, [n]o, [d]iff, [a]ll the rest, [q]uit: ")
                if answer == "diff":
                    _page(self._diff([item]))
            standing = answer if answer in ("all", "quit") else standing
            (chosen if answer in ("yes", "all") else rest).append(item)
        if new := (self._pending.conflicts() - summary.conflicts) & set(summary.paths(chosen)):
            say(f"nothing was applied: {printable(min(new))} has changed just now")
            return summary.paths(summary.items)
        self._apply(chosen, overwrite=True)
        say(f"{len(chosen)} of {len(summary.items)} were applied")
        return summary.paths(rest, after=chosen)


def _print(lines: Iterable[str]) -> None:
    with open(2, "w", encoding="utf-8", closefd=False) as out:
        out.writelines(line + "\n" for line in lines)


def _page(lines: Iterable[str]) -> None:
    """As git does, but on standard error."""
    command = os.environ.get("PAGER") or shutil.which("less")
    if not command:
        _print(lines)
        return
    env = {"LESS": "FRX", **os.environ}
    if not {"R", "r"} & set(env["LESS"]):
        env["LESS"] += " -R"
    # From /, since the pager has no business in a directory that a sandbox has written.
    pager = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=2, env=env, cwd="/")
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the pager's.
    try:
        with pager:
            assert pager.stdin
            pager.stdin.writelines(f"{line}\n".encode() for line in lines)
    except BrokenPipeError:
        pass
    finally:
        pager.wait()
        signal.signal(signal.SIGINT, before)


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def _ask(question: str) -> str:
    """The end of the input is "quit", which loses nothing."""
    # The command could have made the terminal type an answer ahead of the question.
    termios.tcflush(0, termios.TCIFLUSH)
    write_all(2, question.encode())
    if not (line := os.read(0, 100)):
        write_all(2, b"\n")
        return "quit"
    answer = os.fsdecode(line).strip().lower()
    return _WORDS.get(answer, answer)
