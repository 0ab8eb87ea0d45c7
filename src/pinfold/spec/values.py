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
        # A dict cannot be hashed, and equal values are still equal without it.
        return hash(frozenset(each for each in vars(self).items() if type(each[1]) is not dict))

    def __repr__(self) -> str:
        parts = []
        for name, value in vars(self).items():
            long = isinstance(value, bytes) and len(value) > 200
            parts.append(f"{name}={value[:200]!r}…" if long else f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(parts)})"


class Result(_Value):
    """How a command ended, and what it wrote.

    Attributes:
        exit_code: As in a shell: 124 for a timeout, 126 or 127 if it could not start, and 128 plus
            the signal's number for a signal.
        cause: "exited", "signalled", "timeout", or the limit that ended it: "out_of_memory",
            "too_many_processes" or "disk_full".
        signal: The signal that ended it, if one did.
        stdout_bytes: Its standard output, exactly.
        stderr_bytes: Its standard error, exactly.
        truncated: Whether it wrote more than is here.
        duration: How long it ran, in seconds.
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
        """Whether it exited by itself, with the status 0."""
        return self.exit_code == 0 and self.cause == "exited"

    @property
    def stdout(self) -> str:
        """Its standard output as UTF-8, with U+FFFD for invalid bytes."""
        return self.stdout_bytes.decode("utf-8", "replace")

    @property
    def stderr(self) -> str:
        """Its standard error as UTF-8, with U+FFFD for invalid bytes."""
        return self.stderr_bytes.decode("utf-8", "replace")


class Output(NamedTuple):
    """A piece of a process's output, which may end in the middle of a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class ProcessInfo(_Value):
    """A command that is running.

    Attributes:
        id: The number by which the sandbox's `attach` finds it.
        pid: Its process id inside the sandbox.
        command: Its command line.
        terminal: Whether it runs on a terminal.
        started: When it started, in seconds since the epoch.
    """

    id: int
    pid: int
    command: str
    terminal: bool
    started: float


class FileInfo(_Value):
    """A file, a directory or a symbolic link.

    Attributes:
        name: The last part of its path.
        kind: Devices, sockets and FIFOs are "other".
        size: Its size in bytes.
        mode: Its permission bits, without the file's type.
        mtime: When it was last modified, in seconds since the epoch.
        uid: Its owner, as the sandbox sees it.
        gid: Its group, as the sandbox sees it.
        target: A symbolic link's target, and otherwise None.
    """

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
        """Whether it is a directory."""
        return self.kind == "directory"


class Listing(list[FileInfo]):
    """Entries of a directory, by name. `total` counts them all, whichever were asked for."""

    total = 0


class Change(NamedTuple):
    """A path that was added, changed or removed.

    Only a watch gives the kind "overflow", which says that some changes were missed.
    """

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
    """A sandbox of a server, as `Server.list` gives it.

    Attributes:
        id: Its id.
        state: Its state, such as "Running" or "Paused".
        image: The image that it started from, if any.
        created: When it was created, in RFC 3339.
        expires: When the server will delete it, in RFC 3339, or None for never.
        metadata: Its labels.
    """

    id: str
    state: str
    image: str | None
    created: str
    expires: str | None
    metadata: dict[str, str]


class Unloaded:
    """Stands for a module that only an annotation names, until `typing.get_type_hints` asks."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return getattr(__import__(self._module), name)
