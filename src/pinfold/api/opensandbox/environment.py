"""What OpenSandbox adds to a command: the variables in the file at $EXECD_ENVS, and its folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress

from pinfold.client.sandbox import AsyncSandbox, handle_of
from pinfold.service.files.filesystem import Filesystem
from pinfold.service.tenants.fairness import pace
from pinfold.spec.checks import check_path
from pinfold.spec.errors import FileError, InvalidError

_DEFAULT_FILE = "/tmp/.execd-envs"
_MAX_FILE = 2 << 20
_MAX_VARIABLES = 4096
_LONGEST = 127 * 1024  # Else no command could start to fix it.
_ENTRY = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([A-Za-z_]\w*)=(?:'([^']*)'|"((?:[^"\\]++|\\.)*+)"|([^\n]*))""",
    re.MULTILINE | re.DOTALL | re.ASCII,
)
_REFERENCE = r"\$(?:([A-Za-z_][A-Za-z0-9_]*)|\{([A-Za-z_][A-Za-z0-9_]*)\})"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}


async def parse_variables(text: str) -> dict[str, str]:
    """`KEY=value` lines. A quoted value may span lines, and a double-quoted one has escapes."""
    found: dict[str, str] = {}
    for entry in _ENTRY.finditer(text.removeprefix("\ufeff")):
        name, single, double, bare = entry.groups("")
        await pace(len(entry[0]))
        if len(double) >= 2 * _LONGEST or (len(found) >= _MAX_VARIABLES and name not in found):
            continue
        unescaped = re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[0]), double)
        value = single or unescaped or bare.strip()
        if "\0" not in value and len(value) < _LONGEST:
            found[name] = value
    return found


async def environment(box: AsyncSandbox, asked: Mapping[str, str] | None = None) -> dict[str, str]:
    setup = handle_of(box).about
    path = setup.env.get("EXECD_ENVS") or _DEFAULT_FILE
    stored = {}
    with suppress(FileError):
        # Any user can write in /tmp, and must not get to set LD_PRELOAD for another's commands.
        file = await box.rootfs.stat(path, follow_symlinks=False)
        if file.kind == "file" and file.uid in (0, setup.uid):
            content = await box.rootfs.read(path, length=_MAX_FILE)
            stored = await parse_variables(content.decode("utf-8", "surrogateescape"))
    return {**stored, "EXECD_ENVS": path, **(asked or {})}


def _expand(box: AsyncSandbox, cwd: str, env: Mapping[str, str]) -> str:
    known: dict[str, str] = {**handle_of(box).about.env, **env}

    def value(reference: re.Match[str]) -> str:
        if (name := reference[1] or reference[2]) not in known:
            raise InvalidError(f"cwd names ${name}, which is not set")
        return known[name][:4096]  # More would be refused anyway, as too long for a path.

    return re.sub(_REFERENCE, value, check_path("cwd", cwd))


async def folder(box: AsyncSandbox, cwd: str | None, env: Mapping[str, str]) -> str | None:
    """`cwd` as an absolute path, with `~` and `$NAME` filled in. It must exist."""
    return await Filesystem(box).working_folder(_expand(box, cwd, env)) if cwd else None
