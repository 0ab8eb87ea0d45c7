"""Reading --build-secret and --ssh, which are spelt as `docker build` has them."""

from __future__ import annotations

import os
from pathlib import Path

from pinfold.spec.errors import InvalidError, printable

MAX_BUILD_SECRET = 500 << 10


def secret(text: str) -> tuple[str, bytes]:
    """With no source, it is the variable that the id names, or else the file."""
    fields = dict(field.partition("=")[::2] for field in text.split(","))
    path = fields.pop("src", fields.pop("source", ""))
    id, variable, kind = (fields.pop(key, "") for key in ("id", "env", "type"))
    if fields or not id or kind not in ("", "file", "env"):
        raise InvalidError("--build-secret is id=ID, and then ,src=FILE or ,env=VARIABLE")
    if variable or kind == "env" or (not (path or kind) and id in os.environ):
        if (name := variable or path or id) not in os.environ:
            raise InvalidError(f"--build-secret needs the variable {printable(name, 80)}")
        return id, os.fsencode(os.environ[name])
    try:
        with open(os.path.expanduser(path or id), "rb") as file:
            value = file.read(MAX_BUILD_SECRET + 1)
    except OSError as error:
        raise InvalidError(f"cannot read {printable(path or id)}: {error.strerror}") from None
    if len(value) > MAX_BUILD_SECRET:
        raise InvalidError(f"a build secret has at most {MAX_BUILD_SECRET} bytes")
    return id, value


def agent(text: str) -> tuple[str, str]:
    id, _, path = text.partition("=")
    if not (path := path or os.environ.get("SSH_AUTH_SOCK", "")):
        raise InvalidError("--ssh needs a socket, or SSH_AUTH_SOCK")
    if not Path(path).is_socket():
        raise InvalidError(f"{printable(path)} is no agent's socket; add your keys with ssh-add")
    return id, os.path.abspath(path)
