"""The library without asyncio. Each method is its asyncio twin, driven on the caller's thread."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

import pinfold
from pinfold.client.files import AsyncFiles, AsyncWatch
from pinfold.client.processes import AsyncProcess
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import drive
from pinfold.spec.values import Change, Output, ProcessInfo

if TYPE_CHECKING:
    from pinfold.backends.local.review import AsyncReview

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
F = TypeVar("F", bound=Callable[..., Any])


def _blocking_type(hint: str) -> str:
    if hint.startswith("AsyncGenerator["):
        return f"{hint[len('Async') : -1]}, None]"
    for unwanted in (" | AsyncIterable[bytes]", " | pinfold.AsyncNetwork"):
        hint = hint.replace(unwanted, "")
    hint = hint.replace("pinfold.Async", "Async")
    return hint.replace("Async", "pinfold.")


def _as_twin(call: F, method: Any) -> F:
    """Give `call` the docstring and signature of `method`, but with the blocking types."""
    hints = {name: _blocking_type(hint) for name, hint in method.__annotations__.items()}
    # It never runs. `inspect` and `typing` read it, so that neither has to be imported here.
    names = method.__globals__ | {"pinfold": pinfold, "Generator": Generator}
    shown = FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
    shown.__kwdefaults__, shown.__annotations__ = method.__kwdefaults__, hints
    shown.__doc__ = method.__doc__
    functools.update_wrapper(call, shown)
    return call


def _giving(
    wrap: Callable[[T], U], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Any, P], U]:
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(drive(method(self._twin, *args, **kwargs)))

    return _as_twin(call, method)


def _plainly(
    wrap: Callable[[T], U], method: Callable[Concatenate[Any, P], T]
) -> Callable[Concatenate[Any, P], U]:
    """For a method that is no coroutine."""

    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(method(self._twin, *args, **kwargs))

    return _as_twin(call, method)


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


class Process:
    __doc__ = AsyncProcess.__doc__
    id: int
    pid: int
    info: ProcessInfo

    def __init__(self, twin: AsyncProcess) -> None:
        self._twin = twin
        self.id = twin.id
        self.pid = twin.pid
        self.info = twin.info

    def __repr__(self) -> str:
        return repr(self._twin)

    def __iter__(self) -> Iterator[Output]:
        return _iterate(aiter(self._twin))

    detach = _plainly(lambda _: None, AsyncProcess.detach)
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

    close = _plainly(lambda _: None, AsyncWatch.close)
    get = _blocking(AsyncWatch.get)


def _files(twin: AsyncFiles) -> Files:
    return Files(twin)


class Files:
    __doc__ = AsyncFiles.__doc__

    def __init__(self, twin: AsyncFiles) -> None:
        self._twin = twin

    as_user = _plainly(_files, AsyncFiles.as_user)
    stream = _plainly(_iterate, AsyncFiles.stream)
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
    """The changes to a workspace that `review=True` has held back.

    The sandbox's processes have ended, so what is shown is what gets applied. Closing the sandbox
    discards whatever was not applied.

    Attributes:
        changes: Each path that differs from the host's directory.
    """

    changes: list[Change]

    def __init__(self, twin: AsyncReview) -> None:
        self._twin = twin
        self.changes = twin.changes

    def diff(self) -> bytes:
        """Show the changes as a diff in git's format.

        Returns:
            The diff, without the objects, refs and logs in git's own directories.

        Raises:
            StateError: The sandbox is closed.
        """
        return drive(self._twin.diff())

    def apply(self) -> list[str]:
        """Write the changes to the host's directory.

        Returns:
            The protected paths that were left as they were.

        Raises:
            FileError: The host changed one of the same paths meanwhile. The code is "conflict", and
                nothing was written.
            StateError: They have been applied already, or the sandbox is closed.
        """
        return drive(self._twin.apply())


def _starting(init: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Any, P], None]:
    def start(self: Sandbox, /, *args: P.args, **kwargs: P.kwargs) -> None:
        twin = AsyncSandbox.__new__(AsyncSandbox)
        init(twin, *args, **kwargs)
        self._adopt(drive(twin.__aenter__()))

    return _as_twin(start, init)


def wrap_sandbox(twin: AsyncSandbox) -> Sandbox:
    box: Sandbox = Sandbox.__new__(Sandbox)
    box._adopt(twin)
    return box


def twin_of(box: Sandbox) -> AsyncSandbox:
    return box._twin


class Sandbox:
    __doc__ = "A sandbox, which starts at once. It may be used from any thread.\n"
    __doc__ += (AsyncSandbox.__doc__ or "").partition("\n")[2]
    id: str
    files: Files
    rootfs: Files

    __init__ = _starting(AsyncSandbox.__init__)

    def _adopt(self, twin: AsyncSandbox) -> None:
        self._twin = twin
        self.id = twin.id
        self.files = Files(twin.files)
        self.rootfs = Files(twin.rootfs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._twin)

    @property
    def workspace(self) -> str:
        """The workspace's path inside the sandbox."""
        return self._twin.workspace

    @property
    def name(self) -> str | None:
        """Its name, if it has one."""
        return self._twin.name

    @classmethod
    def open(cls, name: str) -> Sandbox:
        return wrap_sandbox(drive(AsyncSandbox.open(name).__aenter__()))

    open.__func__.__doc__ = AsyncSandbox.open.__doc__  # type: ignore[attr-defined]
    close = _blocking(AsyncSandbox.close)
    detach = _blocking(AsyncSandbox.detach)
    stop = _blocking(AsyncSandbox.stop)
    remove = _blocking(AsyncSandbox.remove)
    run = _blocking(AsyncSandbox.run)
    git = _blocking(AsyncSandbox.git)
    start = _giving(Process, AsyncSandbox.start)
    terminal = _giving(Process, AsyncSandbox.terminal)
    attach = _giving(Process, AsyncSandbox.attach)
    processes = _blocking(AsyncSandbox.processes)
    patch = _blocking(AsyncSandbox.patch)
    run_code = _blocking(AsyncSandbox.run_code)
    stream_code = _plainly(_iterate, AsyncSandbox.stream_code)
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
    join = _blocking(AsyncSandbox.join)
    leave = _blocking(AsyncSandbox.leave)
    usage = _blocking(AsyncSandbox.usage)
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    changes = _blocking(AsyncSandbox.changes)
    review = _giving(Review, AsyncSandbox.review)
    snapshot = _blocking(AsyncSandbox.snapshot)
    fork = _giving(wrap_sandbox, AsyncSandbox.fork)
    fork_many = _giving(lambda twins: [*map(wrap_sandbox, twins)], AsyncSandbox.fork_many)
    rollback = _blocking(AsyncSandbox.rollback)
