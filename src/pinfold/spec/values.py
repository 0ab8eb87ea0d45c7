"""What the library gives back."""

from __future__ import annotations

from typing import Literal, NamedTuple

Cause = Literal[
    "exited", "signalled", "timeout", "out_of_memory", "too_many_processes", "disk_full"
]


class _Value:
    """Read-only attributes. Not a tuple, so that more can be added without breaking anyone."""

    def __init__(self, **values: object) -> None:
        self.__dict__.update(values)

    def __setattr__(self, name: str, _: object) -> None:
        raise AttributeError(f"{type(self).__name__}.{name} is read-only")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        parts = []
        for name, value in vars(self).items():
            long = isinstance(value, bytes) and len(value) > 200
            parts.append(f"{name}={value[:200]!r}…" if long else f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(parts)})"


class Result(_Value):
    """How a command ended, and what it wrote.

    `exit_code` is a shell's: 128 plus the signal's number for a signal, and 124 for a timeout.
    `truncated` says that the command wrote more than is here.
    """

    exit_code: int
    cause: Cause
    signal: int | None
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    duration: float

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.cause == "exited"

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode("utf-8", "replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode("utf-8", "replace")


class Output(NamedTuple):
    """A piece of a process's output, which may end in the middle of a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class ProcessInfo(_Value):
    """`started` is in seconds since the epoch, and `pid` is as the sandbox sees it."""

    id: int
    pid: int
    command: str
    terminal: bool
    started: float


class FileInfo(_Value):
    """`mode` holds the permission bits alone. `target` is a symbolic link's."""

    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    mtime: float
    uid: int
    gid: int
    target: str | None

    @property
    def is_dir(self) -> bool:
        return self.kind == "directory"


class Listing(list[FileInfo]):
    """Entries of a folder, by name. `total` counts them all, whichever were asked for."""

    total = 0


class Change(NamedTuple):
    """Only a watch gives "overflow", which says that some changes were missed."""

    path: str
    kind: Literal["added", "changed", "removed", "overflow"]


class Usage(_Value):
    """What a sandbox uses. `memory_peak_bytes` is None where the kernel does not keep it."""

    cpu_seconds: float
    memory_bytes: int
    memory_peak_bytes: int | None
    pids: int
    disk_bytes: int


class SandboxInfo(_Value):
    """A sandbox of a server, as `list` describes it. The dates are RFC 3339."""

    id: str
    state: str
    image: str | None
    created: str
    expires: str | None
    metadata: dict[str, str]
