"""The start-up hook of every IPython kernel: charts, tables, interrupts, and a place for pip.

It imports neither matplotlib nor pandas, and leaves no name among the user's variables.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import shlex
import signal
import site
import sys
import sysconfig
import tempfile
import warnings
import zlib
from contextlib import suppress
from glob import glob
from typing import Any

TABLE = "application/vnd.dataresource+json"
TABLE_ROWS = 1000
TABLE_CELLS = 50_000


def _charts(shell: Any) -> None:
    # Images often set Agg, which draws nothing that could be sent back.
    if hasattr(shell, "kernel") and importlib.util.find_spec("matplotlib_inline"):
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"


def _as_table(value: Any) -> Any:
    frame = value.to_frame() if value.ndim == 1 else value
    head = frame.head(min(TABLE_ROWS, max(1, TABLE_CELLS // max(1, frame.shape[1]))))
    try:
        names = [" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in head.columns]
        head = head.set_axis(names, axis=1)
        labelled = type(head.index).__name__ != "RangeIndex" or head.index.name is not None
        text = head.to_json(
            orient="table", index=labelled, default_handler=str, double_precision=15
        )
    except Exception:
        return None  # Repeated column names, for one. The text and the HTML still arrive.
    return {**json.loads(text), "total_rows": len(frame)}


def _tables(shell: Any) -> None:
    formatters = importlib.import_module("IPython.core.formatters")
    formatter = formatters.JSONFormatter(parent=shell.display_formatter)
    formatter.format_type, formatter.print_method = TABLE, "_repr_data_resource_"
    for name, module in (("DataFrame", "frame"), ("Series", "series")):
        for place in ("pandas", f"pandas.core.{module}"):  # pandas 3, and those before it.
            formatter.for_type_by_name(place, name, _as_table)
    shell.display_formatter.formatters[TABLE] = formatter
    if hasattr(shell, "kernel"):
        shell.display_formatter.active_types = [*shell.display_formatter.active_types, TABLE]


def _messages(shell: Any) -> None:
    """Jupyter's encoder gives up on half a surrogate pair, and the message is never sent."""
    if not hasattr(shell, "kernel"):
        return
    session = shell.kernel.session
    usual = session.pack

    def pack(value: Any) -> Any:
        try:
            return usual(value)
        except (ValueError, TypeError):
            return json.dumps(value, default=repr, skipkeys=True).encode()

    session.pack = pack
    # It mends a NaN or a date by itself, and would say so in the cell's own stderr.
    warnings.filterwarnings("ignore", "Message serialization failed", UserWarning)


def _interrupts(shell: Any) -> None:
    """ipykernel does not wake its event loop to interrupt a cell that is in an `await`.

    Once asyncio has a handler for one signal, every signal wakes it. This one is ignored anyway.
    """
    if hasattr(shell, "kernel"):
        loop = importlib.import_module("tornado.ioloop").IOLoop.current().asyncio_loop
        loop.add_signal_handler(signal.SIGURG, lambda: None)
        signal.siginterrupt(signal.SIGURG, True)  # The bridge sends it to end a blocking call.


def _write(path: str, text: str, mode: int = 0o644) -> None:
    """Atomic, since two kernels may start at once."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    fd, draft = tempfile.mkstemp(dir=os.path.dirname(path))
    with open(fd, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
    os.chmod(draft, mode)
    os.replace(draft, path)


def _can_install_in_place() -> bool:
    managed = os.path.exists(f"{sysconfig.get_path('stdlib')}/EXTERNALLY-MANAGED")
    return (
        os.access(sysconfig.get_path("purelib"), os.W_OK)
        and not (managed and sys.prefix == sys.base_prefix)
        and importlib.util.find_spec("pip") is not None
    )


def _layer_environment(top: str) -> str:
    """Make a virtual environment that also sees this one's packages, and import from it first.

    Unlike --user, --target and --prefix, this lets pip both reuse and upgrade what is read-only.
    """
    packages = "{}/lib/python{}.{}/site-packages".format(top, *sys.version_info)
    below = [p for p in sys.path if p.endswith(("site-packages", "dist-packages"))]
    lines = [f"import site; site.addsitedir({path!a})" for path in below]
    if importlib.util.find_spec("pip") is None:  # As in uv's environments. A wheel can be imported.
        bundled = f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled"
        lines += (glob(f"{bundled}/pip-*.whl") + glob("/usr/share/python-wheels/pip-*.whl"))[:1]
    _write(f"{packages}/_below.pth", "\n".join(lines) + "\n")
    real = os.path.realpath(sys.executable)
    _write(f"{top}/pyvenv.cfg", f"home = {os.path.dirname(real)}\n")
    for name in ("python", "python3"):
        with suppress(FileExistsError):
            os.symlink(real, f"{top}/bin/{name}")
    sys.path.insert(sys.path.index(below[0]) if below else len(sys.path), packages)
    site.addsitedir(packages)
    os.environ["VIRTUAL_ENV"] = top
    return f"{top}/bin/python"


def _packages(shell: Any) -> None:
    key = zlib.crc32(os.fsencode(sys.prefix + sys.version))
    top = os.path.expanduser(f"~/.pinfold-kernel/{key:08x}")
    os.makedirs(f"{top}/bin", 0o700, exist_ok=True)
    scripts = os.path.dirname(sys.executable)
    if not _can_install_in_place():
        sys.executable = _layer_environment(top)  # It is what %pip runs.
    for name in ("pip", "pip3"):
        command = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m pip "$@"\n'
        _write(f"{top}/bin/{name}", command, 0o755)
    os.environ["PATH"] = f"{top}/bin:{scripts}:{os.environ.get('PATH', os.defpath)}"


def load(shell: Any) -> None:
    if getattr(shell, "pinfold_hook", None):
        return
    shell.pinfold_hook = load.__code__.co_filename
    failures = []
    for step in (_messages, _interrupts, _charts, _tables, _packages):
        try:
            step(shell)
        except Exception as error:
            what = step.__name__.strip("_")
            failures.append(f"pinfold: the start-up hook could not set up {what}: {error}\n")

    def report(_: object = None) -> None:
        # Nobody is listening at start-up, so this waits for the first cell.
        sys.stderr.write("".join(failures))
        failures.clear()

    if failures:
        shell.events.register("pre_run_cell", report)


if __name__ == "pinfold_hook":
    load(importlib.import_module("IPython").get_ipython())
