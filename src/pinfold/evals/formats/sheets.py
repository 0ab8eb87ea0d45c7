"""Rows from CSV or JSON Lines, with their fields under the names that Pinfold uses."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pinfold.evals.formats.text import MAX_FILE, commonest, fault, json_objects, nearest, quoted
from pinfold.spec.errors import printable

Row = tuple[str, dict[str, Any]]  # FILE:LINE, and the fields.
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
MAX_COLUMNS = 16_384  # A spreadsheet's.
MAX_UNUSED = 1000


class Columns(NamedTuple):
    known: tuple[str, ...]
    aliases: Mapping[str, str]
    essential: str  # The header is the first row that has it.

    def name(self, heading: str) -> str:
        key = _plain(heading)
        return self.aliases.get(key, key)


@lru_cache(1024)
def _plain(heading: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading[:1000])
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def read_rows(text: str, where: str, columns: Columns, warnings: list[str]) -> Iterator[Row]:
    """The content decides the format, since a file's ending is so often wrong."""
    if re.match(r"(?:\s++|(?:#|//).*\n)*+(?:\{|\[\s*[{\]])", text):
        rows = json_objects(text, where)
    else:
        rows = _csv_rows(text, where, columns, warnings)
    unused: set[str] = set()
    for place, given in rows:
        fields: dict[str, Any] = {}
        for heading, value in given.items():
            name = columns.name(heading)
            if name not in columns.known:
                if heading not in unused:
                    _note_unused(heading, place, columns, warnings)
                    unused.add(heading)
                    if len(unused) > MAX_UNUSED:
                        raise fault(place, f"over the limit of {MAX_UNUSED:,} fields are not used")
            elif name in fields:
                raise fault(place, f"{quoted(heading)} gives {name} a second time")
            else:
                fields[name] = value
        yield place, fields


def _note_unused(heading: str, place: str, columns: Columns, warnings: list[str]) -> None:
    if close := nearest(columns.name(heading), columns.known, 0.8):
        raise fault(place, f"there is no field {quoted(heading)}; did you mean {close}?")
    warnings.append(f"{printable(place)}: the field {quoted(heading)} is not used")


def _records(text: str, where: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_FILE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        why = 'a quoted cell does not end at its closing quote; write a quote inside one as ""'
        raise fault(f"{where}:{line}", why) from None


def _find_header(text: str, where: str, columns: Columns) -> tuple[int, str]:
    """How many lines come before the header, and the delimiter that finds most fields in it."""
    best = (0, 0, ",")
    for skipped, line in enumerate(text.split("\n", _MAX_TITLE_ROWS + 1)[: _MAX_TITLE_ROWS + 1]):
        for delimiter in _DELIMITERS:
            names = {columns.name(cell[:100]) for cell in line.split(delimiter, MAX_COLUMNS)}
            found = len(names.intersection(columns.known))
            if columns.essential in names and found > best[0]:
                best = (found, skipped, delimiter)
        if best[0] > 1:
            break
    if not best[0]:
        why = f"found no header with a {columns.essential} column; it must be CSV or JSON Lines"
        raise fault(f"{where}:1", why if text.strip() else "the file is empty")
    return best[1:]


def _csv_rows(text: str, where: str, columns: Columns, warnings: list[str]) -> Iterator[Row]:
    skipped, delimiter = _find_header(text, where, columns)
    *title, body = text.split("\n", skipped)
    if any(re.search(r"\w", line) and not line.lower().startswith("sep=") for line in title):
        warnings.append(
            f"{printable(where)}: skipped the title above the header, line {skipped + 1}"
        )
    # Blanks after a closing quote are common in typed files, and a strict reader refuses them.
    gap = rf'("(?:[^"]|"")*+") *(?={re.escape(delimiter)}|$)'
    body = re.sub(rf"(?m)(?:^|(?<={re.escape(delimiter)})) *{gap}", r"\1", body)
    records = _records("\n" * skipped + body, where, delimiter)
    line, header = next(records)
    if len(header) > MAX_COLUMNS:
        raise fault(f"{where}:{line}", f"it has more than the limit of {MAX_COLUMNS:,} columns")
    named = [heading for heading in header if heading]
    if len(set(named)) != len(named):
        raise fault(f"{where}:{line}", f"two columns are called {quoted(commonest(named))}")
    first_named = header.index(named[0])
    for line, cells in records:
        if cells == header or (cells[0].startswith("# ") and not any(cells[1:])):
            continue
        for at, cell in enumerate(cells):
            # pandas and R number their rows in a first column that has no name.
            if cell and at >= first_named and not (at < len(header) and header[at]):
                why = f"{quoted(cell)} is under no heading; quote any cell that has a {delimiter!r}"
                raise fault(f"{where}:{line}", why)
        yield f"{where}:{line}", {h: cell for h, cell in zip(header, cells, strict=False) if h}
