"""Whom a call into a sandbox acts as."""

from __future__ import annotations

import base64

from starlette.requests import Request

from pinfold.api.e2b.wire import managed_of
from pinfold.service.files.filesystem import Filesystem
from pinfold.spec.errors import InvalidError

_USUAL = "user"  # Every E2B template has one, and programs name it.


def _named(request: Request) -> str | None:
    if name := request.query_params.get("username"):
        return name
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        return base64.b64decode(value, validate=True).decode().partition(":")[0] or None
    except ValueError:
        raise InvalidError("the user's name in Authorization is not base64 of UTF-8") from None


async def user_of(request: Request) -> str | None:
    """None is the sandbox's own."""
    name = _named(request)
    if name == _USUAL and not await Filesystem(managed_of(request).box).knows("passwd", name):
        return None
    return name


async def tree_of(request: Request) -> Filesystem:
    return Filesystem(managed_of(request).box, await user_of(request))
