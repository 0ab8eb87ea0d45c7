"""What git ignores, asked of git itself."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping

from pinfold.rootfs.git import config


def _git(folder: str, *arguments: str, stdin: str = "") -> list[str]:
    env = config.environment()
    argv = ["git", "-C", folder, "-c", "core.fsmonitor=false", *arguments]
    return os.fsdecode(config.run(argv, folder, env, stdin, large=True)[0]).split("\0")[:-1]


def tracked(folder: str) -> set[str]:
    return set(_git(folder, "ls-files", "-z", "--recurse-submodules"))


def untracked(folder: str) -> list[str]:
    """Ignored files too, but not what is inside an ignored directory."""
    listing = "ls-files", "-z", "--others", "--exclude-standard"
    found = _git(folder, *listing) + _git(folder, *listing, "--ignored", "--directory")
    return [path for path in found if not path.endswith("/")]


def ignored(
    source: str,
    bench: str,
    rules: Mapping[str, bytes],
    paths: Iterable[str],
    folders: Collection[str],
) -> set[str]:
    """The outermost paths, at or above `paths`, that a checkout with these `.gitignore`s ignores.

    They need not exist in `source`, so git is asked in a repository at `bench` with only the rules.
    """
    top = config.checkout_around(source) or source
    work = os.path.normpath(f"{bench}/work/{os.path.relpath(source, top)}")
    files = {f"{work}/{path}": text for path, text in rules.items()}
    above = source
    while above != top:
        above = os.path.dirname(above)
        place = f"{bench}/work/{os.path.relpath(above, top)}/.gitignore"
        files[place] = config.content(f"{above}/.gitignore", 1 << 20)
    common = config.common_dir(config.git_dir_at(f"{top}/.git"))
    files[f"{bench}/git/info/exclude"] = config.content(f"{common}/info/exclude", 1 << 20)
    files[f"{bench}/git/HEAD"] = b"ref: refs/heads/main\n"
    for folder in (f"{bench}/git/objects", f"{bench}/git/refs", work):
        os.makedirs(folder, exist_ok=True)
    for path, text in files.items():
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(text)
        except OSError:
            pass  # Its path is too long here. Less is then folded.
    levels: dict[int, set[str]] = {}
    for path in paths:
        while path and path not in (level := levels.setdefault(path.count("/"), set())):
            level.add(path)
            path = path.rpartition("/")[0]
    parents = {path.rpartition("/")[0] for level in levels.values() for path in level}
    options = f"--git-dir={bench}/git", f"--work-tree={bench}/work"
    found: set[str] = set()
    open_folders = {""}
    for depth in sorted(levels):  # From the top, so that nothing within node_modules is asked.
        asked = [path for path in levels[depth] if path.rpartition("/")[0] in open_folders]
        if not asked:
            break
        with open(f"{bench}/paths", "wb") as file:
            for path in asked:
                slash = "/" * (path in folders or path in parents)
                file.write(os.fsencode(f"./{path}{slash}\0"))
        check = "check-ignore", "--no-index", "--stdin", "-z"
        said = _git(work, *options, *check, stdin=f"{bench}/paths")
        found |= {path[2:].rstrip("/") for path in said}
        open_folders = set(asked) - found
    return found
