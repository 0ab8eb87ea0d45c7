"""The agent's home: its login, which all checkouts share, and the user's own settings."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from pinfold.cli.agent.preset import Preset
from pinfold.cli.messages import say
from pinfold.rootfs.mount import follow_links, within
from pinfold.spec.errors import FileError, printable

if TYPE_CHECKING:
    from pinfold.client.blocking import Files

MAX_LINKS = 200
MAX_COPIED = 64 << 20
_CREDENTIAL = re.compile(
    rb"""(?i)(api.?key|token|secret|password)["']?\s*[:=]\s*["']?[\w.+/-]{16}"""
)


def _real(path: str, writable: list[str]) -> str | None:
    """None if it is missing, or if a sandbox could have chosen where it leads."""
    real, links = follow_links(path)
    planted = any(within(link.dest, top) for link in links for top in writable)
    if planted and not any(within(real, top) for top in writable):
        say(f"{printable(path)} is left out, as it leads through a link that a sandbox can write")
        return None
    return real if os.path.exists(real) else None


def _is_skill(path: str) -> bool:
    """Only such a thing is followed out of a directory, whoever may have made the link."""
    return os.path.isfile(path if path.endswith(".md") else f"{path}/SKILL.md")


def volumes(preset: Preset, writable: list[str]) -> list[list[str]]:
    """For a `Supplement`."""
    found = {}
    for number, path in enumerate(preset.keep):
        suffix = re.sub(r"[^A-Za-z0-9]+", "-", path[1:]) if number else ""
        found[path] = [f"agent-{preset.name}{suffix}", path, "rw"]
    for path in preset.show:
        if (real := _real(os.path.expanduser(path), writable)) and os.path.isdir(real):
            found[path] = [real, path, "ro"]
            for target, source in _linked(path, real, writable):
                covered = (*preset.keep, *preset.show, *writable)
                if not any(within(target, top) or within(top, target) for top in covered):
                    found[target] = [source, target, "ro"]
    return [*found.values()]


def _linked(path: str, real: str, writable: list[str]) -> Iterator[tuple[str, str]]:
    """Where each link in a shown directory leads inside, and what belongs there."""
    with os.scandir(real) as scan:
        links = sorted(entry.path for entry in scan if entry.is_symlink())
    for link in links[:MAX_LINKS]:
        target = os.path.normpath(os.path.join(path, os.readlink(link)))
        if target.startswith(("~/", "/")) and (source := _real(link, writable)):
            yield from [(target, source)] * _is_skill(source)


def _contents(real: str, writable: list[str]) -> dict[str, tuple[bytes, int]] | None:
    """Each file by its path below `real`, with its mode. None if they are too large."""
    found, room, queue, seen = {}, MAX_COPIED, [("", real)], {real}
    for name, path in queue:
        info = os.stat(path)
        if (room := room - (info.st_size if stat.S_ISREG(info.st_mode) else 0) - 4096) < 0:
            return None
        if stat.S_ISREG(info.st_mode):
            with open(path, "rb") as file:
                found[name] = file.read(), 0o755 if info.st_mode & 0o100 else 0o644
        for child in sorted(os.listdir(path)) if stat.S_ISDIR(info.st_mode) else ():
            source = f"{path}/{child}"
            if os.path.islink(source):
                source = _real(source, writable) or ""
                if source in seen or not _is_skill(source):
                    continue
                seen.add(source)
            if child not in (".git", "node_modules"):
                queue.append((f"{name}/{child}", source))
    return found


def copy_in(preset: Preset, files: Files, home: str, writable: list[str]) -> None:
    """What an agent rewrites is copied, and again whenever the host's has changed."""
    for path in preset.copy:
        real = _real(os.path.expanduser(path), writable)
        if (contents := _contents(real, writable) if real else {}) is None:
            say(f"{path} is left out, as it is over {MAX_COPIED >> 20} MiB")
            continue
        target = home.rstrip("/") + path[1:]
        stamp = f"{os.path.dirname(target)}/.{os.path.basename(target)}.copied-by-pinfold"
        digest = hashlib.sha256(repr(contents).encode()).hexdigest().encode() if contents else b""
        try:
            if digest == (files.read(stamp, length=64) if files.exists(stamp) else b""):
                continue
            for old in (stamp, target):
                with suppress(FileError):
                    files.remove(old, recursive=True)
            for name, (content, mode) in contents.items():
                files.write(target + name, content, mode=mode)
            if contents:
                files.write(stamp, digest)
        except FileError as error:
            say(f"{path} could not be copied into the sandbox: {error}")
        if "" in contents and _CREDENTIAL.search(contents[""][0]):
            say(f"{path} seems to hold a credential, and the agent can read its copy")


def seed(preset: Preset, files: Files, home: str) -> None:
    """Text is written if the file is missing. A table gives a JSON file the keys that it lacks."""
    for path, value in preset.seed.items():
        target = home.rstrip("/") + path[1:]
        with suppress(FileError, ValueError, RecursionError):  # It is the agent's to complain of.
            if isinstance(value, dict):
                old = json.loads(files.read(target, length=1 << 20)) if files.exists(target) else {}
                if (new := _filled(old, value)) != old:
                    files.write(target, json.dumps(new, indent=2, default=str))
            elif not files.exists(target):
                files.write(target, value)


def _filled(given: object, defaults: object) -> object:
    if not (isinstance(given, dict) and isinstance(defaults, dict)):
        return given
    return defaults | {key: _filled(value, defaults.get(key)) for key, value in given.items()}
