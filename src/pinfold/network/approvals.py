"""`ask`: a connection that no rule matches waits while a person decides. It runs on the loop."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pinfold.network.loop import in_thread, stop
from pinfold.network.questions import Question, Questions
from pinfold.spec.errors import PinfoldError
from pinfold.spec.network import MAX_RULES, Policy, Rule, format_endpoint

MAX_OPEN = 16
MAX_WAIT_SECONDS = 60
MAX_TARGET = 255
# An install is many connections, and nobody wants a question for each.
ONCE_SECONDS = 60
_POLL_SECONDS = 0.1


class Approvals:
    """`allow` adds a rule to the sandbox's own policy. It may block."""

    def __init__(self, state: str, sandbox: str, label: str, allow: Callable[[Rule], None]) -> None:
        self._questions = Questions(state)
        self._sandbox, self._label, self._allow = sandbox, label, allow
        self._granted: dict[str, dict[int, float]] = {}  # By host and port, until when.
        self._refused: set[str] = set()
        self._open: dict[str, asyncio.Task[None]] = {}

    def policy(self, base: Policy, host: str, lapsed: bool) -> Policy:
        """`base`, and after it what is granted for `host`: now, or with `lapsed` at any time."""
        ports = self._granted.get(host, {})
        current = [port for port in ports if lapsed or ports[port] > time.monotonic()]
        rules = [Rule("allow", format_endpoint(host, port)) for port in current]
        return replace(base, rules=(*base.rules, *rules)[:MAX_RULES]) if rules else base

    def may_approve(self, name: str) -> bool:
        """Whether a connection to this name has a chance."""
        always = (target.rpartition(":")[0] for target in self._questions.always())
        return name in always or self._questions.is_attended(self._sandbox)

    def _grant(self, host: str, port: int) -> None:
        self._granted.setdefault(host, {})[port] = time.monotonic() + ONCE_SECONDS

    async def wait(self, host: str, port: int) -> None:
        """Return when the verdict is due. The question outlasts this, as clients try again."""
        target = format_endpoint(host, port)
        if target in self._questions.always():
            self._grant(host, port)
            return
        if target in self._refused or not self._questions.is_attended(self._sandbox):
            return
        if target not in self._open:
            if len(self._open) >= MAX_OPEN or len(target) > MAX_TARGET:
                return
            self._open[target] = asyncio.create_task(self._ask(host, port, target))
        asking, deadline = self._open[target], time.monotonic() + MAX_WAIT_SECONDS
        while time.monotonic() < deadline and self._questions.is_attended(self._sandbox):
            if (await asyncio.wait([asking], timeout=5 * _POLL_SECONDS))[0]:
                return

    async def _ask(self, host: str, port: int, target: str) -> None:
        question = Question(os.urandom(8).hex(), self._sandbox, self._label, target, time.time())
        try:
            with suppress(OSError, PinfoldError):  # Then the answer is no.
                self._questions.ask(question)
                while not (answer := self._questions.answer_to(question.id)):
                    await asyncio.sleep(_POLL_SECONDS)
                if answer == "sandbox":
                    await in_thread(lambda: self._allow(Rule("allow", target)))
                elif answer in ("once", "always"):
                    self._grant(host, port)
                else:
                    self._refused.add(target)
        finally:
            del self._open[target]
            self._questions.withdraw(question.id)

    async def close(self) -> None:
        await stop(*self._open.values())
        self._questions.close()
