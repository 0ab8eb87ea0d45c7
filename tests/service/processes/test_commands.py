import asyncio
import types

from pinfold import AsyncSandbox
from pinfold.client.sandbox import handle_of
from pinfold.service.processes import commands

TIDY = "trap 'echo; until [ -e go ]; do sleep .01; done; exit' TERM; echo; sleep 999 & wait"


def test_a_captures_freeze_does_not_use_up_an_interrupts_grace(monkeypatch):
    async def scene():
        async with AsyncSandbox() as box:
            process, handle = await box.start(TIDY), handle_of(box)
            command = types.SimpleNamespace(process=process, settled=asyncio.Event())
            lines = aiter(process)
            await anext(lines)
            ending = asyncio.create_task(commands.interrupt(command, handle.channel()))
            await anext(lines)
            with handle.instance.still():
                await asyncio.sleep(commands._GRACE + 0.1)
            await box.files.write("go", "")
            result = await process.wait()
            command.settled.set()
            await ending
            return result.cause

    monkeypatch.setattr(commands, "_GRACE", 1.5)
    assert asyncio.run(scene()) == "exited"
