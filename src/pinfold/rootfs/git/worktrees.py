"""A repository's worktrees, by git's pointers. One counts only if it and the repository agree."""

from __future__ import annotations

import os

from pinfold.rootfs.git import config


def checkouts(top: str) -> list[str]:
    """All that share a repository with the checkout at `top`, the main one first."""
    common = config.common_dir(config.git_dir_at(f"{top}/.git"))
    found = [os.path.dirname(common)] if common.endswith("/.git") else []
    for git_dir in config.folders(f"{common}/worktrees"):
        pointer = os.path.normpath(os.path.join(git_dir, config.first_line(f"{git_dir}/gitdir")))
        if pointer.endswith("/.git") and config.git_dir_at(pointer) == git_dir:
            found.append(os.path.realpath(os.path.dirname(pointer)))
    return found if top in found else [top]


def same_file(path: str) -> list[str]:
    """Its place in each of those checkouts. `path` is in a real directory."""
    top = config.checkout_around(os.path.dirname(path))
    return (
        [os.path.join(each, os.path.relpath(path, top)) for each in checkouts(top)] if top else []
    )
