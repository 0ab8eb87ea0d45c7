"""Progress, drawn on standard error if that is a terminal, and gone when the work is done."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from pinfold.spec.errors import printable

if TYPE_CHECKING:
    import rich.progress

    from pinfold.images.model import Progress
    from pinfold.spec.images import ImageEvent, Listener


def _display(*columns: rich.progress.ProgressColumn) -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import Progress

    return Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


def _text() -> rich.progress.ProgressColumn:
    from rich.progress import TextColumn

    return TextColumn("{task.description}", markup=False)


@contextmanager
def working(title: str, *, sized: bool = False) -> Iterator[Callable[[int], object]]:
    """For work of unknown length. If it is `sized`, report the bytes of each piece."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress

    sizes = (progress.FileSizeColumn(), progress.TransferSpeedColumn()) if sized else ()
    with _display(progress.SpinnerColumn(), _text(), *sizes, progress.TimeElapsedColumn()) as shown:
        task = shown.add_task(title, total=None)
        yield lambda count: shown.advance(task, count)


@contextmanager
def counting() -> Iterator[Callable[[int, int, str], object]]:
    """For work in steps. Report how many are done, of how many, and a remark."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with _display(*columns, _text()) as shown:
        task = shown.add_task("", total=None)
        yield lambda done, total, text: shown.update(
            task, completed=done, total=total, description=text
        )


@contextmanager
def pull_progress(title: str) -> Iterator[Progress | None]:
    """Give the callback that the image store takes, or None when standard error is no terminal.

    Until a layer is reported nothing is drawn or imported, so a present image costs nothing.
    """
    if not sys.stderr.isatty():
        yield None
        return
    with closing(_Bars(title)) as bars:
        yield bars.update


@contextmanager
def build_progress() -> Iterator[Listener]:
    """Steps and their output stay on the screen. The bars of a pull go when it ends."""
    bars: list[_Bars] = []
    making = threading.Lock()

    def show(event: ImageEvent) -> None:
        if event.kind == "layer":
            with making:
                bars[:] = bars or [_Bars("Pulling")]
            if sys.stderr.isatty():
                bars[0].update(event.layer, event.text, event.done, event.total)
            return
        if bars:
            bars.pop().close()
        lines = {"step": f"[{event.done}/{event.total}] {event.text}", "cached": "  cached"}
        print(lines.get(event.kind, f"  {event.text}"), file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        for each in bars:
            each.close()


class _Bars:
    """One line for the image, and one for each layer at work: 500 would not fit on a screen."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._lock = threading.Lock()
        self._closed = False
        self._display: rich.progress.Progress | None = None
        self._rows: dict[str, rich.progress.TaskID] = {}
        self._layers: dict[str, tuple[int, int]] = {}
        self._finished: set[str] = set()

    def update(self, layer: str, stage: str, done: int, total: int) -> None:
        with self._lock:
            if self._closed:
                return
            display = self._display or self._start()
            self._layers[layer] = done, total
            if stage == "done":
                self._finished.add(layer)
            active = stage == "unpacking" or (stage.endswith("loading") and done < total)
            if active and layer not in self._rows and len(self._rows) < 8:
                self._rows[layer] = display.add_task(f"  {layer[7:19]}", stage=stage)
            if active and layer in self._rows:
                display.update(self._rows[layer], completed=done, total=total, stage=stage)
            elif layer in self._rows:
                display.remove_task(self._rows.pop(layer))
            display.update(
                self._whole,
                completed=sum(done for done, _ in self._layers.values()),
                total=sum(total for _, total in self._layers.values()),
                stage=f"{len(self._finished)}/{len(self._layers)} layers",
            )

    def _start(self) -> rich.progress.Progress:
        from rich import progress

        stage = progress.TextColumn("{task.fields[stage]}")
        self._display = _display(_text(), progress.BarColumn(), progress.DownloadColumn(), stage)
        self._whole = self._display.add_task(printable(self._title, 40), stage="")
        self._display.start()
        return self._display

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._display:
                self._display.stop()
