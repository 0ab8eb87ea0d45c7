"""The keeper's child that prepares a plan's files, and may then become bubblewrap.

When a plan needs an overlay or shifted ids, it is *staged*: this process takes a mount namespace of
its own, and assembles every source under a tmpfs there. The host's mount table never changes, so
nothing can be left in it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os

from pinfold.host.ids import become_root
from pinfold.kernel import mounts as kernel
from pinfold.kernel import process
from pinfold.rootfs import container, scaffold, sysfs
from pinfold.rootfs.assembly import assemble, attach
from pinfold.rootfs.mount import Bind, Mount, ReadOnly, SharedMemory, Writable, rebase, within
from pinfold.rootfs.scaffold import open_source
from pinfold.runtimes import bubblewrap
from pinfold.spec.errors import HostError, printable
from pinfold.spec.ids import ID_COUNT
from pinfold.trees.stubs import Stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold.host.ids import Ids
    from pinfold.keeper.supervisor import Launch
    from pinfold.rootfs.plan import Plan

_STAGE = "/tmp"
_BENCH, _SPARE = "bench", "spare"  # For a tmpfs each: on the stage, or in the scratch folder.


def outer_namespace(
    ids: Ids, idmapped: bool, staged: bool, direct: bool, id_swap: tuple[int, int] = (0, 0)
) -> int | None:
    if idmapped or (staged and not ids.real_root):
        return ids.for_sandbox(id_swap)
    return ids.alone() if direct else None


class Namespaces:
    """The user namespaces of one launch. They are made in the keeper, which keeps them.

    Attributes:
        sandbox: Where the mounts are made. None leaves that to bubblewrap's own.
        outer: That one, or its parent. A capability inside reaches no program that started here.
    """

    def __init__(self, plan: Plan, ids: Ids, direct: bool) -> None:
        self.idmapped = plan["idmapped"]
        self.any_owner = plan["hosted"]  # Such as a bucket's mount, which has no owners.
        self.idmaps: dict[str, int] = {}
        self.root_on_host = (ids.uids[0][1], ids.gids[0][1]) if self.idmapped else (0, 0)
        self.stages_inside = plan["staged"] and not ids.real_root
        self.outer = outer_namespace(ids, self.idmapped, plan["staged"], direct, plan["id_swap"])
        nested = direct and plan["image"]
        self.sandbox = ids.within_sandbox(plan["id_swap"]) if nested else self.outer
        if self.idmapped:
            user = (0, 0) if plan["single_uid_map"] else plan["user"]
            for path, owner in plan["owners"].items():
                shifted = plan["container"] and 0 <= owner[0] - self.root_on_host[0] < ID_COUNT
                if not (shifted or within(path, plan["scratch"])):  # It has the sandbox's ids.
                    self.idmaps[path] = ids.for_mount(owner, user)


class Launcher:
    """It is made in the keeper. The child calls `build`, and then mounts or calls `confine`.

    It is `direct`, and needs no bubblewrap, if that is asked for and the machine lets us mount.
    """

    def __init__(self, launch: Launch, direct: bool = False) -> None:
        self._launch, self._plan = launch, launch.plan
        self._order: bubblewrap.Order = launch.order
        direct = direct and kernel.has_mount_setattr()
        self.spaces = Namespaces(launch.plan, launch.supervisor.ids, direct)
        self.direct = direct and self.spaces.sandbox is not None
        self._entered = self.spaces.stages_inside
        self._work = _STAGE if launch.plan["staged"] else launch.plan["scratch"]
        self.spare = f"{self._work}/{_SPARE}"

    def build(self, mounts: list[Mount]) -> list[Mount]:
        """Prepare this process and the sandbox's files. Gives the mounts that are left to make."""
        launch, plan = self._launch, self._plan
        os.setsid()
        os.dup2(launch.open_log(), 2)
        if not self.direct:
            os.dup2(launch.execd_fd, 0)
            self._seccomp = os.open(f"{plan['python']}/{self._order['seccomp']}", os.O_RDONLY)
            launch.cgroup.join()
            if plan["cpus"]:
                os.sched_setaffinity(0, plan["cpus"])
        for path in plan["undo"]["placeholders"]:
            _make_placeholder(path)
        trees = _stage(plan, mounts, self.spaces) if plan["staged"] else _plain_trees(plan)
        container.fill_volumes(mounts, trees["root"], plan)
        mounts, self.made = scaffold.build(mounts, trees, plan)
        if plan["container"] and plan["container"]["read_only"]:
            if not self._enter():
                raise HostError("a read-only root needs Linux 5.12 or later", "bad_mount")
            container.seal(trees["root"])
        if self.direct:
            self._enter()
        return assemble(mounts, trees, plan, f"{self._work}/{_BENCH}", self._enter)

    def _enter(self) -> bool:
        """Take a mount namespace that the sandbox's user namespace owns, if the machine lets us."""
        if not (self.direct or kernel.has_mount_setattr()):
            return False
        if not self._entered:
            if not self.spaces.idmapped:  # Or staging has gone there already.
                if (userns := self._launch.supervisor.ids.alone()) is None:
                    return False
                become_root(userns)
            # What the host mounts later would come without the flags of the mount around it.
            follows = self._plan["mounts"][0] == Writable("/", "/").row()
            kernel.unshare_mounts(kernel.MS_SLAVE if follows else kernel.MS_PRIVATE)
            self._entered = True
        return True

    def with_sysfs(self, mounts: list[Mount], has_sysfs: bool) -> list[Mount]:
        limited = any(self._plan["limits"][:2])
        return sysfs.expand(mounts, self._launch.cgroup, has_sysfs, limited)

    def confine(self, mounts: list[Mount], notices: Sequence[str] = ()) -> None:
        """Report, and become bubblewrap, which runs the order's command as PID 1."""
        launch, bwrap = self._launch, self._order["bwrap"]
        passed = [self._seccomp, launch.info_fd]
        options = bubblewrap.confining(self._plan, self._order["capabilities"], *passed)
        options += bubblewrap.mounting(mounts, _hold, self._plan["image"])
        # In a descriptor, the host's paths stay out of the process list.
        argv = ["bwrap", "--args", str(_hold("\0".join(options) + "\0")), *self._order["command"]]
        for fd in passed:
            os.set_inheritable(fd, True)
        os.umask(launch.umask)
        process.setrlimit(process.RLIMIT_NOFILE, *launch.files)
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        launch.report(self.made, notices)
        try:
            os.execve(bwrap, argv, self._order["environment"])
        except OSError as error:
            os.write(2, os.fsencode(f"cannot run {bwrap}: {error.strerror}\n"))


def _make_placeholder(path: str) -> None:
    folder = open_source(os.path.dirname(path))
    try:
        os.mkdir(os.path.basename(path), dir_fd=folder)
    except FileExistsError:
        pass
    os.close(folder)


def _hold(content: str) -> int:
    fd = process.memfd_create()
    os.write(fd, os.fsencode(content))
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


def _plain_trees(plan: Plan) -> dict[str, str]:
    return {name: f"{plan['storage']}/{name}" for name in plan["trees"]}


def _stage(plan: Plan, mounts: list[Mount], spaces: Namespaces) -> dict[str, str]:
    """Put every source under the stage and rewrite `mounts` to match. Gives each tree's path."""
    lent = container.take_lent(mounts)
    try:
        if spaces.sandbox is not None and spaces.stages_inside:
            become_root(spaces.sandbox)
        kernel.unshare_mounts()
    except OSError as error:
        raise HostError(f"cannot make a mount namespace: {error.strerror}", "no_staging") from None
    # Everything is opened first, because the stage may hide it.
    wanted = {m.source: False for m in mounts if isinstance(m, ReadOnly)}
    wanted |= {m.source: True for m in mounts if isinstance(m, Writable)}
    wanted |= {tree["review"]: True for tree in plan["trees"].values() if tree["review"]}
    tops = {path: next(top for top in plan["owners"] if within(path, top)) for path in wanted}
    copies = {top: _copy(top, spaces, wanted[top]) for top in dict.fromkeys(tops.values())}
    storage = os.open(plan["storage"], os.O_PATH)
    stacks = {name: Stack(tree["layers"], open_source) for name, tree in plan["trees"].items()}
    plain = {name: _prepare_tree(plan, name, spaces) for name in plan["trees"]}
    kernel.mount("tmpfs", _STAGE, kernel.MS_NOSUID | kernel.MS_NODEV, "mode=755")
    for name in (_BENCH, _SPARE):
        os.mkdir(f"{_STAGE}/{name}")

    places = {path: attach(tree, f"{_STAGE}/{n}") for n, (path, tree) in enumerate(copies.items())}
    for number, mount in enumerate(mounts):
        if isinstance(mount, Bind):
            top = tops[mount.source]
            mount.source = rebase(mount.source, top, places[top])
        elif isinstance(mount, SharedMemory):  # bubblewrap 0.6 cannot give a tmpfs a size.
            mount.source = f"{_STAGE}/shm{number}"
            _mount_tmpfs(mount, spaces, plan)
    container.stage_lent(mounts, lent, _STAGE)
    trees = {}
    for name, tree in plan["trees"].items():
        if (copy := plain[name]) is not None:
            trees[name] = attach(copy, f"{_STAGE}/{name}")
        else:
            if tree["review"]:
                stacks[name].lay_on(os.open(places[tree["review"]], os.O_PATH))
            trees[name] = _mount_overlay(plan, name, stacks[name], storage)
    if spaces.sandbox is not None and spaces.idmapped:
        become_root(spaces.sandbox)
    return trees


def _mount_tmpfs(mount: SharedMemory, spaces: Namespaces, plan: Plan) -> None:
    owner = (0, 0) if plan["single_uid_map"] else mount.owner
    uid, gid = (base + id for base, id in zip(spaces.root_on_host, owner, strict=True))
    options = f"mode={mount.mode:o},uid={uid},gid={gid}" + f",size={mount.size}" * bool(mount.size)
    os.mkdir(mount.source)
    kernel.mount("tmpfs", mount.source, kernel.MS_NOSUID | kernel.MS_NODEV | mount.flags, options)


def _copy(path: str, spaces: Namespaces, writable: bool) -> int:
    """A detached mount of a host path, on which its owner is the sandbox's user."""
    try:
        tree = kernel.open_tree(open_source(path))
    except OSError as error:
        raise HostError(f"cannot bind {printable(path)}: {error.strerror}", "no_staging") from None
    if path not in spaces.idmaps:
        return tree
    for recursive in (True, False):
        try:
            kernel.idmap(tree, spaces.idmaps[path], recursive)
            return tree
        except OSError as error:
            reason = error.strerror
    mode = os.fstat(tree).st_mode
    # What is open to everyone needs no shift. In a sticky folder, such as /tmp, owners do matter.
    if (mode & 0o1002 == 0o002 and spaces.any_owner) if writable else mode & 0o004:
        return tree
    raise HostError(
        f"the file system of {printable(path)} cannot shift ids ({reason}), which root needs "
        "in order to share it. Use a directory on ext4, XFS or Btrfs, or run as an ordinary user.",
        "no_staging",
    )


def _prepare_tree(plan: Plan, name: str, spaces: Namespaces) -> int | None:
    """Give a tree's folder its owner. One that needs no overlay comes back as a detached mount."""
    tree, path = plan["trees"][name], f"{plan['storage']}/{name}"
    uid, gid = tree["owner"]
    os.chown(path, spaces.root_on_host[0] + uid, spaces.root_on_host[1] + gid)
    if tree["layers"] or tree["review"]:
        os.makedirs(path + ".work", 0o700, exist_ok=True)
        return None
    return kernel.open_tree(os.open(path, os.O_PATH))


def _mount_overlay(plan: Plan, name: str, stack: Stack, storage: int) -> str:
    place = f"{_STAGE}/{name}"
    os.mkdir(place)
    os.fchdir(storage)
    os.chmod(name, os.fstat(stack.top()).st_mode & 0o7777)
    options = f"upperdir={storage}/{name},workdir={storage}/{name}.work,userxattr,index=off"
    if plan["storage"] == plan["scratch"]:
        options += ",volatile"  # fsync does nothing, and unmounting does not sync the whole disk.
    nosuid = 0 if plan["setuid"] and name == "root" else kernel.MS_NOSUID
    try:
        options += f",lowerdir={stack.lowerdir(f'{place}-layer')}"
        kernel.mount("overlay", place, nosuid | kernel.MS_NODEV, options)
    except OSError as error:
        hint = "Overlays need Linux 5.11, and PINFOLD_HOME on ext4, XFS or Btrfs"
        if plan["trees"][name]["review"] and error.errno == errno.EINVAL:
            hint += "; review also needs a workspace with nothing mounted inside it"
        message = f"cannot mount an overlay: {error.strerror}. {hint}."
        raise HostError(message, "no_staging") from None
    os.chdir("/")
    return place
