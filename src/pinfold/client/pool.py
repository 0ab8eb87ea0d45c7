"""Sandboxes that are started before anyone asks for them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import Any, Self

from pinfold.client.blocking import Sandbox, wrap_sandbox
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import Bell, drive, offload
from pinfold.spec.errors import InvalidError, PinfoldError, StateError
from pinfold.spec.sandbox import check_int

MAX_SIZE = 4096
_LONGEST_BACKOFF = 30.0
_HEAD_START = 0.005  # Refilling would take the GIL from the taker's first command.


class _Root:
    """What a pool's sandboxes start from. A name is looked up once, and what it meant is kept."""

    def __init__(self, image: str | None, snapshot: object) -> None:
        self._given = image, snapshot
        self._found: dict[str, Any] | None = None
        self._held: ExitStack | None = ExitStack()
        self._lock = threading.Lock()

    def settings(self) -> dict[str, Any]:
        """`image` and `snapshot`, as a sandbox takes them."""
        if self._found is None:
            with self._lock, ExitStack() as held:
                if self._held is None:
                    raise StateError("the pool is closed", "pool_closed")
                self._found = self._found or self._look_up(held)
                self._held.push(held.pop_all())
        return self._found

    def _look_up(self, held: ExitStack) -> dict[str, Any]:
        from pinfold.backends.local import origin
        from pinfold.backends.local.snapshots import Unstored, record_of
        from pinfold.host.state import state_dir
        from pinfold.keeper import scratch

        (image, snapshot), state = self._given, state_dir()
        if snapshot is not None:
            snapshot = Unstored(record := record_of(snapshot))
            origin.pin(record, state, held.enter_context(scratch.temporary()))
            if record["image"]:
                held.enter_context(origin.image_store(state).acquire(record["image"]))
        elif image:
            image = held.enter_context(origin.image_store(state).acquire(image)).image.id
        return {"image": image, "snapshot": snapshot}

    def close(self) -> None:
        with self._lock:
            held, self._held = self._held, None
        if held:
            held.close()


class _Stock:
    """Keeps `size` unused sandboxes, making one on its own thread whenever one is taken."""

    def __init__(self, size: int, settings: dict[str, Any], kind: type[AsyncSandbox]) -> None:
        self._size = check_int("size", size, 1, MAX_SIZE)
        self._kernels: dict[str, str] = {}
        if kernels := settings.pop("kernels", None):
            from pinfold.client.notebook.interpreter import check_kernels

            self._kernels = check_kernels(kernels)
        if settings.get("workspace") is not None and not settings.get("review"):
            raise InvalidError(
                "a pool's sandboxes would all write to that one workspace. Take a snapshot of a "
                "sandbox that has it, and give the pool that."
            )
        # It never starts. Its settings are read now, whatever the program changes afterwards.
        self._model = kind(**settings)
        spec = self._model._spec
        self._spec = spec._replace(
            workspace=spec.workspace and os.path.abspath(spec.workspace),
            home=spec.home and os.path.abspath(spec.home),
        )
        self.root = _Root(spec.image, self._model._snapshot)
        self._process = os.getpid()
        self._ready: deque[AsyncSandbox] = deque()
        self._changed = Bell()
        self._closed = False
        self._filler: threading.Thread | None = None

    async def _make(self) -> AsyncSandbox:
        root = await offload(self.root.settings)
        box = self._model._sibling(self._spec._replace(image=root["image"]))
        box._snapshot = root["snapshot"]
        await box
        try:
            if self._kernels:
                await box._interpreter().warm(self._kernels)
        except BaseException:
            await box.close()
            raise
        return box

    async def start(self) -> None:
        await offload(self._fill, lambda _: self.close(), interrupted="stop")

    def _fill(self) -> None:
        try:
            while len(self._ready) < self._size:
                self._ready.append(drive(self._make()))
        except BaseException:
            self.close()
            raise
        if self._filler is None:
            self._filler = threading.Thread(target=self._refill, name="pinfold-pool", daemon=True)
            self._filler.start()

    def _refill(self) -> None:
        backoff = 0.1
        while True:
            if len(self._ready) == self._size:
                drive(self._changed.until(lambda: self._closed or len(self._ready) < self._size))
                drive(self._changed.until(lambda: self._closed, _HEAD_START))
            if self._closed:
                return
            try:
                self._ready.append(drive(self._make()))
                backoff = 0.1
            except PinfoldError:
                # Whoever finds the pool empty starts a sandbox, and so gets the error.
                drive(self._changed.until(lambda: self._closed, backoff))
                backoff = min(2 * backoff, _LONGEST_BACKOFF)

    @property
    def ready(self) -> int:
        return len(self._ready)

    async def take(self) -> AsyncSandbox:
        if os.getpid() != self._process:  # The warm ones are the parent's.
            return await self._make()
        while True:
            if self._closed:
                raise StateError("the pool is closed", "pool_closed")
            try:
                box = self._ready.popleft()
            except IndexError:
                box = None
            self._changed.ring()
            if box is None:
                return await self._make()
            if not box._current.get().connection.failure:
                return box
            await box.close()

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # The sandboxes and the root are the parent's.
        self._closed = True
        self._changed.ring()
        if self._filler:
            self._filler.join()
        with suppress(IndexError):
            while True:
                drive(self._ready.pop().close())
        self.root.close()


class Pool:
    """Keeps `size` sandboxes warm, all with the settings of `Sandbox` that are given.

    It is full when it is made. No sandbox is handed out twice. When the pool is empty, `acquire`
    starts one, so `size` is no limit on how many are in use. The name of a snapshot or an image is
    looked up once, so all are alike.

    `kernels=["python"]` starts that language's default context in each, and
    `kernels={"python": "import pandas"}` also runs that code in it.
    """

    def __init__(self, size: int, **settings: Any) -> None:
        self._stock = _Stock(size, settings, AsyncSandbox)
        drive(self._stock.start())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ready(self) -> int:
        """How many are warm now."""
        return self._stock.ready

    def acquire(self) -> Sandbox:
        """A sandbox that nobody has used. Close it, or use it in `with`."""
        return wrap_sandbox(drive(self._stock.take()))

    def close(self) -> None:
        """Close the sandboxes that were not handed out."""
        drive(offload(self._stock.close, interrupted="finish"))


class _Acquiring:
    def __init__(self, stock: _Stock) -> None:
        self._stock = stock

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._stock.take().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._box = await self
        return self._box

    async def __aexit__(self, *_: object) -> None:
        await self._box.close()


class AsyncPool:
    """`Pool` for asyncio. It fills when it is awaited, or entered with `async with`."""

    _kind: type[AsyncSandbox] = AsyncSandbox

    def __init__(self, size: int, **settings: Any) -> None:
        self._stock = _Stock(size, settings, self._kind)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._stock.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def ready(self) -> int:
        """How many are warm now."""
        return self._stock.ready

    def acquire(self) -> _Acquiring:
        """A sandbox that nobody has used. Await this, or use it in `async with`."""
        return _Acquiring(self._stock)

    async def close(self) -> None:
        """Close the sandboxes that were not handed out."""
        await offload(self._stock.close, interrupted="finish")
