"""What the store hands out. On the path that creates a sandbox, so it imports next to nothing."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from pinfold.kernel.atfork import close_private

# (layer digest, stage, bytes done, bytes in all), from any thread. A layer goes through
# "waiting", "downloading", "unpacking" and "done", and may skip the middle two.
Progress = Callable[[str, str, int, int], None]

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's.
RUN_FIELDS = ("Env", "User", "WorkingDir", "Entrypoint", "Cmd", "Shell")


class ImageConfig:
    """How an image asks to be run. What it leaves unset is empty."""

    def __init__(self, run: dict[str, Any], raw: bytes) -> None:
        pairs = (item.partition("=") for item in run.get("Env") or ())
        self.env: dict[str, str] = {name: value for name, sign, value in pairs if name and sign}
        self.user: str = run.get("User") or ""
        self.workdir: str = run.get("WorkingDir") or ""
        self.entrypoint = _words(run.get("Entrypoint"))
        self.cmd = _words(run.get("Cmd"))
        self._raw = raw

    @property
    def raw(self) -> dict[str, Any]:
        """A fresh copy of the whole OCI config document. Run settings are under "config"."""
        document: dict[str, Any] = json.loads(self._raw)
        return document


def _words(value: list[str] | str | None) -> tuple[str, ...]:
    return (value,) if value and isinstance(value, str) else tuple(value or ())


class Image(NamedTuple):
    """A stored image. Its id is the digest of its config, as under Docker."""

    id: str
    config: ImageConfig


class Lease:
    """Keeps an image and its unpacked layers in the store until closed.

    `layers` are overlayfs lower folders, bottom first. There is always at least one, none is
    repeated, and the last one's own mode and owner are those of the image's root.
    """

    def __init__(self, fd: int, image: Image, layers: list[str]) -> None:
        self._fd = [fd]
        self.image = image
        self.layers = layers

    def fileno(self) -> int:
        """The lock itself. A process that is passed a copy keeps the lease alive after ours."""
        if not self._fd:
            raise ValueError("the lease is closed")
        return self._fd[0]

    def close(self) -> None:
        try:
            fd = self._fd.pop()  # Atomic, so two threads cannot both close it.
        except IndexError:
            return
        close_private(fd)

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
