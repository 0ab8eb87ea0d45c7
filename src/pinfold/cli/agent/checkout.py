"""The checkout that an agent works in: its top, its worktrees and its `.env` files."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess

from pinfold.cli.messages import say
from pinfold.host.ids import find_program
from pinfold.rootfs.git import config, ignored, worktrees
from pinfold.rootfs.mount import within
from pinfold.spec.checks import shown
from pinfold.spec.errors import InvalidError, printable

_ENV_FILE = re.compile(r"\.env(\..+)?|.+\.env")
_SAMPLE = re.compile(r".*\b(example|sample|template|dist)\b.*")


def top_of(folder: str) -> str:
    """The checkout around it. A repository of dotfiles, or another user's, is not one to share."""
    top = config.checkout_around(folder)
    if top is None or within(os.path.realpath(os.path.expanduser("~")), top):
        return folder
    return top if os.lstat(f"{top}/.git").st_uid == os.stat(folder).st_uid else folder


def sandbox_name(agent: str, workspace: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_.]+", "-", os.path.basename(workspace)).strip("-")[:40]
    return "-".join(
        filter(None, (agent, word, hashlib.sha256(os.fsencode(workspace)).hexdigest()[:6]))
    )


def env_files(workspace: str) -> list[str]:
    """Those that git does not track. Outside a checkout, those at the top."""
    inside = config.checkout_around(workspace) and find_program("git")
    found = []
    for path in ignored.untracked(workspace) if inside else os.listdir(workspace):
        name = os.path.basename(path)
        if _ENV_FILE.fullmatch(name) and not _SAMPLE.fullmatch(name):
            found += [f"{workspace}/{path}"] * os.path.isfile(f"{workspace}/{path}")
    return sorted(found)


def _git(top: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    if not (git := find_program("git")):
        raise InvalidError("--worktree needs git")
    # A sandbox may have committed the hooks that a checkout would run.
    argv = [git, "-C", top, "-c", "core.hooksPath=/dev/null", *arguments]
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or "CONFIG_" in k}
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=env)


def worktree(top: str, branch: str) -> str:
    """The directory that has this branch. A new one goes beside the repository, not in it."""
    if not os.path.lexists(f"{top}/.git"):
        raise InvalidError(f"--worktree needs a git checkout, and {printable(top)} is none")
    if branch[:1] in "-@" or _git(top, "check-ref-format", f"refs/heads/{branch}").returncode:
        raise InvalidError(f"--worktree {shown(branch)} is not a name for a branch")
    known = worktrees.checkouts(top)
    common = config.common_dir(config.git_dir_at(f"{top}/.git"))
    main = common.removesuffix("/.git")
    place = os.path.realpath(f"{main}.worktrees/{branch.replace('/', '-')}")
    for checkout in known:
        head = config.first_line(f"{config.git_dir_at(f'{checkout}/.git')}/HEAD")
        if checkout == place or head == f"ref: refs/heads/{branch}":
            if checkout == main:
                raise InvalidError(
                    f"the branch {shown(branch)} is checked out in {printable(main)}"
                )
            return checkout
    exists = not _git(top, "show-ref", "--verify", f"refs/heads/{branch}").returncode
    if os.path.lexists(place):
        raise InvalidError(f"{printable(place)} is in the way of the worktree")
    done = _git(top, "worktree", "add", *([place, branch] if exists else ["-b", branch, place]))
    if done.returncode:
        said = printable(os.fsdecode(done.stderr).strip().rpartition("\n")[2])
        raise InvalidError(f"git cannot add the worktree: {said}")
    say(f"made the worktree {printable(place)}, on the branch {printable(branch)}")
    return place
