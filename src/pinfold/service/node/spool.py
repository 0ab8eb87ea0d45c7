"""Large bodies, which wait on the disk."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from pinfold.build.uploads import MAX_UPLOAD
from pinfold.concurrency.waiting import offload
from pinfold.keeper import scratch
from pinfold.service.node.local import LocalNode
from pinfold.service.tenants import capacity
from pinfold.spec.errors import InvalidError

_BATCH = 1 << 20


@asynccontextmanager
async def workspace() -> AsyncIterator[str]:
    """A directory that goes afterwards, also if the server is killed."""
    folder = await offload(scratch.new, scratch.discard)
    try:
        yield folder
    finally:
        await offload(partial(scratch.discard, folder))


async def receive(node: LocalNode, pieces: AsyncIterable[bytes], path: str) -> None:
    with open(path, "xb") as file:
        batch = bytearray()
        async for piece in pieces:
            batch += piece
            if len(batch) >= _BATCH:
                if file.tell() + len(batch) > MAX_UPLOAD:
                    raise InvalidError(f"an archive has at most {MAX_UPLOAD} bytes", "too_large")
                capacity.require_disk(node.settings, node.state)
                await offload(partial(file.write, batch), interrupted="finish")
                batch = bytearray()
        file.write(batch)
