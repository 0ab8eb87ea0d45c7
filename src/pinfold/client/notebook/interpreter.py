"""The contexts of one sandbox. They outlast a rollback, though their kernels do not."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING

from pinfold.client import processes
from pinfold.client.notebook import kernel
from pinfold.client.notebook.context import MAX_OUTPUT, Event, KernelContext, not_found
from pinfold.client.notebook.kernel import Kernel, Pythons, Settings
from pinfold.client.notebook.values import CellText, CodeContext, Display, Execution
from pinfold.spec.checks import (
    check_env,
    check_int,
    check_path,
    check_text,
    check_timeout,
    check_user,
    shown,
)
from pinfold.spec.errors import InvalidError, StateError, printable

if TYPE_CHECKING:
    from pinfold.backends.channel import Channel
    from pinfold.spec.values import Result

MAX_CODE = 16 * 1024 * 1024
MAX_CONTEXTS = 256
_WARM_UP_TIMEOUT = 600
_ALIASES = {
    "py": "python",
    "python3": "python",
    "js": "javascript",
    "ts": "typescript",
    "sh": "bash",
    "shell": "bash",
}


def check_language(value: object) -> str:
    language = check_text("language", value).strip().lower()
    if not 0 < len(language) <= 64 or not language.isprintable():
        raise InvalidError(f"{shown(value)} is not the name of a language", "unknown_language")
    return _ALIASES.get(language, language)


def check_kernels(kernels: object) -> dict[str, str]:
    """A pool's `kernels`, as the code to run first in each language."""
    if isinstance(kernels, str | bytes) or not isinstance(kernels, Iterable):
        raise InvalidError('kernels is a list like ["python"], or {"python": "import pandas"}')
    pairs = kernels.items() if isinstance(kernels, Mapping) else ((name, "") for name in kernels)
    return {check_language(name): check_code(code) for name, code in pairs}


def check_code(code: object) -> str:
    if not isinstance(code, str):
        raise InvalidError(f"code must be a string, not {type(code).__name__}")
    if len(code) > MAX_CODE:
        raise InvalidError(f"the code is over the limit of {MAX_CODE} characters", "too_large")
    return check_text("code", code.removeprefix("\ufeff"), empty=True)


class Interpreter:
    def __init__(self, current: Callable[[], Channel], pythons: Pythons) -> None:
        self._current, self.pythons = current, pythons
        self._contexts: dict[str, KernelContext] = {}
        self._lock = threading.Lock()

    async def _all(self, wanted: str | None = None) -> dict[str, KernelContext]:
        """With those that others started in this sandbox, unless `wanted` is already known."""
        channel = self._current()
        if wanted not in self._contexts or channel.failure:
            for id, (settings, found) in (await Kernel.discover(channel)).items():
                if id not in self._contexts and len(self._contexts) < MAX_CONTEXTS:
                    context = KernelContext(self._current, self.pythons, settings, found)
                    await context.learn_settings()
                    if not found.killed:
                        self._contexts.setdefault(id, context)
        return self._contexts

    async def find(self, context: object) -> KernelContext:
        id = context.id if isinstance(context, CodeContext) else check_text("context", context)
        if (found := (await self._all(id)).get(id)) is None:
            raise not_found(id)
        return found

    async def _open(self, settings: Settings) -> KernelContext:
        """The context with that id, made and started if there is none."""
        contexts = await self._all(settings.id)
        with self._lock:
            context = contexts.get(settings.id)
            if context and context.kernel:
                return context
            if context is None and len(contexts) >= MAX_CONTEXTS:
                message = f"a sandbox may have {MAX_CONTEXTS} contexts; delete one first"
                raise StateError(message, "too_many_contexts")
            context = contexts[settings.id] = context or KernelContext(
                self._current, self.pythons, settings
            )
        try:
            await context.start()
        except BaseException:
            if not (context.kernel or context.wanted):
                contexts.pop(settings.id, None)
            raise
        return context

    async def create(self, language: object, cwd: object, env: object, user: object) -> CodeContext:
        settings = Settings(
            id=f"ctx-{os.urandom(8).hex()}",
            language=check_language(language),
            user=check_user(user),
            cwd=None if cwd is None else check_path("cwd", cwd),
            env=check_env(env),
        )
        return (await self._open(settings)).value

    async def choose(
        self, context: object, language: object, env: Mapping[str, str] = {}
    ) -> KernelContext:
        """The context that was named, or else the language's own, which starts with `env`."""
        wanted = None if language is None else check_language(language)
        if context is None:
            return await self._open(Settings(wanted or "python", wanted or "python", env=dict(env)))
        found = await self.find(context)
        if wanted not in (None, found.settings.language):
            has = printable(found.settings.language)
            raise InvalidError(f"that context runs {has}, not {wanted}", "language_mismatch")
        return found

    async def stream(
        self, code: object, context: object, language: object, timeout: object, max_output: object
    ) -> AsyncGenerator[Event, None]:
        text, seconds = check_code(code), check_timeout(timeout)
        limit = check_int("max_output", max_output, 1024, MAX_OUTPUT)
        chosen = await self.choose(context, language)
        async with aclosing(chosen.run(text, seconds, limit)) as events:
            async for event in events:
                yield event

    async def contexts(self) -> list[CodeContext]:
        return [context.value for context in list((await self._all()).values())]

    async def interrupt(self, context: object) -> None:
        if context is not None or "python" in await self._all("python"):
            (await self.find("python" if context is None else context)).interrupt()

    async def restart(self, context: object) -> None:
        if context is None and "python" not in await self._all("python"):
            await self.choose(None, None)
        else:
            await (await self.choose(context, None)).restart()

    async def delete(self, context: object) -> None:
        found = await self.find(context)
        await found.delete()  # First, or it would be discovered again.
        self._contexts.pop(found.settings.id, None)

    async def warm(self, kernels: object) -> None:
        """Start default contexts, and run a cell in each that leaves no trace in its history."""
        for language, code in check_kernels(kernels).items():
            context = await self.choose(None, language)
            # Even a trivial cell has IPython import what the first one needs.
            code = code or ("pass" if language == "python" else "")
            if code:
                cell = context.run(code, _WARM_UP_TIMEOUT, processes.MAX_OUTPUT, silent=True)
                if error := (await collect(cell, None)).error:
                    why = printable(f"{error.name}: {error.value}")
                    raise InvalidError(f"warming up {language} failed: {why}", "warm_up_failed")

    async def helper(self, action: str) -> Result:
        """Run one of main.py's short actions."""
        channel = self._current()
        for python in self.pythons.candidates():
            command = [python, kernel.MAIN, action]
            fields = processes.command_fields(command, None, None, kernel.START_TIMEOUT, None)
            result = await processes.run(channel, fields, None, None, 1 << 16)
            if result.exit_code not in kernel.NO_SUCH_PYTHON[1:]:
                break
        return result

    async def languages(self) -> list[str]:
        result = await self.helper("languages")
        if result.exit_code in kernel.NO_SUCH_PYTHON:
            return []
        try:
            return [printable(name, 64) for name in json.loads(result.stdout)]
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            message = f"cannot list the kernels: {printable(result.stderr.strip()[-1000:])}"
            raise StateError(message, "kernel_failed") from None


async def collect(
    events: AsyncGenerator[Event, None], on_output: Callable[[CellText | Display], object] | None
) -> Execution:
    if on_output is not None and not callable(on_output):
        raise InvalidError(f"on_output must be a function, not {shown(on_output)}")
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Execution):
                return event
            if on_output and hasattr(pending := on_output(event), "__await__"):
                await pending
    raise AssertionError("a cell always ends with its execution")
