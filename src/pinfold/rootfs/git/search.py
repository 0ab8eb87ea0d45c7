"""Looking for repositories. Every sandbox with a shared directory does, so this imports nothing."""

from __future__ import annotations

import os

from pinfold.spec.errors import raise_if_exhausted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_DEPTH = 3
_FOLDERS = 400
_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__", "target"}


def search(
    top: str, is_git_folder: Callable[[str], bool], closed: Callable[[str], object]
) -> Iterator[tuple[str, bool]]:
    """Each checkout, with True, and each bare git directory. `closed` gets what cannot be read."""
    queue = [(top, 0)]
    for folder, depth in queue:
        try:
            with os.scandir(folder) as scan:
                found = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scan}
        except OSError as error:
            raise_if_exhausted(error)
            closed(folder)
            continue
        if ".git" in found:
            yield folder, True
        if ("config" in found or "HEAD" in found) and is_git_folder(folder):
            yield folder, False
            if ".git" not in found:
                continue
        if depth < _DEPTH:
            names = (n for n, is_dir in found.items() if is_dir and n not in _NOT_SEARCHED)
            below = sorted(name for name in names if name == ".bare" or name[0] != ".")
            queue += [(f"{folder}/{name}", depth + 1) for name in below[: _FOLDERS - len(queue)]]


def looks_like_git_folder(path: str) -> bool:
    """As git tells one, or more readily."""
    has = os.path.lexists
    data = has(f"{path}/objects") and has(f"{path}/refs")
    return has(f"{path}/HEAD") and (data or has(f"{path}/commondir"))


def submodule_paths(bench: str, git_dir: str, common: str) -> set[str]:
    """The gitlinks of a trusted index. git is not started for one that plainly has none."""
    from pinfold.rootfs.git.config import content

    index = content(f"{git_dir}/index", 1 << 30)
    if not any(sign in index for sign in (b"\0\0\xe0\0", b"link\0\0", b"sdir\0\0")):
        return set()
    from pinfold.rootfs.git import formats

    try:
        return formats.gitlinks(formats.Index(bench, git_dir, common).parse(index))
    except formats.Unreadable:
        return set()
