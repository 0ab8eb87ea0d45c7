"""The library's values, as a model reads them. No I/O."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable

from mcp.types import CallToolResult, ImageContent, TextContent

from pinfold.client.notebook.values import CellText, Display, Execution
from pinfold.spec.errors import printable
from pinfold.spec.values import Change, FileInfo, Result

MAX_IMAGE = 3_750_000  # 5 MB in base64, the most that models' APIs commonly take.
MAX_IMAGES = 8
_MAX_PATH = 4096
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBPVP8",
}
_CAUSES = {
    "signalled": "; ended by signal {signal}",
    "timeout": "; timed out after {timeout:g} s",
    "out_of_memory": "; the sandbox ran out of memory",
    "too_many_processes": "; it started more processes than the sandbox allows",
    "disk_full": "; it wrote more than the sandbox's disk limit",
}


def answer(
    *parts: str, images: Iterable[ImageContent] = (), failed: bool = False
) -> CallToolResult:
    *first, last = filter(None, parts)
    text = "".join(part if part.endswith("\n") else part + "\n" for part in first) + last
    # A name that is not UTF-8 holds surrogates, which the SDK could not write.
    text = text.encode("utf-8", "backslashreplace").decode()
    return CallToolResult(content=[TextContent(type="text", text=text), *images], is_error=failed)


def image_type(data: bytes) -> str | None:
    """By its content, since an image that is not what it claims fails a model's whole request."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


def image(data: bytes, kind: str) -> ImageContent:
    return ImageContent(type="image", data=base64.b64encode(data).decode(), mime_type=kind)


def status(result: Result, timeout: float) -> str:
    cause = _CAUSES.get(result.cause, "").format(signal=result.signal, timeout=timeout)
    return f"[exit status {result.exit_code}{cause}]"


def entry(info: FileInfo) -> str:
    name = printable(info.name)
    if info.kind == "symlink":
        return f"{name} -> {printable(info.target or '', _MAX_PATH)}"
    return name + {"directory": "/", "file": f"\t{info.size}"}.get(info.kind, "\t(special file)")


def changes(found: list[Change]) -> str:
    shown = [change for change in found if "/.git/objects/" not in f"/{change.path}"]
    shown.sort(key=lambda change: change.path.startswith("/"))
    lines = [f"{kind} {printable(path, _MAX_PATH)}" for path, kind in shown]
    if hidden := len(found) - len(shown):
        lines.append(f"[and {hidden} among git's objects]")
    return "\n".join(lines) or "[no changes]"


def cell(execution: Execution) -> tuple[str, list[ImageContent]]:
    """A cell's outputs in order, with a numbered mark where each image was."""
    images: list[ImageContent] = []
    parts: list[str] = []
    for output in execution.outputs:
        if isinstance(output, CellText):
            parts.append(output.text)
        else:
            fresh = not parts or parts[-1].endswith("\n")
            parts.append(("" if fresh else "\n") + _display(output, images) + "\n")
    if error := execution.error:
        summary = f"{error.name}: {error.value}"
        said = summary in error.traceback
        parts.append("\n" + (error.traceback if said else f"{error.traceback}\n{summary}").strip())
    return "".join(parts).strip("\n"), images


def _picture(display: Display) -> bytes:
    try:
        return base64.b64decode(
            next((display.data[k] for k in _SIGNATURES if k in display.data), "")
        )
    except (ValueError, TypeError):
        return b""


def _display(display: Display, images: list[ImageContent]) -> str:
    if kind := image_type(data := _picture(display)):
        if len(data) > MAX_IMAGE:
            return f"[an image of {len(data)} bytes is not shown; the limit is {MAX_IMAGE}]"
        if len(images) == MAX_IMAGES:
            return f"[an image is not shown; the limit is {MAX_IMAGES} for one call]"
        images.append(image(data, kind))
        return f"[image {len(images)}]"
    if any(kind.startswith("image/") for kind in display.data):
        return "[an image is not shown, as it is not a PNG, JPEG, GIF or WebP]"
    text = display.markdown or display.text
    # IPython's own wrappers, such as HTML(...), have only their class for plain text.
    if not isinstance(text, str) or text.startswith("<IPython."):
        text = display.html or (text if display.json is None else json.dumps(display.json))
    return str(text or f"[a display of type {printable(', '.join(display.data), 200)}]")
