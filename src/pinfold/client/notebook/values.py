"""What running code gives back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from pinfold.spec.values import _Value

TABLE = "application/vnd.dataresource+json"

CellCause = Literal[
    "exception",
    "interrupted",
    "timeout",
    "output_limit",
    "input_unavailable",
    "out_of_memory",
    "too_many_processes",
    "disk_full",
    "kernel_died",
]


class CodeContext(_Value):
    """One kernel and its variables. A language's default context has the language for its id."""

    id: str
    language: str
    cwd: str | None


class CellText(_Value):
    """A piece of what a cell printed."""

    stream: Literal["stdout", "stderr"]
    text: str


class Display(_Value):
    """Something that a cell showed. `data` maps MIME types to JSON values, as in a notebook.

    `main` marks the value of the cell's last expression. A display with the `id` of an earlier one
    replaces it.
    """

    data: dict[str, Any]
    metadata: dict[str, Any]
    main: bool
    id: str | None

    def __repr__(self) -> str:
        return f"<Display {', '.join(map(repr, self.data))}>"

    def _decoded(self, kind: str) -> bytes | None:
        from binascii import a2b_base64

        return a2b_base64(self.data[kind]) if kind in self.data else None

    @property
    def text(self) -> str | None:
        """The display as plain text, or None if it has no such form."""
        return self.data.get("text/plain")

    @property
    def html(self) -> str | None:
        """The display as HTML, or None if it has no such form."""
        return self.data.get("text/html")

    @property
    def markdown(self) -> str | None:
        """The display as Markdown, or None if it has no such form."""
        return self.data.get("text/markdown")

    @property
    def svg(self) -> str | None:
        """The display as an SVG document, or None if it has no such form."""
        return self.data.get("image/svg+xml")

    @property
    def png(self) -> bytes | None:
        """The display as the bytes of a PNG image, or None if it has no such form."""
        return self._decoded("image/png")

    @property
    def jpeg(self) -> bytes | None:
        """The display as the bytes of a JPEG image, or None if it has no such form."""
        return self._decoded("image/jpeg")

    @property
    def json(self) -> Any:
        """The display as decoded JSON, or None if it has no such form."""
        return self.data.get("application/json")

    @property
    def table(self) -> list[dict[str, Any]] | None:
        """The first rows of a DataFrame or a Series."""
        table = self.data.get(TABLE)
        rows = table.get("data") if isinstance(table, dict) else None
        return rows if isinstance(rows, list) and all(isinstance(r, dict) for r in rows) else None


class CellError(_Value):
    """Why a cell failed. `traceback` is plain text."""

    name: str
    value: str
    traceback: str
    cause: CellCause


class Execution(_Value):
    """What a cell did. `outputs` has its text and its displays, in order.

    `state_lost` says that the context's earlier variables are gone, as its kernel ended before or
    during this cell.
    """

    outputs: Sequence[CellText | Display]
    error: CellError | None
    count: int | None
    state_lost: bool
    duration: float

    def __repr__(self) -> str:
        shown = ("text", "stdout", "stderr", "results", "error", "state_lost")
        parts = (f"{name}={repr(value)[:300]}" for name in shown if (value := getattr(self, name)))
        return f"Execution({', '.join(parts)})"

    def _printed(self, stream: str) -> str:
        return "".join(
            o.text for o in self.outputs if isinstance(o, CellText) and o.stream == stream
        )

    @property
    def ok(self) -> bool:
        """Whether the cell ended without an error."""
        return self.error is None

    @property
    def stdout(self) -> str:
        """All that the cell printed to standard output."""
        return self._printed("stdout")

    @property
    def stderr(self) -> str:
        """All that the cell printed to standard error."""
        return self._printed("stderr")

    @property
    def results(self) -> list[Display]:
        """What the cell displayed, in order, with the value of its last expression."""
        return [output for output in self.outputs if isinstance(output, Display)]

    @property
    def text(self) -> str | None:
        """The value of the last expression, as text."""
        return next((result.text for result in reversed(self.results) if result.main), None)
