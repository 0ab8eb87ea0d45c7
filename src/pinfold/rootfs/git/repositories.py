"""Git repositories in writable folders: what they need from outside, and what must not change.

git on the host runs whatever a repository's hooks and config name, so no sandbox may change those.
A checkout's pointers (`.git` files, `commondir`, alternates) may be a sandbox's forgery, so one is
followed out of the folder only when its other end confirms it.

Every path here is a real path on the host.
"""

from __future__ import annotations

import os

from pinfold.rootfs.git import config
from pinfold.rootfs.git.search import search, submodule_paths
from pinfold.rootfs.mount import Symlink, follow_links, within
from pinfold.spec.errors import InvalidError, printable, raise_if_exhausted

MAX_REPOSITORIES = 400
_MAX_ALTERNATES = 20
_MAX_TIPS = 200


class Repositories:
    def __init__(self, writable: list[str], settings: list[config.Entry], bench: str) -> None:
        self.git_dirs: dict[str, tuple[str | None, str]] = {}  # With checkout and common directory.
        self.gitlinks: dict[str, list[str]] = {}  # The submodules of each that are guarded.
        self.hooks: dict[str, list[str]] = {}  # The relative `core.hooksPath`s of each.
        self.vacant: list[str] = []  # The empty directories of submodules.
        self.missing: list[str] = []  # Those of them that have yet to be made.
        self.anchored: list[str] = []  # As `pinned`, but files can be moved in and out.
        self.outside: list[str] = []  # Git folders of these checkouts that lie elsewhere.
        self.borrowed: list[str] = []  # Object folders of other repositories.
        self.pinned: list[str] = []  # Writable, but not to be renamed or replaced.
        self.frozen: list[str] = []
        self.placeholders: list[str] = []  # Missing folders to make, so that they can be frozen.
        self.absent: list[str] = []  # Names that must stay unused.
        self.links: list[Symlink] = []  # Symbolic links that must stay as they are.
        self.rooted: dict[str, str] = {}  # The config that names its checkout, for each such.
        self.notices: list[str] = []
        self._writable, self._bench = list(writable), bench
        self._hook_paths = [v for scope, _, k, v in settings if k == "core.hookspath"]
        self._seen: set[str] = set()
        for folder in writable:
            self._search(folder)
        followed: set[str] = set()
        while new := [git_dir for git_dir in self.git_dirs if git_dir not in followed]:
            followed.update(new)
            for git_dir in new:
                self._gitlinks(git_dir)
        for file in dict.fromkeys(file for _, file, _, _ in settings):
            self._freeze(file)
        if self._hook_paths and writable and (outer := config.checkout_around(writable[0])):
            self._hooks_of(outer, self._hook_paths)  # The workspace may be one part of a checkout.
        # A pin is a writable mount, which would open up a frozen folder above it.
        for pins in (self.pinned, self.anchored):
            pins[:] = [p for p in pins if not any(within(p, top) for top in self.frozen)]

    def _is_writable(self, path: str) -> bool:
        return any(within(path, folder) for folder in self._writable)

    def _search(self, top: str) -> None:
        for folder, is_checkout in search(top, _is_or_was_git_folder, self._closed):
            if is_checkout:
                self._checkout(folder)
            else:
                self._git_folder(folder, None)

    def _closed(self, path: str) -> bool:
        """Freeze a folder that we cannot look into, but that a sandbox could open with chmod."""
        while path != "/" and not os.access(os.path.dirname(path), os.X_OK):
            path = os.path.dirname(path)
        if not os.path.isdir(path):
            return False
        info = os.stat(path)
        # Root can look into anything, but the sandbox's user, who is the owner, cannot.
        shut = info.st_mode & 0o500 != 0o500
        if shut and os.geteuid() in (0, info.st_uid):
            self._freeze(path)
        return shut or not os.access(path, os.R_OK | os.X_OK)

    def _checkout(self, folder: str) -> None:
        pointer = f"{folder}/.git"
        if os.path.isfile(pointer):
            self._freeze(pointer, pin=False)
            git_dir = config.git_dir_at(pointer)
        else:
            git_dir, links = follow_links(pointer)
            self.links += [link for link in links if self._is_writable(link.dest)]
        common = config.common_dir(git_dir)
        if self._closed(git_dir):
            return
        if git_dir != common and self._is_writable(git_dir) and _is_or_was_git_folder(git_dir):
            self._git_folder(git_dir, folder)
        if not _is_or_was_git_folder(common):
            return
        if not (self._is_writable(git_dir) and self._is_writable(common)):
            if not _is_git_folder(common) or not _confirms(git_dir, common, folder):
                self.notices.append(
                    f"{printable(pointer)} leads to {printable(common)}, which does not lead back, "
                    "so git cannot reach it. If it is this checkout's, give it with --rw."
                )
                return
            self.outside.append(common)
            self._writable.append(common)
        self._git_folder(common, folder, main=git_dir == common)

    def _gitlinks(self, git_dir: str) -> None:
        """`git status` runs git in each submodule, wherever it lies and whatever is there."""
        checkout, common = self.git_dirs[git_dir]
        names = submodule_paths(self._bench, git_dir, common) if checkout else ()
        for name in sorted(names):
            if not self._is_writable(path := f"{checkout}/{name}"):
                continue
            if not os.path.lexists(path) and not os.path.lexists(f"{checkout}/.git"):
                continue  # Nothing is checked out here.
            while not os.path.isdir(os.path.dirname(path)):
                path = os.path.dirname(path)
            if not self._guard_submodule(path):
                self.notices.append(
                    f"the submodule {printable(path)} is behind a link or has a broken .git, so "
                    "it cannot be guarded. Do not run git on the host until the sandbox has ended."
                )
                continue
            self.gitlinks.setdefault(git_dir, []).append(name)
            while path != checkout and self._is_writable(path):
                if path not in (*self.anchored, *self.vacant, *self.frozen, *self._writable):
                    self.anchored.append(path)
                path = os.path.dirname(path)

    def _guard_submodule(self, path: str) -> bool:
        """`path` is a gitlink's, or the first part of it that is missing or is no directory."""
        if os.path.realpath(path) != path:
            return False
        if os.path.lexists(f"{path}/.git"):
            self._checkout(path)
            git_dir = config.git_dir_at(f"{path}/.git")
            mirrored = any(within(git_dir, f"{top}/modules") for top in self.git_dirs)
            return git_dir in self.git_dirs or mirrored or not self._is_writable(git_dir)
        if self._closed(path) or path in (*self.vacant, *self.frozen):
            return True
        if os.path.isdir(path) and not os.listdir(path):
            self.vacant.append(path)
        elif not os.path.lexists(path):
            self.vacant.append(path)
            self.missing.append(path)
        else:
            self._freeze(path)
            self.notices.append(
                f"{printable(path)} is read-only, since git's index has a submodule there, and it "
                "holds something else"
            )
        self._count()
        return True

    def _count(self) -> None:
        if len(self._seen) + len(self.vacant) > MAX_REPOSITORIES:
            raise InvalidError(
                f"the writable directories hold over {MAX_REPOSITORIES} repositories"
            )

    def _git_folder(self, git_dir: str, checkout: str | None, main: bool = True) -> None:
        settings = config.of_repository(git_dir)
        if checkout is None and (checkout := _named_checkout(git_dir, settings)):
            if self._is_writable(checkout) and os.path.isfile(f"{checkout}/.git"):
                self._freeze(f"{checkout}/.git", pin=False)
        elif checkout and checkout == _named_checkout(git_dir, settings):
            self.rooted[checkout] = f"{git_dir}/config"
        own = [value for _, _, key, value in settings if key == "core.hookspath"]
        self._hooks_of(checkout or git_dir, self._hook_paths + own)
        if not self.git_dirs.get(git_dir, (None,))[0]:
            self.git_dirs[git_dir] = checkout if main else None, git_dir
        if git_dir in self._seen:
            return
        self._seen.add(git_dir)
        self._count()
        relative = [path for path in self._hook_paths + own if path[:1] not in ("", "/", "~")]
        self.hooks[git_dir] = [path.rstrip("/").removesuffix("/_") for path in relative]
        self._pin(git_dir)
        if not os.path.lexists(f"{git_dir}/hooks") and os.access(git_dir, os.W_OK):
            self.placeholders.append(f"{git_dir}/hooks")
        else:
            self._freeze_hooks(f"{git_dir}/hooks")
        for name in ("config", "config.worktree", "commondir", "objects/info/alternates"):
            self._freeze(f"{git_dir}/{name}", pin=False)
        for _, file, key, value in settings:
            if key.startswith("include") and key.endswith(".path"):
                self._freeze(os.path.join(os.path.dirname(file), os.path.expanduser(value)))
        self._borrow(git_dir)
        self._linked_worktrees(git_dir)
        self._submodules(f"{git_dir}/modules")

    def _hooks_of(self, checkout: str, hook_paths: list[str]) -> None:
        for value in filter(None, hook_paths):
            hooks = os.path.join(checkout, os.path.expanduser(value))
            # Husky's hooks only hand over to scripts in the folder above.
            self._freeze_hooks(hooks.rstrip("/").removesuffix("/_"))

    def _linked_worktrees(self, git_dir: str) -> None:
        self._closed(f"{git_dir}/worktrees")
        for admin in config.folders(f"{git_dir}/worktrees"):
            pointer = os.path.realpath(os.path.join(admin, config.first_line(f"{admin}/gitdir")))
            if self._is_writable(pointer) and not within(pointer, f"{git_dir}/worktrees"):
                self.git_dirs[admin] = os.path.dirname(pointer), git_dir
                self._hooks_of(os.path.dirname(pointer), self.hooks[git_dir])
                self._freeze(pointer, pin=False)
                for name in ("commondir", "gitdir", "config.worktree"):
                    self._freeze(f"{admin}/{name}")
                self._submodules(f"{admin}/modules")
            else:  # It is out of sight inside, where git would take it for stale and prune it.
                self._freeze(admin)

    def _submodules(self, modules: str) -> None:
        queue = [modules]
        for folder in queue:  # A submodule's name may have slashes.
            if os.path.islink(folder) or self._closed(folder):
                continue
            if _is_or_was_git_folder(folder):
                self._pin_parents(folder)
                self._git_folder(folder, None)
            elif len(queue) < 10 * MAX_REPOSITORIES:
                queue += config.folders(folder)

    def _borrow(self, git_dir: str) -> None:
        """A lender keeps no note of its borrowers, so one must know a commit of the lender's."""
        objects = f"{git_dir}/objects"
        for line in config.text(f"{objects}/info/alternates").splitlines()[:_MAX_ALTERNATES]:
            other = os.path.realpath(os.path.join(objects, line.strip()))
            lender, name = os.path.split(other)
            if other in (objects, *self.borrowed) or self._is_writable(other):
                continue
            if name != "objects" or not _is_git_folder(lender):
                continue
            ours = self._is_writable(git_dir)
            if not ours or config.shares_history(lender, objects, _tips(git_dir)):
                self.borrowed.append(other)
                self._borrow(lender)
            else:
                self.notices.append(
                    f"{printable(git_dir)} borrows from {printable(other)} but shares no commit "
                    "with it, so git cannot reach it. If it is needed, give it with --ro."
                )

    def _freeze_hooks(self, hooks: str) -> None:
        if os.path.realpath(hooks) not in self._writable:
            self._freeze(hooks)
        try:
            with os.scandir(hooks) as scan:
                linked = [entry.path for entry in scan if entry.is_symlink()]
        except OSError as error:
            raise_if_exhausted(error)
            return
        for hook in linked:
            self._freeze(hook)

    def _freeze(self, path: str, pin: bool = True) -> None:
        real, links = follow_links(path)
        self.links += [link for link in links if self._is_writable(link.dest)]
        if not self._is_writable(real) or real in self.frozen:
            return
        if os.path.exists(real):
            self.frozen.append(real)
        else:
            while not os.path.lexists(os.path.dirname(real)):
                real = os.path.dirname(real)
            self.absent.append(real)
        if pin:
            self._pin_parents(real)

    def _pin_parents(self, path: str) -> None:
        """A mount point cannot be renamed, but the folders above it could be."""
        while self._is_writable(path := os.path.dirname(path)) and path != "/":
            self._pin(path)

    def _pin(self, folder: str) -> None:
        if folder not in self.pinned and folder not in self._writable:
            self.pinned.append(folder)


def _is_git_folder(path: str) -> bool:
    has = os.path.exists
    return has(f"{path}/HEAD") and has(f"{path}/objects") and has(f"{path}/refs")


def _is_or_was_git_folder(path: str) -> bool:
    """A sandbox can take HEAD away, for the next one to change the config and put HEAD back."""
    return _is_git_folder(path) or "repositoryformatversion" in config.text(f"{path}/config", 4096)


def _tips(git_dir: str) -> list[str]:
    """Ids that a repository's refs hold. None is read through a link, which could be a lender's."""
    files = [f"{git_dir}/HEAD"]
    for folder, _, names in os.walk(f"{git_dir}/refs", onerror=raise_if_exhausted):
        files += [f"{folder}/{name}" for name in names]
        if len(files) > _MAX_TIPS:
            break
    files = [*files[: _MAX_TIPS // 2], f"{git_dir}/packed-refs"]
    words = [word for f in files if os.path.realpath(f) == f for word in config.text(f).split()]
    ids = [w for w in words if len(w) in (40, 64) and not w.strip("0123456789abcdef")]
    return list(dict.fromkeys(ids))[:_MAX_TIPS]


def _named_checkout(git_dir: str, settings: list[config.Entry]) -> str | None:
    named = [value for _, _, key, value in settings if key == "core.worktree"]
    return os.path.realpath(os.path.join(git_dir, named[-1])) if named else None


def _confirms(git_dir: str, common: str, checkout: str) -> bool:
    """Whether a git folder says, in a place where no sandbox wrote, that it is `checkout`'s."""
    if git_dir != common:
        back = os.path.realpath(os.path.join(git_dir, config.first_line(f"{git_dir}/gitdir")))
        return os.path.dirname(git_dir) == f"{common}/worktrees" and back == f"{checkout}/.git"
    if named := _named_checkout(git_dir, config.of_repository(git_dir)):
        return named == checkout
    if os.path.basename(git_dir) == ".git":
        return False
    # --separate-git-dir leaves no link back. But the index notes when each file last changed, to
    # the nanosecond, and a sandbox cannot choose that time.
    index = config.content(f"{git_dir}/index", 16 << 20)
    if not index:
        settings = config.read("/", f"{git_dir}/config")
        if any(key == "core.bare" and value == "true" for _, _, key, value in settings):
            return False
        names = os.listdir(f"{git_dir}/objects")
        return sorted(names) == ["info", "pack"] and not os.listdir(f"{git_dir}/objects/pack")
    return any(stamp in index for stamp in _change_stamps(checkout))


def _change_stamps(checkout: str) -> list[bytes]:
    stamps = []
    for folder, _, names in os.walk(checkout, onerror=raise_if_exhausted):
        for name in names[:100]:
            seconds, nanoseconds = divmod(os.lstat(f"{folder}/{name}").st_ctime_ns, 10**9)
            stamps.append(seconds.to_bytes(4) + nanoseconds.to_bytes(4))
        if len(stamps) >= 200:
            break
    return stamps
