"""What the user hears, beside a foreground command, of `ask` and of files that tools obey."""

from __future__ import annotations

import os
from contextlib import ExitStack

from pinfold.cli.messages import say
from pinfold.rootfs.tool_config import changed_since, now


class RunNotices(ExitStack):
    """Enter it for as long as the command runs, and call `conclude` once the sandbox is left."""

    def __init__(self, id: str, workspace: str | None, asks: bool, holds: bool, review: bool):
        super().__init__()
        self._workspace, self._since = None if review else workspace, now()
        self._holds = holds and not review
        if asks or self._holds:
            from pinfold.cli.notices import watching

            watched = self._workspace if holds else None
            self.enter_context(watching(id if asks else None, watched))

    def conclude(self, stopped: bool) -> None:
        if not self._workspace:
            return
        if self._holds and stopped:
            if os.isatty(0) and os.isatty(2):
                from pinfold.cli.review import offer_held

                offer_held(self._workspace, self._since / 1e9)
        elif names := changed_since(self._workspace, self._since):
            what = f"tools on your host obey {', '.join(names)}, which changed during the run"
            if self._holds:
                say(f"{what}; that is held back only when the sandbox stops")
            else:
                say(f"{what}; --hold-config would hold that back")
