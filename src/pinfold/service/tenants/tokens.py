"""Tokens for a sandbox, and tokens and signed links that open its ports and nothing else."""

from __future__ import annotations

import base64
import hmac
import time

from pinfold.spec.errors import InvalidError, PinfoldError

# With an id, a port and a date, a signature has to fit in the 63 characters of a DNS label.
_SIGNATURE = 13
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_LATEST = 36**7 - 1  # In the year 4453.


def same(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode("utf-8", "replace"), expected.encode())


class Signer:
    """Everything is derived from the database's one secret, so no token is ever stored."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._key = bytes.fromhex(self.digest("signing", ""))

    def digest(self, purpose: str, text: str) -> str:
        message = f"{purpose}\0{text}".encode("utf-8", "backslashreplace")
        return hmac.digest(self._secret, message, "sha256").hex()

    def _mac(self, *parts: object) -> str:
        message = "\n".join(map(str, parts)).encode("utf-8", "replace")
        digest = hmac.digest(self._key, message, "sha256")
        return base64.b32encode(digest).decode().lower().rstrip("=")

    def token(self, sandbox: str) -> str:
        """Opens all of a sandbox. It can be checked without finding that."""
        return self.digest("token", sandbox)[:48]

    def port_token(self, sandbox: str) -> str:
        """Opens every port of a sandbox with secure access. It cannot run a command."""
        return self._mac("ports 1", sandbox)

    def traffic_token(self, sandbox: str) -> str:
        """E2B's like it, kept apart because its SDKs also manage code contexts with theirs."""
        return self._mac("traffic 1", sandbox)

    def sign(self, sandbox: str, port: int, expires: int) -> str:
        """A pass for one port, until `expires` in seconds since the epoch."""
        if not time.time() < expires <= _LATEST:
            message = "expires must be in the future, in seconds since 1970 (not milliseconds)"
            raise InvalidError(message)
        date, left = "", expires
        while left:
            date, left = _DIGITS[left % 36] + date, left // 36
        return f"{date}-{self._mac('link 1', sandbox, port, date)[:_SIGNATURE]}"

    def verify(self, sandbox: str, port: int, signed: str) -> None:
        date, _, signature = signed.partition("-")
        if not same(signature, self._mac("link 1", sandbox, port, date)[:_SIGNATURE]):
            raise PinfoldError("this link's signature is wrong", "unauthorized")
        if int(date, 36) <= time.time():
            raise PinfoldError("this link has expired", "unauthorized")
