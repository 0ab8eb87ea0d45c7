"""What takes the space in the state directory."""

from __future__ import annotations

from typing import NamedTuple

from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import owner
from pinfold.trees.usage import usage

_PARTS = {
    "snapshots": ("layers", "snapshots"),
    "named_sandboxes": ("sandboxes",),
    "running_sandboxes": ("run",),
    "volumes": ("volumes", "docker"),
    "build_cache_mounts": ("build",),
    "other": ("runtime", "keepers", "server", "reviews"),
}


class DiskUse(NamedTuple):
    parts: dict[str, int]  # In bytes, with the total last.
    saved: int
    sharing: str


def disk_use(state: str) -> DiskUse:
    images = (store := image_store(state)).space()
    parts = {"image_files": images.files, "image_downloads": images.blobs}
    for name, folders in _PARTS.items():
        parts[name] = owner(usage, [f"{state}/{folder}" for folder in folders])
    parts["total"] = sum(parts.values())
    return DiskUse(parts, max(0, images.content - images.files), store.sharing())
