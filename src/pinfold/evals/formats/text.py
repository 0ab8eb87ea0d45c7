"""Text and JSON as people save them, and as Pinfold writes them."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from charset_normalizer import from_bytes

from pinfold.spec.errors import FileError, InvalidError, printable

MAX_FILE = 1 << 30
_BLANK = re.compile(r"(?:[\s\ufeff\x1a]+|(?:#|//)[^\n]*)*+")
# Other scripts give runs of high bytes, and Mac Roman puts accents where 1252 has symbols.
_GARBLED = re.compile(rb"[\x80-\xff]{4}|[A-Za-z][\x80-\x84\x86-\x89\x8e\x8f][A-Za-z]")
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"{\\rtf": "rich text",
}


def fault(where: str, message: str) -> InvalidError:
    """Something is wrong in a data file. `where` is its name, with `:LINE` if there is one."""
    return InvalidError(f"{printable(where)}: {message}", "eval_data_invalid")


def quoted(value: object) -> str:
    return printable(repr(value), 80)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word[:100].lower(), list(known), 1, cutoff)), None)


def commonest(names: Iterable[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def read_file(path: str, limit: int = MAX_FILE) -> bytes:
    try:
        info = os.stat(path)
        if stat.S_ISDIR(info.st_mode):
            raise fault(path, "it is a directory, and a file is needed")
        with open(path, "rb") as file:
            data = file.read(info.st_size + 1 if 0 < info.st_size <= limit else limit + 1)
    except OSError as error:
        raise fault(path, f"cannot read it: {error.strerror}") from None
    if len(data) > limit:
        raise fault(path, f"it is over the limit of {limit:,} bytes")
    return data


def write_file(path: str, data: bytes) -> None:
    """Replace a file in one step, so that no reader finds half of it."""
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(draft, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError as error:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise FileError(f"cannot write {printable(path)}: {error.strerror}") from None


def decode(data: bytes, where: str, warnings: list[str]) -> str:
    """The text of a file, with plain newlines."""
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise fault(where, f"it is {kind}, not text; save it as UTF-8 text or CSV")
    # Its ranking can misread valid UTF-8, so here the order decides. 1252 is Excel's plain "CSV".
    order = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    readings = from_bytes(data, 1, cp_isolation=order, threshold=math.inf)
    reading = min(readings, key=lambda each: each.encoding == "cp1252", default=None)
    if reading is None or reading.encoding == "cp1252":
        line = data.count(b"\n", 0, len(data) - len(data.lstrip(bytes(range(128))))) + 1
        if reading is None or _GARBLED.search(data) or not data.decode("utf-8", "ignore").isascii():
            raise fault(f"{where}:{line}", "it is not valid UTF-8; save it as UTF-8")
        warnings.append(f"{printable(where)}:{line}: not UTF-8, so it was read as Windows-1252")
    text = str(reading)
    text = re.sub(r"\r+\n?", "\n", text) if "\r" in text else text
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(f"{where}:{line}", "it has a NUL byte; save it as UTF-8 text")
    return _unfenced(text.lstrip("\ufeff").removesuffix("\x1a"))


def _unfenced(text: str) -> str:
    """Text copied from a README may still have its code fence. Lines keep their numbers."""
    if (opening := re.match(r"(\s*)```\w*[ \t]*(?=\n)", text)) and text.rstrip().endswith("\n```"):
        return opening[1] + text[opening.end() :].rstrip()[:-3]
    return text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError(f"the key {quoted(commonest(name for name, _ in pairs))} is there twice")
    return found


def _no_constant(name: str) -> None:
    """pandas writes an empty cell as NaN."""
    if name != "NaN":
        raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_no_constant)


def json_objects(text: str, where: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, with its place as FILE:LINE. They may span lines, or form one array."""
    at = _skip(text, 0)
    listed = text.startswith("[", at)
    at, line, counted = _skip(text, at + listed), 1, 0
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if listed and text[at] == "]":
            at, listed = _skip(text, at + 1), False
            continue
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A value that is cut short is only noticed on the next line.
            start = f" (the value starts on line {line})" if error.lineno != line else ""
            before = text[max(0, error.pos - 200) : error.pos + 1]
            comma = re.search(r",\s*[]}]$", before)
            why = "remove the comma before the closing bracket" if comma else error.msg
            why = f"not JSON at column {error.colno}: {why}{start}"
            raise fault(f"{where}:{error.lineno}", why) from None
        except (ValueError, RecursionError) as error:
            why = str(error) if isinstance(error, ValueError) else "it is nested too deeply"
            raise fault(f"{where}:{line}", why) from None
        if not isinstance(value, dict):
            raise fault(f"{where}:{line}", f"expected a JSON object, not {quoted(value)}")
        yield f"{where}:{line}", value
        at = _skip(text, at)
        at = _skip(text, at + 1) if text.startswith(",", at) else at
    if listed:
        raise fault(f"{where}:{line}", "the array is never closed; is the file cut short?")


def _skip(text: str, at: int) -> int:
    match = _BLANK.match(text, at)
    return match.end() if match else at


def json_object(text: str, where: str) -> dict[str, Any]:
    found = [value for _, value in json_objects(text, where)]
    if len(found) != 1:
        raise fault(where, f"expected one JSON object, and found {len(found)}")
    return found[0]


def to_json(value: object, indent: int | None = None) -> bytes:
    # Half a surrogate pair cannot be UTF-8, and its backslash form is also its JSON escape.
    text = json.dumps(value, ensure_ascii=False, indent=indent, allow_nan=False)
    return text.encode("utf-8", "backslashreplace") + b"\n"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
