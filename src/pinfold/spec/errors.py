"""The error tree. A class says whose fault it is; `code` says exactly what, and never changes."""

from __future__ import annotations


class PinfoldError(Exception):
    """Pinfold could not do what was asked. A command that fails is a result, never this."""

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
