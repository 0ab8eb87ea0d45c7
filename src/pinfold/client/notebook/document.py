"""An .ipynb file: reading one, and putting into it what its cells did."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable
from typing import Any

from pinfold.client.notebook.messages import mapping
from pinfold.client.notebook.values import CellError, CellText, Display
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.extras import needing

MAX_FILE = 1 << 30


def _nbformat() -> Any:
    with needing("notebook", "reading a notebook"):
        import nbformat
    return nbformat


class Document:
    """A notebook, less the outputs of any earlier run. `cells` are those that are to be run."""

    def __init__(self, data: bytes, name: str) -> None:
        nbformat = _nbformat()
        try:
            if len(data) > MAX_FILE:
                raise ValueError(f"it is over the limit of {MAX_FILE} bytes")
            text = data.decode(json.detect_encoding(data))
            if "nbformat" not in mapping(json.loads(text)):
                raise ValueError('it has no "nbformat"')
            with warnings.catch_warnings(action="ignore"):
                book = nbformat.convert(nbformat.reader.reads(text), 4)
                code = [cell for cell in book.cells if cell.cell_type == "code"]
                for cell in code:
                    cell.outputs, cell.execution_count = [], None
                    mapping(cell.get("metadata")).pop("execution", None)
                nbformat.validate(book, relax_add_props=True)
        except Exception as error:  # nbformat lets through whatever a wrong shape causes.
            why = printable(str(error).partition("\n")[0], 200)
            message = f"{printable(name)} is not a Jupyter notebook: {why}"
            raise InvalidError(message, "notebook_invalid") from None
        self._book = book
        self.cells: list[Any] = [
            cell for cell in code if cell.source.strip() and not tagged(cell, "skip-execution")
        ]

    @property
    def kernels(self) -> list[str]:
        """What it asks for, best first. The kernel's name may exist only for its author."""
        spec, info = (mapping(self._book.metadata.get(k)) for k in ("kernelspec", "language_info"))
        names = (spec.get("name"), spec.get("language"), info.get("name"))
        return [name for name in names if name and isinstance(name, str)] or ["python"]

    def record(
        self,
        cell: Any,
        outputs: Iterable[CellText | Display],
        error: CellError | None = None,
        count: int | None = None,
    ) -> None:
        nodes: list[dict[str, Any]] = []
        node: dict[str, Any]
        for item in outputs:
            if isinstance(item, Display):
                node = {"output_type": "display_data", "data": item.data, "metadata": item.metadata}
                if item.main:
                    node |= {"output_type": "execute_result", "execution_count": count}
                nodes.append(node)
            elif nodes and nodes[-1].get("name") == item.stream:
                nodes[-1]["text"].append(item.text)
            else:
                nodes.append({"output_type": "stream", "name": item.stream, "text": [item.text]})
        nodes = [
            node | {"text": "".join(node["text"])} if "text" in node else node for node in nodes
        ]
        if error:
            lines = error.traceback.splitlines()
            if error.cause != "exception" or not lines:  # Viewers show nothing but the traceback.
                lines.append(f"{error.name}: {error.value}")
            fields = {"ename": error.name, "evalue": error.value, "traceback": lines}
            nodes.append({"output_type": "error", **fields})
        cell.outputs, cell.execution_count = _nbformat().from_dict(nodes), count

    def to_bytes(self) -> bytes:
        text: str = _nbformat().v4.writes(self._book)
        # Half of a surrogate pair, in the author's own text, goes back as the escape that it was.
        return text.encode("utf-8", "backslashreplace") + b"\n"


def tagged(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())
