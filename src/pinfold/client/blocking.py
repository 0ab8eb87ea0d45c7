"""The library without asyncio. Each method is its asyncio twin, driven on the caller's thread."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from pinfold.client.files import AsyncFiles, AsyncWatch
from pinfold.client.processes import AsyncProcess
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import drive
from pinfold.spec.sandbox import StrPath
from pinfold.spec.values import Change, Output

if TYPE_CHECKING:
    from pinfold.backends.local.review import AsyncReview

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _giving(
    wrap: Callable[[T], U], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Any, P], U]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(drive(method(self._twin, *args, **kwargs)))

    return call


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    return _giving(lambda value: value, method)


def _iterate(items: AsyncIterator[T]) -> Generator[T, None, None]:
    generator: Any = items
    try:
        while True:
            yield drive(generator.__anext__())
    except StopAsyncIteration:
        pass
    finally:
        drive(generator.aclose())


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        return _iterate(method(self._twin, *args, **kwargs))

    return call


class Process:
    __doc__ = AsyncProcess.__doc__

    def __init__(self, twin: AsyncProcess) -> None:
        self._twin = twin
        self.id = twin.id
        self.pid = twin.pid
        self.info = twin.info

    def __repr__(self) -> str:
        return repr(self._twin)

    def __iter__(self) -> Iterator[Output]:
        return _iterate(aiter(self._twin))

    def detach(self) -> None:
        """Stop reading. Iterating or waiting attaches again, from where this left off."""
        self._twin.detach()

    wait = _blocking(AsyncProcess.wait)
    write = _blocking(AsyncProcess.write)
    close_stdin = _blocking(AsyncProcess.close_stdin)
    resize = _blocking(AsyncProcess.resize)
    signal = _blocking(AsyncProcess.signal)
    kill = _blocking(AsyncProcess.kill)


class Watch:
    __doc__ = AsyncWatch.__doc__

    def __init__(self, twin: AsyncWatch) -> None:
        self._twin = twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Change]:
        return _iterate(aiter(self._twin))

    def close(self) -> None:
        self._twin.close()

    get = _blocking(AsyncWatch.get)


class Files:
    __doc__ = AsyncFiles.__doc__

    def __init__(self, twin: AsyncFiles) -> None:
        self._twin = twin

    def as_user(self, user: str | int) -> Files:
        """The same files, with the rights of another of an image's users."""
        return Files(self._twin.as_user(user))

    def stream(
        self, path: StrPath, *, offset: int = 0, length: int | None = None
    ) -> Iterator[bytes]:
        """A file of any size, in pieces."""
        return _iterate(self._twin.stream(path, offset=offset, length=length))

    read = _blocking(AsyncFiles.read)
    write = _blocking(AsyncFiles.write)
    stat = _blocking(AsyncFiles.stat)
    exists = _blocking(AsyncFiles.exists)
    list = _blocking(AsyncFiles.list)
    mkdir = _blocking(AsyncFiles.mkdir)
    move = _blocking(AsyncFiles.move)
    chmod = _blocking(AsyncFiles.chmod)
    chown = _blocking(AsyncFiles.chown)
    remove = _blocking(AsyncFiles.remove)
    watch = _giving(Watch, AsyncFiles.watch)


class Review:
    """The changes that `review=True` has held back. Closing the sandbox discards them."""

    def __init__(self, twin: AsyncReview) -> None:
        self._twin = twin
        self.changes = twin.changes

    def diff(self) -> bytes:
        """The changes in git's format, less the objects, refs and logs in git's own folders."""
        return drive(self._twin.diff())

    def apply(self) -> list[str]:
        """Write the changes to the host's folder. Gives the paths that were left alone."""
        return drive(self._twin.apply())


def _starting(init: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Any, P], None]:
    @functools.wraps(init)
    def start(self: Sandbox, /, *args: P.args, **kwargs: P.kwargs) -> None:
        twin = AsyncSandbox.__new__(AsyncSandbox)
        init(twin, *args, **kwargs)
        self._adopt(drive(twin.__aenter__()))

    return start


def wrap_sandbox(twin: AsyncSandbox) -> Sandbox:
    box: Sandbox = Sandbox.__new__(Sandbox)
    box._adopt(twin)
    return box


def twin_of(box: Sandbox) -> AsyncSandbox:
    return box._twin


class Sandbox:
    """A sandbox, which starts at once. It may be used from any thread.

    docs/library.md describes every setting.
    """

    __init__ = _starting(AsyncSandbox.__init__)

    def _adopt(self, twin: AsyncSandbox) -> None:
        self._twin = twin
        self.files = Files(twin.files)
        self.rootfs = Files(twin.rootfs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._twin)

    @property
    def id(self) -> str:
        """The sandbox's id. A fork has its own, and a rollback keeps it."""
        return self._twin.id

    @property
    def workspace(self) -> str:
        """The workspace's path inside the sandbox."""
        return self._twin.workspace

    close = _blocking(AsyncSandbox.close)
    run = _blocking(AsyncSandbox.run)
    git = _blocking(AsyncSandbox.git)
    start = _giving(Process, AsyncSandbox.start)
    terminal = _giving(Process, AsyncSandbox.terminal)
    attach = _giving(Process, AsyncSandbox.attach)
    processes = _blocking(AsyncSandbox.processes)
    patch = _blocking(AsyncSandbox.patch)
    run_code = _blocking(AsyncSandbox.run_code)
    stream_code = _iterating(AsyncSandbox.stream_code)
    languages = _blocking(AsyncSandbox.languages)
    create_context = _blocking(AsyncSandbox.create_context)
    contexts = _blocking(AsyncSandbox.contexts)
    interrupt_context = _blocking(AsyncSandbox.interrupt_context)
    restart_context = _blocking(AsyncSandbox.restart_context)
    delete_context = _blocking(AsyncSandbox.delete_context)
    connect = _blocking(AsyncSandbox.connect)
    publish = _blocking(AsyncSandbox.publish)
    network_policy = _blocking(AsyncSandbox.network_policy)
    patch_network_policy = _blocking(AsyncSandbox.patch_network_policy)
    replace_network_policy = _blocking(AsyncSandbox.replace_network_policy)
    network_log = _blocking(AsyncSandbox.network_log)
    usage = _blocking(AsyncSandbox.usage)
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    changes = _blocking(AsyncSandbox.changes)
    review = _giving(Review, AsyncSandbox.review)
    snapshot = _blocking(AsyncSandbox.snapshot)
    fork = _giving(wrap_sandbox, AsyncSandbox.fork)
    rollback = _blocking(AsyncSandbox.rollback)
