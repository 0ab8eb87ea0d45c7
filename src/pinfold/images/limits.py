"""How much an image may ask of us."""

from __future__ import annotations

import os

from pinfold.spec.errors import ImageError, InvalidError

MAX_LAYERS = 500  # overlayfs stacks no more.
MAX_ENTRIES = 10_000_000
MAX_PATH = 4095
MAX_REMEMBERED = 1 << 30  # Bytes of a layer's folders and deletions, which wait in memory.
MAX_TAR_HEADER = 4 << 20
MAX_MANIFEST = 4 << 20
MAX_CONFIG = 16 << 20
MAX_INDEX_DEPTH = 8
DEFAULT_LAYER_BYTES = 128 << 30
# Trees of stubs that no start has wanted lately may take this share of the objects' size, or else
# this many bytes. ext4 gives each directory a block, so in a store of like images they soon add up.
SPARE_TREE_SHARE, SPARE_TREE_BYTES = 0.03, 16 << 20
WORKING_SET_SECONDS = 3600


def layer_bytes() -> int:
    """The most that one layer may hold, compressed or not."""
    text = os.environ.get("PINFOLD_MAX_LAYER_BYTES", "").strip()
    if not text:
        return DEFAULT_LAYER_BYTES
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text)):
        raise InvalidError("PINFOLD_MAX_LAYER_BYTES must be a whole number of bytes, above 0")
    return int(text)


def too_large(limit: int, what: str = "it") -> ImageError:
    return ImageError(
        f"{what} holds more than {limit:,} bytes; if that is expected, "
        "raise PINFOLD_MAX_LAYER_BYTES",
        "layer_too_large",
    )


def keeps_blobs() -> bool:
    text = os.environ.get("PINFOLD_KEEP_BLOBS", "").strip().lower()
    if text not in ("", "1", "true", "0", "false"):
        raise InvalidError("PINFOLD_KEEP_BLOBS is 1 or 0")
    return text not in ("0", "false")


def store_bytes() -> int | None:
    """The size past which images are evicted."""
    from pinfold.spec.limits import parse_size

    text = os.environ.get(name := "PINFOLD_MAX_IMAGES_SIZE", "").strip()
    return parse_size(name, text) if text else None
