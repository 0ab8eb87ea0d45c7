"""What is done to one request and its reply, the same in HTTP/1.1 and in HTTP/2."""

from __future__ import annotations

from pinfold.network.connection import GatewayConnection
from pinfold.network.inject import Headers, Injection, bindings_for
from pinfold.network.mask import CompressedMask, GrpcMask, Mask
from pinfold.network.refusal import oversized
from pinfold.network.requests import Destination, header
from pinfold.network.verdict import Verdict

MAX_EDITED_BODIES = 32 * 1024 * 1024


def _is_grpc(headers: Headers) -> bool:
    kind = (header(headers, b"content-type") or b"").lower().partition(b";")[0]
    return kind.partition(b"+")[0].strip() == b"application/grpc"


class Exchange:
    """Make it once the connection has its server, and `close` it whatever happens."""

    def __init__(
        self, connection: GatewayConnection, scheme: str, method: bytes, where: Destination
    ) -> None:
        self._connection, self._enforcer, self._method = connection, connection.enforcer, method
        vault, (host, port, _) = self._enforcer.vault, connection.target
        # A server of the sandbox's own may sit at the very address of a bound one.
        bindings = [] if connection.is_local else bindings_for(vault, scheme, host, port or 0)
        # A server may hand back what an earlier request gave it, so every reply is masked.
        self.needles = self._enforcer.spellings() if bindings else ()
        if where.host not in (None, host) or where.port not in (None, port):
            bindings = []
        self.injection = Injection(vault, bindings, method.decode(), where.path.decode("latin-1"))
        self._body = bytearray()
        self._held = 0

    def edits_body(self, headers: Headers) -> bool:
        """gRPC's messages carry their own lengths, and may wait for a reply."""
        if not self.injection.needs_body:
            return False
        return not (header(headers, b"content-encoding") or _is_grpc(headers))

    def _hold(self, size: int) -> None:
        """Account for memory. The limit is on all of a sandbox's connections together."""
        self._held += size
        self._enforcer.held += size
        if size > 0 and self._enforcer.held > MAX_EDITED_BODIES:
            raise oversized("The total of bodies that await a credential", MAX_EDITED_BODIES, 413)

    def gather(self, data: bytes) -> None:
        self._hold(len(data))
        self._body += data

    def edit_body(self, headers: Headers) -> tuple[Headers, bytes]:
        """The body that was gathered, with its credentials, and the headers that go with it."""
        read, self._body = bytes(self._body), bytearray()
        self._hold(self.injection.growth(read))
        body = self.injection.body(read, header(headers, b"content-type") or b"")
        size = b"%d" % len(body)
        return [(n, size if n.lower() == b"content-length" else v) for n, v in headers], body

    def record(self) -> None:
        """Log the credentials that were used, before any of them is sent."""
        if used := tuple(sorted(self.injection.used)):
            self._enforcer.enforce(self._connection.target, Verdict(True, "secret"), secrets=used)

    def reply_mask(self, status: int, headers: Headers) -> Mask:
        if not self.needles or self._method == b"HEAD" or status in (204, 206, 304):
            return Mask(self.needles)
        coding = (header(headers, b"content-encoding") or b"").lower()
        if coding in (b"gzip", b"x-gzip", b"deflate"):
            return CompressedMask(self.needles, gzip=coding != b"deflate")
        if _is_grpc(headers):
            coding = (header(headers, b"grpc-encoding") or b"").lower()
            return GrpcMask(self.needles, coding, self._hold)
        return Mask(self.needles)

    def close(self) -> None:
        self._hold(-self._held)
