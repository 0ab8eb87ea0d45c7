"""Changes that wait for a decision after their sandbox has gone.

docs/internals/state.md has the format.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import NamedTuple

from pinfold.host.state import write_whole
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable
from pinfold.trees.apply import apply
from pinfold.trees.remove import remove_tree

FORMAT = 1
MAX_DAYS = 30


class Kept(NamedTuple):
    """`since` is when the host's files were what the sandbox saw, in nanoseconds."""

    folder: str
    source: str
    created: float
    since: int
    changes: list[tuple[str, str]]
    protected: list[str]

    @property
    def id(self) -> str:
        return os.path.basename(self.folder)

    @property
    def files(self) -> str:
        """The new version of each changed path. One that is absent was removed."""
        return f"{self.folder}/files"

    def save(self) -> None:
        record = {"format": FORMAT, **self._asdict()}
        del record["folder"]
        write_whole(f"{self.folder}/review.json", json.dumps(record).encode())


def keep(
    state: str,
    source: str,
    stack: list[str],
    changes: list[tuple[str, str]],
    protected: list[str],
    since: int,
) -> str:
    """Copy the changes out of `stack`, and give their id. Call it as the stack's owner."""
    os.makedirs(top := f"{state}/reviews", 0o700, exist_ok=True)
    for name in os.listdir(top):
        with suppress(FileNotFoundError):
            if os.stat(f"{top}/{name}").st_mtime < time.time() - MAX_DAYS * 86400:
                remove_tree(f"{top}/{name}")
    kept = Kept(f"{top}/{os.urandom(4).hex()}", source, time.time(), since, changes, protected)
    os.makedirs(kept.files)
    try:
        left = set(apply(stack, kept.files, changes, protected=protected))
        kept._replace(changes=[change for change in changes if change[0] not in left]).save()
    except BaseException:
        remove_tree(kept.folder)
        raise
    return kept.id


def load(state: str, id: str) -> Kept:
    folder = f"{state}/reviews/{id}"
    if not (id.isalnum() and os.path.exists(f"{folder}/review.json")):
        message = f"there is no review {printable(id, 100)}; `pinfold review --list` has them all"
        raise InvalidError(message, "review_not_found")
    try:
        with open(f"{folder}/review.json", "rb") as file:
            record = json.load(file)
        if (found := record.pop("format")) != FORMAT:
            message = f"review {id} has format {printable(str(found))}; upgrade Pinfold"
            raise StateError(message, "store_too_new")
        changes = [(path, kind) for path, kind in record.pop("changes")]
        return Kept(folder, **record, changes=changes)
    except (ValueError, KeyError, TypeError, AttributeError):
        message = f"the record of review {id} is damaged; its files are in {printable(folder)}"
        raise StateError(message, "state_unusable") from None


def ids(state: str) -> list[str]:
    top = f"{state}/reviews"
    names = os.listdir(top) if os.path.isdir(top) else []
    return [name for name in names if os.path.exists(f"{top}/{name}/review.json")]


def made_since(state: str, source: str, moment: float) -> list[Kept]:
    """Those for one workspace that can be read."""
    found = []
    for id in ids(state):
        with suppress(PinfoldError, OSError):
            if os.stat(f"{state}/reviews/{id}").st_mtime >= moment - 1:
                found.append(load(state, id))
    return [kept for kept in found if kept.source == source and kept.created >= moment]
