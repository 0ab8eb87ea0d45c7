"""A path resolved as the kernel would under a root, in a tree that is not mounted. No I/O."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import Any, AnyStr, TypeVar

Place = TypeVar("Place")
MAX_LINKS = 40


def follow(
    names: list[AnyStr], root: Place, step: Callable[[Place, AnyStr, bool], Place | AnyStr]
) -> Place:
    """`step(folder, name, is_last)` gives the place of that name, or else a link's target."""
    trail, pending, links = [root], names[::-1], 0
    while pending:
        name = pending.pop()
        if len(name) < 3 and os.fsdecode(name) in ("", ".", ".."):
            trail = trail[:-1] if len(name) == 2 and len(trail) > 1 else trail
            continue
        found: Any = step(trail[-1], name, not pending)
        if not isinstance(found, (str, bytes)):
            trail.append(found)
        elif (links := links + 1) > MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), name)
        else:
            slash: Any = "/" if isinstance(found, str) else b"/"
            pending += found.split(slash)[::-1]  # type: ignore[arg-type]
            trail = [root] if found.startswith(slash) else trail
    return trail[-1]
