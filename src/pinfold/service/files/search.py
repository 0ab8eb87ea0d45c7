"""Finding a sandbox's files by a glob."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import AsyncIterator

from pinfold.service.files.filesystem import Filesystem
from pinfold.service.tenants.fairness import compute, pace
from pinfold.spec.errors import InvalidError
from pinfold.spec.values import FileInfo

_MAX_PATTERNS = 256
_MAX_EXPANDED = 4096  # Characters in all of them, which each name is matched against.


def _alternatives(pattern: str) -> list[str]:
    """`*.{py,md}` is `*.py` and `*.md`."""
    done, left = [], [pattern]
    while left:
        if group := re.search(r"\{([^{}]*)\}", each := left.pop()):
            left += [
                each[: group.start()] + part + each[group.end() :] for part in group[1].split(",")
            ]
        else:
            done.append(each)
        if len(done) + len(left) > _MAX_PATTERNS:
            raise InvalidError(f"the pattern has over {_MAX_PATTERNS} alternatives")
    if sum(map(len, done)) > _MAX_EXPANDED:
        raise InvalidError(f"the pattern's alternatives have over {_MAX_EXPANDED} characters")
    return done


async def search(tree: Filesystem, top: str, pattern: str) -> AsyncIterator[tuple[str, FileInfo]]:
    """A pattern with no slash is for the base name, and any other for the path below `top`."""
    pattern = pattern.removeprefix("**/")
    patterns = _alternatives(pattern)
    if "/**/" in pattern:
        patterns += [each.replace("/**/", "/") for each in patterns]

    def compile() -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, patterns)))

    matches = (await compute(sum(map(len, patterns)), compile)).match
    if not (info := await tree.files.stat(top)).is_dir:
        if matches(info.name):
            yield top, info
        return
    async for path, info in tree.walk(top):
        await pace()
        name = path[len(top) :].lstrip("/") if "/" in pattern else info.name
        if not info.is_dir and matches(name):
            yield path, info
