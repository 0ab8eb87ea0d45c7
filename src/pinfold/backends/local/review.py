"""Changes that a sandbox made to a workspace under review, and that the host has not seen."""

from __future__ import annotations

import os
import sys
from typing import cast

from pinfold.concurrency.waiting import offload
from pinfold.spec.errors import InvalidError, StateError
from pinfold.spec.values import Change

if sys.platform == "linux":  # Elsewhere, `pinfold.AsyncReview` can still be imported.
    from pinfold.backends.local.history import History
    from pinfold.backends.local.instance import Instance, warn
    from pinfold.backends.local.pending import Pending
    from pinfold.host.keeper_client import owner


class AsyncReview:
    """The changes to a workspace that `review=True` has held back.

    The sandbox's processes have ended, so what is shown is what gets applied. Closing the sandbox
    discards whatever was not applied.

    Attributes:
        changes: Each path that differs from the host's directory.
    """

    def __init__(self, instance: Instance, history: History) -> None:
        if not instance.spec.review:
            raise InvalidError("only a sandbox made with review=True holds its changes back")
        instance.stop("the sandbox was stopped for review")
        self._instance = instance
        protected, index = _disarm_git(instance), instance.index("source")
        stack, changed = history.held_back()
        since = os.stat(index).st_mtime_ns
        self._pending = Pending(stack[0], stack, changed, protected, since, index)
        self._applied = False
        self.changes = cast(list[Change], [*map(Change._make, changed)])

    def _diff_file(self) -> str:
        self._instance.require_ours()
        with self._instance.lock:
            self._instance.require_open()
            return self._diff_in(self._instance.scratch)

    def _diff_in(self, folder: str) -> str:
        if not os.path.exists(path := f"{folder}/review.diff"):
            shown = [name for name, _ in self.changes if not is_git_data(name)]
            self._pending.write_diff(shown, path + ".new")
            os.rename(path + ".new", path)
        return path

    def _diff_bytes(self) -> bytes:
        with open(self._diff_file(), "rb") as file:
            return file.read()

    async def diff(self) -> bytes:
        """Show the changes as a diff in git's format.

        Returns:
            The diff, without the objects, refs and logs in git's own directories.

        Raises:
            StateError: The sandbox is closed.
        """
        return await offload(self._diff_bytes)

    async def apply(self) -> list[str]:
        """Write the changes to the host's directory.

        Returns:
            The protected paths that were left as they were.

        Raises:
            FileError: The host changed one of the same paths meanwhile. The code is "conflict", and
                nothing was written.
            StateError: They have been applied already, or the sandbox is closed.
        """
        return await offload(self._apply, interrupted="finish")

    def _apply(self) -> list[str]:
        self._instance.require_ours()
        with self._instance.lock:
            return self._apply_once()

    def _apply_once(self) -> list[str]:
        self._diff_file()  # It cannot be made afterwards.
        if self._applied:
            raise StateError("these changes have been applied", "already_applied")
        skipped = self._pending.apply([path for path, _ in self.changes])
        self._applied = True
        return skipped


def _disarm_git(instance: Instance) -> list[str]:
    """Take out of the changes what the host's git would run. Gives the paths to leave alone."""
    from pinfold.rootfs.git.disarm import held_back

    layout, scratch, upper = instance.layout, instance.scratch, f"{instance.storage}/workspace"
    known, writable = layout.guarded.get("git_dirs", []), [layout.source, *layout.writable]
    arguments = upper, layout.source, known, writable, f"{scratch}/git/bench"
    released, notices = owner(held_back, *arguments)
    warn(notices)
    return [path for path in layout.protected if path not in released]


def is_git_data(path: str) -> bool:
    """Whether git keeps history there. Anything in a git folder that it might obey is not."""
    inside = f"/{path}".partition("/.git/")[2]
    if inside in ("index", "packed-refs", "COMMIT_EDITMSG", "ORIG_HEAD"):
        return True
    kept = f"{inside}/".startswith(("objects/", "refs/", "logs/"))
    return kept and not inside.startswith("objects/info/") and "/.git/" not in f"{inside}/"
