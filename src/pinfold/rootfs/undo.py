"""What must be undone when a sandbox ends. It is written down first, for any later keeper."""

from __future__ import annotations

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold.rootfs.plan import Plan

_RECORD = "/undo.1"  # The suffix is the format's version.


def record(plan: Plan, cgroup: object) -> None:
    with open(plan["scratch"] + _RECORD, "wb") as file:
        marshal.dump({"cgroup": cgroup, "staged": plan["staged"], **plan["undo"]}, file, 4)


def read(scratch: str) -> dict[str, Any] | None:
    try:
        with open(scratch + _RECORD, "rb") as file:
            undo: dict[str, Any] = marshal.load(file)
    except (OSError, EOFError, ValueError):
        return None
    return undo


def records(run: str, except_for: str = "") -> list[dict[str, Any]]:
    """Those of the sandboxes that have not been removed."""
    found = []
    for keeper in os.listdir(run):
        try:
            boxes = [f"{run}/{keeper}/{name}" for name in os.listdir(f"{run}/{keeper}")]
        except OSError:
            continue
        found += [undo for scratch in boxes if scratch != except_for and (undo := read(scratch))]
    return found


def placeholders_in_use(run: str, except_for: str = "") -> set[str]:
    """The empty folders that live sandboxes made in checkouts, to mount on."""
    return {path for undo in records(run, except_for) for path in undo["placeholders"]}
