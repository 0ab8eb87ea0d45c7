"""git's configuration and pointers, as git itself reads them."""

from __future__ import annotations

import os
import select
import stat

from pinfold.host.ids import find_program
from pinfold.kernel.atfork import no_fork
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import HostError, printable, raise_if_exhausted

_PATIENCE = 10
_MAX_BYTES = 16 << 20
_MAX_INDEX_BYTES = 512 << 20

Entry = tuple[str, str, str, str]  # scope, file, key, value


def read(folder: str, file: str | None = None) -> list[Entry]:
    """Every setting that applies in `folder`, or those of one `file`. Reading runs nothing."""
    argv = ["git", "-C", folder, "config", "--list", "-z", "--show-scope", "--show-origin"]
    argv += ["--includes", *(["--file", file] if file else [])]
    fields = os.fsdecode(run(argv, folder, environment())[0]).split("\0")
    top = checkout_around(folder) or folder  # git names its own files from there.
    entries = []
    for scope, origin, setting in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        key, has_value, value = setting.partition("\n")
        path = os.path.join(top, origin.removeprefix("file:"))
        entries.append((scope, path, key, value if has_value else "true"))
    return entries


def of_repository(git_dir: str) -> list[Entry]:
    """A repository's own settings. Starting git is skipped when none can be of interest."""
    entries = []
    for file in (f"{git_dir}/config", f"{git_dir}/config.worktree"):
        said = text(file).lower()
        if "include" in said or "hookspath" in said or "worktree" in said:
            entries += read("/", file)
    return entries


def checkout_around(folder: str) -> str | None:
    """The nearest folder, from this one up, that has a `.git`."""
    while not os.path.lexists(f"{folder}/.git"):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def shares_history(git_dir: str, objects: str, tips: list[str]) -> bool:
    """Whether one of the commits `tips`, read from `objects`, is or follows one of `git_dir`'s."""
    if not tips or not find_program("git"):
        return False
    # With --missing, a partial clone fetches nothing.
    argv = ["git", f"--git-dir={git_dir}", "rev-list", "--missing=allow-any", "--ignore-missing"]
    quoted = objects.replace("\\", "\\\\").replace('"', '\\"')
    env = environment() | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}"'}
    commits = run([*argv, "--no-walk", *tips], git_dir, env)[0].split()
    own = run([*argv, "--boundary", *tips, "--not", "--all"], git_dir, env)[0].split()
    return any(line.startswith(b"-") for line in own) or not set(commits) <= set(own)


def environment() -> dict[str, str]:
    """The user's, less those of git's variables that are not about configuration."""
    return {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or "CONFIG_" in k}


def run(
    argv: list[str], folder: str, env: dict[str, str], stdin: str = "", large: bool = False
) -> tuple[bytes, bool]:
    """What the host's git writes, and whether it succeeded. It fails if there is no git."""
    if (git := find_program("git")) is None:
        return b"", False
    with no_fork:
        reader, writer = os.pipe()
        pipe = open(reader, "rb", buffering=0)  # noqa: SIM115
        actions = [
            (os.POSIX_SPAWN_DUP2, writer, 1),
            (os.POSIX_SPAWN_OPEN, 0, stdin or os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        with Fd(writer):
            pid = os.posix_spawn(git, argv, env, file_actions=actions)
    with pipe:
        poll = select.poll()
        poll.register(pipe)
        output, most, ended = bytearray(), _MAX_INDEX_BYTES if large else _MAX_BYTES, False
        try:
            while not ended and len(output) < most and poll.poll(_PATIENCE * 1000):
                output += (more := pipe.read(1 << 16))
                ended = not more
        finally:
            if not ended:
                os.kill(pid, 9)
            try:
                status = os.waitpid(pid, 0)[1]
            except ChildProcessError:  # The caller ignores SIGCHLD.
                status = 0
    if not ended:
        raise HostError(f"git is stuck reading {printable(folder)}", "bad_mount")
    return bytes(output), status == 0


def text(path: str, limit: int = 1 << 20) -> str:
    return os.fsdecode(content(path, limit)).replace("\0", "")


def content(path: str, limit: int) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            info = os.fstat(file.fileno())
            return file.read(min(limit, info.st_size)) if stat.S_ISREG(info.st_mode) else b""
    except OSError as error:
        raise_if_exhausted(error)
        return b""


def first_line(path: str) -> str:
    return text(path, 8192).partition("\n")[0].strip()


def folders(path: str) -> list[str]:
    try:
        with os.scandir(path) as scan:
            found = [entry.path for entry in scan if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        raise_if_exhausted(error)
        return []
    return [] if os.path.islink(path) else sorted(found)


def git_dir_at(path: str, copy: str | None = None) -> str:
    """The git directory that `path` is, or as a `.git` file names. `copy` is read in its place."""
    if os.path.isfile(copy or path):
        target = _pointer(copy or path).removeprefix("gitdir: ")
        path = os.path.join(os.path.dirname(path), target)
    return os.path.realpath(path)


def common_dir(git_dir: str) -> str:
    return os.path.realpath(os.path.join(git_dir, _pointer(f"{git_dir}/commondir")))


def _pointer(path: str) -> str:
    return os.fsdecode(content(path, 1 << 20).rstrip(b"\r\n").partition(b"\0")[0])
