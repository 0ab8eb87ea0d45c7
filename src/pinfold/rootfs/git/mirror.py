"""Keeps a sandbox's private git directory and the host's in step.

A file that one side has changed is copied to the other, under git's own lock there. The host's
files are trusted, and the sandbox's go by `rules`. If both sides have changed the index, the packed
refs or the config, the changes are merged, and otherwise the host's file wins. A side that is ahead
is never written to, so a git that is at work there meets no lock of ours.

The git directories of submodules and worktrees that either side adds later are mirrored whole.
"""

from __future__ import annotations

import errno
import marshal
import os

from pinfold.rootfs.git import rules
from pinfold.rootfs.git.bases import Bases, replace
from pinfold.rootfs.git.directory import FOLDER, Busy, Directory, Stamp
from pinfold.rootfs.mount import rebase, within
from pinfold.spec.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold.rootfs.git.merger import Merger
    from pinfold.rootfs.git.rules import Setup

    Pair = tuple[Stamp | None, Stamp | None]  # The host's, and the sandbox's.

PRIVATE = "private"
_STATE = "state.1"  # The suffix is the format's version.
_TRIES = 20
_NONE = None, None
_MERGED = (*rules.CONFIGS, "index", "packed-refs")
VITAL = ("HEAD", "index", "packed-refs")
LOCKED = b"its directory is outside this sandbox\n"


class Mirror:
    """`folder` holds the private directory, and what is needed to go on after a crash."""

    def __init__(self, folder: str, setup: Setup | None = None) -> None:
        self._folder = folder
        self._synced: dict[str, Pair] = {}
        self._ahead: set[str] = set()  # Merged files of which the host has not taken everything.
        self._made: set[str] = set()  # The nested git directories that came from the sandbox.
        self.notices: dict[str, str] = {}  # By name. One goes with its cause; one for /NAME stays.
        self.told: set[str] = set()
        if setup is None:
            with open(f"{folder}/{_STATE}", "rb") as file:
                setup, *state = marshal.load(file)
            self._synced, self._ahead, self._made, self.notices, self.told = state
        self.setup: Setup = setup
        self._bound = set(setup["bound"])
        self._bases, self._last, self._holds_gitlinks = Bases(folder), False, True
        self._seen: tuple[dict[str, Stamp], dict[str, Stamp]] = {}, {}
        self.host = Directory(setup["host"])
        try:
            if os.fstat(self.host.fd).st_ino != setup["inode"]:
                raise OSError(errno.ESTALE, "it has been replaced")
            self.inside = Directory(f"{folder}/{PRIVATE}")
        except OSError:
            os.close(self.host.fd)
            raise

    def __enter__(self) -> Mirror:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.host.fd)
        os.close(self.inside.fd)

    def seed(self, additions: bytes) -> None:
        """Fill the private directory. Its config also gets `additions`."""
        for name in self.host.scan(self._bound):
            for _ in range(_TRIES):  # The host's git may be at work.
                try:
                    self._bring_in(name, self.host.stamp(name), self.inside.stamp(name))
                    break
                except Busy:
                    pass
        for name in rules.CONFIGS:
            self._bases.keep(f"first {name}", self._bases.get(name))
        if additions and (pair := self._synced.get("config")):
            stamp = self.inside.write("config", self._bases.get("config") + additions, pair[1])
            self._synced["config"] = pair[0], stamp
            self._ahead.add("config")
        replace(f"{self._folder}/{_STATE}", self._state())

    def _state(self) -> bytes:
        state: Any = self.setup, self._synced, self._ahead, self._made, self.notices, self.told
        return marshal.dumps(state, 2)

    def _save(self) -> None:
        try:
            replace(f"{self._folder}/{_STATE}", self._state())
        except OSError:
            pass  # From an older state, a successor takes both sides for changed, and merges them.

    def _merger(self) -> Merger:
        from pinfold.rootfs.git.merger import Merger  # Many sandboxes never need it.

        return Merger(self._folder, self.setup, self._bases)

    def news(self) -> list[str]:
        """The notices that have not been given yet."""
        return [notice for notice in self.notices.values() if notice not in self.told]

    def mark_told(self) -> None:
        if self.news():
            self.told = set(self.notices.values())
            self._save()

    def held_gitlinks(self) -> list[str]:
        """The paths on the host of the submodules that its index has not been given."""
        if "index" not in self._ahead:
            return []
        from pinfold.rootfs.git.formats import Unreadable, gitlinks

        parse = self._merger().format("index").parse
        try:
            ours, theirs = (
                gitlinks(parse(side.read("index"))) for side in (self.inside, self.host)
            )
        except Unreadable:
            return []
        return [os.path.join(self.setup["checkout"], path) for path in sorted(ours - theirs)]

    def release_gitlinks(self) -> bool:
        """Call this once those submodules are disarmed, for good. False if none was held."""
        self._holds_gitlinks = False
        held = [name for name in self._ahead if name.endswith("index") and name in self._synced]
        self._synced |= {name: (self._synced[name][0], None) for name in held}
        return bool(held)

    def repair_worktrees(self) -> None:
        """A worktree that was added in an image names its git directory by the path there."""
        for root in self._made:
            named = os.fsdecode(self.host.read(f"{root}/gitdir")).strip()
            try:
                with Directory(os.path.dirname(named)) as checkout:
                    said = os.fsdecode(checkout.read(".git")).removeprefix("gitdir: ").strip()
                    if said != (real := f"{self.host.path}/{root}") == self._on_host(said, root):
                        content = os.fsencode(f"gitdir: {real}\n")
                        checkout.write(".git", content, checkout.stamp(".git"))
            except (OSError, ValueError, Busy):
                pass  # It is a submodule, or has been removed.

    def sync(self, last: bool = False) -> list[str]:
        """One pass. Gives the names that were busy or failed, and need another.

        In the `last`, the sandbox needs nothing more from the host.
        """
        if is_rolled_back(os.path.dirname(self._folder), self.host.path):
            return []
        try:
            host, inside = self.host.scan(self._bound), self.inside.scan(self._bound, force=True)
        except OSError as error:
            self._note("", f"is mirrored only in its {', '.join(VITAL)}: {error.strerror}")
            pairs = {name: (self.host.stamp(name), self.inside.stamp(name)) for name in VITAL}
        else:
            self._seen = host, inside
            pairs = {n: (host.get(n), inside.get(n)) for n in host | inside | self._synced}
            self.notices = {n: text for n, text in self.notices.items() if n.lstrip("/") in inside}
            self._made &= {*host, *inside}
        changed = [name for name, pair in pairs.items() if pair != self._synced.get(name, _NONE)]
        if last:
            changed = [n for n in changed if pairs[n][1] != self._synced.get(n, _NONE)[1]]
        self._last, busy = last, []
        for name in sorted(changed, key=lambda name: self._turn(name, pairs[name])):
            try:
                self._settle(name, *pairs[name])
            except Busy:
                busy.append(name)
            except Exception as error:  # Whatever one file does, the others are mirrored.
                if getattr(error, "errno", 0) in (errno.ENOTEMPTY, errno.EBUSY):
                    self._synced[name] = pairs[name]  # The other side has something of its own.
                else:
                    reason = printable(getattr(error, "strerror", None) or str(error), 200)
                    self._note(name, f"cannot be kept in step with the sandbox's: {reason}")
                    busy.append(name)
        self._synced = {name: pair for name, pair in self._synced.items() if any(pair)}
        if changed:
            self._save()
        return busy

    def _turn(self, name: str, pair: Pair) -> tuple[int, str | int]:
        """Objects come before what refers to them, and removals last, from the deepest up."""
        was = self._synced.get(name, _NONE)
        if any(before and not now for before, now in zip(was, pair, strict=True)):
            return 3, -len(name)
        if pair[0] == FOLDER or pair[1] == FOLDER or "objects/" in name or "sharedindex." in name:
            return 0, name
        return 2 if name.endswith("index") else 1, name

    def _note(self, name: str, what: str) -> None:
        self.notices[name] = f"{printable(os.path.normpath(f'{self.host.path}/{name}'))} {what}"

    def _locate(self, name: str) -> tuple[str, str] | None:
        """The git directory that holds a name, and the rest. None if that is not yet clear."""
        parts = name.split("/")
        root = 0
        while len(parts) > root + 1 and parts[root] in ("modules", "worktrees"):
            deepest = root + 2 if parts[root] == "worktrees" else len(parts)
            for root in range(root + 2, deepest + 1):  # noqa: B020 - A name may have slashes.
                head = "/".join([*parts[:root], "HEAD"])
                if any(head in side for side in (*self._seen, self._synced)):
                    break
            else:
                return None
        return "/".join(parts[:root]), "/".join(parts[root:])

    def _settle(self, name: str, host: Stamp | None, inside: Stamp | None) -> None:
        was = self._synced.get(name, _NONE)
        if host is None and inside is None:
            self._synced.pop(name, None)
            return self._ahead.discard(name)
        if inside == was[1] and name not in self._ahead:
            return self._bring_in(name, host, inside)
        if (place := self._locate(name)) is None:
            return None
        root, rest = place
        if root.split("/")[-2:-1] == ["worktrees"] and not self._shares(root, rest, inside):
            if host and not inside:
                self._synced[name] = host, None
            return self._bring_in(name, host, inside) if host and host != was[0] else None
        self.notices.pop(name, None)
        if inside is None:
            return self._take_removal(name, rest, host, was[0], nested=bool(root))
        if self._is_obeyed(name, root, rest, inside):
            if inside != FOLDER and not name.endswith(".sample") and inside != was[1]:
                self._note(name, "was not changed on the host, where git would obey it")
            self._synced[name] = host, inside
        elif rest in _MERGED and (self.setup["has_git"] or rest in rules.CONFIGS):
            self._merge(name, host, inside)
        elif host != was[0] and host and rest.startswith("logs/") and inside != FOLDER:
            self._join_logs(name, host, inside)
        elif host != was[0] and host:
            if rest == "HEAD" and self.host.read(name) != (lost := self.inside.read(name)):
                was_at = printable(os.fsdecode(lost).strip(), 200)
                self._note(f"/{name}", f"was moved on both sides. The sandbox's was {was_at}")
            self._bring_in(name, host, inside)
        else:
            self._take_out(name, root, rest, host, inside)
        return None

    def _bring_in(self, name: str, host: Stamp | None, inside: Stamp | None) -> None:
        if host is None:
            if self.host.stamp(name):  # A listing can miss a name that is being replaced.
                raise Busy
            if inside:
                self.inside.remove(name, inside)
                if name.endswith("/gitdir") and self._is_our_lock(lock := name[:-6] + "locked"):
                    self.inside.remove(lock, self.inside.stamp(lock) or ())
            inside = None
        elif host[0] == "file" and os.path.basename(name) in _MERGED:
            content = self.host.read(name, host)
            inside = self.inside.write(name, content, inside, _mtime(host))
            self._bases.keep(name, content)
        elif host[0] != "other":
            if name.count("/") == 2 and name.startswith("worktrees/") and name.endswith("/gitdir"):
                self._lock_if_out_of_sight(name)
            inside = self.inside.copy(name, self.host, host, inside, 0o777)
        self._synced[name] = host, inside

    def _is_our_lock(self, name: str) -> bool:
        return self.inside.read(name) == LOCKED

    def _lock_if_out_of_sight(self, name: str) -> None:
        """git inside would take such a worktree for stale, and its objects for garbage."""
        pointer = os.fsdecode(self.host.read(name)).strip()
        lock = name.removesuffix("gitdir") + "locked"
        if self._on_host(pointer, name) != os.path.normpath(pointer) and lock not in self._bound:
            self._bound.add(lock)
            self.setup["bound"].append(lock)
            self._synced.pop(lock, None)
            self.inside.write(lock, LOCKED, self.inside.stamp(lock))

    def _on_host(self, pointer: str, name: str) -> str | None:
        """The host's name for a path inside that the file `name` holds, if it is shared."""
        if not pointer.startswith("/"):
            path = os.path.normpath(os.path.join(self.host.path, os.path.dirname(name), pointer))
            return path if any(within(path, top) for top in self.setup["writable"]) else None
        path = os.path.normpath(pointer)
        places = [rebase(path, *view) for view in self.setup["views"] if within(path, view[0])]
        return places[-1] if places else None

    def _shares(self, root: str, rest: str, inside: Stamp | None) -> bool:
        """Whether the sandbox has a say in this file of a worktree that came after the start."""
        name = f"{root}/gitdir"
        if named := os.fsdecode(self.host.read(name)).strip():
            pointer = os.path.normpath(os.path.join(self.host.path, root, named))
            if not any(within(pointer, top) for top in self.setup["writable"]):
                return False
            if not os.path.lexists(pointer):
                self._made.add(root)
            # These go only with the worktree itself.
            needed = rest in ("", "HEAD", "index", "gitdir", "commondir", "logs", "logs/HEAD")
            return bool(inside or not needed or not os.path.lexists(pointer))
        if root in self._made:
            return True
        if self.host.stamp(root) or not (named := os.fsdecode(self.inside.read(name)).strip()):
            return False
        if self._on_host(named, name):
            self._made.add(root)
            return True
        head = self.inside.read(f"{root}/HEAD").strip().removeprefix(b"ref: refs/heads/")
        self.notices[name] = (
            f"the worktree {printable(os.path.dirname(named))} is outside the shared directories, "
            "so what is not committed in it goes with the sandbox. Its commits stay, at "
            f"{printable(os.fsdecode(head), 200)}. To keep a worktree, add it inside the workspace."
        )
        return False

    def _is_obeyed(self, name: str, root: str, rest: str, inside: Stamp) -> bool:
        if inside[0] not in ("file", "folder") or rules.is_misspelled(rest):
            return True
        if rules.is_under(rules.fold(name), tuple(map(rules.fold, self.setup["sealed"]))):
            return True
        if inside == FOLDER:
            return rest in (*_MERGED, "HEAD") or rules.is_under(rules.fold(rest), rules.OBEYED)
        if rest == "commondir" and root.split("/")[-2:-1] == ["worktrees"]:
            return self.inside.read(name, inside) != b"../..\n"
        if rest == "gitdir":
            return not root or not self._on_host(os.fsdecode(self.inside.read(name)).strip(), name)
        return rules.is_under(rules.fold(rest), rules.OBEYED)

    def _take_removal(
        self, name: str, rest: str, host: Stamp | None, before: Stamp | None, nested: bool
    ) -> None:
        assert host
        if self.inside.stamp(name):
            raise Busy
        if host != before:
            return self._bring_in(name, host, None)
        sealed = rules.is_under(name, tuple(self.setup["sealed"]))
        needed = rest in (*_MERGED, "HEAD", "gitdir") or rules.is_under(rest, rules.OBEYED)
        if sealed or (needed and not nested) or host[0] == "link" or "sharedindex." in rest:
            self._synced[name] = host, None
        else:
            self.host.remove(name, host)
            self._synced.pop(name)
        return None

    def _take_out(self, name: str, root: str, rest: str, host: Stamp | None, inside: Stamp) -> None:
        if root and not rest and host is None:
            self._made.add(root)
        if host and (host[0] == "link" or rest.startswith("sharedindex.")):
            pass  # The index was judged with the shared one that the host has.
        elif inside == FOLDER or not (rest == "gitdir" or rules.is_vetted(rest)):
            host = self.host.copy(name, self.inside, inside, host, rules.modes(name))
        elif rest == "commondir":
            host = self.host.write(name, b"../..\n", host)
        elif rest == "gitdir":
            pointer = self._on_host(os.fsdecode(self.inside.read(name, inside)).strip(), name)
            host = self.host.write(name, os.fsencode(f"{pointer}\n"), host) if pointer else host
        else:
            content = self.inside.read(name, inside)
            vetted = rules.vet(rest, content, self.host.read(name))
            if vetted is not None:
                host = self.host.write(name, vetted, host)
            if vetted is None:
                self._note(name, "was not changed on the host, where git would obey it")
            elif vetted != content:
                self._note(name, "has its exec lines commented out on the host")
        self._synced[name] = host, inside

    def _join_logs(self, name: str, host: Stamp, inside: Stamp) -> None:
        lines = self.host.read(name, host).splitlines(keepends=True)
        lines += self.inside.read(name, inside).splitlines(keepends=True)
        joined = b"".join(dict.fromkeys(lines))
        host = self.host.write(name, joined, host)
        self._synced[name] = host, self.inside.write(name, joined, inside)

    def _merge(self, name: str, host: Stamp | None, inside: Stamp) -> None:
        from pinfold.rootfs.git.formats import Unreadable
        from pinfold.rootfs.git.settings import withheld

        root, leaf = os.path.split(name)
        if root and host is None and leaf in rules.CONFIGS:
            self._made.add(root)
        try:
            if host and host[0] != "file":
                raise Unreadable
            contents = self.host.read(name, host), self.inside.read(name, inside)
            merged = self._merger().merge(name, *contents, root in self._made, self._holds_gitlinks)
        except Unreadable:
            self._note(name, "was not changed on the host, whose git cannot read the sandbox's")
            self._synced[name] = host, inside
            self._ahead.add(name)
            return
        # With the older time, git trusts no entry that either side would have checked again.
        stamps = (inside,) if merged.host == contents[1] else (host, inside)
        when = min(_mtime(stamp) for stamp in stamps if stamp) if leaf == "index" else 0
        # The sandbox's comes first. Were it busy after the host's had been written, its own changes
        # would be taken for the host's next time, and would win over its newer ones.
        if merged.inside != contents[1] and not self._last:
            inside = self.inside.write(name, merged.inside, inside, when)
            self._bases.keep(name, contents[0])
        if lost := sorted(merged.lost.items())[:10]:
            each = (
                k if leaf in rules.CONFIGS else f"{k} ({v[0] if v else 'removed'})" for k, v in lost
            )
            said = ", ".join(printable(entry, 200) for entry in each)
            self._note(f"/{name}", f"was changed on both sides. The host's won over: {said}")
        if merged.host != contents[0]:
            host = self.host.write(name, merged.host, host, when)
        self._bases.keep(name, merged.host)
        self._synced[name] = host, inside
        (self._ahead.add if merged.held else self._ahead.discard)(name)
        if leaf in rules.CONFIGS and (keys := sorted(merged.held - set(self.setup["own"]))):
            self._note(name, withheld(keys))


def is_rolled_back(folder: str, path: str) -> bool:
    try:
        return within(path, os.readlink(f"{folder}/{rules.ROLLED_BACK}"))
    except FileNotFoundError:
        return False


def _mtime(stamp: Stamp) -> int:
    return int(str(stamp[2]))
