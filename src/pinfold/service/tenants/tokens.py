"""What lets a visitor reach a sandbox's ports, and nothing else of it."""

from __future__ import annotations

import base64
import hmac
import time

from pinfold.spec.errors import InvalidError, PinfoldError

# With an id, a port and a date, a signature has to fit in the 63 characters of a DNS label.
_SIGNATURE = 13
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_LATEST = 36**7 - 1  # In the year 4453.


def _mac(key: bytes, *parts: object) -> str:
    digest = hmac.digest(key, "\n".join(map(str, parts)).encode("utf-8", "replace"), "sha256")
    return base64.b32encode(digest).decode().lower().rstrip("=")


def same(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode("utf-8", "replace"), expected.encode())


def port_token(key: bytes, sandbox: str) -> str:
    """Opens every port of a sandbox with secure access. It cannot run a command."""
    return _mac(key, "ports 1", sandbox)


def traffic_token(key: bytes, sandbox: str) -> str:
    """E2B's like it, kept apart because its SDKs also manage code contexts with theirs."""
    return _mac(key, "traffic 1", sandbox)


def sign(key: bytes, sandbox: str, port: int, expires: int) -> str:
    """A pass for one port, until `expires` in seconds since the epoch."""
    if not time.time() < expires <= _LATEST:
        raise InvalidError(
            "expires must be in the future, in seconds since 1970 (not milliseconds)"
        )
    date, left = "", expires
    while left:
        date, left = _DIGITS[left % 36] + date, left // 36
    return f"{date}-{_mac(key, 'link 1', sandbox, port, date)[:_SIGNATURE]}"


def verify(key: bytes, sandbox: str, port: int, signed: str) -> None:
    date, _, signature = signed.partition("-")
    if not same(signature, _mac(key, "link 1", sandbox, port, date)[:_SIGNATURE]):
        raise PinfoldError("this link's signature is wrong", "unauthorized")
    if int(date, 36) <= time.time():
        raise PinfoldError("this link has expired", "unauthorized")
