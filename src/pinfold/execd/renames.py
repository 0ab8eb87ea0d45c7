"""Lets a folder of an overlay's lower layer be renamed, where the kernel alone says EXDEV.

Only the host's root may mount an overlay that can do it. So before such a rename goes ahead, execd
puts a new folder in the old one's place, and moves everything into that. The kernel copies each
file up as it is moved, with its owner, mode and times. Then the kernel judges the rename as usual.

Nothing here decides what a command may do, so it does no harm that a path can change meanwhile.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.kernel.paths import AT_FDCWD, RENAME_EXCHANGE, Fd, rename, renameat2

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.calls import Call
    from pinfold.execd.context import Context

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# By whether the caller is 64-bit. `renameat2` has those of x86-64, Arm64, x86 and Arm.
_RENAME = {True: 82, False: 38}
_RENAMEAT2 = (316, 276, 353, 382)


def prepare(context: Context, call: Call) -> None:
    try:
        try:
            _prepare(context, call)
        except PermissionError:  # Without CAP_SYS_PTRACE, only its own user can read a process.
            with call.user(context):
                _prepare(context, call)
    except (OSError, IndexError, RecursionError):
        pass  # The kernel gives its own answer.


def _prepare(context: Context, call: Call) -> None:
    plain = call.number == _RENAME[call.native]
    places = [(AT_FDCWD, 0), (AT_FDCWD, 1)] if plain else [(call.signed(0), 1), (call.signed(2), 3)]
    source = call.path(*places[0]).rstrip(b"/")
    exchanges = call.number in _RENAMEAT2 and call.args[4] & RENAME_EXCHANGE
    if not (exchanges or stat.S_ISDIR(os.lstat(source).st_mode)):
        return
    (old, _, name), (new, _, other) = (
        source.rpartition(b"/"),
        (call.path(*places[1]).rstrip(b"/").rpartition(b"/")),
    )
    with Fd(os.open(old, os.O_PATH)) as here, Fd(os.open(new, os.O_PATH)) as there:
        _lift(context, here, os.fsdecode(name), there)
        if exchanges:
            _lift(context, there, os.fsdecode(other), here)


def move(context: Context, old: tuple[int, str], new: tuple[int, str], flags: int) -> None:
    """A rename of execd's own."""
    try:
        rename(*old, *new, flags)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _lift(context, *old, new[0])
        rename(*old, *new, flags)


def _lift(context: Context, parent: int, name: str, destination: int) -> None:
    """Have `name` in the upper layer alone, if it is a folder that could not move otherwise."""
    info = os.lstat(name, dir_fd=parent)
    same_mount = info.st_dev == os.fstat(parent).st_dev == os.fstat(destination).st_dev
    if name in (".", "..") or not stat.S_ISDIR(info.st_mode) or not same_mount:
        return
    if os.major(info.st_dev) or not _may_be_lower(parent, name, info):  # An overlay has no device.
        return
    before, spare = os.fstat(parent), f".pinfold-{os.urandom(6).hex()}"
    os.mkdir(spare, 0o700, dir_fd=parent)
    emptied = False
    try:
        os.mkdir(inner := f"{spare}/new", 0o700, dir_fd=parent)
        try:
            renameat2(parent, name, parent, spare, 0)  # A folder that can move meets ENOTEMPTY.
        except OSError as error:
            needed = error.errno == errno.EXDEV
        os.rmdir(inner, dir_fd=parent)
        if needed:
            _transfer(context, parent, name, parent, spare)
            emptied = True
    finally:
        if emptied:
            rename(parent, spare, parent, name, 0)
        else:
            os.rmdir(spare, dir_fd=parent)
        _keep_times(parent, before)


def _may_be_lower(parent: int, name: str, info: os.stat_result) -> bool:
    """An overlay counts one link for a folder that is in two layers, as any is once it changes."""
    if info.st_nlink != 1:
        os.utime(name, ns=(info.st_atime_ns, info.st_mtime_ns), dir_fd=parent)
    return os.lstat(name, dir_fd=parent).st_nlink == 1


def _transfer(context: Context, parent: int, name: str, new_parent: int, new_name: str) -> None:
    """Make the empty folder `new_name` what `name` is, and remove that. A failure is undone."""
    with (
        Fd(os.open(name, _FOLDER, dir_fd=parent)) as old,
        Fd(os.open(new_name, _FOLDER, dir_fd=new_parent)) as new,
    ):
        info, moved = os.fstat(old), []
        try:
            context.chmod(old, info.st_mode | stat.S_IRWXU)
            for entry in os.listdir(old):
                _move_entry(context, old, new, entry)
                moved.append(entry)
            _copy_attributes(context, old, new, info)
            os.rmdir(name, dir_fd=parent)
        except BaseException:
            for entry in moved:
                rename(new, entry, old, entry, 0)
            context.chmod(old, info.st_mode)
            _keep_times(old, info)
            raise


def _move_entry(context: Context, old: int, new: int, name: str) -> None:
    try:
        rename(old, name, new, name, 0)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        os.mkdir(name, 0o700, dir_fd=new)
        try:
            _transfer(context, old, name, new, name)
        except BaseException:
            os.rmdir(name, dir_fd=new)
            raise


def _copy_attributes(context: Context, old: int, new: int, info: os.stat_result) -> None:
    kept = os.listxattr(old)
    for attribute in os.listxattr(new):
        if attribute not in kept and attribute.startswith("system.posix_acl"):  # Inherited.
            os.removexattr(new, attribute)
    for attribute in kept:
        if attribute.startswith(("user.", "system.posix_acl")):
            os.setxattr(new, attribute, os.getxattr(old, attribute))
    os.fchown(new, info.st_uid, info.st_gid)
    context.chmod(new, info.st_mode)
    _keep_times(new, info)


def _keep_times(folder: int, info: os.stat_result) -> None:
    try:
        os.utime(".", ns=(info.st_atime_ns, info.st_mtime_ns), dir_fd=folder)
    except PermissionError:
        pass  # It is another user's.
