"""A build's context on the caller's machine, which need not be Linux."""

from __future__ import annotations

import os
import tarfile
from typing import BinaryIO, NamedTuple

from pinfold.build import dockerfile
from pinfold.concurrency import cancellation
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.images import BuildRequest


class Context(NamedTuple):
    folder: str
    dockerfile: bytes
    ignore: str  # The text of the .dockerignore that goes with it.

    def pack(self, output: BinaryIO) -> None:
        """Write a tar of all that is not ignored."""
        ignored, pending = dockerfile.Ignored(self.ignore), [""]
        try:
            with tarfile.open(fileobj=output, mode="w", format=tarfile.PAX_FORMAT) as tar:
                while pending:
                    for entry in sorted(os.listdir(f"{self.folder}/{(above := pending.pop())}")):
                        cancellation.check()
                        path = f"{self.folder}/{(name := above + entry)}"
                        if shown := not ignored.hides(name):
                            tar.add(path, name, recursive=False)
                        is_folder = os.path.isdir(path) and not os.path.islink(path)
                        if is_folder and (shown or ignored.may_show_within(name)):
                            pending.append(f"{name}/")
        except OSError as error:
            where = printable(str(error.filename or self.folder))
            raise InvalidError(f"cannot send {where}: {error.strerror}") from None


def read_context(request: BuildRequest) -> Context:
    folder, file = os.path.realpath(request.context), request.file
    if not os.path.isdir(folder):
        raise InvalidError(f"the context {printable(request.context)} is not a directory")
    usual = [f"{folder}/{name}" for name in ("Dockerfile", "dockerfile", "Containerfile")]
    path = file or next(filter(os.path.lexists, usual), usual[0])
    text, ignore = _read(path, None if file else folder), ""
    rules = filter(os.path.lexists, (f"{path}.dockerignore", f"{folder}/.dockerignore"))
    if found := next(rules, None):
        ignore = dockerfile.decode(_read(found, os.path.dirname(found)), ".dockerignore")
    dockerfile.Ignored(ignore)
    return Context(folder, text, ignore)


def _read(path: str, folder: str | None) -> bytes:
    """With `folder`, the user did not name the file, so it must be a plain one in there."""
    if folder is not None and os.path.lexists(path):
        inside = os.path.realpath(path).startswith(os.path.join(os.path.realpath(folder), ""))
        if not (inside and os.path.isfile(path)):
            raise InvalidError(
                f"{printable(path)} is not a file, or is a link out of its directory"
            )
    try:
        with open(path, "rb") as file:
            return file.read(dockerfile.MAX_BYTES + 1)
    except OSError as error:
        raise InvalidError(f"cannot read {printable(path)}: {error.strerror}") from None
