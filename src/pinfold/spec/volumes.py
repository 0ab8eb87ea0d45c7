"""Bind mounts with a chosen target, and named volumes, spelled as Docker's `-v` spells them."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pinfold.spec.checks import MAX_PATHS, check_path, shown
from pinfold.spec.errors import InvalidError

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}"
_RESERVED = ("/proc", "/sys", "/dev", "/run/pinfold")


class Volume(NamedTuple):
    """`source` is an absolute path of the host, or else a volume's name."""

    source: str
    target: str
    mode: str = "rw"

    @property
    def is_named(self) -> bool:
        return self.source[0] != "/"


def _invalid(message: str) -> InvalidError:
    return InvalidError(message, "volume_invalid")


def check_target(given: object) -> str:
    path = check_path("a volume's target", given)
    target = "/" + posixpath.normpath(path).lstrip("/")
    reserved = any(f"{target}/".startswith(f"{top}/") for top in _RESERVED)
    if reserved or target == "/" or path[0] != "/" or ".." in path.split("/"):
        raise _invalid(
            f"no volume can be mounted at {shown(path)}. Give an absolute path without .., "
            f"other than / and outside {', '.join(_RESERVED)}."
        )
    return target


def parse_volume(entry: object, base: str = "") -> Volume:
    """`SOURCE:TARGET[:MODE]`, or those parts as a tuple. A relative path starts from `base`."""
    parts = entry.split(":") if isinstance(entry, str) else entry
    if not isinstance(parts, list | tuple) or len(parts) not in (2, 3) or "" in parts:
        raise _invalid(f"{shown(entry)} in volumes is not SOURCE:TARGET or SOURCE:TARGET:ro")
    given, target, mode = (*parts, "rw")[:3]
    if mode not in ("ro", "rw"):
        raise _invalid(f"a volume's option is ro or rw, not {shown(mode)}")
    source = check_path("a volume's source", given)
    if isinstance(given, os.PathLike) or source[0] in ".~":
        source = os.path.abspath(os.path.join(base, os.path.expanduser(source)))
    elif source[0] == "/":
        source = "/" + posixpath.normpath(source).lstrip("/")
    elif not re.fullmatch(NAME, source):
        raise _invalid(
            f"{shown(source)} is not a volume's name, which has letters, digits, _ . and -. "
            "For a directory, start with / or ./"
        )
    return Volume(source, check_target(target), mode)


def parse_volumes(entries: object) -> tuple[Volume, ...]:
    if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
        raise _invalid('volumes is a list, such as ["./data:/data:ro", "cache:/cache"]')
    volumes = tuple(dict.fromkeys(map(parse_volume, entries)))
    if len(volumes) > MAX_PATHS:
        raise _invalid(f"volumes has {len(volumes)} entries, and the limit is {MAX_PATHS}")
    targets = [volume.target for volume in volumes]
    if twice := [target for target in targets if targets.count(target) > 1]:
        raise _invalid(f"two volumes are mounted at {shown(twice[0])}")
    return volumes
