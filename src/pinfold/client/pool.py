"""Sandboxes that are started before anyone asks for them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from pinfold.client.blocking import Sandbox, wrap_sandbox
from pinfold.client.sandbox import AsyncSandbox, handle_of, interpreter_of, sandbox_over
from pinfold.concurrency.waiting import Bell, drive, offload
from pinfold.protocol import STAGED_PATH
from pinfold.spec.checks import check_int
from pinfold.spec.errors import ExplainingExhaustion, InvalidError, PinfoldError, StateError

if TYPE_CHECKING:
    from pinfold.backends.local.template import Template

MAX_SIZE = 4096
_LONGEST_BACKOFF = 30.0
_HEAD_START = 0.005  # Refilling would take the GIL from the taker's first command.
# A fork of the zygote copies each page as it first writes to it, which doubles a first command's
# time. So that command is one of our own, which reads nothing of the image.
_WARM_UP = [f"{STAGED_PATH}/lib/ld.so", "--version"]

_RESEED = """[
    __import__("sys").modules[name].seed()
    for name in ("random", "numpy.random", "torch") if name in __import__("sys").modules
]"""


def _only_imports(code: str) -> bool:
    """Other code may make what copies must not share, such as a token or a connection."""
    import ast

    try:
        return all(isinstance(each, ast.Import | ast.ImportFrom) for each in ast.parse(code).body)
    except (SyntaxError, ValueError):
        return False


class Stock:
    """Keeps `size` unused sandboxes, making one on its own thread whenever one is taken."""

    def __init__(self, size: int, template: Template, kernels: object = None) -> None:
        self._size = check_int("size", size, 1, MAX_SIZE)
        self.template = template
        self._kernels: dict[str, str] = {}
        if kernels:
            with ExplainingExhaustion():
                from pinfold.client.notebook.interpreter import check_kernels

            self._kernels = check_kernels(kernels)
        self._process = os.getpid()
        self._ready: deque[AsyncSandbox] = deque()
        self._changed = Bell()
        self._closed = False
        self._filler: threading.Thread | None = None

    async def _make(self) -> AsyncSandbox:
        box = await sandbox_over(await offload(self.template.create))
        try:
            if self.template.is_copy(handle_of(box)):
                await interpreter_of(box).warm({"python": _RESEED})
            elif self._kernels:
                await interpreter_of(box).warm(self._kernels)
                if [*self._kernels] == ["python"] and _only_imports(self._kernels["python"]):
                    await offload(lambda: self.template.copy_from(handle_of(box)))
            else:
                await box.run(_WARM_UP)
        except BaseException:
            await box.close()
            raise
        return box

    async def start(self) -> None:
        await offload(self._fill, lambda _: self._close(), interrupted="stop")

    def _fill(self) -> None:
        try:
            while len(self._ready) < self._size:
                self._ready.append(drive(self._make()))
        except BaseException:
            self._close()
            raise
        if self._filler is None:
            self._filler = threading.Thread(target=self._refill, name="pinfold-pool", daemon=True)
            self._filler.start()

    def _refill(self) -> None:
        backoff = 0.1
        while True:
            if len(self._ready) == self._size:
                drive(self._changed.until(lambda: self._closed or len(self._ready) != self._size))
                drive(self._changed.until(lambda: self._closed, _HEAD_START))
            if self._closed:
                return
            try:
                if len(self._ready) > self._size:
                    with suppress(IndexError):  # They have all been taken meanwhile.
                        drive(self._ready.pop().close())
                elif len(self._ready) < self._size:
                    self._ready.append(drive(self._make()))
                self._changed.ring()
                backoff = 0.1
            except PinfoldError:
                # Whoever finds the pool empty starts a sandbox, and so gets the error.
                drive(self._changed.until(lambda: self._closed, backoff))
                backoff = min(2 * backoff, _LONGEST_BACKOFF)

    async def resize(self, size: int, patience: float) -> None:
        """Keeps those that are warm, as far as they fit, and waits that long for the rest."""
        self._size = check_int("size", size, 1, MAX_SIZE)
        self._changed.ring()
        await self._changed.until(lambda: self._closed or self.ready == self._size, patience)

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
            if not handle_of(box).channel().failure:
                return box
            await box.close()

    async def close(self) -> None:
        await offload(self._close, interrupted="finish")

    def _close(self) -> None:
        if os.getpid() != self._process:
            return  # The sandboxes and the root are the parent's.
        self._closed = True
        self._changed.ring()
        if self._filler:
            self._filler.join()
        with suppress(IndexError):
            while True:
                drive(self._ready.pop().close())
        self.template.close()


def _stock(size: int, kernels: object = None, **settings: Any) -> Stock:
    if settings.get("name") is not None:
        raise InvalidError("a pool's sandboxes cannot share one name")
    model: Any = handle_of(AsyncSandbox(**settings))
    from pinfold.backends.local.template import Template

    return Stock(size, Template(model), kernels)


class Pool:
    """Keeps sandboxes warm, all with the same settings.

    It is full when it is made. No sandbox is handed out twice. When the pool is empty, `acquire`
    starts one, so `size` is no limit on how many are in use. The name of a snapshot or an image is
    looked up once, so all are alike.

    Args:
        size: How many to keep warm.
        **settings: Those of `Sandbox`, and `kernels`. `kernels=["python"]` starts that language's
            default context in each, and `kernels={"python": "import pandas"}` also runs that code.

    Raises:
        PinfoldError: As for `Sandbox`.
    """

    def __init__(self, size: int, **settings: Any) -> None:
        self._stock = _stock(size, **settings)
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
        """Take a sandbox that nobody has used.

        Returns:
            The sandbox. Close it, or use it in `with`.

        Raises:
            StateError: The pool is closed.
        """
        return wrap_sandbox(drive(self._stock.take()))

    def close(self) -> None:
        """Close the sandboxes that were not handed out."""
        drive(self._stock.close())


class _Acquiring:
    def __init__(self, stock: Stock) -> None:
        self._stock = stock

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._stock.take().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._box = await self
        return self._box

    async def __aexit__(self, *_: object) -> None:
        await self._box.close()


class AsyncPool:
    """`Pool` for asyncio. It fills when it is awaited, or entered with `async with`.

    Args:
        size: How many to keep warm.
        **settings: As for `Pool`.

    Raises:
        PinfoldError: As for `AsyncSandbox`.
    """

    def __init__(self, size: int, **settings: Any) -> None:
        self._stock = _stock(size, **settings)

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
        """Take a sandbox that nobody has used.

        Returns:
            The sandbox, once this is awaited or entered with `async with`.

        Raises:
            StateError: The pool is closed.
        """
        return _Acquiring(self._stock)

    async def close(self) -> None:
        """Close the sandboxes that were not handed out."""
        await self._stock.close()
