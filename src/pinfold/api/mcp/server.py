"""The protocol, on standard input and output."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

from pinfold import __version__
from pinfold.api.mcp import tools
from pinfold.api.mcp.content import answer
from pinfold.api.mcp.session import ToolSession
from pinfold.api.mcp.terms import Terms
from pinfold.client.sandbox import AsyncSandbox
from pinfold.spec.errors import PinfoldError, printable

_PROGRESS_SECONDS = 5
_HISTORY = (tools.SnapshotTool, tools.RollbackTool)
_INSTRUCTIONS = (
    "These tools act in one Linux sandbox, which is removed when this session ends. The user set "
    "what it can reach, and no tool changes that: if a task needs more, tell the user."
)


class ToolServer:
    """It is built on the SDK's low-level server, as `MCPServer` ignores an unknown argument."""

    def __init__(self, starting: asyncio.Task[AsyncSandbox], terms: Terms) -> None:
        self._terms = terms
        self._session = ToolSession(starting, terms)
        offered = (t for t in tools.ALL if terms.snapshots or t not in _HISTORY)
        self._tools = {tool.called: tool for tool in offered}
        self._calls: dict[asyncio.Task[types.CallToolResult], tools.Tool] = {}

    async def serve(self) -> None:
        """Until standard input ends. Cancelling it waits for a line, as a thread is reading one."""
        server = Server(
            "pinfold",
            version=__version__,
            instructions=_INSTRUCTIONS,
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    async def settle(self) -> None:
        """Wait for any rollback, since one that is cut short leaves the user's folder half done."""
        if tasks := [task for task, call in self._calls.items() if isinstance(call, _HISTORY)]:
            await asyncio.wait(tasks)

    async def _list(self, *_: object) -> types.ListToolsResult:
        most = self._terms.timeout
        timeout = f"The timeout is {most or tools.DEFAULT_TIMEOUT:g} s"
        timeout += " at most." if most else " unless given."
        # Here and not in the instructions, which some clients never show to the model.
        more = {tools.RunTool: " ".join([timeout, *self._terms.notes]), tools.RunCodeTool: timeout}
        return types.ListToolsResult(
            tools=[t.describe(more.get(t, ""), self._terms.online) for t in self._tools.values()]
        )

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in self._tools:
            known = ", ".join(self._tools)
            message = f"there is no tool '{printable(params.name, 80)}'; there are {known}"
            raise MCPError(types.INVALID_PARAMS, message)
        try:
            return await self._attend(
                context, self._tools[params.name].parse(params.arguments or {})
            )
        except PinfoldError as error:
            return answer(f"{error.code}: {error}", failed=True)
        except OSError as error:  # Such as a full disk, under a snapshot.
            return answer(f"host_error: {printable(str(error.strerror))}", failed=True)

    async def _attend(
        self, context: ServerRequestContext[Any], call: tools.Tool
    ) -> types.CallToolResult:
        # In a task of its own, since the SDK would cancel every await of the tidying up as well.
        task = asyncio.create_task(self._session.call(call))
        self._calls[task] = call
        task.add_done_callback(self._forget)
        try:
            for beat in itertools.count(1):
                if (await asyncio.wait([task], timeout=_PROGRESS_SECONDS))[0]:
                    break
                # Some clients give up on a call that stays silent.
                await context.session.report_progress(beat * _PROGRESS_SECONDS)
        finally:
            if not isinstance(call, _HISTORY):
                task.cancel()
        return task.result()

    def _forget(self, task: asyncio.Task[types.CallToolResult]) -> None:
        del self._calls[task]
        if not task.cancelled():
            task.exception()  # Nobody else asks, if the client has withdrawn the call.
