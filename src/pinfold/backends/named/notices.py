"""A warning that is raised in the daemon belongs to the client whose request raised it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_sink: ContextVar[Callable[[str], object]] = ContextVar("notices")


def divert_warnings() -> None:
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = notice


def notice(message: object, *_: object, **__: object) -> None:
    _sink.get(len)(str(message))


@contextmanager
def collecting() -> Iterator[list[str]]:
    notices: list[str] = []
    token = _sink.set(notices.append)
    try:
        yield notices
    finally:
        _sink.reset(token)
