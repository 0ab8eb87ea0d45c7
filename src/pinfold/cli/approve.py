"""`pinfold approve`: answering a sandbox's questions from outside its reach."""

from __future__ import annotations

import os
import time
from contextlib import closing
from typing import TYPE_CHECKING

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json, show_table, when
from pinfold.cli.messages import say, write_all
from pinfold.spec.errors import InvalidError, printable

if TYPE_CHECKING:
    from pinfold.network.questions import Answer, Question, Questions

_POLL_SECONDS = 0.1


@click.command()
@click.argument("target", metavar="[HOST[:PORT]]", required=False)
@click.option(
    "--answer",
    type=click.Choice(["once", "sandbox", "always", "no"]),
    help="Answer the open question about HOST, without a terminal.",
)
@click.option("--forget", is_flag=True, help='Take back an "always" for HOST.')
@click.option("--list", "listing", is_flag=True, help='List open questions, and each "always".')
@json_flag
def approve(
    target: str | None, answer: Answer | None, forget: bool, listing: bool, as_json: bool
) -> None:
    """Allow or refuse the hosts that sandboxes ask for.

    A sandbox of `pinfold agent`, or one with --ask, holds a connection to a host that is not
    allowed while you decide. Run this in another terminal. It goes on until Ctrl-C or Ctrl-D.

    \b
    Examples:
      pinfold approve
      pinfold approve example.com --answer sandbox
    """
    from pinfold.host.state import state_dir
    from pinfold.network.questions import Questions

    listing = listing or as_json
    if bool(answer) + forget + listing > 1 or bool(target) != bool(answer or forget):
        raise click.UsageError("give HOST with one of --answer and --forget, or give no HOST")
    with closing(Questions(state_dir())) as questions:
        if listing:
            _list(questions, as_json)
        elif target and answer:
            _answer_for(questions, target, answer)
        elif target:
            if not (found := [each for each in questions.always() if _matches(each, target)]):
                raise InvalidError(f'{printable(target)} has no "always" to take back')
            for each in found:
                questions.forget(each)
                click.echo(each)
        elif os.isatty(0) and os.isatty(2):
            _attend(questions)
        else:
            raise InvalidError("without a terminal, give HOST and --answer, or --list")


def _matches(asked: str, given: str) -> bool:
    from pinfold.spec.network import parse_endpoint

    (host, port), wanted = parse_endpoint(asked), parse_endpoint(given)
    return wanted in ((host, port), (host, None))


def _list(questions: Questions, as_json: bool) -> None:
    waiting, always = questions.waiting(), questions.always()
    if as_json:
        rows = [each._asdict() | {"time": when(each.time)} for each in waiting]
        show_json({"waiting": rows, "always": always})
        return
    table = [("waiting", each.target, printable(each.label)) for each in waiting]
    show_table(("STATE", "HOST", "SANDBOX"), table + [("always", each, "any") for each in always])


def _answer_for(questions: Questions, target: str, answer: Answer) -> None:
    found = [each for each in questions.waiting() if _matches(each.target, target)]
    if not found:
        raise InvalidError(f"no sandbox is asking for {printable(target)}; see --list")
    if len(found) > 1 and answer != "no":
        asking = ", ".join(f"{each.target} from {printable(each.label)}" for each in found)
        raise InvalidError(f"there are several questions: {asking}. Answer them on a terminal.")
    for question in found:
        _give(questions, question, answer)
        click.echo(question.target)


def _give(questions: Questions, question: Question, answer: Answer) -> None:
    """Return once it holds, unless the sandbox's process is stopped."""
    questions.answer(question, answer)
    deadline = time.monotonic() + 5
    while questions.is_open(question) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)


def _attend(questions: Questions) -> None:
    import select
    import termios

    from pinfold.network.questions import ANSWERS, ANYONE

    questions.attend(ANYONE)
    say("waiting for questions; Ctrl-C ends this")
    shown = None
    while True:
        if (question := next(iter(questions.waiting()), None)) != shown:
            write_all(2, b"(withdrawn)\n" if shown else b"")
            # Or what was typed for one question would answer the next.
            termios.tcflush(0, termios.TCIFLUSH)
            if shown := question:
                asking = f"\a{printable(shown.label)} wants to reach {shown.target}\n"
                choices = "Allow it? [o]nce, for this [s]andbox, [a]lways, or [n]o: "
                write_all(2, (asking + choices).encode())
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            if not (line := os.read(0, 100)):
                return
            word = os.fsdecode(line).strip().lower()
            if shown and (answer := next((a for a in ANSWERS if word in (a, a[0])), None)):
                _give(questions, shown, answer)
            shown = None
