"""The console's page and its files. They hold no data, so they need no key."""

from __future__ import annotations

import hashlib
import secrets
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from starlette.responses import RedirectResponse

from pinfold import __version__
from pinfold.api.errors import HttpError

router = APIRouter(prefix="/console", include_in_schema=False)

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
# Scripts and styles go by nonce and not by 'self', since sandboxes' ports share this host.
_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
    "connect-src 'self'; img-src 'self' blob:; worker-src 'none'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Asset(NamedTuple):
    content: bytes
    media_type: str
    tag: str


@cache
def _assets() -> dict[str, _Asset]:
    """By name, so that no request's path reaches the filesystem."""
    found = {}
    for path in _STATIC.rglob("*"):
        if path.suffix in _TYPES:
            content = path.read_bytes()
            tag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
            found[path.relative_to(_STATIC).as_posix()] = _Asset(content, _TYPES[path.suffix], tag)
    return found


@cache
def _template() -> str:
    return (_STATIC / "index.html").read_text("utf-8")


@router.get("")
async def page(request: Request) -> Response:
    nonce = secrets.token_hex(16)
    own = {"Content-Security-Policy": _POLICY.format(nonce=nonce), "Cache-Control": "no-store"}
    place = "server" if request.app.state.service else "laptop"
    text = _template().format(nonce=nonce, version=__version__, place=place)
    return Response(text, headers=_HEADERS | own, media_type="text/html")


@router.get("/")
async def page_with_slash() -> Response:
    """The page's addresses are relative, so that it works below a reverse proxy's prefix."""
    return RedirectResponse("../console")


@router.get("/{name:path}")
async def asset(request: Request, name: str) -> Response:
    if (found := _assets().get(name)) is None:
        raise HttpError(404, "NOT_FOUND", "the console has no such file")
    headers = _HEADERS | {"ETag": found.tag, "Cache-Control": "no-cache"}
    if request.headers.get("If-None-Match") == found.tag:
        return Response(status_code=304, headers=headers)
    return Response(found.content, headers=headers, media_type=found.media_type)
