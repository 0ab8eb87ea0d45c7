"""One connection from the sandbox, and the connection to the outside that serves it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
import time

from pinfold.network import dial
from pinfold.network.answers import MAX_CANDIDATES
from pinfold.network.enforcer import Enforcer, Target
from pinfold.network.inject import bindings_for
from pinfold.network.refusal import GatewayError, unreachable
from pinfold.network.settings import Proxy
from pinfold.network.streams import ByteStream, Tcp, Tls
from pinfold.network.verdict import Verdict, is_public, judge_name
from pinfold.spec.errors import InvalidError
from pinfold.spec.network import Address, as_address, parse_host

LINGER_SECONDS = 5


class GatewayConnection:
    """Owns both sockets, and remembers enough to be judged again when the policy changes."""

    client: Tcp  # While its SYN is held back, there is none yet.

    def __init__(self, enforcer: Enforcer, sock: socket.socket | None, via: str) -> None:
        self.enforcer = enforcer
        if sock is not None:
            self.client = Tcp(sock)
        self.target = Target("", None, via)
        self.far: ByteStream | None = None
        self.claimed: str | None = None
        self.opaque_scheme: str | None = None  # That of the requests which pass unread.
        self.in_doubt = False  # Its likeliest name is denied, but it may show another.
        self._dialled: Address | None = None  # A real address that the name server gave out.
        self._addresses: list[Address] | None = None
        self._secured: Tls | None = None
        self.is_local = False

    def active(self) -> float:
        """When it last carried anything, either way."""
        return self.client.active if hasattr(self, "client") else time.monotonic()

    def aim(self, host: str, port: int) -> None:
        target = Target(host, port, self.target.via)
        # A change of policy can turn one address from the sandbox's own into the host's.
        if (target, is_local := self._stays_inside(target)) != (self.target, self.is_local):
            self.hang_up()
            self.target, self.is_local = target, is_local
            self._addresses = self.claimed = None

    def _stays_inside(self, target: Target) -> bool:
        host = target.host
        if target.via != "proxy" or not (found := self.enforcer.local.addresses(host)):
            return False
        # A rule for a loopback address means the host's.
        may_be_hosts = found[0].is_loopback and (as_address(host) or host.endswith(".localhost"))
        return not (may_be_hosts and self.enforcer.judge(target, found[0]).allowed)

    async def aim_at(self, host: str, port: int) -> None:
        """`aim`, where an address stands for a name that the name server gave it for."""
        self._dialled, self.in_doubt = None, False
        if (address := as_address(host)) is not None:
            host = self.enforcer.synthetic.host(address)
            if is_public(address) and (names := await self.enforcer.names_at(address)):
                self._dialled = address
                host = self._likeliest(address, names, port)
        self.aim(host, port)

    def _likeliest(self, address: Address, names: list[str], port: int) -> str:
        enforcer = self.enforcer
        likely = enforcer.answers.expected(address)[:MAX_CANDIDATES] or names
        for name in likely:
            if judge_name(enforcer.policy, name, port).allowed:
                enforcer.answers.dialled(name)
                return name
        enforcer.answers.dialled(likely[0])
        by_address = self._allows_address(port)
        if by_address and not any(judge_name(enforcer.policy, n, port).rule for n in likely):
            return str(address)
        self.in_doubt = by_address or len(names) > len(likely)
        return likely[0]

    def _allows_address(self, port: int) -> bool:
        target = Target(str(self._dialled), port, self.target.via)
        return self.enforcer.judge(target, self._dialled).allowed

    def claim(self, name: str, *, final: bool = False) -> None:
        """Refuse a TLS name or `Host` that does not belong on this connection.

        Unless the target is `final`, this may turn it to another name at the same address.
        """
        if self._dialled is not None and not final and name != self.target.host:
            port = self.target.port or 0
            with contextlib.suppress(InvalidError):
                if self.enforcer.answers.has(self._dialled, host := parse_host(name)):
                    self.aim(host, port)
                elif host == str(self._dialled) or self._allows_address(port):
                    self.aim(str(self._dialled), port)
        if not (verdict := self.enforcer.judge_claim(self.target, name)).allowed:
            self.enforcer.enforce(self.target._replace(host=name), verdict)
        self.claimed = name

    def still_allowed(self) -> bool:
        if self._addresses is None:
            return True  # It has yet to be admitted, and will be under the new policy.
        addresses: list[Address | None] = [*self._addresses] or [None]
        if self.claimed and not self.enforcer.judge_claim(self.target, self.claimed).allowed:
            return False
        return all(self.enforcer.judge(self.target, each, True).allowed for each in addresses)

    def is_bound(self, scheme: str) -> bool:
        """Whether the vault has a binding for its target."""
        host, port, _ = self.target
        return bool(bindings_for(self.enforcer.vault, scheme, host, port or 0))

    def upstream_proxy(self, *, plain_http: bool) -> Proxy | None:
        if self.is_local:
            return None
        host, port, _ = self.target
        return self.enforcer.proxies.choose(host, port or 0, plain_http=plain_http)

    async def connect(self, *, plain_http: bool = False) -> ByteStream:
        """Judge the target and dial it. With `plain_http`, this may lead to the host's proxy."""
        self.hang_up()
        host, port = self.target.host, self.target.port or 0
        if self.is_local:
            try:
                self.far = await self.enforcer.local.dial(self.enforcer.local.addresses(host), port)
                return self.far
            except ConnectionRefusedError:
                # The client is reset, as a 502 would look like the server's own answer. But one
                # that brings these here in spite of `no_proxy` is asking for the host's port.
                if host not in ("127.0.0.1", "::1"):
                    raise
        await self.enforcer.ask(self.target)
        proxy = self.upstream_proxy(plain_http=plain_http)
        try:
            async with asyncio.timeout(self.enforcer.limits.connect_seconds):
                self._addresses = await self.enforcer.admit(
                    self.target, proxied=bool(proxy), dialled=self._dialled
                )
                if proxy is None:
                    self.far, address = await dial.direct(self._addresses, port)
                    self._addresses = [address]
                else:
                    self.far = await dial.to_proxy(self.enforcer, proxy)
                    if not plain_http:
                        await dial.tunnel(self.far, proxy, host, port)
        except OSError as error:
            raise unreachable(_describe(error)) from None
        except GatewayError as refusal:
            if not self.is_local:
                raise
            message = f"{refusal} That is the host's; in the sandbox, nothing listens on {port}."
            raise GatewayError(refusal.status, refusal.code, message) from None
        return self.far

    async def secure(self, far: ByteStream, *, http2: bool = False) -> Tls:
        """Speak TLS to the target over `far`, unless that is what `far` does."""
        if far is self._secured:
            return self._secured
        try:
            async with asyncio.timeout(self.enforcer.limits.connect_seconds):
                self._secured = await dial.secure(self.enforcer, far, self.target.host, http2)
        except OSError as error:
            raise unreachable(_describe(error)) from None
        self.far = self._secured
        return self._secured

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
        with contextlib.suppress(OSError):
            await client.finish()
            async with asyncio.timeout(LINGER_SECONDS):
                while await self.client.recv():
                    pass

    def hang_up(self, *, reset: bool = False) -> None:
        if self.far is not None:
            self.far.close(reset=reset)
            self.far = None

    def close(self, *, reset: bool) -> None:
        self.hang_up(reset=reset)
        if hasattr(self, "client"):
            self.client.close(reset=reset)


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return os.strerror(error.errno).lower() if error.errno else "it hung up"
