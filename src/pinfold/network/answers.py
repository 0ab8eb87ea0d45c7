"""The public addresses that the name server has given out, and for which names. No I/O.

A redirected connection shows only its address. This says which name it is likely to be for, until
a TLS name or a `Host` settles that. Being listed here allows nothing: the name is judged, and
resolved again, when it is dialled.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from itertools import islice

from pinfold.spec.network import Address

MAX_ANSWERS = 65536
MAX_CANDIDATES = 64
# A program connects straight after it has looked a name up.
FRESH_SECONDS = 2


class Answers:
    def __init__(self) -> None:
        self._pairs: dict[tuple[Address, str], None] = {}  # Each dict has its oldest first.
        self._names: dict[Address, dict[str, None]] = {}
        self._unused: deque[tuple[float, str]] = deque(maxlen=256)

    def add(self, name: str, addresses: Iterable[Address]) -> None:
        for address in addresses:
            self._forget(address, name)
            if len(self._pairs) >= MAX_ANSWERS:
                self._forget(*next(iter(self._pairs)))
            self._pairs[address, name] = None
            self._names.setdefault(address, {})[name] = None

    def _forget(self, address: Address, name: str) -> None:
        if self.has(address, name):
            del self._pairs[address, name], self._names[address][name]
            if not self._names[address]:
                del self._names[address]

    def has(self, address: Address, name: str) -> bool:
        return (address, name) in self._pairs

    def names(self, address: Address) -> list[str]:
        """The latest first."""
        return [*islice(reversed(self._names.get(address, {})), MAX_CANDIDATES)]

    def expect(self, name: str) -> None:
        """Note a lookup, which one connection is likely to follow."""
        self._unused.append((time.monotonic(), name))

    def expected(self, address: Address) -> list[str]:
        """The names at `address` that were just looked up and not yet dialled, latest first."""
        since = time.monotonic() - FRESH_SECONDS
        while self._unused and self._unused[0][0] < since:
            self._unused.popleft()
        fresh = dict.fromkeys(name for _, name in reversed(self._unused))
        return [name for name in fresh if self.has(address, name)]

    def dialled(self, name: str) -> None:
        if lookup := next((each for each in self._unused if each[1] == name), None):
            self._unused.remove(lookup)
