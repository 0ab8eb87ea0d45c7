"""New sandboxes with a copy of the files of one that another process holds."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pinfold.backends.local import origin
from pinfold.backends.local.forks import ForkSource
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.snapshots import Unstored
from pinfold.backends.named import locations, settings, store
from pinfold.keeper import scratch
from pinfold.kernel.paths import sync_directory
from pinfold.rootfs.plan import Extras
from pinfold.spec.checks import check_name
from pinfold.spec.errors import InvalidError

Ask = Callable[..., tuple[Any, list[int]]]


def _capture(ask: Ask, holder: str, durable: bool, live: bool) -> Any:
    return ask("capture", holder=holder, durable=durable, **{"live": True} if live else {})[0]


def capture_apart(ask: Ask, live: bool) -> tuple[Unstored, dict[str, Any]]:
    holder = scratch.new()
    try:
        taken = _capture(ask, holder, False, live)
    except BaseException:
        scratch.discard(holder)
        raise
    return Unstored(taken["record"], holder), taken


def _settings(taken: dict[str, Any], share_workspace: bool) -> dict[str, Any]:
    own: dict[str, Any] = taken["settings"]
    if share_workspace and own["workspace"] is None:
        raise InvalidError("only a workspace that is a directory of the host can be shared")
    return own | {"workspace": own["workspace"] if share_workspace else None}


def fork_here(ask: Ask, count: int, share_workspace: bool, live: bool) -> list[LocalHandle]:
    def new() -> LocalHandle:
        own = _settings(taken, share_workspace) | {"image": None}
        own["env"] = taken["env"] | own["env"]
        return LocalHandle(settings.to_spec(own, taken["secrets"]), saved, Extras(), False)

    saved, taken = capture_apart(ask, live)
    return ForkSource(saved, new).start(count)


def fork_stored(
    ask: Ask, state: str, name: str, share_workspace: bool, live: bool, definition: store.Definition
) -> str:
    """Gives the directory of a new named sandbox, which has not started."""
    if locations.named(state, check_name(name)):
        raise store.taken(name)
    with store.drafting(state, id := os.urandom(10).hex()) as folder:
        with store.storing():
            os.mkdir(files := f"{folder}/files-1", 0o700)
        taken = _capture(ask, files, True, live)
        own, record = _settings(taken, share_workspace), taken["record"]
        origin.pin(record, state, files)
        with store.storing():
            sync_directory(f"{files}/pins")
        store.claim_volumes(state, folder, own)
        store.publish(state, store.new(id, name, own, record, definition))
    return folder
