"""`hold_config`: when a sandbox ends, its changes to what the host's tools obey become a review.

No mount can guard a name that does not exist, and a read-only directory would break `git checkout`
and the agent's own work. So those files are copied at the start, and put back at the end.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pinfold.rootfs import reviews, undo
from pinfold.rootfs.mount import aside_name, rebase, within
from pinfold.rootfs.tool_config import is_obeyed
from pinfold.spec.errors import InvalidError, PinfoldError, printable
from pinfold.trees.apply import apply
from pinfold.trees.changes import Changes, differences
from pinfold.trees.failures import UNLESS_GONE
from pinfold.trees.tree import DiskTree, join, split

MAX_FOLDERS = 50_000
MAX_BYTES = 256 << 20
_NOT_SEARCHED = (".git", "node_modules", "site-packages", "__pycache__")


def _among(path: str, tops: Sequence[str]) -> bool:
    return any(within(path, top) for top in tops)


def _find(top: str, linked: Sequence[str], skipped: Sequence[str]) -> tuple[dict[str, int], bool]:
    """Each obeyed path with its size, or -1 for a link; and whether the search was cut short."""
    found, queue = {}, [""]
    with DiskTree(top, overlay=False) as tree:
        for folder in queue:
            inside = bool(folder) and folder in found
            with UNLESS_GONE, suppress(PermissionError), tree.folder(folder) as fd:
                with os.scandir(fd) as scan:
                    entries = list(scan)
                for entry in entries:
                    path = join(folder, entry.name)
                    maybe = inside or is_obeyed(entry.name)
                    obeyed = (maybe and is_obeyed(path)) or _among(path, linked)
                    if _among(path, skipped):
                        continue
                    if obeyed:
                        with UNLESS_GONE:
                            size = entry.stat(follow_symlinks=False).st_size
                            found[path] = -1 if entry.is_symlink() else size
                    if entry.is_dir(follow_symlinks=False) and (
                        obeyed or (entry.name not in _NOT_SEARCHED and len(queue) < MAX_FOLDERS)
                    ):
                        queue.append(path)
    return found, len(queue) >= MAX_FOLDERS


def _sharing(state: str, source: str) -> list[dict[str, Any]]:
    """The holds of the sandboxes that are running on this workspace."""
    holds = (record.get("held") for record in undo.records(f"{state}/run"))
    return [hold for hold in holds if hold and hold["source"] == source]


def begin(state: str, source: str, folder: str, hidden: list[str]) -> dict[str, Any]:
    """Copy what is obeyed now to `folder`. Gives what `end` needs, as plain data."""
    skipped = [rebase(path, source, "") for path in (*hidden, state) if within(path, source)]
    hold = {"source": source, "folder": folder, "skipped": skipped}
    os.mkdir(folder)
    for other in _sharing(state, source):  # What that one has written is not the user's.
        if os.path.isdir(other["folder"]):
            found = _find(other["folder"], other["linked"], ())[0]
            apply([other["folder"]], folder, [(path, "added") for path in found])
            if os.path.isdir(other["folder"]):
                return hold | {"linked": other["linked"]}
    found = _find(source, (), skipped)[0]
    targets = {os.path.realpath(f"{source}/{path}") for path, size in found.items() if size < 0}
    linked = [rebase(path, source, "") for path in targets if within(os.path.dirname(path), source)]
    found = _find(source, linked, skipped)[0] if linked else found
    if sum(found.values()) > MAX_BYTES:
        largest = printable(max(found, key=found.__getitem__))
        raise InvalidError(
            f"hold_config cannot copy over {MAX_BYTES >> 20} MiB of tools' settings; the largest "
            f"is {largest}. Move it, or hide it.",
            "too_large",
        )
    apply([source], folder, [(path, "added") for path in found])
    return hold | {"linked": linked}


def end(state: str, hold: dict[str, Any]) -> list[str]:
    """Gives what the user should be told."""
    source, folder, linked = hold["source"], hold["folder"], hold["linked"]
    changes: Changes = []
    try:
        now, cut = _find(source, linked, hold["skipped"])
        paths = now.keys() | _find(folder, linked, hold["skipped"])[0].keys()
        for path, kind in differences(folder, source, paths):
            above = _root(path, linked).rpartition("/")[0]
            # Settings that went with the whole of their project are not brought back.
            if kind != "removed" or _is_folder(source, above):
                changes.append((path, kind))
        notices = [
            f"only {MAX_FOLDERS:,} directories of {printable(source)} were searched for files "
            "that your tools obey"
        ] * cut
        if not changes:
            return notices
        kept = reviews.load(state, reviews.keep(state, source, [source], changes, [], 0))
        apply([folder], source, changes)
        kept._replace(since=time.time_ns()).save()
    except (OSError, PinfoldError) as error:
        roots = sorted({_root(path, linked) for path, _ in changes})
        problem = f"cannot hold back the files that your tools obey in {printable(source)}: {error}"
        return [problem, *filter(None, (_rename(source, root) for root in roots))]
    roots = sorted({_root(path, linked) for path, _ in changes})
    names = ", ".join(printable(root, 100) for root in roots[:10]) + ", …" * (len(roots) > 10)
    return [
        *notices,
        f"tools on your host obey {names}, so the changes to that were held back: "
        f"pinfold review {kept.id}",
    ]


def accept(state: str, source: str, paths: list[str]) -> None:
    """The user has applied these, so no running sandbox's end is to take them back."""
    for hold in _sharing(state, source):
        obeyed = [path for path in paths if is_obeyed(path) or _among(path, hold["linked"])]
        if os.path.isdir(hold["folder"]):
            apply([source], hold["folder"], [(path, "changed") for path in obeyed])


def _root(path: str, linked: Sequence[str]) -> str:
    while (above := split(path)[0]) and (is_obeyed(above) or _among(above, linked)):
        path = above
    return path


def _is_folder(source: str, path: str) -> bool:
    with UNLESS_GONE, DiskTree(source, overlay=False) as tree, tree.folder(path):
        return True
    return False


def _rename(source: str, path: str) -> str:
    """For when there is no room for a copy."""
    above, name = split(path)
    try:
        with DiskTree(source, overlay=False) as tree, tree.folder(above, 0o700) as fd:
            os.rename(name, aside := aside_name(name), src_dir_fd=fd, dst_dir_fd=fd)
    except FileNotFoundError:
        return ""
    except OSError as error:
        return f"read {printable(path)} before a tool does; it cannot be renamed: {error.strerror}"
    return f"{printable(path)} was renamed to {printable(aside)}"
