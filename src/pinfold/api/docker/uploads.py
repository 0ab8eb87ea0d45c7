"""The tar archives that clients send."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from pinfold.api.docker.http import ApiError, Exchange
from pinfold.build.uploads import MAX_UPLOAD


@contextmanager
def spooled(call: Exchange, spool: str) -> Iterator[BinaryIO]:
    """The body, in an unnamed file in the directory `spool`."""
    with tempfile.TemporaryFile(dir=spool) as file:
        while data := call.read(1 << 20):
            if file.write(data) and file.tell() > MAX_UPLOAD:
                raise ApiError(413, "too_large", f"an archive has at most {MAX_UPLOAD} bytes")
        file.seek(0)
        yield file
