"""The ids that a server gives to execd's actions. A later server knows a process by its id alone.

| Top byte | Whose |
|---|---|
| 0x08 | A job's |
| 0x10 | A terminal's |
| 0x20 to 0x3F | An idempotency key's |
| 0x40 | The entrypoint's |
| 0x80 to 0xBF | Those that `backends.local.connection` counts out |
| 0xC0 and up | Those that a remote library counts out |
"""

from __future__ import annotations

import hashlib
import os

JOB, TERMINAL = 0x08, 0x10
ENTRYPOINT = 0x40 << 56


def fresh(kind: int) -> int:
    return kind << 56 | int.from_bytes(os.urandom(7))


def kind_of(id: int) -> int:
    return id >> 56


def id_for_key(key: str | None) -> int | None:
    """The action id of an idempotency key. It is the same on every server, so execd can judge."""
    if key is None:
        return None
    digest = hashlib.sha256(key.encode("utf-8", "replace")).digest()
    return 0x20 << 56 | int.from_bytes(digest[:8]) >> 3
