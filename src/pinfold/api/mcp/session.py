"""What each tool does. A method has its tool's name.

No tool takes a mount, a variable, a user, a limit or a network rule, and only this session's own
snapshots can be named. So the sandbox's access stays as the user set it.
"""

from __future__ import annotations

import asyncio
import itertools
import posixpath
from contextlib import suppress
from typing import Any

from mcp.types import CallToolResult

from pinfold.api.mcp import content, output, tools
from pinfold.api.mcp.content import answer
from pinfold.api.mcp.terms import Terms
from pinfold.backends.base import Saved
from pinfold.client.sandbox import AsyncSandbox, handle_of
from pinfold.concurrency.waiting import offload
from pinfold.network import report
from pinfold.spec.errors import FileError, InvalidError, PinfoldError, printable

MAX_SNAPSHOTS = 64
UNDO = "before-rollback"
_MAX_ENTRIES = 400
_MAX_BLOCKED = 10
_MAX_SEARCHED = 1 << 30  # For a line's start.


class ToolSession:
    def __init__(self, starting: asyncio.Task[AsyncSandbox], terms: Terms) -> None:
        self._starting, self._terms = starting, terms
        self._outputs = output.Outputs()
        self._saved: dict[str, Saved] = {}
        self._history = asyncio.Lock()  # For the snapshots. A rollback holds it throughout.
        self._rolling_back = asyncio.Lock()
        self._live: set[str] = set()
        self._rolled_back_to: str | None = None
        self._verdicts_seen = 0

    async def call(self, call: tools.Tool) -> CallToolResult:
        box = await asyncio.shield(self._starting)
        async with self._rolling_back:
            pass  # Meanwhile there is no sandbox to ask.
        result: CallToolResult = await getattr(self, call.called)(box, call)
        return result

    def _timeout(self, asked: float | None) -> float:
        """One over the user's limit is lowered. If that matters, the result gives the limit."""
        most = self._terms.timeout
        return min(asked or most, most) if most else asked or tools.DEFAULT_TIMEOUT

    async def run(self, box: AsyncSandbox, call: tools.RunTool) -> CallToolResult:
        timeout = self._timeout(call.timeout)
        streams = {"stdout": output.Capture(), "stderr": output.Capture()}
        # Shielded, since a command that is abandoned as it starts could not be killed.
        starting = asyncio.ensure_future(box.start(call.command, cwd=call.cwd, timeout=timeout))
        try:
            process = await asyncio.shield(starting)
            async for stream, data in process:
                streams[stream].add(data)
                await asyncio.sleep(0)  # A flood never has to be waited for.
            result = await process.wait()
        except asyncio.CancelledError:
            with suppress(PinfoldError):
                await (await starting).kill()
            raise
        stdout, stderr = (self._outputs.fit(stream.value()) for stream in streams.values())
        return answer(
            stdout,
            stderr and f"[stderr]\n{stderr}",
            await self._blocked(box),
            content.status(result, timeout),
            failed=not result.ok,
        )

    async def run_code(self, box: AsyncSandbox, call: tools.RunCodeTool) -> CallToolResult:
        context = None
        if call.restart:
            from pinfold.client.notebook.interpreter import check_language

            language = check_language(call.language)
            context = next((c for c in await box.contexts() if c.id == language), None)
        if context:
            await box.restart_context(context)
        timeout = self._timeout(call.timeout)
        execution = await box.run_code(call.code, language=call.language, timeout=timeout)
        text, images = content.cell(execution)
        lost = execution.state_lost and not (call.restart and execution.ok)
        return answer(
            self._outputs.fit(text) or "[no output]",
            await self._blocked(box),
            "[the kernel ended, and its earlier variables are gone]" * lost,
            images=images,
            failed=not execution.ok,
        )

    async def _blocked(self, box: AsyncSandbox) -> str:
        """What the gateway has refused since it was last told, or the model would only retry."""
        if not self._terms.gateway:
            return ""
        try:
            log = await box.network_log()
        except PinfoldError:
            return ""  # The command's own output matters more.
        told = max(self._verdicts_seen, self._terms.earlier_verdicts)
        fresh = max(0, len(log) + log.dropped - told)
        self._verdicts_seen = told + fresh
        lines = [
            f"[the sandbox blocked {printable(each.target)}: {printable(each.why)}"
            + (f". Only the user can allow it, with {printable(each.flag)}]" if each.flag else "]")
            for each in report.blocked(log[max(0, len(log) - fresh) :])
        ]
        if len(lines) > _MAX_BLOCKED:
            lines[_MAX_BLOCKED:] = [f"[and {len(lines) - _MAX_BLOCKED} more]"]
        return "\n".join(lines)

    async def read(self, box: AsyncSandbox, call: tools.ReadTool) -> CallToolResult:
        path = posixpath.join(box.workspace, call.path)
        offset = await _line_offset(box, path, call.offset, call.line)
        data = await box.rootfs.read(path, offset=offset, length=output.PAGE + 1)
        if offset == 0 and (kind := content.image_type(data)):
            data = await box.rootfs.read(path, length=content.MAX_IMAGE + 1)
            if len(data) > content.MAX_IMAGE:
                message = f"the image is over {content.MAX_IMAGE} bytes; make a smaller copy"
                raise FileError(message, "too_large")
            return answer(f"[{kind}, {len(data)} bytes]", images=[content.image(data, kind)])
        if b"\0" in data:
            message = f"{printable(path)} is binary or UTF-16; look at it with run, as with od -c"
            raise FileError(message, "not_text")
        return answer(output.page(data, offset, call.lines))

    async def read_output(self, _: AsyncSandbox, call: tools.ReadOutputTool) -> CallToolResult:
        return answer(self._outputs.read(call.id, call.offset))

    async def write(self, box: AsyncSandbox, call: tools.WriteTool) -> CallToolResult:
        info = await box.rootfs.write(posixpath.join(box.workspace, call.path), call.content)
        return answer(f"wrote {info.size} bytes to {printable(call.path)}")

    async def patch(self, box: AsyncSandbox, call: tools.PatchTool) -> CallToolResult:
        return answer(self._outputs.fit(content.changes(await box.patch(call.diff))))

    async def list(self, box: AsyncSandbox, call: tools.ListTool) -> CallToolResult:
        path = posixpath.join(box.workspace, call.path)
        found = await box.rootfs.list(path, offset=call.offset, limit=_MAX_ENTRIES)
        text = self._outputs.fit("\n".join(map(content.entry, found)))
        end = call.offset + len(found)
        more = f"[{found.total} entries in all: continue with offset={end}]" * (end < found.total)
        return answer(text or f"[{found.total} entries in all]", more)

    def _find(self, name: str) -> Any:
        if name not in self._saved:
            known = f"it has {', '.join(self._saved) or 'none'}"
            raise InvalidError(
                f"this session has no snapshot {name}; {known}", "snapshot_not_found"
            )
        return self._saved[name]

    async def _keep(self, name: str, saved: Saved) -> None:
        old, self._saved[name] = self._saved.get(name), saved
        if old:
            await offload(old.delete)

    async def snapshot(self, box: AsyncSandbox, call: tools.SnapshotTool) -> CallToolResult:
        async with self._history:
            unused = (name for n in itertools.count(1) if (name := f"s{n}") not in self._saved)
            name = call.name or next(unused)
            if name not in self._saved and len(self._saved) >= MAX_SNAPSHOTS:
                message = f"a session may have {MAX_SNAPSHOTS} snapshots; use a name again"
                raise InvalidError(message, "too_many_snapshots")
            take = handle_of(box).temporary_snapshot
            await self._keep(name, await offload(lambda: take(call.live)))
            self._live = self._live | {name} if call.live else self._live - {name}
            return answer(f"saved snapshot {name}; the session has {', '.join(self._saved)}")

    async def rollback(self, box: AsyncSandbox, call: tools.RollbackTool) -> CallToolResult:
        async with self._history, self._rolling_back:
            wanted = self._find(call.snapshot)
            # The user's own edits to the folder are undone too, and must not be lost by that.
            undo = (
                await offload(handle_of(box).temporary_snapshot)
                if self._terms.shares_folder
                else None
            )
            try:
                await box.rollback(wanted)
            finally:  # It matters most if the folder was left half done.
                if undo:
                    await self._keep(UNDO, undo)
            self._rolled_back_to = call.snapshot
        way_back = f"The files as they were just now are in snapshot {UNDO}." if undo else ""
        fate = "with its processes" if call.snapshot in self._live else "and ended every process"
        return answer(f"rolled back to {call.snapshot}, {fate}.", way_back)

    async def changes(self, box: AsyncSandbox, call: tools.ChangesTool) -> CallToolResult:
        async with self._history:
            since = self._find(call.since) if call.since else None
            found = self._outputs.fit(content.changes(await box.changes(since)))
            last = not since and self._rolled_back_to
            return answer(f"[since the rollback to {last}]" if last else "", found)


async def _line_offset(box: AsyncSandbox, path: str, offset: int, line: int) -> int:
    """Where that line starts, counting from `offset`; or the file's end, if it has fewer."""
    limit = offset + _MAX_SEARCHED
    while line > 1 and (data := await box.rootfs.read(path, offset=offset, length=1 << 20)):
        *whole, rest = data.split(b"\n", line - 1)
        line -= len(whole)
        offset += len(data) - (len(rest) if line == 1 else 0)
        if offset > limit:
            raise FileError("that line is over 1 GiB in; give an offset", "too_large")
    return offset
