"""Who may use the laptop's console: its own page, and nothing else that can reach loopback."""

from __future__ import annotations

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pinfold.api import errors
from pinfold.api.access import EXECD_PORT, TOKEN_HEADERS
from pinfold.api.flow import Flow
from pinfold.service.settings import ServerSettings
from pinfold.service.tenants import tokens
from pinfold.service.tenants.fairness import Meter, TenantShares, meter

_KEY_HEADERS = ("OPEN-SANDBOX-API-KEY", TOKEN_HEADERS[EXECD_PORT])


class Guard:
    """The key is sent in a header, which a browser never adds by itself as it does a cookie."""

    def __init__(self, app: ASGIApp, host: str, key: str) -> None:
        self._app, self._host, self._key = app, host, key
        self._share = TenantShares(ServerSettings()).of("")

    def _refusal(self, scope: Scope) -> errors.HttpError | None:
        headers = Headers(scope=scope)
        # Another name for this address would give some site's page the same origin as the API.
        if headers.get("host") != self._host:
            return errors.HttpError(403, "forbidden", f"the console is at http://{self._host}")
        if headers.get("origin") not in (None, f"http://{self._host}"):
            return errors.HttpError(403, "forbidden", "only the console's own page may ask")
        is_page = scope["type"] == "http" and scope["path"].split("/")[1] == "console"
        if is_page or any(tokens.same(headers.get(name), self._key) for name in _KEY_HEADERS):
            return None
        return errors.HttpError(401, "unauthorized", "open the link that `pinfold console` prints")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await errors.response(refusal)(scope, receive, send)
        meter.set(own := Meter(self._share))
        flow = Flow(scope, receive, send, own)
        return await self._app(scope, flow.receive, flow.send)
