# Generated from the code. To rewrite it:  .venv/bin/python -m tests.rigs.stubs
import builtins
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from socket import socket
from typing import Any, BinaryIO, Literal, Self

from pinfold.backends.local.review import AsyncReview as AsyncReview
from pinfold.backends.local.snapshots import Snapshot as Snapshot
from pinfold.backends.remote.handle import RemoteSnapshot as RemoteSnapshot
from pinfold.client.files import AsyncFiles as AsyncFiles
from pinfold.client.files import AsyncWatch as AsyncWatch
from pinfold.client.images import AsyncImages as AsyncImages
from pinfold.client.network import AsyncNetwork as AsyncNetwork
from pinfold.client.notebook.values import CellError as CellError
from pinfold.client.notebook.values import CellText as CellText
from pinfold.client.notebook.values import CodeContext as CodeContext
from pinfold.client.notebook.values import Display as Display
from pinfold.client.notebook.values import Execution as Execution
from pinfold.client.pool import AsyncPool as AsyncPool
from pinfold.client.processes import AsyncProcess as AsyncProcess
from pinfold.client.sandbox import AsyncSandbox as AsyncSandbox
from pinfold.client.server import AsyncRemoteSandbox as AsyncRemoteSandbox
from pinfold.client.server import AsyncServer as AsyncServer
from pinfold.spec.errors import FileError as FileError
from pinfold.spec.errors import HostError as HostError
from pinfold.spec.errors import ImageError as ImageError
from pinfold.spec.errors import InvalidError as InvalidError
from pinfold.spec.errors import PatchError as PatchError
from pinfold.spec.errors import PinfoldError as PinfoldError
from pinfold.spec.errors import PinfoldWarning as PinfoldWarning
from pinfold.spec.errors import StateError as StateError
from pinfold.spec.images import ImageEvent as ImageEvent
from pinfold.spec.images import ImageInfo as ImageInfo
from pinfold.spec.joins import Member as Member
from pinfold.spec.network import NetworkEvent as NetworkEvent
from pinfold.spec.network import NetworkLog as NetworkLog
from pinfold.spec.network import Policy as Policy
from pinfold.spec.network import Rule as Rule
from pinfold.spec.secrets import Auth as Auth
from pinfold.spec.secrets import Binding as Binding
from pinfold.spec.secrets import Credential as Credential
from pinfold.spec.secrets import Substitution as Substitution
from pinfold.spec.secrets import Vault as Vault
from pinfold.spec.values import Change as Change
from pinfold.spec.values import FileInfo as FileInfo
from pinfold.spec.values import Listing as Listing
from pinfold.spec.values import Output as Output
from pinfold.spec.values import ProcessInfo as ProcessInfo
from pinfold.spec.values import Result as Result
from pinfold.spec.values import SandboxInfo as SandboxInfo
from pinfold.spec.values import Usage as Usage

__all__ = [
    "AsyncFiles",
    "AsyncImages",
    "AsyncNetwork",
    "AsyncPool",
    "AsyncProcess",
    "AsyncRemoteSandbox",
    "AsyncReview",
    "AsyncSandbox",
    "AsyncServer",
    "AsyncWatch",
    "Auth",
    "Binding",
    "CellError",
    "CellText",
    "Change",
    "CodeContext",
    "Credential",
    "Display",
    "Execution",
    "FileError",
    "FileInfo",
    "Files",
    "HostError",
    "ImageError",
    "ImageEvent",
    "ImageInfo",
    "Images",
    "InvalidError",
    "Listing",
    "Member",
    "Network",
    "NetworkEvent",
    "NetworkLog",
    "Output",
    "PatchError",
    "PinfoldError",
    "PinfoldWarning",
    "Policy",
    "Pool",
    "Process",
    "ProcessInfo",
    "RemoteSandbox",
    "RemoteSnapshot",
    "Result",
    "Review",
    "Rule",
    "Sandbox",
    "SandboxInfo",
    "Server",
    "Snapshot",
    "StateError",
    "Substitution",
    "Usage",
    "Vault",
    "Watch",
    "connect",
]
__version__: str

class Files:
    """The files under one directory, which no path or symbolic link can leave.

    A sandbox's `files` has its workspace as the top directory, and its `rootfs` has `/`.
    """
    def as_user(self, user: str | int) -> Files:
        """Act with the permissions of another of an image's users.

        Args:
            user: A name, a uid, or "name:group". It is looked up at each later call.

        Returns:
            The same files, as that user.

        Raises:
            InvalidError: An argument is wrong.
        """
    def stream(
        self, path: str | PathLike[str], *, offset: int = 0, length: int | None = None
    ) -> Generator[bytes]:
        """Read a file of any size, in chunks.

        Args:
            path: A path, either relative to the top directory or absolute.
            offset: The first byte to read.
            length: The most bytes to read. By default, all the rest.

        Yields:
            Each chunk, in order.

        Raises:
            FileError: It is missing, or is not a regular file.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def read(
        self, path: str | PathLike[str], *, offset: int = 0, length: int | None = None
    ) -> bytes:
        """Read a file, or a range of it, up to 1 GiB.

        Args:
            path: A path, either relative to the top directory or absolute.
            offset: The first byte to read.
            length: The most bytes to read. By default, all the rest.

        Returns:
            The bytes.

        Raises:
            FileError: It is missing or is not a regular file, or the range is "too_large".
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def write(
        self,
        path: str | PathLike[str],
        data: bytes | bytearray | memoryview | str | BinaryIO | Iterable[bytes],
        *,
        mode: int | None = None,
        id: int | None = None,
    ) -> FileInfo:
        """Create or replace a file atomically, and create any missing parent directories.

        Args:
            path: A path, either relative to the top directory or absolute.
            data: Bytes, a string to write as UTF-8, an open file, or an iterable of bytes.
            mode: Its permission bits. By default, a file that is replaced keeps its own.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again. It needs `data` to be bytes or a string.

        Returns:
            The file as it was written.

        Raises:
            FileError: The path cannot be written, or the disk limit would be exceeded.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def stat(self, path: str | PathLike[str], *, follow_symlinks: bool = True) -> FileInfo:
        """Describe a file, a directory or a symbolic link.

        Args:
            path: A path, either relative to the top directory or absolute.
            follow_symlinks: With False, describe a link itself and not its target.

        Returns:
            Its kind, size, mode, time and owner.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def exists(self, path: str | PathLike[str]) -> bool:
        """Test whether a path exists, following symbolic links.

        Args:
            path: A path, either relative to the top directory or absolute.

        Returns:
            True if it does.

        Raises:
            FileError: The path leads out of the top directory, or may not be searched.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def list(
        self, path: str | PathLike[str] = ".", *, offset: int = 0, limit: int | None = None
    ) -> Listing:
        """List a directory, or one page of it. Symbolic links in it are not followed.

        Args:
            path: A path, either relative to the top directory or absolute.
            offset: How many entries to skip.
            limit: The most entries to return. By default, all the rest.

        Returns:
            The entries, sorted by name, with the `total` of all pages.

        Raises:
            FileError: It is missing or is not a directory, or it is too large for one page.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def mkdir(
        self, path: str | PathLike[str], *, mode: int | None = None, id: int | None = None
    ) -> None:
        """Create a directory and any missing parents. One that exists is left as it is.

        Args:
            path: A path, either relative to the top directory or absolute.
            mode: The new directory's permission bits.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: A file is in the way, or the path cannot be written.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def move(
        self,
        source: str | PathLike[str],
        target: str | PathLike[str],
        *,
        overwrite: bool = True,
        id: int | None = None,
    ) -> None:
        """Rename a file or a directory, and create the target's missing parents. It never copies.

        Args:
            source: A path, either relative to the top directory or absolute.
            target: Its new path.
            overwrite: With False, refuse to replace a target that exists.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: The source is missing, the target "already_exists", or the two are on
                different mounts.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def chmod(self, path: str | PathLike[str], mode: int, *, id: int | None = None) -> None:
        """Set the mode of a file or a directory, following symbolic links.

        Args:
            path: A path, either relative to the top directory or absolute.
            mode: The permission bits, such as 0o755.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def chown(
        self,
        path: str | PathLike[str],
        owner: str | int | None = None,
        group: str | int | None = None,
        *,
        id: int | None = None,
    ) -> None:
        """Set the owner and the group of a file or a directory, following symbolic links.

        Args:
            path: A path, either relative to the top directory or absolute.
            owner: A uid, or a name in the sandbox's /etc/passwd. None leaves it as it is.
            group: A gid, or a name in the sandbox's /etc/group. None leaves it as it is.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def remove(
        self, path: str | PathLike[str], *, recursive: bool = False, id: int | None = None
    ) -> None:
        """Remove a file, a symbolic link or a directory. A link's target is never removed.

        Args:
            path: A path, either relative to the top directory or absolute.
            recursive: Also remove a directory that is not empty, with all that it holds.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: It is missing, or is a directory that is "not_empty".
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
    def watch(self, path: str | PathLike[str] = ".", *, recursive: bool = False) -> Watch:
        """Watch a file, or the contents of a directory, for changes from now on.

        Args:
            path: A path, either relative to the top directory or absolute.
            recursive: Also watch every directory beneath it.

        Returns:
            The watch. Close it, or use it as a context manager.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """

class Images:
    """This user's images. A server's are `Server.images`.

    Any number of threads and processes may use them at once. A `ref` is a name by Docker's rules,
    an id, or the first 12 or more digits of one. `progress` is called on another thread.

    Raises:
        HostError: This machine is not Linux.
    """
    def __init__(self) -> None: ...
    def build(
        self,
        context: str | PathLike[str],
        *,
        tags: str | Iterable[str] = (),
        dockerfile: str | PathLike[str] | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        labels: Mapping[str, str] | None = None,
        cache: bool = True,
        pull: bool = False,
        logins: Mapping[str, tuple[str, str]] | None = None,
        build_secrets: Mapping[str, str | bytes] | None = None,
        ssh: Mapping[str, str | PathLike[str]] | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
        memory: int | float | str | None = None,
        cpus: int | float | str | None = None,
        pids: int | float | str | None = None,
        disk: int | float | str | None = None,
        network: Literal["deny", "allowlist", "open", "host"] | Policy | None = None,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        allow_private: bool = False,
        secrets: Sequence[str] | Vault = (),
        audit: str | PathLike[str] | None = None,
    ) -> ImageInfo:
        """Build a Dockerfile. Of equal builds at one time, in any process, one runs each step.

        Args:
            context: The directory that COPY and ADD read.
            tags: A name for the image, or several.
            dockerfile: Its path. The default is the context's Dockerfile or Containerfile.
            args: Values for its ARGs.
            target: The stage to build. The default is the last.
            labels: Labels to add to the image.
            cache: Whether steps that have run before are reused.
            pull: Whether to ask the registry for base images that are stored already.
            logins: A user's name and password for each registry, such as "ghcr.io".
            build_secrets: Values for `RUN --mount=type=secret`, by id.
            ssh: An SSH agent's socket for `RUN --mount=type=ssh`, by id. The usual id is "default".
            progress: It is told of each step, each line of output and each layer that is pulled.
            memory: The memory limit of each RUN, such as "2Gi".
            cpus: The CPU limit of each RUN.
            pids: The most processes and threads of each RUN.
            disk: The most that each RUN may write.
            network: As for `Sandbox`, but the default is "open", or an allowlist with `allow`.
            allow: Hosts that the build may reach, as `host`, `host:port` or an address range.
            allow_subdomains: Domains whose subdomains it may reach.
            deny: Hosts that it may not reach, whatever else allows them.
            allow_private: Whether wildcards and the open network may lead to private addresses.
            secrets: Entries like "TOKEN@example.com", or a `Vault`, which the build never sees.
            audit: A file to which each network verdict is appended.

        Returns:
            The image.

        Raises:
            InvalidError: An argument is wrong.
            ImageError: The Dockerfile is wrong, a base image cannot be had, or a step failed.
        """
    def pull(
        self,
        name: str,
        *,
        platform: str | None = None,
        login: tuple[str, str] | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
    ) -> ImageInfo:
        """Ask a registry what a name is now, and fetch what is missing of it.

        Args:
            name: Such as "python:3.12-slim".
            platform: Such as "linux/arm64". The default is the machine's own.
            login: A user's name and password. The default comes from Docker's config.json, and
                `("", "")` is no login at all.
            progress: It is told of each layer.

        Returns:
            The image.

        Raises:
            ImageError: The registry lacks it, refuses or cannot be reached.
        """
    def push(
        self,
        name: str,
        *,
        login: tuple[str, str] | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
    ) -> str:
        """Send an image to the registry in its name, less the layers that are there already.

        Args:
            name: A name that the image has, such as "ghcr.io/team/app:1". `tag` gives it one.
            login: As for `pull`.
            progress: It is told of each layer.

        Returns:
            The digest of its manifest in the registry.

        Raises:
            ImageError: There is no such image, or the registry refuses or cannot be reached.
        """
    def load(
        self,
        source: str | PathLike[str] | BinaryIO,
        name: str | None = None,
        *,
        select: str | None = None,
        platform: str | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
    ) -> builtins.list[ImageInfo]:
        """Import the output of `docker save`, an OCI layout or a root filesystem.

        Args:
            source: A directory, or a tar that may be compressed, by its path or as an open file.
            name: What to call the one image that is taken. Without it, every image is taken under
                the names that it has there.
            select: The name there of the image to take, if there are several.
            platform: As for `pull`.
            progress: It is told of each layer.

        Returns:
            The images.

        Raises:
            ImageError: It is no image, or it is not clear which one is meant.
        """
    def save(self, ref: str, target: str | PathLike[str] | BinaryIO) -> None:
        """Export an image as a tar, which is an OCI layout that `docker load` also reads.

        Args:
            ref: The image.
            target: A path or an open file.

        Raises:
            ImageError: There is no such image, or the tar cannot be written.
        """
    def tag(self, ref: str, name: str) -> None:
        """Give an image one more name. Any other image loses that name.

        Args:
            ref: The image.
            name: Such as "app:2".

        Raises:
            InvalidError: The name is malformed.
            ImageError: There is no such image.
        """
    def get(self, ref: str) -> ImageInfo:
        """Look a stored image up. Nothing is pulled.

        Args:
            ref: The image.

        Returns:
            The image.

        Raises:
            ImageError: There is no such image. The code is "image_not_found".
        """
    def list(self) -> builtins.list[ImageInfo]:
        """List the stored images, less the unnamed ones of the build cache.

        Returns:
            The images, newest first.

        Raises:
            ImageError: The store cannot be read.
        """
    def remove(self, ref: str, *, force: bool = False) -> builtins.list[str]:
        """Remove a name, or all of an id's names, and then the image if nothing else keeps it.

        Args:
            ref: The image.
            force: Whether to remove the last name of an image in use, whose files then stay.

        Returns:
            The names that were removed, and then the id if the image went too.

        Raises:
            ImageError: There is no such image, or it is in use.
        """

class Network:
    """A network on which sandboxes reach each other. It may be used from any thread.

    It gives no way out. Pass it to a sandbox as `join={network: "name"}`.

    Args:
        subnet: Its IPv4 range, such as "172.20.0.0/24". The default is a free one.

    Raises:
        InvalidError: The subnet is wrong.
        HostError: This machine's kernel cannot make one.
    """
    def __init__(self, subnet: str | None = None) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    @property
    def id(self) -> str:
        """The network's id, which will do wherever the network does."""
    @property
    def subnet(self) -> str:
        """The IPv4 range of its members' addresses."""
    def members(self) -> list[Member]:
        """List the sandboxes that are on the network.

        Returns:
            One entry for each, with its address and its names.

        Raises:
            StateError: The network is closed.
        """
    def close(self) -> None:
        """Remove the network. Its members leave it, and run on. Calling it again is fine.

        Raises:
            StateError: It is on a server that cannot be reached.
        """

class Pool:
    """Keeps sandboxes warm, all with the same settings.

    It is full when it is made. No sandbox is handed out twice. When the pool is empty, `acquire`
    starts one, so `size` is no limit on how many are in use. The name of a snapshot or an image is
    looked up once, so all are alike.

    Args:
        size: How many to keep warm.
        **settings: Those of `Sandbox`, and `kernels`. `kernels=["python"]` starts that language's
            default context in each, and `kernels={"python": "import pandas"}` also runs that code.

    Raises:
        PinfoldError: As for `Sandbox`.
    """
    def __init__(self, size: int, **settings: Any) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    @property
    def ready(self) -> int:
        """How many are warm now."""
    def acquire(self) -> Sandbox:
        """Take a sandbox that nobody has used.

        Returns:
            The sandbox. Close it, or use it in `with`.

        Raises:
            StateError: The pool is closed.
        """
    def close(self) -> None:
        """Close the sandboxes that were not handed out."""

class Process:
    """A command that runs while the caller does other things. Iterate over it for its output.

    While it is attached no output is lost, so the command blocks once 1 MiB is unread. When it is
    detached, or this object is dropped, it runs freely and its last 1 MiB is kept.

    Attributes:
        id: The number by which the sandbox's `attach` finds it again.
        pid: Its process id inside the sandbox.
        info: Its entry in the sandbox's `processes`.
    """

    id: int
    pid: int
    info: ProcessInfo
    def __iter__(self) -> Iterator[Output]: ...
    def detach(self) -> None:
        """Stop reading its output. Iterating or waiting attaches again, from the same place."""
    def wait(self, timeout: float | None = None, *, max_output: int = 16777216) -> Result:
        """Wait for the process to end.

        Args:
            timeout: The most seconds to wait. With 0 it only polls, and with None it has no limit.
            max_output: The most bytes to keep of each of stdout and stderr.

        Returns:
            Its result, with the output that nobody has iterated over.

        Raises:
            StateError: The timeout passed, with the code "still_running", and the process runs on.
                Or the sandbox is closed or lost.
            InvalidError: An argument is wrong.
        """
    def write(self, data: bytes | bytearray | memoryview | str) -> None:
        """Write to its standard input, or type at its terminal.

        Args:
            data: Bytes, or a string to write as UTF-8.

        Raises:
            StateError: It has ended ("process_ended") or has no open input ("stdin_closed"), or the
                sandbox is paused or closed.
            InvalidError: An argument is wrong.
        """
    def close_stdin(self) -> None:
        """Close its standard input, or type Ctrl-D at its terminal. It is fine if it has ended.

        Raises:
            StateError: The sandbox is paused, closed or lost.
        """
    def resize(self, cols: int, rows: int) -> None:
        """Resize its terminal.

        Args:
            cols: The width, in characters.
            rows: The height, in lines.

        Raises:
            InvalidError: It has no terminal, or a size is out of range.
            StateError: It has ended, or the sandbox is paused or closed.
        """
    def signal(self, number: int) -> None:
        """Send a signal to its process group.

        Args:
            number: The signal's number on Linux, such as 15 for SIGTERM.

        Raises:
            InvalidError: The number is no signal.
            StateError: It has ended, or the sandbox is paused or closed.
        """
    def kill(self) -> None:
        """Kill it and everything that it started. It is fine if they have ended.

        Raises:
            StateError: The sandbox is paused, closed or lost.
        """

class RemoteSandbox(Sandbox):
    """A sandbox on a server. `Server.sandbox` and `Server.get` give one."""

    id: str
    def detach(self) -> None:
        """Let go of the sandbox, and leave it running on the server."""
    def hibernate(self) -> None:
        """Pause it by writing it to disk, which frees its memory. `resume` wakes it.

        Raises:
            InvalidError: The server's runtime cannot save memory.
            StateError: A process has something open that cannot be saved, or the sandbox is closed.
        """
    def url(self, port: int, lifetime: int = 3600) -> str:
        """Sign a link to an HTTP server inside the sandbox.

        Args:
            port: The port inside.
            lifetime: Seconds for which the link works.

        Returns:
            A URL that anyone can use.

        Raises:
            StateError: The sandbox is closed, or the server cannot be reached.
        """
    def snapshot(self, name: str | None = None, *, live: bool = False) -> RemoteSnapshot:  # type: ignore[override, unused-ignore]
        """Have the server store the files as they are at one moment.

        Args:
            name: A name to find it by. If it is used again, it means the newest snapshot.
            live: Also store the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The snapshot, which is kept until it is deleted.

        Raises:
            ImageError: It cannot be stored.
        """
    def fork(self, *, share_workspace: bool = False, live: bool = False) -> Self:
        """Start a new sandbox with these settings and a copy of these files.

        Args:
            share_workspace: Give it the same host directory, in place of a copy of it.
            live: Also copy the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The new sandbox. Unless it is live, it has none of this one's processes.

        Raises:
            InvalidError: The sandbox has `review` or `filesystem="host"`.
            StateError: The sandbox is closed or lost.
        """
    def fork_many(
        self, count: int, *, share_workspace: bool = False, live: bool = False
    ) -> list[Self]:
        """Start several forks of one instant. The files are captured once, for all of them.

        Args:
            count: How many, up to 1,000.
            share_workspace: Give each the same host directory, in place of a copy of it.
            live: Also copy the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The new sandboxes, each of which is to be closed. If one cannot start, none is left.

        Raises:
            InvalidError: The count is wrong, or the sandbox has `review` or `filesystem="host"`.
            StateError: The sandbox is closed or lost, or a server has no room for them all.
        """

class Review:
    """The changes to a workspace that `review=True` has held back.

    The sandbox's processes have ended, so what is shown is what gets applied. Closing the sandbox
    discards whatever was not applied.

    Attributes:
        changes: Each path that differs from the host's directory.
    """

    changes: list[Change]
    def diff(self) -> bytes:
        """Show the changes as a diff in git's format.

        Returns:
            The diff, without the objects, refs and logs in git's own directories.

        Raises:
            StateError: The sandbox is closed.
        """
    def apply(self) -> list[str]:
        """Write the changes to the host's directory.

        Returns:
            The protected paths that were left as they were.

        Raises:
            FileError: The host changed one of the same paths meanwhile. The code is "conflict", and
                nothing was written.
            StateError: They have been applied already, or the sandbox is closed.
        """

class Sandbox:
    """A sandbox, which starts at once. It may be used from any thread.

    Args:
        workspace: A host directory to share, writable. The default is an empty, temporary one.
        name: Keep it under this name, or re-enter the sandbox that has it. Its files and settings
            then outlast `close`. Other arguments are applied to it, or refused by name.
        env: Environment variables for every command. The caller's own are not passed on.
        cwd: The directory in which commands start.
        ro: More host paths to bind mount, read-only, at their own paths.
        rw: The same, writable.
        alias: Further paths inside for directories of the workspace, as `{path: target}`.
        home: A host directory to use as `HOME`.
        review: Hold changes to the workspace back until `review()` applies them.
        track_changes: Index a host workspace at the start, for `changes()`.
        tools: Mount the caller's virtualenv, pyenv, nvm and the like, read-only.
        userns: Let commands make user namespaces, as browsers do.
        filesystem: With "host", the host's files are writable, and only the network is confined.
        image: An OCI image to use as the root. It is pulled if it is not stored.
        snapshot: A snapshot to start from, or its id or name. A live one's processes go on,
            unless ":files" follows the id or name.
        user: The image's user that runs commands, as `name`, `uid` or `name:group`.
        memory: The memory limit, such as "512Mi".
        cpus: The CPU limit, such as 1.5.
        pids: The most processes and threads.
        disk: The most that it may write, such as "1Gi".
        gpus: "all", a count, or a list of indexes.
        network: "deny", "allowlist", "open", "host" or a `Policy`. By default there is none.
        allow: Hosts that it may reach, as `host`, `host:port` or an address range.
        allow_subdomains: Domains whose subdomains it may reach.
        deny: Hosts that it may not reach, whatever else allows them.
        trusted_urls: URLs whose hosts it may reach even at private addresses.
        allow_private: Let allowed names lead to private addresses.
        secrets: Entries like "API_KEY@api.example.com", or a `Vault`. The values stay outside.
        audit: A file to which each network verdict is appended.
        runtime: What runs it. The default is `$PINFOLD_RUNTIME`, or else Linux namespaces.
        no_new_privileges: In an image, let no setuid program, such as sudo, gain privileges.
        volumes: Bind mounts and named volumes, each as "SOURCE:TARGET[:ro]" or as those parts.
        hide: Files or directories of the workspace that are empty and read-only inside.
        hold_config: At the end, put back the workspace's files that tools on the host obey, such
            as `.envrc` and `.claude/`, and keep the changes for `pinfold review`.
        ask: While `pinfold approve` runs, put to it the connections that no rule matches.
        join: Networks to join, each with the name or the names by which its members find this one.

    Raises:
        InvalidError: A setting is wrong.
        HostError: This machine cannot provide a setting. The message gives the fix.
        ImageError: The image or the snapshot cannot be had.

    Attributes:
        id: The sandbox's id. A fork has its own, and a rollback keeps it.
        files: The files of the workspace.
        rootfs: All the files of the sandbox.
    """

    id: str
    files: Files
    rootfs: Files
    def __init__(
        self,
        workspace: str | PathLike[str] | None = None,
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | PathLike[str] | None = None,
        ro: Iterable[str | PathLike[str]] = (),
        rw: Iterable[str | PathLike[str]] = (),
        alias: Mapping[str, str | PathLike[str]] | None = None,
        home: str | PathLike[str] | None = None,
        review: bool = False,
        track_changes: bool = True,
        tools: bool = True,
        userns: bool = False,
        filesystem: Literal["workspace", "host"] = "workspace",
        image: str | None = None,
        snapshot: Snapshot | str | None = None,
        user: str | int | None = None,
        memory: int | float | str | None = None,
        cpus: int | float | str | None = None,
        pids: int | float | str | None = None,
        disk: int | float | str | None = None,
        gpus: str | int | Sequence[int] | None = None,
        network: Literal["deny", "allowlist", "open", "host"] | Policy | None = None,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        trusted_urls: Iterable[str] = (),
        allow_private: bool = False,
        secrets: Sequence[str] | Vault = (),
        audit: str | PathLike[str] | None = None,
        runtime: Literal["bubblewrap", "gvisor", "namespaces"] | None = None,
        no_new_privileges: bool = False,
        volumes: Iterable[str | Sequence[str | PathLike[str]]] = (),
        hide: Iterable[str | PathLike[str]] = (),
        hold_config: bool = False,
        ask: bool = False,
        join: Mapping[Any, str | Iterable[str]] | None = None,
    ) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    @property
    def workspace(self) -> str:
        """The workspace's path inside the sandbox."""
    @property
    def name(self) -> str | None:
        """Its name, if it has one."""
    @classmethod
    def open(cls, name: str) -> Sandbox:
        """Enter a named sandbox that exists, or a `pinfold run`. If it is stopped, it starts.

        Args:
            name: Its name, its id, or the start of its id.

        Returns:
            The sandbox, which `close` leaves as it was found.

        Raises:
            StateError: There is no such sandbox.
            InvalidError: It is stopped, and one of its secrets is not in the environment.
        """
    def close(self) -> None:
        """End every process and remove every temporary file. Calling it again is fine.

        A named sandbox keeps its files, and runs on if it is detached or others are using it.

        Raises:
            StateError: It is on a server that cannot be reached, and may still be running there.
        """
    def detach(self) -> None:
        """Let go of a named sandbox, and leave it running until it is stopped.

        Raises:
            InvalidError: It has no name.
            StateError: It is closed or stopped.
        """
    def stop(self, timeout: float = 10, *, keep_memory: bool = False) -> None:
        """End a named sandbox's processes, whoever else uses it, and close it. Its files stay.

        Args:
            timeout: Seconds between SIGTERM and SIGKILL.
            keep_memory: Write the processes to disk instead, to go on at the next start.

        Raises:
            InvalidError: It has no name, or its runtime cannot save memory.
        """
    def remove(self) -> None:
        """End a named sandbox's processes, and delete it with its files. A host workspace stays.

        Raises:
            InvalidError: It has no name.
        """
    def run(
        self,
        command: str | Sequence[str | PathLike[str]] | None = None,
        *,
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes | bytearray | memoryview | str | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        id: int | None = None,
        max_output: int = 16777216,
    ) -> Result:
        """Run a command and wait for it to exit. Cancelling the call kills it, unless it has an id.

        Args:
            command: A string for the shell, or a list of arguments. The default is the image's own.
            cwd: An absolute path, or a relative one that stays in the workspace.
            env: Environment variables to add to the sandbox's.
            stdin: Its standard input, which is otherwise empty.
            timeout: Seconds until the command and all that it started are killed.
            user: One of the image's users, as `name`, `uid` or `name:group`.
            id: An idempotency key. A repeated call gives the first one's result, and runs nothing.
            max_output: Bytes to keep of each stream, from its start.

        Returns:
            How it ended, with its output. A command that fails is a result, not an error.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed, paused or lost.
        """
    def git(
        self,
        *args: str | PathLike[str],
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes | bytearray | memoryview | str | None = None,
        timeout: float | None = None,
        id: int | None = None,
        max_output: int = 16777216,
    ) -> Result:
        """Run git in the workspace. No argument or variable can lead it to another repository.

        Args:
            *args: git's arguments.
            cwd: A directory in the workspace.
            env: Environment variables to add to the sandbox's.
            stdin: Its standard input, which is otherwise empty.
            timeout: Seconds until it is killed.
            id: An idempotency key, as for `run`.
            max_output: Bytes to keep of each stream, from its start.

        Returns:
            How git ended, with its output.

        Raises:
            InvalidError: An argument is wrong, or leads outside the workspace.
            StateError: The sandbox is closed, paused or lost.
        """
    def start(
        self,
        command: str | Sequence[str | PathLike[str]] | None = None,
        *,
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        timeout: float | None = None,
        user: str | int | None = None,
        id: int | None = None,
    ) -> Process:
        """Start a command without waiting for it.

        Args:
            command: A string for the shell, or a list of arguments. The default is the image's own.
            cwd: An absolute path, or a relative one that stays in the workspace.
            env: Environment variables to add to the sandbox's.
            stdin: Whether its standard input can be written to.
            timeout: Seconds until the command and all that it started are killed.
            user: One of the image's users, as `name`, `uid` or `name:group`.
            id: An idempotency key. A repeated call attaches to the first one's process.

        Returns:
            The running process.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed, paused or lost.
        """
    def terminal(
        self,
        command: str | Sequence[str | PathLike[str]] | None = None,
        *,
        cols: int = 80,
        rows: int = 24,
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        id: int | None = None,
    ) -> Process:
        """Start a command on a pseudo-terminal of its own.

        Args:
            command: A string for the shell, or a list of arguments. The default is a shell.
            cols: The terminal's width.
            rows: The terminal's height.
            cwd: An absolute path, or a relative one that stays in the workspace.
            env: Environment variables to add to the sandbox's.
            timeout: Seconds until the command and all that it started are killed.
            user: One of the image's users, as `name`, `uid` or `name:group`.
            id: An idempotency key. A repeated call attaches to the first one's process.

        Returns:
            The running process, whose output is all `stdout`.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed, paused or lost.
        """
    def attach(self, id: int) -> Process:
        """Find a process that was started earlier.

        Args:
            id: The process's `id`.

        Returns:
            The process, with the output that is still kept.

        Raises:
            StateError: There is no such process, or the sandbox is closed, paused or lost.
        """
    def processes(self) -> list[ProcessInfo]:
        """List the commands that are running.

        Returns:
            One entry for each command, but none for its children.

        Raises:
            StateError: The sandbox is closed, paused or lost.
        """
    def patch(
        self, diff: bytes | bytearray | memoryview | str, *, id: int | None = None
    ) -> list[Change]:
        """Apply a diff to the workspace, all of it or none.

        Args:
            diff: A unified diff, a git diff, or an agent's patch envelope.
            id: An idempotency key. A repeated call gives the first one's result.

        Returns:
            The paths that were added, changed and removed.

        Raises:
            PatchError: The diff is malformed or does not fit, and nothing was changed.
            FileError: A file cannot be written.
        """
    def run_code(
        self,
        code: str,
        context: CodeContext | str | None = None,
        *,
        language: str | None = None,
        timeout: float | None = None,
        max_output: int = 16777216,
        on_output: Callable[[CellText | Display], object] | None = None,
    ) -> Execution:
        """Run a cell in a Jupyter kernel, whose variables last from one call to the next.

        Args:
            code: The cell's source.
            context: A context or its id. The default is the default context of `language`.
            language: The default is Python.
            timeout: Seconds until the cell is interrupted.
            max_output: Bytes of output after which the cell is interrupted.
            on_output: Called with each output as it comes.

        Returns:
            The cell's outputs. A cell that raises gives an execution with `error`.

        Raises:
            InvalidError: There is no such context or language.
            HostError: No Python in the sandbox has ipykernel.
            StateError: The kernel does not start, or is busy past the timeout.
        """
    def stream_code(
        self,
        code: str,
        context: CodeContext | str | None = None,
        *,
        language: str | None = None,
        timeout: float | None = None,
        max_output: int = 16777216,
    ) -> Generator[CellText | Display | Execution]:
        """Run a cell as `run_code` does, and iterate over it. Leaving early interrupts the cell.

        Args:
            code: The cell's source.
            context: A context or its id. The default is the default context of `language`.
            language: The default is Python.
            timeout: Seconds until the cell is interrupted.
            max_output: Bytes of output after which the cell is interrupted.

        Returns:
            An iterator that gives each output as it comes, and last the execution.

        Raises:
            PinfoldError: While iterating, as for `run_code`.
        """
    def languages(self) -> list[str]:
        """List the languages that `run_code` can run.

        Returns:
            The languages that have a kernel in this sandbox.

        Raises:
            StateError: The kernels cannot be listed.
        """
    def create_context(
        self,
        language: str = "python",
        *,
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
    ) -> CodeContext:
        """Start a kernel with variables of its own.

        Args:
            language: A language, or a kernelspec's name.
            cwd: The kernel's working directory.
            env: Environment variables to add to the sandbox's.
            user: One of the image's users.

        Returns:
            The context, to pass to `run_code`.

        Raises:
            InvalidError: The sandbox has no kernel for that language.
            HostError: No Python in the sandbox has ipykernel.
            StateError: The kernel does not start, or there are too many contexts.
        """
    def contexts(self) -> list[CodeContext]:
        """List the code contexts.

        Returns:
            Every context, also those that another client started.

        Raises:
            StateError: The sandbox is closed, paused or lost.
        """
    def interrupt_context(self, context: CodeContext | str | None = None) -> None:
        """Interrupt the cell that is running, if one is. The variables stay.

        Args:
            context: A context or its id. The default is Python's default context.

        Raises:
            InvalidError: There is no such context.
        """
    def restart_context(self, context: CodeContext | str | None = None) -> None:
        """Give a context a new kernel, with no variables.

        Args:
            context: A context or its id. The default is Python's default context.

        Raises:
            InvalidError: There is no such context.
            StateError: The kernel does not start.
        """
    def delete_context(self, context: CodeContext | str) -> None:
        """Kill a context's kernel and everything that its cells started.

        Args:
            context: A context or its id.

        Raises:
            InvalidError: There is no such context.
        """
    def connect(self, port: int) -> socket:
        """Open a TCP connection to a server inside the sandbox.

        Args:
            port: A port of the sandbox's loopback.

        Returns:
            A connected, blocking socket.

        Raises:
            StateError: Nothing listens on that port, or the sandbox is closed.
        """
    def publish(self, port: int, host_port: int | None = None) -> int:
        """Forward a port of this machine's loopback to the sandbox, until it is closed.

        Args:
            port: The port inside.
            host_port: The port here. The default is the same number, and 0 takes any free one.

        Returns:
            The port on this machine.

        Raises:
            HostError: That port is taken.
        """
    def network_policy(self) -> Policy:
        """Read the network policy.

        Returns:
            The policy that is in force.

        Raises:
            StateError: The sandbox is on the host's network, which has none.
        """
    def patch_network_policy(
        self, rules: Iterable[Rule] = (), *, remove: Iterable[str] = ()
    ) -> Policy:
        """Change the network policy, and close the connections that it no longer allows.

        Args:
            rules: Rules to put first.
            remove: Targets whose rules are dropped.

        Returns:
            The new policy.

        Raises:
            InvalidError: A rule is wrong, and nothing was changed.
            StateError: The sandbox is closed, or is on the host's network.
        """
    def replace_network_policy(self, policy: Policy) -> Policy:
        """Replace the network policy, and close the connections that it no longer allows.

        Args:
            policy: The whole new policy.

        Returns:
            The new policy.

        Raises:
            InvalidError: The policy is wrong, and nothing was changed.
            StateError: The sandbox is closed, or is on the host's network.
        """
    def network_log(self) -> NetworkLog:
        """Read what the gateway has allowed and blocked. This still works after `close`.

        Returns:
            Each verdict so far.

        Raises:
            StateError: The sandbox is on the host's network, which has no gateway.
        """
    def join(self, network: Network | str, names: str | Iterable[str] = ()) -> str:
        """Join a network, to reach its members and be reached by them.

        Args:
            network: The network, or its id.
            names: The names by which members find this one. An address among them is its address.

        Returns:
            The sandbox's address on that network.

        Raises:
            InvalidError: A name is wrong, or the subnet overlaps that of a network that it is on.
            StateError: It is a member already, the network is closed or full, or the sandbox is.
        """
    def leave(self, network: Network | str) -> None:
        """Leave a network, and stop all traffic with its members. It is fine if it is not on it.

        Args:
            network: The network, or its id.

        Raises:
            InvalidError: That is no network.
        """
    def usage(self) -> Usage:
        """Measure the sandbox.

        Returns:
            The CPU time, memory, processes and disk space that it uses now.

        Raises:
            StateError: The sandbox is closed or lost.
        """
    def pause(self) -> None:
        """Freeze every process. Until `resume`, commands and file calls are refused.

        Raises:
            StateError: A process would not freeze, or the sandbox is closed or lost.
        """
    def resume(self) -> None:
        """Let a paused sandbox run on. It is fine if it is running.

        Raises:
            StateError: The sandbox is closed or lost.
        """
    def changes(self, since: Snapshot | RemoteSnapshot | str | None = None) -> list[Change]:
        """List the files that were added, changed and removed.

        Args:
            since: A snapshot, or its id or name. The default is the start or the last rollback.

        Returns:
            The changes. Paths in the workspace are relative to it, and all others are absolute.

        Raises:
            ImageError: There is no such snapshot.
            InvalidError: The snapshot has another image or workspace.
            StateError: Changes are not tracked, or the sandbox is closed.
        """
    def review(self) -> Review:
        """End every process, and look at the changes that `review=True` has held back.

        Returns:
            The changes, to show and to apply.

        Raises:
            InvalidError: The sandbox was not made with `review=True`.
        """
    def snapshot(self, name: str | None = None, *, live: bool = False) -> Snapshot:
        """Store the files as they are at one moment.

        Args:
            name: A name to find it by. If it is used again, it means the newest snapshot.
            live: Also store the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The snapshot, which is kept until it is deleted.

        Raises:
            InvalidError: The name is wrong, or the sandbox has `review` or `filesystem="host"`.
            FileError: It cannot be stored.
            StateError: A process has something open that cannot be saved.
        """
    def fork(self, *, share_workspace: bool = False, live: bool = False) -> Self:
        """Start a new sandbox with these settings and a copy of these files.

        Args:
            share_workspace: Give it the same host directory, in place of a copy of it.
            live: Also copy the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The new sandbox. Unless it is live, it has none of this one's processes.

        Raises:
            InvalidError: The sandbox has `review` or `filesystem="host"`.
            StateError: The sandbox is closed or lost.
        """
    def fork_many(
        self, count: int, *, share_workspace: bool = False, live: bool = False
    ) -> list[Self]:
        """Start several forks of one instant. The files are captured once, for all of them.

        Args:
            count: How many, up to 1,000.
            share_workspace: Give each the same host directory, in place of a copy of it.
            live: Also copy the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The new sandboxes, each of which is to be closed. If one cannot start, none is left.

        Raises:
            InvalidError: The count is wrong, or the sandbox has `review` or `filesystem="host"`.
            StateError: The sandbox is closed or lost, or a server has no room for them all.
        """
    def rollback(self, snapshot: Snapshot | RemoteSnapshot | str) -> None:
        """End every process and put the files back, those of a host workspace included.

        Args:
            snapshot: A snapshot, or its id or name. A live one's processes go on.

        Raises:
            ImageError: There is no such snapshot.
            InvalidError: The snapshot has another image or workspace.
            FileError: The workspace cannot be written. Calling again finishes the work.
        """

class Server:
    """A Pinfold server. `connect` gives one.

    Attributes:
        aio: The same server, for asyncio.
        url: Its address.
    """

    aio: AsyncServer
    url: str
    @property
    def images(self) -> Images:
        """The tenant's images on the server."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    def close(self) -> None:
        """Close idle connections. Close its sandboxes first."""
    def sandbox(
        self,
        *,
        image: str | None = None,
        snapshot: RemoteSnapshot | str | None = None,
        pool: str | None = None,
        env: Mapping[str, str] | None = None,
        memory: int | float | str | None = None,
        cpus: int | float | str | None = None,
        pids: int | float | str | None = None,
        disk: int | float | str | None = None,
        gpus: str | int | Sequence[int] | None = None,
        network: Literal["deny", "allowlist", "open"] | Policy | None = None,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        secrets: Sequence[str] | Vault = (),
        entrypoint: Sequence[str] | None = None,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
        volumes: Iterable[str | Sequence[str | PathLike[str]]] = (),
        join: Mapping[Any, str | Iterable[str]] | None = None,
    ) -> RemoteSandbox:
        """Create a sandbox on the server.

        Args:
            image: An OCI image to use as the root. The default is the server's own root.
            snapshot: A snapshot to start from, or its id or name.
            pool: The name of a warm pool to take it from.
            env: Environment variables for every command.
            memory: The memory limit, such as "512Mi".
            cpus: The CPU limit, such as 1.5.
            pids: The most processes and threads.
            disk: The most that it may write, such as "1Gi".
            gpus: "all", a count, or a list of indexes.
            network: "deny", "allowlist", "open" or a `Policy`. The default is none, or the pool's.
            allow: Hosts that it may reach, as `host`, `host:port` or an address range.
            allow_subdomains: Domains whose subdomains it may reach.
            deny: Hosts that it may not reach, whatever else allows them.
            secrets: Entries like "API_KEY@api.example.com", or a `Vault`. Values are read here.
            entrypoint: Its main command. The sandbox ends when that does.
            timeout: Seconds until the server deletes it, at least 60.
            metadata: Labels to list it by.
            volumes: The server's volumes and directories, each as "SOURCE:TARGET[:ro]".
            join: Networks of this server's, each with the names by which its members find this one.

        Returns:
            The sandbox, which `close` deletes.

        Raises:
            InvalidError: A setting is wrong.
            PinfoldError: When it starts, as for a local sandbox.
        """
    def get(self, id: str) -> RemoteSandbox:
        """Open a sandbox that exists.

        Args:
            id: The sandbox's id.

        Returns:
            The sandbox, which `close` leaves running.

        Raises:
            StateError: When it is opened, if there is no such sandbox.
        """
    def list(
        self, *, states: Iterable[str] = (), metadata: Mapping[str, str] | None = None
    ) -> builtins.list[SandboxInfo]:
        """List the tenant's sandboxes.

        Args:
            states: Only those in one of these states, such as "Running".
            metadata: Only those that have all of these labels.

        Returns:
            One entry for each sandbox.

        Raises:
            StateError: The server cannot be reached.
        """
    def network(self, subnet: str | None = None, *, beside: Network | str | None = None) -> Network:
        """Create a network on which the tenant's sandboxes reach each other.

        Args:
            subnet: Its IPv4 range, such as "172.20.0.0/24". The default is a free one.
            beside: A network whose node this one shares in a cluster, for sandboxes that join both.

        Returns:
            The network, which `close` deletes.

        Raises:
            InvalidError: The subnet is wrong.
            StateError: When it starts, if the tenant has too many.
        """
    def networks(self) -> builtins.list[Network]:
        """List the tenant's networks.

        Returns:
            Each network, newest first. Its `close` deletes it.

        Raises:
            StateError: The server cannot be reached.
        """
    def logs(self, id: str) -> bytes:
        """Read the recent output of a sandbox's entrypoint, also after it has ended.

        Args:
            id: The sandbox's id.

        Returns:
            Its standard output and standard error, mixed.

        Raises:
            StateError: There is no such sandbox.
        """
    def kill(self, id: str) -> None:
        """Terminate a sandbox and delete it.

        Args:
            id: The sandbox's id.

        Raises:
            StateError: There is no such sandbox.
        """

class Watch:
    """File changes as they happen, by their paths from the watched directory.

    Iterate over it, or call `get`. Close it when you are done.
    """
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    def __iter__(self) -> Iterator[Change]: ...
    def close(self) -> None:
        """Stop watching, and wake any caller that is waiting. Calling it again is fine."""
    def get(self, timeout: float | None = None) -> Change | None:
        """Wait for the next change.

        Args:
            timeout: The most seconds to wait. With 0 it only polls, and with None it has no limit.

        Returns:
            The change. None after the timeout, once the watch is closed, or when its directory is
            gone.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed or lost.
        """

def connect(url: str | None = None, api_key: str | None = None) -> Server:
    """Make a client for a Pinfold server. It connects at the first request.

    Args:
        url: Its address. The default is `$PINFOLD_URL`, or else this user's own `pinfold serve`.
        api_key: The default is `$PINFOLD_API_KEY`, or else the key of this user's own server.

    Returns:
        The server.

    Raises:
        InvalidError: The address is malformed, or there is no key.
    """
