"""Showing and applying what a named sandbox under review holds back."""

from __future__ import annotations

import os
from typing import Any

from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.named.served import WithFds


def show(handle: LocalHandle, seen: object) -> WithFds:
    held = handle.review()
    shown = {"seen": seen, "changes": [(each.path, each.kind) for each in held.changes]}
    return WithFds(shown, [os.open(held._diff_file(), os.O_RDONLY)])


def apply(handle: LocalHandle, **options: Any) -> list[str]:
    return handle.review()._apply(**options)
