"""A running command, and the mark by which all that it starts can be found."""

from __future__ import annotations

import os

from pinfold.kernel import process

_MARK_BASE = 1 << 40


def read_proc(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


class Marks:
    """Within `with`, what execd starts inherits a mark, and is first in line when memory runs out.

    The mark is the soft RLIMIT_LOCKS, which Linux keeps and never enforces. It survives fork, exec,
    setsid and a change of user, so it finds a command's daemons without a cgroup.
    """

    def __init__(self, oom_score: int | None, resource: int = process.RLIMIT_LOCKS) -> None:
        self._score, self._usual_score, self._count = oom_score, b"", 0
        self._resource, self._hard = resource, process.getrlimit(resource)[1]

    def __enter__(self) -> int:
        self._count += 1
        mark = (_MARK_BASE + self._count) % max(self._hard, 1)
        process.setrlimit(self._resource, mark, self._hard)
        if self._score is not None:
            self._usual_score = os.pread(self._score, 16, 0)
            os.write(self._score, b"1000")
        return mark

    def __exit__(self, *_: object) -> None:
        if self._score is not None:
            os.write(self._score, self._usual_score)

    def of(self, pid: int, stat: list[bytes]) -> int | None:
        soft = read_proc(f"/proc/{pid}/limits").partition(b"Max file locks")[2].split()[:1]
        return int(soft[0]) if soft and soft[0].isdigit() else None


class Job:
    def __init__(self, action: int, marks: Marks) -> None:
        self.action, self.marks = action, marks
        self.pid = self.group = self.mark = 0
        self.cause: str | None = None  # Set by whoever ends it.
        self.running = True
