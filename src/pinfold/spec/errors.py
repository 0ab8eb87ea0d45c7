"""The error tree. A class says whose fault it is; `code` says exactly what, and never changes."""

from __future__ import annotations

import sys

_ENFILE, _EMFILE = 23, 24
_NO_DESCRIPTORS = "Too many open files"


class PinfoldError(Exception):
    """Pinfold could not do what was asked. A command that fails is a result, never this.

    Args:
        message: What failed and what to do. Its wording may change between releases.
        code: The stable name of the failure, kept as `code`. Each class has a default.
    """

    code = "internal"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class InvalidError(PinfoldError):
    """The request is wrong, and nothing was changed."""

    code = "invalid_argument"


class HostError(PinfoldError):
    """This machine cannot provide what was asked. The message gives the fix."""

    code = "unsupported_host"


class StateError(PinfoldError):
    """The sandbox is closed, lost, paused or full, and cannot take the request."""

    code = "sandbox_closed"


class FileError(PinfoldError):
    """A file operation failed or was refused."""

    code = "io_error"


class PatchError(PinfoldError):
    """A diff is malformed or does not fit, and nothing was changed."""

    code = "patch_invalid"


class ImageError(PinfoldError):
    """An image or a snapshot could not be fetched, read, built or stored."""

    code = "image_invalid"


class PinfoldWarning(UserWarning):
    """Something will work less well than usual, or a sandbox did something worth knowing."""


CLASS_HEADER = "Pinfold-Error-Class"
_BOTH: dict[tuple[type, type], type[PinfoldError]] = {}


def both(
    kind: type[PinfoldError], former: type[PinfoldError], message: str, code: str
) -> PinfoldError:
    """An error of `kind`, which is still caught as the `former` class that was released for it."""
    if issubclass(former, kind):
        return former(message, code)
    if not issubclass(kind, former):
        key = kind, former
        body = {"__module__": __name__, "__reduce__": lambda e: (both, (*key, str(e), e.code))}
        kind = _BOTH.setdefault(key, type(kind.__name__, key, body))
    return kind(message, code)


def afresh(error: PinfoldError) -> PinfoldError:
    """A copy of a kept failure. Raising the same one for each caller would pile up tracebacks."""
    return type(error)(str(error), error.code)


def printable(text: str, limit: int = 2000) -> str:
    """Text from a sandbox, an image or a file, made safe for one line of a terminal or a log."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown + "…" if len(text) > limit else shown


def out_of_descriptors(
    error: BaseException, handled: BaseException | None = None
) -> PinfoldError | None:
    """What to raise in place of `error`, if a lack of descriptors lies behind it.

    `handled` is the exception that the caller was handling already, which is no cause of ours.
    """
    cause: BaseException | None = error
    while isinstance(cause, Exception) and cause is not handled:
        # The dynamic loader and bubblewrap give only text.
        said = isinstance(cause, ImportError | HostError) and _NO_DESCRIPTORS in str(cause)
        if said or (isinstance(cause, OSError) and cause.errno in (_ENFILE, _EMFILE)):
            message = (
                f"{_NO_DESCRIPTORS}. Close some sandboxes or files, or raise the limit with "
                "`ulimit -n`, or with LimitNOFILE under systemd."
            )
            former = type(error) if isinstance(error, PinfoldError) else HostError
            return both(HostError, former, message, "out_of_descriptors")
        cause = cause.__context__
    return None


def raise_if_exhausted(error: BaseException) -> None:
    """For a handler that takes a file to be absent. A lack of descriptors says nothing of it."""
    if isinstance(error, OSError) and error.errno in (_ENFILE, _EMFILE):
        raise error


class ExplainingExhaustion:
    """For a block of a public call that is under neither `drive` nor `offload`, which do this."""

    def __enter__(self) -> None:
        self._handled = sys.exception()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and (clearer := out_of_descriptors(error, self._handled)):
            raise clearer from None


class suppress_code:
    """As `contextlib.suppress`, for the errors that have one of these codes."""

    def __init__(self, *codes: str) -> None:
        self._codes = codes

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, PinfoldError) and error.code in self._codes
