"""What is done for git once a sandbox has ended, by its keeper or by the one that sweeps up."""

from __future__ import annotations

import fcntl
import os
import time

from pinfold.host.ids import find_program
from pinfold.kernel.atfork import FileLock
from pinfold.rootfs.git import config, discovery, formats, watcher
from pinfold.rootfs.git.directory import Busy, Directory
from pinfold.rootfs.git.disarm import Disarmer
from pinfold.rootfs.git.mirror import VITAL, Mirror, is_rolled_back
from pinfold.rootfs.git.search import looks_like_git_folder, submodule_paths
from pinfold.rootfs.mount import rebase, within
from pinfold.rootfs.undo import records
from pinfold.spec.errors import printable
from pinfold.trees.remove import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LOCK_PATIENCE = 2.0
_MAX_NEW_REPOSITORIES = 2000
_KEPT_SUFFIX = ".from-sandbox"


def finish(undo: dict[str, Any], found: list[str], since: int) -> list[str]:
    """`found` are the git directories and `.git` files that a search of the host's folders gave."""
    os.makedirs(undo["folder"], 0o700, exist_ok=True)
    # After a keeper is killed, its caller and the next keeper may both get here.
    with FileLock(undo["folder"], fcntl.LOCK_EX):
        return watcher.few(_finish(undo, found, since))


def _finish(undo: dict[str, Any], found: list[str], since: int) -> list[str]:
    folder = undo["folder"]
    notices = watcher.ask(folder, watcher.END) if undo["mirrors"] else []
    watched = notices is not None
    sweep = _Sweep(undo, f"{folder}/bench")
    mirrors, held = [], []
    for path, git_dir in undo["mirrors"]:
        try:
            mirrors.append(Mirror(path))
        except OSError as error:
            if not watched:
                sweep.notices.append(
                    f"the sandbox's last changes to the index and HEAD of {printable(git_dir)} "
                    f"are lost: {error.strerror}"
                )
    for mirror in mirrors:
        with sweep.attempt(mirror.host.path):
            if discovery.reopen(mirror.host):
                sweep.notices.append(discovery.notice(mirror.host, 1))
            if not watched:
                mirror.sync()
            held += mirror.held_gitlinks()
            mirror.repair_worktrees()
            sweep.disarmer.links(mirror.host, mirror.host.path, since)
    for private, path in undo["parked"]:
        if os.path.isdir(private):
            sweep.unpark(private, path, is_rolled_back(folder, path))
    sweep.add(*(f"{path}/.git" for path in held))
    sweep.add(*(path for path in found if _changed(path, since)))
    sweep.run()
    held = [path for path in held if not is_rolled_back(folder, path)]
    exposed = bool(held) and _is_open_to_others(held, folder)
    sweep.notices += [
        f"the submodule {printable(path)} is not staged on the host, since another sandbox can "
        "still write there. Once that has ended, stage it with `git add`."
        for path in (held if exposed else ())
    ]
    for mirror in mirrors:
        with mirror, sweep.attempt(mirror.host.path):
            released = not exposed and mirror.release_gitlinks()
            sweep.notices += _last_pass(mirror, _state_of(folder))
            _drop_commit_graph(mirror)
            if released:  # A new submodule's own submodules have only now been staged.
                sweep.run()
    for git_dir, (checkout, _, _) in undo["known"].items():
        with sweep.attempt(git_dir):
            sweep.check_settings(git_dir, checkout)
    return (notices or []) + sweep.notices


def _state_of(folder: str) -> str:
    """The state directory, given its `run/KEEPER/SANDBOX/git`."""
    return folder.rsplit("/", 4)[0]


def _is_open_to_others(paths: list[str], folder: str) -> bool:
    others = records(f"{_state_of(folder)}/run", except_for=os.path.dirname(folder))
    tops = [top for undo in others if undo.get("git") for top in undo["git"]["writable"]]
    return any(within(path, top) or within(top, path) for path in paths for top in tops)


def _drop_commit_graph(mirror: Mirror) -> None:
    """`git gc` inside may have pruned commits that the host's names. git makes a new one."""
    if os.path.lexists(f"{os.path.dirname(mirror.inside.path)}/info/packs"):
        for name in ("commit-graph", "commit-graphs/commit-graph-chain"):
            if stamp := mirror.host.stamp(f"objects/info/{name}"):
                mirror.host.remove(f"objects/info/{name}", stamp)


def _changed(path: str, since: int) -> bool:
    """The search at the start may have stopped short of one that is the user's."""
    for name in ("", "/config", "/hooks"):
        try:
            if os.lstat(path + name).st_ctime_ns >= since:
                return True
        except OSError:
            pass
    return False


def _last_pass(mirror: Mirror, state: str) -> list[str]:
    deadline = time.monotonic() + _LOCK_PATIENCE
    while (busy := mirror.sync(last=True)) and time.monotonic() < deadline:
        time.sleep(0.05)
    notices = []
    for name in busy:
        said = f"{printable(mirror.host.path)}/{printable(name)} stayed locked or cannot be written"
        if os.path.basename(name) in VITAL and (mirror.inside.stamp(name) or (0,))[0] == "file":
            said += f", so the sandbox's was saved as {printable(_save(mirror, name, state))}"
        notices.append(said)
    return notices + mirror.news()


def _save(mirror: Mirror, name: str, state: str) -> str:
    """`packed-refs` may be all that is left of the branches."""
    kept = f"{name}{_KEPT_SUFFIX}-{os.urandom(3).hex()}"
    try:
        mirror.host.write(kept, mirror.inside.read(name), None)
    except (OSError, Busy):  # On a full disk, a file can still be renamed.
        os.rename(f"{mirror.inside.path}/{name}", path := f"{state}/{os.path.basename(kept)}")
        return path
    return f"{mirror.host.path}/{kept}"


class _Attempt:
    """Turns a failure into a notice. Importing contextlib would slow every close."""

    def __init__(self, disarmer: Disarmer, path: str) -> None:
        self._disarmer, self._path = disarmer, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if isinstance(error, Exception):
            self._disarmer.failed(self._path, error)
        return isinstance(error, Exception)


class _Sweep:
    """Follows every way from the host's checkouts to a git directory that was not guarded."""

    def __init__(self, undo: dict[str, Any], bench: str) -> None:
        self._undo, self._bench = undo, bench
        self._known = {inode: git_dir for git_dir, (_, _, inode) in undo["known"].items()}
        self._queue: dict[str, None] = {}
        self._done: set[str] = set()
        self._disarmed: set[str] = set()
        self.disarmer = Disarmer(undo["writable"], bench)
        self.notices = self.disarmer.notices

    def add(self, *paths: str) -> None:
        self._queue |= dict.fromkeys(path for path in paths if path not in self._done)

    def attempt(self, path: str) -> _Attempt:
        return _Attempt(self.disarmer, path)

    def run(self) -> None:
        for git_dir, (checkout, common, _) in self._undo["known"].items():
            with self.attempt(git_dir):
                paths = submodule_paths(self._bench, git_dir, common) if checkout else ()
                self.add(*(f"{checkout}/{path}/.git" for path in paths))
                self._follow(git_dir)
        while self._queue and len(self._done) < _MAX_NEW_REPOSITORIES:
            self._done.add(path := self._queue.popitem()[0])
            with self.attempt(path):
                checkout = os.path.dirname(path) if path.endswith("/.git") else None
                self._visit(config.git_dir_at(path), checkout)
        if self._queue:
            self.notices.append("too many new repositories to check; do not run git in them")
        self._done.clear()

    def check_settings(self, git_dir: str, checkout: str | None) -> None:
        """The host may have told git, since the start, to obey something that was not guarded."""
        for _, file, key, value in config.of_repository(git_dir):
            if key == "core.hookspath" or (key.startswith("include") and key.endswith(".path")):
                start = (checkout or git_dir) if key == "core.hookspath" else os.path.dirname(file)
                path = os.path.realpath(os.path.join(start, os.path.expanduser(value)))
                exposed = self._could_write(path) and path not in self._undo["writable"]
                if exposed and os.path.exists(path):
                    self.notices.append(
                        f"{printable(key)} has led to {printable(path)} only since the sandbox "
                        "started, so the sandbox could write there. Check it before running git."
                    )

    def _visit(self, git_dir: str, checkout: str | None) -> None:
        self._disarm(git_dir)
        if (common := config.common_dir(git_dir)) != git_dir:
            self._disarm(common)
        if checkout and (known := self._known.get(_inode(common))):
            self._hooks(checkout, known)
        if os.path.isdir(git_dir) and _inode(git_dir) not in self._known:
            self._follow(git_dir)
            self._follow_index(git_dir, common, checkout)

    def _follow_index(self, git_dir: str, common: str, checkout: str | None) -> None:
        if not self._could_write(git_dir) or not find_program("git"):
            return None
        entries = config.of_repository(git_dir)
        named = [os.path.join(git_dir, v) for _, _, key, v in entries if key == "core.worktree"]
        index = formats.Index(self._bench, git_dir, common)
        try:
            paths = formats.gitlinks(index.parse(config.content(f"{git_dir}/index", 1 << 30)))
        except formats.Unreadable:  # It may hide a submodule from us, and not from git.
            with Directory(git_dir) as folder:
                return self.disarmer.set_aside(folder, "index", git_dir)
        tops = filter(None, [checkout, *map(os.path.realpath, named)])
        return self.add(*(f"{top}/{path}/.git" for top in tops for path in paths))

    def _could_write(self, path: str) -> bool:
        undo = self._undo
        frozen = any(within(path, top) for top in undo["frozen"])
        return not frozen and any(within(path, top) for top in undo["writable"])

    def _disarm(self, git_dir: str) -> None:
        if not os.path.isdir(git_dir) or not self._could_write(git_dir):
            return
        above = git_dir
        while _inode(above) not in self._known and above != "/":
            above = os.path.dirname(above)
        # The host got these through a mirror.
        top = rebase(git_dir, above, "").partition("/")[0]
        if above != "/" and top in ("", "modules", "worktrees"):
            return
        if git_dir not in self._disarmed:
            self._disarmed.add(git_dir)
            self.disarmer.git_folder(git_dir, git_dir)

    def _follow(self, git_dir: str) -> None:
        """Add the git directories that this one holds or names."""
        for admin in config.folders(f"{git_dir}/worktrees"):
            self.add(admin, os.path.join(admin, config.first_line(f"{admin}/gitdir")))
        modules = [f"{git_dir}/modules"]
        for path in modules:
            if looks_like_git_folder(path):
                self.add(path)
            elif len(modules) < _MAX_NEW_REPOSITORIES:
                modules += config.folders(path)
        for line in config.text(f"{git_dir}/objects/info/alternates").splitlines()[:20]:
            lender = os.path.dirname(os.path.realpath(os.path.join(git_dir, "objects", line)))
            if looks_like_git_folder(lender):
                self.add(lender)

    def _hooks(self, checkout: str, known: str) -> None:
        """A relative `core.hooksPath` means another directory in each worktree."""
        first = self._undo["known"][known][0]
        for relative in self._undo["hooks"].get(known, ()) if first else ():
            hooks = os.path.realpath(os.path.join(checkout, relative))
            original = os.path.realpath(os.path.join(first, relative))
            if not self._could_write(hooks) or hooks in self._undo["writable"]:
                continue
            try:
                with Directory(hooks) as folder:
                    for name, stamp in folder.scan().items():
                        ours = config.content(f"{hooks}/{name}", 1 << 24)
                        same = ours == config.content(f"{original}/{name}", 1 << 24)
                        if stamp[0] != "folder" and not same and ".blocked-by-" not in name:
                            self.disarmer.set_aside(folder, name, hooks)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                self.notices.append(f"cannot check {printable(hooks)}: {error.strerror}")

    def unpark(self, private: str, path: str, rolled_back: bool) -> None:
        """Give the host a submodule that was checked out inside."""
        try:
            with Directory(private) as folder:
                folder.allow_owner()
            if not os.listdir(private):
                return
            if rolled_back:
                git_dir = config.git_dir_at(f"{path}/.git", f"{private}/.git")
                if os.path.isfile(f"{private}/.git") and not os.path.isdir(git_dir):
                    return  # The snapshot is from before it was checked out.
                self.notices.append(
                    f"the files of the submodule {printable(path)} are not rolled back"
                )
            from pinfold.trees.apply import apply
            from pinfold.trees.changes import changes

            target = path
            with Directory(os.path.dirname(path)) as above:
                if os.path.lexists(path) and (os.path.islink(path) or os.listdir(path)):
                    target += f"{_KEPT_SUFFIX}-{os.urandom(3).hex()}"
                    self.notices.append(
                        f"{printable(path)} was also filled on the host, so the sandbox's files "
                        f"are in {printable(target)}"
                    )
                above.make_folder(os.path.basename(target))
            self.disarmer.tree(private, target, [])
            listed = changes([], [private])
            for name, _ in listed:  # What a pointer leads to is disarmed before it leads there.
                if os.path.basename(name) == ".git" and os.path.isfile(f"{private}/{name}"):
                    self._visit(config.git_dir_at(f"{target}/{name}", f"{private}/{name}"), None)
            apply([private], target, listed)
            remove_tree(private)
            self.add(f"{target}/.git")
        except Exception as error:
            reason = printable(str(error))
            self.notices.append(f"cannot bring back the submodule {printable(path)}: {reason}")


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0
