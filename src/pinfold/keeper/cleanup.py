"""Undoing an ended sandbox by its record, and sweeping up after a keeper that was killed."""

from __future__ import annotations

import fcntl
import os
import stat

from pinfold.host.cgroups.group import Cgroup
from pinfold.host.ids import Ids, become_root
from pinfold.kernel.atfork import FileLock
from pinfold.kernel.paths import AT_FDCWD, RESOLVE_NO_SYMLINKS, openat2
from pinfold.rootfs import layers
from pinfold.rootfs.mount import aside_name
from pinfold.rootfs.undo import placeholders_in_use, read
from pinfold.spec.errors import PinfoldError, printable
from pinfold.spec.ids import ID_COUNT
from pinfold.trees.remove import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from pinfold.keeper.supervisor import Supervisor
    from pinfold.rootfs.plan import Plan

_STUCK = "a process of the sandbox is stuck in the kernel; run `pinfold gc` once it has ended"


def remove(
    scratch: str, ids: Ids, undone: Callable[[list[str]], None] = lambda _: None
) -> list[str]:
    """Undo an ended sandbox, in a process of its own. Gives what the user should be told.

    `undone` gets that sooner: when the user's folders are safe, and only our own files are left.
    """
    notices = []
    run = os.path.dirname(os.path.dirname(scratch))
    pinned = layers.pinned(scratch)
    undo = read(scratch)
    ended = not undo or Cgroup.from_state(undo["cgroup"]).remove()
    if pinned or not undo or undo["staged"]:
        become_owner(ids)
    if undo:
        notices = [notice for path in undo["absent"] if (notice := _block(path))]
        notices += [notice for link in undo["links"] if (notice := _restore_link(*link))]
        if undo.get("git"):
            notices += _finish_git(undo["git"], undo["since"])
        for path in undo["placeholders"]:
            _remove_placeholder(path, run, scratch)
        for path, uid, gid in undo["reclaim"]:
            _reclaim(path, uid, gid, undo["since"], ids)
        if undo.get("held"):
            from pinfold.rootfs import held

            notices += held.end(os.path.dirname(run), undo["held"])
    undone(notices := notices if ended else [*notices, _STUCK])
    if ended:  # Or else its record stays, as nothing else says which cgroup was its own.
        remove_tree(scratch)
        if pinned:
            layers.collect(os.path.dirname(run), pinned)
    return notices


def watch_git(
    plan: Plan,
    loop: Supervisor,
    is_over: Callable[[], bool],
    stop: Callable[[], None],
    lives: int = 10,
) -> None:
    """Start mirroring the sandbox's git directories, if it has any. `remove` ends that."""
    if git := plan["undo"].get("git"):
        __import__("pinfold.rootfs.git.search")  # Once here, and not in each child that cleans up.
    if not git or not git["mirrors"]:
        return
    from pinfold.rootfs.git import watcher

    folders = [folder for folder, _ in git["mirrors"]]
    try:
        pipe = watcher.start(git["folder"], folders, lambda: become_owner(loop.ids), plan["staged"])
    except OSError:
        return  # The caller finds no watcher, and warns. `remove` still carries everything over.

    def hear() -> None:
        if os.read(pipe, 1):
            stop()
            return
        loop.unwatch(pipe)
        os.close(pipe)
        # Without one, each side would commit from an index that is behind the shared branch.
        if lives and not is_over():
            watch_git(plan, loop, is_over, stop, lives - 1)

    loop.watch(pipe, hear)


def _finish_git(git: dict[str, Any], since: int) -> list[str]:
    from pinfold.rootfs.git.search import looks_like_git_folder, search

    found = [
        f"{folder}/.git" if is_checkout else folder
        for top in git["writable"]
        for folder, is_checkout in search(top, looks_like_git_folder, lambda _: None)
    ]
    if not found and not git["known"]:
        return []
    from pinfold.rootfs.git.ending import finish

    try:
        return finish(git, found, since)
    except (OSError, PinfoldError) as error:
        return [f"cannot check the git repositories ({error}); look at them before running git"]


def discard(scratch: str) -> tuple[None, list[int]]:
    """A job for a folder that no sandbox was launched in."""
    remove(scratch, Ids())
    return None, []


def become_owner(ids: Ids) -> None:
    """Take on the ids that may delete stored trees. There is no way back."""
    if not ids.real_root and ids.count > 1:
        try:
            become_root(ids.for_owner())
        except (PinfoldError, OSError):
            pass  # Then a launch could not either, and no file has another owner.


def _block(path: str) -> str | None:
    """Set aside something that git on the host would obey, which appeared while the sandbox ran.

    A mount cannot guard a name that does not exist.
    """
    head, name = os.path.split(path)
    aside = aside_name(name)
    try:
        folder = openat2(AT_FDCWD, head, os.O_PATH, RESOLVE_NO_SYMLINKS)
        os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"cannot check {printable(path)} ({error.strerror}); look at it before running git"
    try:
        os.chmod(".", os.fstat(folder).st_mode & 0o7777 | 0o700, dir_fd=folder)
        os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        return f"remove {printable(path)} before running git; Pinfold cannot: {error.strerror}"
    return f"{printable(path)} appeared while the sandbox ran, and was renamed to {aside}"


def _restore_link(path: str, target: str) -> str | None:
    """Put back a symbolic link that git follows. Nothing can be mounted on a link."""
    try:
        if os.readlink(path) == target:
            return None
    except OSError:
        pass
    notice = _block(path) or f"{printable(path)} was removed while the sandbox ran"
    try:
        folder = openat2(AT_FDCWD, os.path.dirname(path), os.O_PATH, RESOLVE_NO_SYMLINKS)
        os.symlink(target, os.path.basename(path), dir_fd=folder)
    except OSError:
        return notice
    return f"{notice}; the link that was there is back"


def _remove_placeholder(path: str, run: str, scratch: str) -> None:
    # Removing a mount point also removes it from every other sandbox that has a mount on it.
    if path not in placeholders_in_use(run, except_for=scratch):
        try:
            folder = openat2(AT_FDCWD, os.path.dirname(path), os.O_PATH, RESOLVE_NO_SYMLINKS)
            info = os.lstat(name := os.path.basename(path), dir_fd=folder)
            is_empty_file = stat.S_ISREG(info.st_mode) and not info.st_size
            (os.unlink if is_empty_file else os.rmdir)(name, dir_fd=folder)
        except OSError:
            pass


def _reclaim(path: str, uid: int, gid: int, since: int, ids: Ids) -> None:
    from pinfold.trees.reclaim import reclaim

    if ids.real_root:
        reclaim(path, uid, gid, ids.uids[0][1], ids.uids[0][1] + ID_COUNT - 1, since)
    else:
        reclaim(path, 0, 0, 1, ID_COUNT - 1, since)


def claim_abandoned(run: str) -> list[str]:
    """The folders of keepers that were killed. They stay locked until this process ends."""
    abandoned = []
    with FileLock(run, fcntl.LOCK_EX) as outer:
        for name in os.listdir(run):
            if len(name) != 12 or name.strip("0123456789abcdef"):
                continue  # No keeper made it.
            try:
                lock = os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=outer)
            except OSError:
                continue
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                abandoned.append(f"{run}/{name}")
            except BlockingIOError:
                os.close(lock)
    return abandoned


def remove_each(scratches: Iterable[str], ids: Ids) -> None:
    for scratch in scratches:
        if (pid := os.fork()) == 0:  # `remove` may enter a namespace, with no way back.
            try:
                remove(scratch, ids)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)


def sweep(folders: list[str], ids: Ids) -> None:
    """Remove keepers' folders, with whatever their sandboxes left."""
    for folder in folders:
        names = os.listdir(folder) if os.path.isdir(folder) else ()
        remove_each([f"{folder}/{name}" for name in names], ids)
        try:
            os.rmdir(folder)
        except OSError:
            pass  # Left for the next keeper to try again.
