"""User namespaces: which of the host's ids a sandbox's ids are.

| Caller                          | Id 0 inside    | Ids 1 to 65535       |
|---------------------------------|----------------|----------------------|
| The machine's root              | an unused id   | the ids after it     |
| A user with subordinate ids     | that user      | the subordinate ids  |
| Any other user                  | that user      | do not exist         |
"""

from __future__ import annotations

import os
import sys

from pinfold.kernel import mounts, process
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import HostError, raise_if_exhausted
from pinfold.spec.ids import ID_COUNT

# Above the ranges that useradd and systemd hand out, and below 2**31, which some tools mistake.
_ROOT_BASE = 0x70000000
_ALL_IDS = 2**32 - 1

MISSING_BUBBLEWRAP = (
    "this needs bubblewrap 0.6 or later, and bwrap is not installed. "
    "Run `pinfold setup`, or: sudo apt install bubblewrap (or dnf, pacman or zypper)."
)

Extents = list[tuple[int, int, int]]  # As in uid_map: inside, outside, count.


def find_program(name: str) -> str | None:
    """A system program. PATH comes last, as it may lead into a folder that a sandbox wrote."""
    folders = ["/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin"]
    for folder in folders + os.environ.get("PATH", "").split(":"):
        if folder.startswith("/") and os.access(f"{folder}/{name}", os.X_OK):
            return f"{folder}/{name}"
    return None


def _own_extents(kind: str) -> Extents:
    with open(f"/proc/self/{kind}_map") as file:
        return [(int(a), int(b), int(c)) for a, b, c in map(str.split, file)]


def _ranges(kind: str) -> list[tuple[str, int, int]]:
    try:
        with open(f"/etc/sub{kind}", errors="replace") as file:
            rows = [line.strip().split(":") for line in file]
    except OSError as error:
        raise_if_exhausted(error)
        return []
    whole = [row for row in rows if len(row) == 3 and row[1].isdecimal() and row[2].isdecimal()]
    return [(name, int(first), int(count)) for name, first, count in whole]


def _subordinate(kind: str, count: int) -> int | None:
    """The start of the user's first range in /etc/subuid or /etc/subgid that is long enough."""
    import pwd

    names = {str(os.geteuid())}
    try:
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    except KeyError:
        pass
    mine = (first for name, first, n in _ranges(kind) if name in names and first and n >= count)
    return next(mine, None)


def has_range() -> bool:
    """Whether an ordinary user has subordinate ids, which newuidmap would then let them use."""
    return all(_subordinate(kind, ID_COUNT - 1) for kind in ("uid", "gid"))


def free_range() -> int | None:
    """The first of ID_COUNT ids that belong to nobody. None if a container has too few."""
    import grp
    import pwd

    own = [os.geteuid(), os.getegid()]  # A directory service may not list its accounts.
    own += [user.pw_uid for user in pwd.getpwall()] + [group.gr_gid for group in grp.getgrall()]
    taken = [(_ROOT_BASE, ID_COUNT), *((number, 1) for number in own)]
    taken += [(first, count) for kind in ("uid", "gid") for _, first, count in _ranges(kind)]
    start = 100_000
    for first, count in sorted(taken):
        if first < start + ID_COUNT:
            start = max(start, first + count)
    fits = any(a <= start and start + ID_COUNT <= a + n for a, _, n in _own_extents("uid"))
    return start if fits else None


def _extents(kind: str, own: int, real_root: bool) -> Extents:
    if real_root:
        return [(0, _subordinate(kind, ID_COUNT) or _ROOT_BASE, ID_COUNT)]
    rest = ID_COUNT - 1
    if os.geteuid() == 0:  # Root of a container's user namespace may use that namespace's ids.
        wide = any(a <= 1 and a + count >= ID_COUNT for a, _, count in _own_extents(kind))
        start = 1 if wide and own == 0 else None
    else:
        start = _subordinate(kind, rest) if find_program(f"new{kind}map") else None
    return [(0, own, 1)] + ([] if start is None else [(1, start, rest)])


def _outside(extents: Extents, inside: int) -> int:
    return next(b + inside - a for a, b, count in extents if a <= inside < a + count)


def _without(extents: Extents, inside: int) -> Extents:
    parts = []
    for a, b, count in extents:
        if a <= inside < a + count:
            before = inside - a
            parts += [(a, b, before), (inside + 1, b + before + 1, count - before - 1)]
        else:
            parts.append((a, b, count))
    return [part for part in parts if part[2]]


def _swapped(extents: Extents, other: int) -> Extents:
    if other == 0:
        return extents
    pair = [(0, _outside(extents, other), 1), (other, _outside(extents, 0), 1)]
    return pair + _without(_without(extents, 0), other)


class Ids:
    """This user's mapping, and the namespaces made from it, each of which is made once."""

    def __init__(self) -> None:
        self.real_root = os.geteuid() == 0 and _own_extents("uid") == [(0, 0, _ALL_IDS)]
        self.uids = _extents("uid", os.geteuid(), self.real_root)
        self.gids = _extents("gid", os.getegid(), self.real_root)
        if len(self.uids) != len(self.gids):
            self.uids, self.gids = self.uids[:1], self.gids[:1]
        self.count = sum(count for _, _, count in self.uids)
        self.key = "-".join(str(outside) for _, outside, _ in self.uids + self.gids)
        self._made: dict[str, int] = {}

    def for_sandbox(self, caller: tuple[int, int]) -> int:
        """The namespace of a sandbox in which an ordinary caller has the ids `caller`."""
        return self._namespace(_swapped(self.uids, caller[0]), _swapped(self.gids, caller[1]))

    def within_sandbox(self, caller: tuple[int, int]) -> int:
        """A child of `for_sandbox`'s namespace, with the same ids."""
        maps = _swapped(self.uids, caller[0]), _swapped(self.gids, caller[1])
        uids, gids = ([(inside, inside, count) for inside, _, count in each] for each in maps)
        return self._namespace(uids, gids, self.for_sandbox(caller))

    def alone(self) -> int | None:
        """A namespace with only the caller's ids, as its root. None if we cannot mount in one."""
        try:
            return self._namespace([(0, os.geteuid(), 1)], [(0, os.getegid(), 1)])
        except HostError:
            return None

    def widest_groups(self, caller: tuple[int, int]) -> str:
        """A range of gids for a sysctl, whose ends must be in order both inside and outside."""
        extents = sorted(_swapped(self.gids, caller[1]), key=lambda extent: extent[1])
        if extents[0][0] > extents[-1][0]:
            extents = [max(extents, key=lambda extent: extent[2])]
        return f"{extents[0][0]} {extents[-1][0] + extents[-1][2] - 1}"

    def for_owner(self) -> int:
        """The namespace of a job on stored trees. Root's job also keeps its reach on the host."""
        if not self.real_root:
            return self.for_sandbox((0, 0))
        uids, gids = ([*e, (ID_COUNT, 0, e[0][1])] for e in (self.uids, self.gids))
        return self._namespace(uids, gids)

    def for_mount(self, owner: tuple[int, int], user: tuple[int, int]) -> int:
        """The idmap that shows the host's `owner` as the sandbox's `user`. For root only.

        The sandbox's other ids stay themselves on disk, so that it can use them there too.
        """
        maps = []
        for extents, on_disk, inside in zip((self.uids, self.gids), owner, user, strict=True):
            base = extents[0][1]
            others = _without(_without([(base, base, ID_COUNT)], base + inside), on_disk)
            maps.append([(on_disk, base + inside, 1), *others])
        return self._namespace(maps[0], maps[1])

    def _namespace(self, uids: Extents, gids: Extents, parent: int | None = None) -> int:
        key = repr((uids, gids, parent))
        if key not in self._made:
            self._made[key] = _make_namespace(uids, gids, parent)
        return self._made[key]


def become_root(userns: int) -> None:
    """Enter a namespace as its root, with every capability in it."""
    if os.geteuid() == 0:
        try:
            os.setgroups([])
        except PermissionError:
            pass  # Only inside a namespace that forbids it, where they are not the host root's.
    sys.dont_write_bytecode = True  # It would belong to ids that are not the user's.
    mounts.setns(userns, mounts.CLONE_NEWUSER)
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def try_as_keeper() -> str:
    """Enter a user namespace, for good, and mount in it. Gives the complaint, if there is one."""
    try:
        become_root(Ids().for_owner())
        mounts.unshare_mounts()
    except (HostError, OSError) as error:
        return str(error)
    return ""


def try_alone() -> str:
    """Gives the complaint, if a sandbox cannot start without bubblewrap."""
    if Ids().alone() is None:
        return "Python may not make a user namespace and mount in it"
    return "" if mounts.has_mount_setattr() else "the kernel has no mount_setattr"


def _make_namespace(uids: Extents, gids: Extents, parent: int | None) -> int:
    ready, tell = os.pipe()
    hold, release = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.close(release)
            if parent is not None:
                become_root(parent)
                process.prctl(process.PR_SET_DUMPABLE, 1)  # Or its maps stay the host root's.
            mounts.unshare(mounts.CLONE_NEWUSER)
            if uids[-1][2] == 1:  # Ubuntu's AppArmor grants it, and then denies all use of it.
                mounts.unshare(mounts.CLONE_NEWNS)
            os.write(tell, b"+")
            os.read(hold, 1)
        except OSError as error:
            os.write(tell, f": {error.strerror}".encode())
        finally:
            os._exit(0)
    os.close(tell)
    try:
        if (said := os.read(ready, 256).decode()) != "+":
            raise HostError(f"the kernel refused a new user namespace{said}", "launch_failed")
        if parent is None:
            _write_maps(pid, uids, gids)
        elif number := process.failure_in_a_child(lambda: _write_maps(pid, uids, gids, parent)):
            raise OSError(number, os.strerror(number))
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    except OSError as error:
        raise_if_exhausted(error)
        raise HostError(f"cannot map a user namespace: {error.strerror}", "launch_failed") from None
    finally:
        for fd in (ready, hold, release):
            os.close(fd)
        os.waitpid(pid, 0)


def _write_maps(pid: int, uids: Extents, gids: Extents, parent: int | None = None) -> None:
    if parent is not None:
        become_root(parent)
    _write_map(pid, "uid", uids)
    _write_map(pid, "gid", gids)


def _write_map(pid: int, kind: str, extents: Extents) -> None:
    if os.geteuid() != 0 and len(extents) > 1:
        _run_mapper(f"new{kind}map", [str(pid), *(str(n) for row in extents for n in row)])
        return
    if kind == "gid" and extents[-1][2] == len(extents) == 1:
        with open(f"/proc/{pid}/setgroups", "w") as file:
            file.write("deny")
    with open(f"/proc/{pid}/{kind}_map", "w") as file:
        file.write("".join(f"{a} {b} {count}\n" for a, b, count in extents))


def _run_mapper(name: str, arguments: list[str]) -> None:
    said, writer = os.pipe()
    with open(said, errors="replace") as file:
        with Fd(writer):
            actions = [(os.POSIX_SPAWN_DUP2, writer, 2)]
            path = find_program(name) or name
            pid = os.posix_spawn(path, [name, *arguments], {}, file_actions=actions)
        complaint = file.read().strip()
    if os.waitpid(pid, 0)[1]:
        raise HostError(f"cannot use your subordinate ids: {complaint}", "launch_failed")
