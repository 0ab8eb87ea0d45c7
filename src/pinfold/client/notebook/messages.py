"""From what a kernel said to values that any JSON encoder accepts. There is no I/O here."""

from __future__ import annotations

import binascii
import json
import math
import re
from typing import Any

from pinfold.client.notebook.values import CellCause, CellError, CellText, Display

MAX_DEPTH = 100
_MAX_DIGITS = 1000
_SURROGATE = re.compile("[\ud800-\udfff]")
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,60}[A-Za-z]")
_MIME_TYPE = re.compile(r"[\w.+-]{1,127}/[\w.+-]{1,127}", re.ASCII)
_BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_CAUSES: dict[str, CellCause] = {
    "StdinNotImplementedError": "input_unavailable",
    "MemoryError": "out_of_memory",
}
_UNREADABLE = "pinfold: an output was left out, as it is not JSON or is nested too deeply\n"


def decode(data: bytes) -> dict[str, Any] | None:
    """A JSON object with no NaN, infinity, half of a surrogate pair, or unbounded depth."""
    try:
        value = json.loads(
            data.decode("utf-8", "replace"),
            parse_int=lambda digits: int(digits) if len(digits) <= _MAX_DIGITS else digits,
        )
    except (ValueError, RecursionError):
        return None
    cleaned = _clean(value, MAX_DEPTH)
    return cleaned if isinstance(cleaned, dict) else None


def _clean(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if not isinstance(value, list | dict):
        return value
    if depth == 0:
        return "…"
    if isinstance(value, list):
        return [_clean(item, depth - 1) for item in value]
    return {_clean(key, 0): _clean(item, depth - 1) for key, item in value.items()}


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _bundle(data: object) -> dict[str, Any]:
    """JSON types hold any value, and all others a string, which for a picture is base64."""
    bundle = {}
    for kind, value in mapping(data).items():
        if not _MIME_TYPE.fullmatch(kind):
            continue
        if not (kind.startswith("application/") and kind.endswith(("/json", "+json"))):
            if isinstance(value, list) and all(isinstance(line, str) for line in value):
                value = "".join(value)
            value = value if isinstance(value, str) else json.dumps(value)
        if kind in _BINARY:
            try:
                value = "".join(value.split())
                binascii.a2b_base64(value, strict_mode=True)
            except ValueError:
                continue
        bundle[kind] = _COLOURS.sub("", value) if kind == "text/plain" else value
    return bundle


class Transcript:
    """A cell's outputs as a notebook would show them at the end, after updates and clearing."""

    def __init__(self) -> None:
        self._outputs: list[CellText | Display] = []
        self._latest: dict[str, Display] = {}
        self._clear_at_next = False
        self.error: CellError | None = None

    @property
    def outputs(self) -> tuple[CellText | Display, ...]:
        return tuple(
            self._latest[item.id] if isinstance(item, Display) and item.id else item
            for item in self._outputs
        )

    def add(self, kind: str, data: bytes) -> CellText | Display | None:
        """Take one message, and give what it shows."""
        content = decode(data)
        if content is None:
            kind, content = "stream", {"name": "stderr", "text": _UNREADABLE}
        item: CellText | Display
        if kind == "stream":
            stream = "stderr" if content.get("name") == "stderr" else "stdout"
            item = CellText(stream=stream, text=str(content.get("text", "")))
        elif kind in ("display_data", "update_display_data", "execute_result"):
            id = mapping(content.get("transient")).get("display_id")
            item = Display(
                data=_bundle(content.get("data")),
                metadata=mapping(content.get("metadata")),
                main=kind == "execute_result",
                id=id if isinstance(id, str) else None,
            )
            if not item.data:
                return None
            if item.id:
                known, self._latest[item.id] = item.id in self._latest, item
                if known and kind == "update_display_data":
                    return item
        else:
            if kind == "error":
                self.error = exception(content)
            elif kind == "clear_output":
                self._clear_at_next = True
                if not content.get("wait"):
                    self._clear()
            return None
        if self._clear_at_next:
            self._clear()
        self._outputs.append(item)
        return item

    def _clear(self) -> None:
        self._outputs.clear()
        self._clear_at_next = False


def exception(content: dict[str, Any]) -> CellError:
    name, lines = str(content.get("ename") or "Error"), content.get("traceback")
    traceback = "\n".join(map(str, lines)) if isinstance(lines, list) else ""
    return CellError(
        name=name,
        value=_COLOURS.sub("", str(content.get("evalue") or "")),
        traceback=_COLOURS.sub("", traceback),
        cause=_CAUSES.get(name, "exception"),
    )
