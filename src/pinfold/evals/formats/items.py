"""Questions, and the sources that answers may draw on."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pinfold.evals.formats.sheets import Columns, Row
from pinfold.evals.formats.text import digest, fault, quoted

MAX_ITEMS = 100_000
MAX_PYTHON_LIST = 256 << 10  # Python's parser takes 500 times as much memory.
_YES = {"true", "yes", "y", "t", "1", "1.0", "x", "verdadero", "sí", "si", "wahr", "ja", "vrai"}
_NO = {"false", "no", "n", "f", "0", "0.0", "falso", "falsch", "nein", "faux", "non"}
_LANGUAGES = {"english": "en", "spanish": "es", "español": "es", "french": "fr", "german": "de"}
_SHEET_ERROR = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|ERROR!)")
_NOTHING = ("NA", "N/A", "n/a", "NULL", "null", "None", "NaN", "nan", "\\N", "-")


class Item(NamedTuple):
    id: str
    lang: str
    behavior: str
    prompt: str
    expected: str = ""
    load_bearing: bool = False
    adversarial: bool = False
    fact_id: str = ""
    group: str = ""
    sources: tuple[str, ...] = ()
    answering_sources: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()
    forbidden_claims: tuple[str, ...] = ()
    translation: Any = None
    files: Any = None  # See `payload.py`.
    check: str | tuple[str, ...] = ""
    check_files: Any = None
    protected: tuple[str, ...] = ()

    def fields(self) -> dict[str, Any]:
        """What is stored. Leaving defaults out keeps fingerprints stable when a field is added."""
        return {name: value for name, value in self._asdict().items() if value}


class Source(NamedTuple):
    id: str
    text: str
    title: str = ""
    url: str = ""


ITEM_COLUMNS = Columns(
    Item._fields,
    {
        "question": "prompt",
        "item_id": "id",
        "question_id": "id",
        "language": "lang",
        "behaviour": "behavior",
        "answer": "expected",
        "expected_answer": "expected",
        "source": "sources",
        "loadbearing": "load_bearing",
    },
    "prompt",
)
SOURCE_COLUMNS = Columns(Source._fields, {"source_id": "id", "content": "text"}, "text")


class _Fields:
    """A row's values, whether they came typed from JSON or as text from a spreadsheet."""

    def __init__(self, row: Row) -> None:
        self.where, self.values = row

    def text(self, name: str, default: str | None = None) -> str:
        value = self.values.get(name)
        if type(value) in (int, float):
            value = str(value)
        if value is not None and not isinstance(value, str):
            raise fault(self.where, f"{name} must be text, not {quoted(value)}")
        if value and _SHEET_ERROR.fullmatch(value):
            raise fault(self.where, f"{name} holds the spreadsheet error {value}")
        if value and re.search("[\0\ud800-\udfff]", value):
            raise fault(self.where, f"{name} has a NUL or half of a surrogate pair")
        if value and value.strip():
            return value
        if default is None:
            raise fault(self.where, f"{name} is missing or empty")
        return default

    def _absent(self, name: str) -> bool:
        value = self.values.get(name)
        return value is None or (isinstance(value, str) and value.strip() in ("", *_NOTHING))

    def optional(self, name: str) -> str:
        return "" if self._absent(name) else self.text(name).strip()

    def flag(self, name: str) -> bool:
        word = "no" if self._absent(name) else str(self.values[name]).strip().lower()
        if word not in _YES and word not in _NO:
            raise fault(self.where, f"{name} must be true or false, not {quoted(word)}")
        return word in _YES

    def strings(self, name: str, separators: str = r"[|\n]") -> tuple[str, ...]:
        value = [] if self._absent(name) else self.values[name]
        if isinstance(value, str):
            value = self._listed(name, value) or re.split(separators, value.removeprefix("[]"))
        values = value if isinstance(value, list) else [value]
        parts = (_Fields((self.where, {name: each})).text(name, "").strip() for each in values)
        return tuple(filter(None, parts))

    def _listed(self, name: str, cell: str) -> list[Any] | None:
        """A list in one cell, as JSON or as pandas writes it."""
        if not re.match(r"""\s*\[\s*["']""", cell):
            return None
        from ast import literal_eval

        for parse in (json.loads, literal_eval)[: 1 + (len(cell) <= MAX_PYTHON_LIST)]:
            try:
                return list(parse(cell.strip()))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
        what = "one" if len(cell) <= MAX_PYTHON_LIST else "JSON, as so long a one must be"
        raise fault(self.where, f"{name} starts like a list, but is not {what}: {quoted(cell)}")

    def command(self, name: str) -> str | tuple[str, ...]:
        value = self.values.get(name)
        value = self._listed(name, value) or value if isinstance(value, str) else value
        if not isinstance(value, list):
            return self.optional(name)
        if not all(isinstance(word, str) for word in value):
            raise fault(self.where, f"{name} must be a string or a list of strings")
        return tuple(value)

    def files(self, name: str) -> Any:
        value = self.values.get(name)
        return value if isinstance(value, dict) else self.optional(name) or None


def _keyword(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".")


def _item(row: Row) -> Item:
    given = _Fields(row)
    prompt = given.text("prompt")
    written = _keyword(given.optional("lang"))
    lang = written.lower().replace("_", "-") or "en"
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z0-9]{1,8})*", lang := _LANGUAGES.get(lang, lang)):
        raise fault(given.where, f"lang must be a code such as en or es, not {quoted(lang)}")
    behavior = _keyword(given.text("behavior", "answer")).lower()
    if behavior not in ("answer", "refuse"):
        raise fault(given.where, f"behavior must be answer or refuse, not {quoted(behavior)}")
    expected = given.text("expected", "")
    item = Item(
        # Unlike a row's number, a hash of the prompt survives sorting the sheet.
        id=(given.text("id") if "id" in given.values else f"q-{digest(prompt)[:8]}").strip(),
        lang=written if "-" in written else lang,
        behavior=behavior,
        prompt=prompt,
        expected="" if behavior == "refuse" and expected in _NOTHING else expected,
        load_bearing=given.flag("load_bearing"),
        adversarial=given.flag("adversarial"),
        fact_id=given.optional("fact_id"),
        group=given.optional("group"),
        sources=given.strings("sources", r"[|\n,;]"),
        answering_sources=given.strings("answering_sources", r"[|\n,;]"),
        forbidden=given.strings("forbidden"),
        forbidden_claims=given.strings("forbidden_claims"),
        translation=given.values.get("translation") or None,
        files=given.files("files"),
        check=given.command("check"),
        check_files=given.files("check_files"),
        protected=given.strings("protected"),
    )
    if behavior == "answer" and not item.expected and not item.check:
        raise fault(given.where, "an item that is to be answered needs expected, or a check")
    if item.check_files and not item.check:
        raise fault(given.where, "it has check_files, but no check to use them")
    return item


def _claim(id: str, where: str, places: dict[str, str]) -> None:
    if id in places:
        line = places[id].rpartition(":")[2]
        raise fault(where, f"the id {quoted(id)} was already used on line {line}")
    if len(places) >= MAX_ITEMS:
        raise fault(where, f"the limit is {MAX_ITEMS:,} rows")
    places[id] = where


def parse_items(rows: Iterable[Row], sources: Mapping[str, Source]) -> list[tuple[str, Item]]:
    """Each item with its place."""
    items: list[tuple[str, Item]] = []
    places: dict[str, str] = {}
    for row in rows:
        item = _item(row)
        _claim(item.id, row[0], places)
        for id in (*item.sources, *item.answering_sources):
            if id not in sources:
                hint = "" if sources else "; name a file of sources in the manifest or in [adapter]"
                raise fault(row[0], f"there is no source {quoted(id)}{hint}")
        items.append((row[0], item))
    return items


def parse_sources(rows: Iterable[Row]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    places: dict[str, str] = {}
    for given in map(_Fields, rows):
        id = given.text("id").strip()
        _claim(id, given.where, places)
        sources[id] = Source(id, given.text("text"), given.text("title", ""), given.optional("url"))
    return sources
