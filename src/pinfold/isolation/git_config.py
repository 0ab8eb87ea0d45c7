"""git's configuration, as git itself reads it."""

from __future__ import annotations

import os
import select

from pinfold.isolation.ids import find_program
from pinfold.kernel.atfork import no_fork
from pinfold.spec.errors import HostError, printable

_PATIENCE = 10
_MAX_BYTES = 16 << 20
# Carried into the sandbox: who commits, and what decides whether a checkout looks clean.
_CARRIED = ("user.name", "user.email", "init.defaultbranch", "core.autocrlf", "filter.lfs.")

Entry = tuple[str, str, str, str]  # scope, file, key, value


def read(folder: str, file: str | None = None) -> list[Entry]:
    """Every setting that applies in `folder`, or those of one `file`. Reading runs nothing."""
    git = find_program("git")
    if git is None:
        return []
    argv = ["git", "-C", folder, "config", "--list", "-z", "--show-scope", "--show-origin"]
    argv += ["--includes", *(["--file", file] if file else [])]
    fields = os.fsdecode(_output(git, argv, folder)).split("\0")
    top = checkout_around(folder) or folder  # git names its own files from there.
    entries = []
    for scope, origin, setting in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        key, _, value = setting.partition("\n")
        entries.append((scope, os.path.join(top, origin.removeprefix("file:")), key, value))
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
    git = find_program("git")
    if git is None or not tips:
        return False
    # With --missing, a partial clone fetches nothing.
    argv = ["git", f"--git-dir={git_dir}", "rev-list", "--missing=allow-any", "--ignore-missing"]
    quoted = objects.replace("\\", "\\\\").replace('"', '\\"')
    env = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}"'}
    commits = _output(git, [*argv, "--no-walk", *tips], git_dir, env).split()
    own = _output(git, [*argv, "--boundary", *tips, "--not", "--all"], git_dir, env).split()
    return any(line.startswith(b"-") for line in own) or not set(commits) <= set(own)


def _output(git: str, argv: list[str], folder: str, extra: dict[str, str] | None = None) -> bytes:
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or "CONFIG_" in k}
    with no_fork:
        reader, writer = os.pipe()
        pipe = open(reader, "rb", buffering=0)  # noqa: SIM115
        actions = [
            (os.POSIX_SPAWN_DUP2, writer, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        try:
            pid = os.posix_spawn(git, argv, env | (extra or {}), file_actions=actions)
        finally:
            os.close(writer)
    with pipe:
        poll = select.poll()
        poll.register(pipe)
        output = b""
        try:
            while len(output) < _MAX_BYTES and poll.poll(_PATIENCE * 1000):
                if not (more := pipe.read(1 << 20)):
                    return output
                output += more
            os.kill(pid, 9)
        finally:
            try:
                os.waitpid(pid, 0)
            except ChildProcessError:
                pass
    raise HostError(f"git is stuck reading {printable(folder)}", "bad_mount")


def carried(entries: list[Entry]) -> str:
    """A config file with the few settings of the user's own that a sandbox needs."""
    lines = []
    for scope, _, key, value in entries:
        if scope in ("system", "global") and key.startswith(_CARRIED) and value.isprintable():
            section, _, name = key.rpartition(".")
            quoted = value.replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'[{section}]\n\t{name} = "{quoted}"\n')
    return "".join(lines)
