"""Cells that have variables of their own, and whose charts and values also come as data.

Both are the work of `share/cells/extras.py`, which is sent to a Python kernel as a silent cell.
"""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from importlib.resources import files
from weakref import WeakKeyDictionary

from pinfold.client.notebook.context import Event, KernelContext
from pinfold.client.notebook.interpreter import check_code, collect
from pinfold.client.sandbox import AsyncSandbox, interpreter_of
from pinfold.spec.checks import check_env
from pinfold.spec.errors import InvalidError, StateError, printable

CHART = "application/vnd.pinfold.chart+json"
VALUE = "application/vnd.pinfold.value+json"
MAX_OUTPUT = 64 << 20


@functools.cache
def _extras() -> str:
    return (files("pinfold") / "share/cells/extras.py").read_text()


class _Desk:
    def __init__(self) -> None:
        self.turn = asyncio.Lock()  # Keeps a cell next to the silent one that prepares for it.
        self.kernel: object = None  # The one that has the extras, and no variables waiting.


class Cells:
    """Those of one sandbox."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._desks: WeakKeyDictionary[KernelContext, _Desk] = WeakKeyDictionary()

    async def begin(
        self,
        code: str,
        context: str | None,
        language: str | None,
        env: Mapping[str, str],
        usual: Mapping[str, str] = {},
    ) -> AsyncGenerator[Event, None]:
        """Whatever is wrong with the request is raised here. The cell runs as it is read."""
        code, env = check_code(code), check_env(env)
        chosen = await interpreter_of(self._box).choose(context, language, usual)
        if env and chosen.settings.language != "python":
            raise InvalidError("only a Python cell takes variables; give them to the sandbox")
        return self._run(chosen, code, env)

    async def _run(
        self, context: KernelContext, code: str, env: Mapping[str, str]
    ) -> AsyncGenerator[Event, None]:
        desk = self._desks.setdefault(context, _Desk())
        async with desk.turn:
            kernel = context.kernel
            ready = kernel is not None and kernel is desk.kernel and not kernel.killed
            if context.settings.language == "python" and (env or not ready):
                desk.kernel = None
                await _prepare(context, env)
                desk.kernel = None if env else context.kernel
            async with aclosing(context.run(code, None, MAX_OUTPUT)) as events:
                async for event in events:
                    yield event


async def _prepare(context: KernelContext, env: Mapping[str, str]) -> None:
    names = {"__name__": "pinfold_extras", "VARIABLES": json.dumps(dict(env))}
    code = f"__import__('builtins').exec({_extras()!a}, {names!a})"
    error = (await collect(context.run(code, None, MAX_OUTPUT, silent=True), None)).error
    # A kernel that is not IPython's can do without the charts.
    if error and env:
        why = printable(error.name)
        raise StateError(f"the kernel did not take the cell's variables: {why}", "kernel_failed")
