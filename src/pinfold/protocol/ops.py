"""Every request that execd takes, and what it answers.

docs/internals/protocol.md says what each one does.

execd imports this only for type checking. The host, which trusts nothing that execd sends, also
checks each reply against it. For the sake of its start, these are plain classes at run time.
"""

from __future__ import annotations

from pinfold.protocol.generics import Generic, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NotRequired, TypeVar

    from pinfold.protocol.accounts import Account

    Q = TypeVar("Q")
    R = TypeVar("R")


class Op(Generic["Q", "R"]):
    """An `action` changes something, so it needs an id. Only the host may send a `private` op."""

    def __init__(
        self, name: str, request: type[Q], reply: type[R], action: bool, private: bool = False
    ) -> None:
        self.name, self.request, self.reply = name, request, reply
        self.action, self.private = action, private

    def __call__(self, fields: Q) -> Request[R]:
        return Request(self, fields)


class Request(Generic["R"]):
    def __init__(self, op: Op[Any, R], fields: Any) -> None:
        self.op, self.fields = op, fields


class Empty(TypedDict): ...


class ContainerSetup(TypedDict):
    rlimits: list[tuple[int, int, int]]  # The resource, and its soft and hard limits.
    dropped: list[str]  # Capabilities that execd keeps, and no command gets.
    groups: list[str]  # More groups for every user.


class Setup(TypedDict):
    image: bool
    workspace: str
    cwd: str
    env: dict[str, str]
    home_declared: bool
    account: Account
    switches_users: bool
    intercepts: list[str]  # See execd/interception.py.
    shared: list[str]  # Where the host's own directories are mounted writable.
    largest_file: int | None
    expected: list[tuple[str, str]]  # The device and inode that each mount must have.
    counters: list[str]  # The cause that each descriptor of the request counts.
    container: NotRequired[ContainerSetup | None]
    platform: NotRequired[str]  # A module of execd's, for a kernel other than Linux.
    options: NotRequired[dict[str, Any]]  # For that module.
    resumed: NotRequired[bool]  # execd comes from a checkpoint, and has had a setup before.


class Scope(TypedDict):
    whole: NotRequired[bool]  # Paths may lead outside the workspace.
    user: NotRequired[str | None]
    keep: NotRequired[bool]  # The outcome is kept, for a repeat.
    digest: NotRequired[bytes]  # Of the data, so that a repeat with other data conflicts.


class TerminalSize(TypedDict):
    cols: int
    rows: int


class TerminalSettings(TerminalSize):
    job_control: NotRequired[bool]
    settings: NotRequired[bytes | None]  # A struct termios.


class Exec(Scope):
    stdio: list[str | int]  # Each is "pipe", "null", "terminal", or the index of a descriptor.
    shell: NotRequired[str]
    argv: NotRequired[list[str]]
    git: NotRequired[bool]
    cwd: NotRequired[str]
    env: NotRequired[dict[str, str]]
    timeout: NotRequired[int]  # In milliseconds.
    terminal: NotRequired[TerminalSettings]
    announce: NotRequired[bool]  # An `Announcement` comes first.
    clock: NotRequired[bool]  # It can read the clock of timeouts, from $EXECD_CLOCK_FD.


class OfProcess(TypedDict):
    process: bytes  # The id of its `exec`.


class Attach(OfProcess):
    start: int


class Input(OfProcess):
    close: bool


class Resize(OfProcess, TerminalSize): ...


class Signal(OfProcess):
    signal: int
    group: bool


class DiskState(TypedDict):
    full: bool
    kill: bool


class Routes(TypedDict):
    routes: list[tuple[str, int, int]]  # A loopback address and port, and the gateway's port.


class OfPath(Scope):
    path: str


class Stat(OfPath):
    follow: bool


class List(OfPath):
    offset: int
    limit: int | None


class Read(OfPath):
    offset: int
    length: int | None
    most: int | None


class Create(OfPath):
    mode: int | None


class Chmod(OfPath):
    mode: int


class Chown(OfPath):
    owner: str | None
    group: str | None


class Move(OfPath):
    target: str
    overwrite: bool


class OfTree(OfPath):
    recursive: bool


class Pack(OfPath):
    one_filesystem: bool


class Unpack(OfPath):
    as_user: bool  # The sandbox's user owns every member.
    replace_other_kinds: bool  # A file may take a directory's place, and the other way round.


class Member(TypedDict):
    name: str
    kind: str  # file, directory, symlink, link or fifo.
    size: int
    mode: int
    mtime: int
    uid: int
    gid: int
    target: str


class Failure(TypedDict):
    code: str
    message: str


class Greeting(TypedDict):
    version: int


class Exit(TypedDict):
    exit_code: int
    signal: int | None
    cause: str
    nanoseconds: int


class Announcement(TypedDict):
    id: bytes
    pid: int
    command: str
    terminal: bool
    started: int


class Gap(TypedDict):
    resumes_at: int  # The output before this piece is no longer kept.


class Described(TypedDict):
    entry: list[object]  # Name, kind, size, mode, mtime in nanoseconds, uid, gid, link's target.


class Page(TypedDict):
    entries: list[list[object]]


class Total(TypedDict):
    total: int


class Patched(TypedDict):
    changes: list[tuple[str, str]]


class Duration(TypedDict):
    nanoseconds: int


class Counts(TypedDict):
    cpu_milliseconds: int
    memory_bytes: int
    pids: int


SETUP = Op("setup", Setup, Greeting, action=False, private=True)
RESET = Op("reset", Empty, Empty, action=False, private=True)
STOP_ALL = Op("stop_all", Empty, Empty, action=True, private=True)
CONTINUE_ALL = Op("continue_all", Empty, Empty, action=True, private=True)
STOP_CLOCK = Op("stop_clock", Empty, Empty, action=False, private=True)
TERMINATE = Op("terminate", Empty, Empty, action=False, private=True)
DISK = Op("disk", DiskState, Empty, action=True, private=True)
ROUTE = Op("route", Routes, Empty, action=False, private=True)
USAGE = Op("usage", Empty, Counts, action=False, private=True)
EXEC = Op("exec", Exec, Exit, action=True)
ATTACH = Op("attach", Attach, Exit, action=False)
PROCESSES = Op("processes", Empty, Empty, action=False)
INPUT = Op("input", Input, Empty, action=True)
RESIZE = Op("resize", Resize, Empty, action=True)
SIGNAL = Op("signal", Signal, Empty, action=True)
END = Op("end", OfProcess, Empty, action=True)
STAT = Op("stat", Stat, Described, action=False)
LIST = Op("list", List, Total, action=False)
READ = Op("read", Read, Described, action=False)
WATCH = Op("watch", OfTree, Empty, action=False)
LISTEN = Op("listen", OfPath, Empty, action=False)
WRITE = Op("write", Create, Described, action=True)
MKDIR = Op("mkdir", Create, Empty, action=True)
CHMOD = Op("chmod", Chmod, Empty, action=True)
CHOWN = Op("chown", Chown, Empty, action=True)
MOVE = Op("move", Move, Empty, action=True)
REMOVE = Op("remove", OfTree, Empty, action=True)
PACK = Op("pack", Pack, Empty, action=False, private=True)
UNPACK = Op("unpack", Unpack, Empty, action=True, private=True)
PATCH = Op("patch", Scope, Patched, action=True)

BY_NAME: dict[str, Op[Any, Any]] = {op.name: op for op in vars().values() if isinstance(op, Op)}

# A server answers this itself, for a remote client, since a frozen execd could not.
TIME_FROZEN = Op("time_frozen", Empty, Duration, action=False)
