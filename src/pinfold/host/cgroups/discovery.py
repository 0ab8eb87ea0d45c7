"""Finding where this process may make cgroups.

On v1 that is beneath its own. On v2 a cgroup that holds processes cannot give controllers to
children, so the first of these that applies is used:

1. The cgroup that PINFOLD_CGROUP names.
2. Our own, if it is the root, or its parent if we are in the leaf that 3 or 4 made earlier.
3. Our own, after moving its processes to a leaf. It must be ours to rearrange: delegated and
   holding only the caller's family, or else the cgroup of a container without systemd.
4. A scope that systemd makes for the keeper, rearranged in the same way.
"""

from __future__ import annotations

import errno
import os

from pinfold.host.cgroups import files, systemd
from pinfold.host.cgroups.group import LEAF
from pinfold.host.cgroups.mounts import UNIFIED, Hierarchies
from pinfold.host.cgroups.parent import CONTROLLERS, Diagnosis, Parent
from pinfold.spec.errors import HostError

_LIMITING = ("memory", "cpu", "pids")
_NOT_MOUNTED = "no cgroup file system shows this process's cgroup. Mount one on /sys/fs/cgroup."
_READ_ONLY = (
    "{} is mounted read-only, as in most containers. Make it writable: with Docker 28 or later "
    "`--security-opt writable-cgroups=true`, otherwise `--privileged`."
)
_AS_IT_IS, _SPLIT, _SCOPE = range(3)


def find_parent(caller_pid: int) -> Parent:
    """Get a place for cgroups, or the reasons why there is none. It never raises.

    On v2 this may move this process and the caller. Call it once, outside any user namespace
    of our own making: systemd would not know us there.
    """
    version = 0
    try:
        trees = _hierarchies()
        version = trees.version
        named = _named()
        if version == 1:
            return _on_v1(trees, named)
        how, folder = _choose(trees, named, caller_pid)
        if how == _SCOPE:
            folder = _must_be_mounted(trees.folder(UNIFIED, systemd.enter_scope()))
        if how != _AS_IT_IS:
            _move_to_leaf(folder)
        missing = _not_offered(folder)
        missing.update(_enable(folder, [name for name in _LIMITING if name not in missing]))
        return Parent(2, {name: folder for name in CONTROLLERS if name not in missing}, missing)
    except (HostError, OSError) as error:
        return _nowhere(version, error)


def diagnose() -> Diagnosis:
    """What a keeper started by this process would find. It changes nothing."""
    version = 0
    try:
        trees = _hierarchies()
        version = trees.version
        named = _named()
        if version == 1:
            return _on_v1(trees, named)
        how, folder = _choose(trees, named, os.getpid())
        where = f"a systemd scope beneath {folder}" if how == _SCOPE else folder
        return Diagnosis(2, where, _not_offered(folder))
    except (HostError, OSError) as error:
        return _nowhere(version, error)


def _hierarchies() -> Hierarchies:
    return Hierarchies(files.read("/proc/self/cgroup"), files.read("/proc/self/mountinfo"))


def _named() -> str | None:
    name = os.environ.get("PINFOLD_CGROUP")
    if name == "none":
        raise HostError("PINFOLD_CGROUP=none turns cgroups off. Unset it.")
    return os.path.normpath("/" + name.lstrip("/")) if name else None


def _nowhere(version: int, error: Exception) -> Parent:
    reason = str(error)
    if isinstance(error, OSError):
        reason = (
            f"{error.filename or 'a cgroup'} cannot be used ({error.strerror}). "
            "Set PINFOLD_CGROUP to an empty cgroup that this user owns."
        )
    return Parent(version, {}, dict.fromkeys(CONTROLLERS, reason))


def _must_be_mounted(folder: str | None) -> str:
    if folder is None:
        raise HostError(_NOT_MOUNTED)
    return folder


def _is_read_only(folder: str) -> bool:
    return bool(os.statvfs(folder).f_flag & os.ST_RDONLY)


def _on_v1(trees: Hierarchies, named: str | None) -> Parent:
    folders, missing = {}, {}
    for name in CONTROLLERS:
        folder = trees.folder(name, named)
        if name not in trees.own:
            missing[name] = (
                f"the cgroup v1 controller `{name}` is off. Mount it, or boot with "
                f"{'cgroup_enable=memory' if name == 'memory' else 'cgroup_no_v1=all'}."
            )
        elif folder is None:
            missing[name] = _NOT_MOUNTED
        elif not os.path.isdir(folder):
            missing[name] = f"the cgroup {folder} does not exist. {_v1_fix(trees, named)}"
        elif os.access(folder, os.W_OK):
            folders[name] = folder
        elif _is_read_only(folder):
            missing[name] = _READ_ONLY.format(folder)
        else:
            missing[name] = f"this user may not make cgroups. {_v1_fix(trees, named)}"
    return Parent(1, folders, missing)


def _v1_fix(trees: Hierarchies, named: str | None) -> str:
    """One fix for every controller, as PINFOLD_CGROUP is one path in all the hierarchies."""
    place = named if named and named != "/" else f"/pinfold.{os.geteuid()}"
    folders = dict.fromkeys(filter(None, [trees.folder(name, place) for name in CONTROLLERS]))
    if not folders:
        return "Mount the cgroup file systems on /sys/fs/cgroup."
    return f"Run `sudo install -d -o $USER {' '.join(folders)}` and set PINFOLD_CGROUP={place}."


def _choose(trees: Hierarchies, named: str | None, caller_pid: int) -> tuple[int, str]:
    """Which v2 cgroup to use, and what must be done to it first."""
    own = _must_be_mounted(trees.folder(UNIFIED))
    if named:
        return _AS_IT_IS, _check_named(_must_be_mounted(trees.named(UNIFIED, named)), own)
    above = os.path.dirname(own)
    if os.path.basename(own) == LEAF and _is_writable(above):
        # Whoever made the leaf may still be filling it, or may have died doing so.
        return (_SPLIT if files.members(above) else _AS_IT_IS), above
    writable = _is_writable(own)
    if writable and _is_root(own):
        return _AS_IT_IS, own
    inside = files.members(own) if writable else []
    alone = writable and _are_family(inside, caller_pid)
    if systemd.is_running():
        if alone and systemd.has_delegated(own):
            return _SPLIT, own
        obstacle = systemd.obstacle()
        if obstacle is None:
            return _SCOPE, trees.folder(UNIFIED, systemd.manager_path()) or own
        # An older systemd's only mark of Delegate=yes that a user can see is the cgroup's owner.
        if alone and os.geteuid() != 0:
            return _SPLIT, own
        raise HostError(obstacle)
    # With PID 1 in it, this is a container's cgroup, and its limits go on covering the leaf.
    # A member shown as 0 is outside our PID namespace, where we cannot name it to move it.
    if alone or (1 in inside and 0 not in inside):
        return _SPLIT, own
    if _is_read_only(own):
        raise HostError(_READ_ONLY.format(own))
    raise HostError(
        f"the cgroup {own} {'holds other programs' if writable else 'belongs to another user'}, "
        "and there is no systemd to ask for one. Start Pinfold alone in a cgroup that this user "
        "owns, or set PINFOLD_CGROUP to an empty one."
    )


def _check_named(folder: str, own: str) -> str:
    if not os.path.exists(f"{folder}/cgroup.procs"):
        raise HostError(f"PINFOLD_CGROUP names {folder}, which is not a cgroup. Make it.")
    if _is_read_only(folder):
        raise HostError(_READ_ONLY.format(folder))
    if not _is_writable(folder):
        raise HostError(
            f"PINFOLD_CGROUP names {folder}, which is not this user's. "
            f"Run `sudo chown $USER {folder}{{,/cgroup.procs,/cgroup.subtree_control}}`."
        )
    if not _is_root(folder) and files.members(folder):
        raise HostError(f"PINFOLD_CGROUP names {folder}, which holds processes. Name an empty one.")
    shared = os.path.commonpath([folder, own])
    if not os.access(f"{shared}/cgroup.procs", os.W_OK):
        raise HostError(
            f"this user may not move a process from {own} to PINFOLD_CGROUP ({folder}). "
            f"Start Pinfold in {folder}/{LEAF}, or elsewhere in the same delegated tree."
        )
    return folder


def _is_writable(folder: str) -> bool:
    names = (".", "cgroup.procs", "cgroup.subtree_control")
    return all(os.access(f"{folder}/{name}", os.W_OK) for name in names)


def _is_root(folder: str) -> bool:
    """The machine's root. That of a cgroup namespace is also "/", but has no exemption."""
    return not os.path.exists(f"{folder}/cgroup.type")


def _lineage(pid: int) -> list[int]:
    """A process and its ancestors, or nothing if it has gone."""
    found: list[int] = []
    while pid and pid not in found:
        try:
            stat = files.read(f"/proc/{pid}/stat")
        except PermissionError:  # /proc is mounted with hidepid.
            return [*found, pid]
        if not stat:
            break
        found.append(pid)
        pid = int(stat.rpartition(")")[2].split()[1])
    return found


def _are_family(pids: list[int], caller_pid: int) -> bool:
    """Whether these are only us, the caller, its children, and wrappers such as `uv run`."""
    known = {os.getpid(), *_lineage(caller_pid)}
    for pid in pids:
        if pid not in known:
            lineage = _lineage(pid)
            if pid == 0 or (lineage and caller_pid not in lineage):
                return False
    return True


def _move_to_leaf(folder: str) -> None:
    os.makedirs(f"{folder}/{LEAF}", 0o755, exist_ok=True)
    for _ in range(100):  # A process may fork while the others are being moved.
        pids = files.members(folder)
        if not pids:
            return
        if 0 in pids:
            break
        for pid in pids:
            files.write_if_there(f"{folder}/{LEAF}/cgroup.procs", pid)
    raise HostError(
        f"the cgroup {folder} holds processes that cannot be moved. "
        "Set PINFOLD_CGROUP to an empty cgroup."
    )


def _not_offered(folder: str) -> dict[str, str]:
    offered = files.read(f"{folder}/cgroup.controllers").split()
    missing = {}
    for name in _LIMITING:
        if name in offered:
            continue
        if _is_root(folder):
            fix = f"Boot with cgroup_enable={name}, on a kernel that has it."
        elif "/user@" in folder:
            fix = (
                "Run `pinfold setup`. Or run `sudo systemctl edit user@.service`, add "
                "`Delegate=cpu memory pids` under `[Service]`, and log in again."
            )
        elif systemd.is_running():
            fix = "Give the unit that runs Pinfold `Delegate=yes`."
        else:
            fix = f"Write +{name} to cgroup.subtree_control in each cgroup above it."
        missing[name] = f"the `{name}` controller is not delegated to {folder}. {fix}"
    if not _is_root(folder) and not os.path.exists(f"{folder}/cgroup.freeze"):
        missing["freezer"] = "this kernel cannot freeze v2 cgroups. Use Linux 5.2 or later."
    return missing


def _enable(folder: str, names: list[str]) -> dict[str, str]:
    """Hand controllers down to the folder's children. Returns those that were refused."""
    control = f"{folder}/cgroup.subtree_control"
    enabled = files.read(control).split()
    refused = {}
    # One at a time, as a write is all or nothing and real-time processes can block `cpu` alone.
    for name in names:
        try:
            if name not in enabled:
                files.write(control, f"+{name}")
        except OSError as error:
            if error.errno == errno.EBUSY:  # A process came in. Going on would make it threaded.
                raise
            refused[name] = (
                f"the kernel refused +{name} in {control} ({error.strerror}). "
                "Set PINFOLD_CGROUP to an empty cgroup that has this controller."
            )
    return refused
