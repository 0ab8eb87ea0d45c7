"""The ends of streams of bytes, such as logs, and a bound on what many of them keep together."""

from __future__ import annotations


class Tails:
    """Past `limit`, those that have ended lose their start, oldest first. Then the longest does."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self.growing: set[Tail] = set()
        self.ended: dict[Tail, None] = {}
        self._limit = limit

    def make_room(self) -> None:
        while self.size > self._limit:
            loser = next(iter(self.ended)) if self.ended else max(self.growing, key=len)
            loser.trim(max(0, len(loser) - (self.size - self._limit)))


class Tail:
    """Offsets count from the stream's start. It counts against `groups` until it is closed."""

    def __init__(self, limit: int, *groups: Tails) -> None:
        self._limit, self._groups = limit, groups
        self._kept = bytearray()
        self.end = 0

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def start(self) -> int:
        return self.end - len(self._kept)

    def add(self, data: bytes) -> None:
        self._kept += data
        self.end += len(data)
        for group in self._groups:
            group.size += len(data)
            group.growing.add(self)
        self.trim(self._limit)
        for group in self._groups:
            group.make_room()

    def finish(self) -> None:
        for group in self._groups:
            if self in group.growing:
                group.growing.remove(self)
                group.ended[self] = None

    def close(self) -> None:
        """Drop what it has, and whatever is still added."""
        self._limit = 0
        self.trim(0)

    def trim(self, size: int) -> None:
        excess = max(0, len(self._kept) - size)
        del self._kept[:excess]
        for group in self._groups:
            group.size -= excess
            if not self._kept:
                group.growing.discard(self)
                group.ended.pop(self, None)

    def since(self, offset: int) -> bytes:
        """What is kept from `offset` on."""
        return bytes(memoryview(self._kept)[max(0, offset - self.start) :])
