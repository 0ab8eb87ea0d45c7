"""The public form of a failed system call on a tree."""

from __future__ import annotations

import errno

from pinfold.spec.errors import FileError, printable

_CODES = {
    errno.ENOENT: "not_found",
    errno.EEXIST: "already_exists",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "read_only",
    errno.EBUSY: "busy",
    errno.EAGAIN: "busy",
    errno.EISDIR: "is_a_directory",
    errno.ENOTDIR: "not_a_directory",
    errno.ENOTEMPTY: "not_empty",
    errno.ENOSPC: "disk_full",
    errno.EDQUOT: "disk_full",
    errno.EFBIG: "disk_full",
}

# What a call gives when its entry was removed or replaced after it was listed.
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.ESTALE)


class Suppress:
    """As `contextlib.suppress`, which the keeper does not import, but by error number."""

    def __init__(self, *numbers: int) -> None:
        self._numbers = numbers

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, OSError) and error.errno in self._numbers


UNLESS_GONE = Suppress(*GONE)


def failure(error: OSError, verb: str, path: str) -> FileError:
    if error.errno == errno.ENAMETOOLONG:
        problem = "its directories nest too deeply; a directory's path may have 4095 bytes at most"
        return FileError(f"cannot {verb} {printable(path, 300)}: {problem}", "too_deep")
    code = _CODES.get(error.errno or 0, "io_error")
    return FileError(f"cannot {verb} {printable(path, 300)}: {error.strerror}", code)


class Explaining:
    """Turns an OSError into the `failure` to do `verb` to `path`."""

    def __init__(self, verb: str, path: str) -> None:
        self._verb, self._path = verb, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError):
            raise failure(error, self._verb, self._path) from None
