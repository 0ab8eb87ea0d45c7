"""What the host's merged files held when the two sides were last in step."""

from __future__ import annotations

import os


class Bases:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def _path(self, name: str) -> str:
        if "/" in name:  # The sandbox chooses these, and must not be able to make two collide.
            from hashlib import sha256

            name = sha256(os.fsencode(name)).hexdigest()
        return f"{self._folder}/base.{name}"

    def get(self, name: str) -> bytes:
        try:
            with open(self._path(name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def keep(self, name: str, content: bytes) -> None:
        path = self._path(name)
        if content or os.path.exists(path):
            replace(path, content)


def replace(path: str, content: bytes) -> None:
    with open(new := f"{os.path.dirname(path)}/new", "wb") as file:
        file.write(content)
    os.rename(new, path)
