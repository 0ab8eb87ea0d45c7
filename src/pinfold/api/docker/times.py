"""Docker's ways to write a moment."""

from __future__ import annotations

import re
import time
from datetime import UTC, datetime

from pinfold.api.docker.http import bad
from pinfold.spec.errors import printable

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)(ns|us|ms|s|m|h)"
_SPANS = (("weeks", 604800), ("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def stamp(seconds: float | None) -> str:
    if not seconds:
        return "0001-01-01T00:00:00Z"
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def moment(text: str) -> float:
    """From seconds since 1970, RFC 3339, or how long ago. It is 0 for no text."""
    if re.fullmatch(r"[0-9]{0,12}|[0-9]{1,12}\.[0-9]{1,12}", text):
        return float(text or 0)
    if re.fullmatch(f"(?:{_SPAN}){{1,6}}", text):
        return time.time() - sum(float(n) * _UNITS[unit] for n, unit in re.findall(_SPAN, text))
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise bad(f"{printable(text, 40)} is not a time") from None


def since(then: float) -> str:
    passed = time.time() - then
    spans = (f"{int(passed // size)} {name}" for name, size in _SPANS if passed >= 2 * size)
    return next(spans, "1 second" if passed >= 1 else "Less than a second")
