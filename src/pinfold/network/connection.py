"""One connection from the sandbox, and the connection to the outside that serves it."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl

from pinfold.network import dial
from pinfold.network.enforcer import Enforcer, Target
from pinfold.network.refusal import GatewayError, unreachable
from pinfold.network.streams import ByteStream, Tcp
from pinfold.network.verdict import Verdict
from pinfold.spec.network import Address

LINGER_SECONDS = 5


class GatewayConnection:
    """Owns both sockets, and remembers enough to be judged again when the policy changes."""

    def __init__(self, enforcer: Enforcer, sock: socket.socket, via: str) -> None:
        self.enforcer = enforcer
        self.client = Tcp(sock)
        self.target = Target("", None, via)
        self.far: ByteStream | None = None
        self.claimed: str | None = None
        self.opaque_tls = False
        self._addresses: list[Address] | None = None

    def aim(self, host: str, port: int) -> None:
        if (host, port) != self.target[:2]:
            self.hang_up()
            self.target = Target(host, port, self.target.via)
            self._addresses = self.claimed = None

    def claim(self, name: str) -> None:
        """Refuse a TLS name or `Host` that does not belong on this connection."""
        if not (verdict := self.enforcer.judge_claim(self.target, name)).allowed:
            self.enforcer.enforce(self.target._replace(host=name), verdict)
        self.claimed = name

    def still_allowed(self) -> bool:
        if self._addresses is None:
            return True  # It has yet to be admitted, and will be under the new policy.
        addresses: list[Address | None] = [*self._addresses] or [None]
        if self.claimed and not self.enforcer.judge_claim(self.target, self.claimed).allowed:
            return False
        return all(self.enforcer.judge(self.target, each).allowed for each in addresses)

    async def connect(self, *, plain_http: bool = False) -> ByteStream:
        """Judge the target and dial it. With `plain_http`, this may lead to the host's proxy."""
        self.hang_up()
        host, port = self.target.host, self.target.port or 0
        proxy = self.enforcer.proxies.choose(host, port, plain_http=plain_http)
        try:
            async with asyncio.timeout(self.enforcer.limits.connect_seconds):
                self._addresses = await self.enforcer.admit(self.target, proxied=bool(proxy))
                if proxy is None:
                    self.far, address = await dial.direct(self._addresses, port)
                    self._addresses = [address]
                else:
                    self.far = await dial.to_proxy(self.enforcer, proxy)
                    if not plain_http:
                        await dial.tunnel(self.far, proxy, host, port)
        except OSError as error:
            raise unreachable(_describe(error)) from None
        return self.far

    async def secure(self, far: ByteStream) -> ByteStream:
        try:
            async with asyncio.timeout(self.enforcer.limits.connect_seconds):
                self.far = await dial.secure(self.enforcer, far, self.target.host)
        except OSError as error:
            raise unreachable(_describe(error)) from None
        return self.far

    def note(self, refusal: GatewayError) -> None:
        """Log a refusal, unless it is a verdict that is logged already, or no verdict at all."""
        if refusal.code not in ("network_target_denied", "network_target_unreachable"):
            self.enforcer.record(self.target, Verdict(False, refusal.code))

    async def refuse(
        self, client: ByteStream, refusal: GatewayError, *, with_body: bool = True
    ) -> None:
        self.note(refusal)
        await client.send(refusal.response(with_body=with_body))
        await self.say_goodbye(client)

    async def say_goodbye(self, client: ByteStream) -> None:
        """Closing with bytes unread resets the connection, and the client may lose our answer."""
        self.hang_up()
        try:
            await client.finish()
            async with asyncio.timeout(LINGER_SECONDS):
                while await self.client.recv():
                    pass
        except OSError:
            pass

    def hang_up(self, *, reset: bool = False) -> None:
        if self.far is not None:
            self.far.close(reset=reset)
            self.far = None

    def close(self, *, reset: bool) -> None:
        self.hang_up(reset=reset)
        self.client.close(reset=reset)


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return os.strerror(error.errno).lower() if error.errno else "it hung up"
