"""Turning a diff's files into steps on the disk that succeed or fail together.

Every source is read as it was before the diff, and every result is staged beside its place. Only
then do renames begin, each with an undo. A file that cannot be replaced is written in place at that
point, with an undo too.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd.existing import CANNOT_RENAME
from pinfold.execd.patch.disk import Disk
from pinfold.execd.patch.model import LINK, FileDiff, conflict
from pinfold.execd.patch.place import Budget
from pinfold.execd.patch.text import new_content
from pinfold.execd.root import Root, refusal, staged_name
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class _Step:
    """What happens to one file. `path` is as the diff has it, and `real` is past a final link."""

    def __init__(self, file: FileDiff, path: str) -> None:
        self.file = file
        self.action = file.action
        self.path = self.real = path
        self.target = path if file.action in ("create", "edit") else _tidy(file.destination)
        self.info: os.stat_result | None = None
        self.staged = ""
        self.in_place: Callable[[], None] | None = None
        self.replaces_folder = False


def apply_all(root: Root, files: list[FileDiff]) -> list[tuple[str, str]]:
    disk = Disk(root)
    try:
        steps = [_locate(disk, file) for file in files]
        _check_sources(steps)
        vacated = {step.path: step for step in steps if step.action in ("delete", "rename")}
        claims: dict[tuple[int, int, str], tuple[str, bool]] = {}
        budget = Budget()
        for step in steps:
            disk.subject = step.path
            _stage(disk, step, _staging_folder(disk, step, vacated, claims), budget)
        steps = [step for step in steps if step.staged or step.in_place or step.action == "delete"]
        if not steps:
            raise Refusal("patch_invalid", "the diff changes nothing")
        _commit(disk, steps)
    except BaseException as error:
        disk.roll_back()
        if isinstance(error, OSError):
            raise refusal(error, disk.subject) from None
        raise
    finally:
        disk.close()
    disk.discard()
    kinds: dict[str, str] = {}
    for step in steps:
        if step.action in ("delete", "rename"):
            kinds[step.path] = "changed" if step.path in kinds else "removed"
        if step.action != "delete":
            existed = step.action == "edit" or step.target in vacated
            kinds[step.target] = "changed" if existed else "added"
    return list(kinds.items())


def _tidy(path: str) -> str:
    """Drop only what cannot change a path's meaning; ".." is the kernel's to judge."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    return "/" * path.startswith("/") + "/".join(names) or "."


def _choose(disk: Disk, file: FileDiff) -> str:
    """Of the paths that the headers may mean, the first that exists, or else the shortest."""
    for path in file.paths if len(file.paths) > 1 else ():
        probe = (path.partition("/")[0] or path) if file.action == "create" else path
        try:
            if disk.lstat(_tidy(probe)):
                return _tidy(path)
        except Refusal:
            continue
    return _tidy(min(file.paths, key=len))


def _locate(disk: Disk, file: FileDiff) -> _Step:
    step = _Step(file, _choose(disk, file))
    path = disk.subject = step.path
    if step.action == "create":
        return step
    info = disk.lstat(path)
    if info is None:
        from_nothing = all(hunk.start == 0 and not hunk.old() for hunk in file.hunks)
        if step.action == "edit" and file.hunks and from_nothing:
            step.action = file.action = "create"
            return step
        raise conflict(path, f"there is no such file to {step.action}")
    # Git gives no mode when it renames a link unchanged.
    says_nothing = file.old_mode is None and file.new_mode is None and not file.hunks
    if stat.S_ISLNK(info.st_mode) and file.old_mode != LINK and not says_nothing:
        if step.action in ("delete", "rename"):
            raise conflict(path, "is a symbolic link, but the diff takes it for a file")
        step.real, info = disk.follow(path)
    if stat.S_ISDIR(info.st_mode):
        raise Refusal("is_a_directory", f"{path}: is a directory, not a file")
    if not stat.S_ISLNK(info.st_mode) and (file.old_mode == LINK or not stat.S_ISREG(info.st_mode)):
        raise conflict(path, f"is not a {'symbolic link' if file.old_mode == LINK else 'file'}")
    step.info = info
    return step


def _twice(first: str, second: str) -> Refusal:
    how = f"{first} twice" if first == second else f"{first} and {second}"
    return Refusal("patch_invalid", f"the diff names one file as {how}; give each file one part")


def _check_sources(steps: list[_Step]) -> None:
    seen: dict[tuple[int, int], str] = {}
    moving = {step.path for step in steps if step.info and step.action != "copy"}
    for step in steps:
        if step.info and step.action != "copy":
            if (step.info.st_dev, step.info.st_ino) in seen:
                raise _twice(seen[step.info.st_dev, step.info.st_ino], step.path)
            seen[step.info.st_dev, step.info.st_ino] = step.path
            for folder in _ancestors(step.path):
                if folder in moving:
                    raise conflict(step.path, f"is behind the link {folder}, which also changes")


def _ancestors(path: str) -> list[str]:
    """The folders above `path`, nearest first."""
    found = []
    while path := path.rpartition("/")[0]:
        found.append(path)
    return found


def _staging_folder(
    disk: Disk,
    step: _Step,
    vacated: dict[str, _Step],
    claims: dict[tuple[int, int, str], tuple[str, bool]],
) -> str:
    """The nearest folder to the result's place that exists now and will stay.

    A new path is claimed, with the folders that it needs, so that no two results collide.
    """
    if step.action in ("edit", "delete"):
        return os.path.dirname(step.real) or "."
    target = disk.subject = step.target
    above = _ancestors(target)
    cleared = next((i + 1 for i, folder in enumerate(above) if folder in vacated), 0)
    for folder in (*above[cleared:], "/" if target.startswith("/") else "."):
        if info := disk.folder_info(folder):
            break
    else:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    rest = target if folder == "." else target[len(folder) :].lstrip("/")
    if ".." in rest.split("/"):
        if os.path.normpath(target).startswith("../"):
            raise Refusal("path_escapes", f"{target}: leads outside the workspace")
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    for name in (rest, *_ancestors(rest)):
        key = (info.st_dev, info.st_ino, name)
        if key in claims and (name == rest or claims[key][1]):
            raise _twice(claims[key][0], target)
        claims[key] = (target, name == rest)
    if "/" not in rest:
        _check_free(disk, step, vacated)
    return folder


def _check_free(disk: Disk, step: _Step, vacated: dict[str, _Step]) -> None:
    if leaving := vacated.get(step.target):
        # Git writes a change of type as a deletion and a creation.
        same_type = (leaving.file.old_mode == LINK) == (step.file.new_mode == LINK)
        recreated = leaving.action == "delete" and step.action == "create"
        if leaving is step or (recreated and same_type):
            raise _twice(step.target, step.target)
    elif info := disk.lstat(step.target):
        inside = disk.files_under(step.target, vacated) if stat.S_ISDIR(info.st_mode) else []
        if not inside or inside[-1] not in vacated:
            raise conflict(step.target, "already exists, but the diff creates it")
        step.replaces_folder = True


def _stage(disk: Disk, step: _Step, folder: str, budget: Budget) -> None:
    file, info = step.file, step.info
    if step.action == "delete" and not file.states_content:
        return
    staged = f"{folder}/{staged_name()}"
    only_moves = step.action == "rename" and not (file.hunks or file.binary or file.new_mode)
    if only_moves and disk.link(step.real, staged):
        step.staged = staged
        return
    disk.subject = step.path
    old = disk.read(step.real, info) if info else b""
    new = new_content(file, old, step.path, budget)
    was_link = info is not None and stat.S_ISLNK(info.st_mode)
    is_link = was_link if file.new_mode is None else file.new_mode == LINK
    executable = bool((file.new_mode or 0) & 0o100)
    mode = 0o777 if executable else 0o666
    if info and not was_link:
        mode = info.st_mode & 0o777
        if file.new_mode is not None and executable != bool(mode & 0o100):
            mode = mode | 0o100 | (mode & 0o044) >> 2 if executable else mode & 0o666
    same_mode = info is not None and (is_link or mode == info.st_mode & 0o777)
    unchanged = step.action == "edit" and new == old and is_link == was_link and same_mode
    if step.action == "delete" or unchanged:
        return
    disk.subject = step.target
    if is_link:
        if not new.strip(b"\n") or b"\0" in new:
            raise Refusal("patch_invalid", f"{step.target}: the link's target is not a path")
        disk.write_link(staged, new.removesuffix(b"\n"), info)
    elif not info or was_link or step.action == "copy":
        disk.write(staged, new, mode, step.real if info and not was_link else None)
    else:
        if new != old:
            disk.require_writable(step.real)
        if not disk.write_version(staged, new, mode, step.real):
            if step.action == "edit" or disk.link(step.real, staged):
                step.in_place = disk.prepare_in_place(step.real, old, new, mode)
            else:  # It moves to another mount.
                disk.write(staged, new, mode, step.real)
            if step.action == "edit":
                return
    step.staged = staged


def _commit(disk: Disk, steps: list[_Step]) -> None:
    for step in steps:
        if step.info and step.action != "copy":
            disk.subject = step.path
            now = disk.lstat(step.real)
            if not now or _version(now) != _version(step.info):
                raise conflict(step.path, "changed while the diff was being applied")
    for step in steps:
        disk.subject = step.path
        if step.in_place:
            step.in_place()
        if step.action == "edit" and step.staged:
            _replace(disk, step)
        elif step.action in ("delete", "rename"):
            disk.set_aside(step.path)
    for step in steps:
        if step.action not in ("edit", "delete"):
            disk.subject = step.target
            if step.replaces_folder:
                disk.set_folder_aside(step.target)
            disk.create(step.staged, step.target)
    disk.sync()


def _replace(disk: Disk, step: _Step) -> None:
    try:
        disk.replace(step.staged, step.real)
    except OSError as error:
        old, new = step.info, disk.lstat(step.staged)
        files = old and new and stat.S_ISREG(old.st_mode) and stat.S_ISREG(new.st_mode)
        if not (old and new and files) or error.errno not in CANNOT_RENAME:
            raise
        versions = disk.read(step.real, old), disk.read(step.staged, new)
        disk.prepare_in_place(step.real, *versions, new.st_mode & 0o777)()
        disk.set_aside(step.staged)


def _version(info: os.stat_result) -> tuple[int, int, int]:
    # Not the inode or ctime: staging a link changes one, and an overlay's copy-up may change both.
    return info.st_mode, info.st_size, info.st_mtime_ns
