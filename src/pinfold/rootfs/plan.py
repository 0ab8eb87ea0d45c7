"""The values that `planner` takes and gives."""

# Annotations are not postponed here: compiling each field's would slow every start.
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

if TYPE_CHECKING:
    from pinfold.protocol.ops import ContainerSetup
    from pinfold.rootfs.mount import Mount, Row


class Tree(TypedDict):
    """A folder of the sandbox's own, in its `storage`, over `layers` or a reviewed folder."""

    layers: list[str]
    review: str | None
    owner: tuple[int, int]


class ContainerPlan(TypedDict):
    """The launcher's part of a `Container`."""

    fills: list[str]  # The volumes that get the image's files, if they are empty.
    read_only: bool
    sysctls: dict[str, str]


# A cgroup that several sandboxes are made in: its name, and its memory, CPUs and processes.
Nest = tuple[str, tuple[int | None, float | None, int | None]]


class Plan(TypedDict):
    """A sandbox as any runtime is to build it."""

    name: str
    scratch: str
    storage: str  # Where its trees are. If that is not `scratch`, they must survive a power cut.
    python: str  # The staged Python, which is mounted at STAGED_PATH.
    etc: str | None  # Without an image: the copy of the host's /etc.
    userns: bool  # Commands may make namespaces of their own.
    guard: bool  # No setuid file may be left in a folder of the host.
    setuid: bool  # The root tree's setuid programs and file capabilities take effect.
    intercepts: list[str]  # The calls that execd's own filter is for. See execd/interception.py.
    hostname: str
    host_network: bool
    hosted: bool
    image: bool
    user: tuple[int, int]
    single_uid_map: bool  # It has a user namespace in which only `user` exists.
    staged: bool  # See runtimes/launcher.py.
    idmapped: bool  # The caller is root, and the sandbox runs on unused ids.
    id_swap: tuple[int, int]  # The ids inside that are an ordinary caller's own.
    owners: dict[str, tuple[int, int]]  # Of the host paths to bind, less those within another.
    capabilities: list[str]  # The most that any process can have.
    privileged: bool  # execd has them, as root.
    mounts: "list[Row]"
    trees: dict[str, Tree]
    folders: list[tuple[str, int, tuple[int, int]]]  # To make in the root tree: path, mode, owner.
    limits: tuple[int | None, float | None, int | None]  # Memory, CPUs and processes.
    cpus: list[int]
    undo: dict[str, Any]
    container: ContainerPlan | None
    nest: Nest | None
    checkpoint: str | None  # See backends/local/checkpoints.py.


class Origin(NamedTuple):
    """What a sandbox starts from: nothing, an image, or a snapshot of either."""

    root: Sequence[str] = ()
    workspace_layers: Sequence[str] = ()
    workspace: str | None = None  # Where a snapshot's workspace was, inside.
    home: str | None = None
    account: tuple[int, int, list[int], str] | None = None  # Set exactly when there is an image.
    env: Mapping[str, str] = {}
    workdir: str = ""
    id_swap: tuple[int, int] = (0, 0)
    checkpoint: str | None = None


class Trust(NamedTuple):
    """The certificates that a gateway brings, as PEM."""

    path: str  # Where the sandbox finds them all.
    bundle: bytes
    variables: Sequence[str]  # Those by which clients find a bundle.
    certificate: bytes  # Of the sandbox's own CA. Empty if it has none.
    subject_hash: str


class Container(NamedTuple):
    """What a Docker container has besides its settings. Its files keep their owners."""

    hostname: str
    workdir: str
    mounts: "Sequence[Mount]"
    hosts: Callable[[], str] | None = None  # For /etc/hosts, once it has its addresses.
    shares: bool = False  # One of its mounts is the user's own, and writable.
    sharer: str = ""  # The account that is the user there, if that is not the container's own.
    capabilities: Sequence[str] = ()  # Beyond the usual ones.
    plan: ContainerPlan = ContainerPlan(fills=[], read_only=False, sysctls={})
    setup: "ContainerSetup | None" = None
    held: object = None  # Whatever must live as long as `mounts`.


class Extras(NamedTuple):
    """What an edge or the network adds."""

    programs: Sequence[str] = ()
    env: Callable[[Mapping[str, str]], Mapping[str, str]] | None = None  # From those so far.
    files: Mapping[str, bytes] = {}
    trust: "Trust | None" = None
    host_network: bool = False
    joined: bool = False  # Its name server answers for its host name, with its present address.
    binds: Sequence[tuple[str, str, bool]] = ()  # A real host path, its place, and if writable.
    hosted: bool = False  # It is a server's, and runs strangers' code.
    home: str | None = None  # On the host's root, one new folder as both home and workspace.
    storage: str | None = None  # A folder that keeps its trees from one run to the next.
    environ: Mapping[str, str] = os.environ  # The caller's, if that is another process.
    container: Container | None = None
    nest: Nest | None = None  # It shares its limits, and its folders, with containers.


class Layout(NamedTuple):
    """Where things are in a sandbox, for as long as it runs.

    docs/internals/state.md describes each.
    """

    workspace: str
    source: str | None
    home: str
    cwd: str
    env: dict[str, str]
    account: tuple[int, int, list[int], str]
    owner: tuple[int, int]
    id_swap: tuple[int, int]
    image: bool
    staged: bool
    trees: dict[str, Tree]
    writable: list[str]
    protected: list[str]
    guarded: dict[str, Any]
