"""A user's file as text."""

import io
from json import detect_encoding


def decode(data: bytes, errors: str = "strict", newline: str | None = None) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. The options are `open`'s."""
    return io.TextIOWrapper(io.BytesIO(data), detect_encoding(data), errors, newline).read()
