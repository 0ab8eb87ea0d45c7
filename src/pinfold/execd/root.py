"""A folder that requests cannot leave. The kernel resolves every path; no string is trusted."""

from __future__ import annotations

import errno
import os

from pinfold.kernel.paths import RESOLVE_BENEATH, RESOLVE_IN_ROOT, Fd, openat2
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_CODES = {
    errno.ENOENT: "not_found",
    errno.EEXIST: "already_exists",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "read_only",
    errno.EBUSY: "read_only",
    errno.EISDIR: "is_a_directory",
    errno.ENOTDIR: "not_a_directory",
    errno.ENOTEMPTY: "not_empty",
    errno.ENOSPC: "disk_full",
    errno.EDQUOT: "disk_full",
    errno.EFBIG: "disk_full",
    errno.EINVAL: "invalid_argument",
    errno.ENAMETOOLONG: "invalid_argument",
}
_MAX_LINKS = 40


def refusal(error: OSError, path: str) -> Refusal:
    """The public form of a failed system call on `path`."""
    return Refusal(_CODES.get(error.errno or 0, "io_error"), f"{path}: {error.strerror}")


def staged_name() -> str:
    """A name for a file on its way into place, which no request can guess."""
    return ".pinfold-" + os.urandom(12).hex()


def is_staged(name: str) -> bool:
    return name.startswith(".pinfold-") and len(name) == 33


class Entry(tuple[Fd, str]):
    """A path as its open folder, which `with` closes, and its name there."""

    def __enter__(self) -> tuple[int, str]:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self[0])


class Root:
    """The workspace (`whole=False`), or the sandbox's whole tree (`whole=True`).

    Methods return descriptors that the caller closes. They raise OSError as the system call did,
    and Refusal for a path that leads out. `shows` says whether an open file's true owner and all
    its attributes can be seen from inside the sandbox.
    """

    def __init__(
        self,
        path: str,
        whole: bool = False,
        shows: Callable[[int], bool] = lambda _: True,
        openat: Callable[[int, str, int, int], int] = openat2,
    ) -> None:
        self.path, self.shows, self.openat = path, shows, openat
        self.fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
        self._resolve = RESOLVE_IN_ROOT if whole else RESOLVE_BENEATH

    def _relative(self, path: str) -> str:
        """Let the workspace's own absolute path name it. The kernel still judges the rest."""
        if path == self.path or path.startswith(self.path + "/"):
            return path[len(self.path) :].lstrip("/") or "."
        return path

    def open(self, path: str, flags: int) -> Fd:
        try:
            return Fd(self.openat(self.fd, self._relative(path), flags, self._resolve))
        except OSError as error:
            if error.errno == errno.EXDEV:
                raise Refusal("path_escapes", f"{path}: leads outside the workspace") from None
            raise

    def parent(self, path: str) -> Entry:
        """The folder that holds `path`, and its name there, which need not exist."""
        head, slash, name = self._relative(path).rstrip("/").rpartition("/")
        if name in ("", ".", ".."):
            os.close(self.open(path, os.O_PATH))
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if "\0" in name:
            raise OSError(errno.EINVAL, "the path contains a NUL byte")
        return Entry((self.open(head + slash or ".", os.O_PATH | os.O_DIRECTORY), name))

    def follow(self, path: str) -> str:
        """The place that `path` names past any final symbolic links, which need not exist."""
        for _ in range(_MAX_LINKS + 1):
            with self.parent(path) as (folder, name):
                try:
                    target = os.readlink(name, dir_fd=folder)
                except OSError:
                    return path
            try:  # The kernel refuses loops, ways out, and what fs.protected_symlinks forbids.
                os.close(self.open(path, os.O_PATH))
            except FileNotFoundError:
                pass
            path = os.path.join(os.path.dirname(path.rstrip("/")), target)
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))

    def make_folders(self, path: str, made: list[str], mode: int = 0o777) -> None:
        """Create `path` and its missing parents, adding each new one to `made` for `unmake`."""
        missing = []
        while True:
            try:
                os.close(self.open(path or ".", os.O_PATH | os.O_DIRECTORY))
                break
            except FileNotFoundError:
                if not path.strip("/"):
                    raise
                missing.append(path)
                path = path.rstrip("/").rpartition("/")[0]
        for path in reversed(missing):
            if path.rstrip("/").rpartition("/")[2] in (".", ".."):
                continue
            with self.parent(path) as (folder, name):
                try:
                    os.mkdir(name, mode, dir_fd=folder)
                    made.append(path)
                except FileExistsError:
                    os.close(self.open(path, os.O_PATH | os.O_DIRECTORY))

    def unmake(self, made: list[str]) -> None:
        """Take back the folders of `make_folders`, unless something has moved into them."""
        while made:
            try:
                with self.parent(made.pop()) as (folder, name):
                    os.rmdir(name, dir_fd=folder)
            except (OSError, Refusal):
                pass
