"""From a stored sandbox to a handle that runs on its stored files."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from pinfold.backends.local import origin
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.origin import Record
from pinfold.backends.local.snapshots import Unstored
from pinfold.backends.named import settings, store
from pinfold.backends.named.store import Stored
from pinfold.host.keeper_client import owner
from pinfold.keeper import scratch
from pinfold.kernel.atfork import FileLock
from pinfold.kernel.paths import sync_directory
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import InvalidError, StateError, printable
from pinfold.spec.sandbox import Spec
from pinfold.spec.settings import NETWORK, having

_CLEAN_UP_PATIENCE = 60


class StoredHandle(LocalHandle):
    """`launching` is told each run's scratch directory, and for a rollback the snapshot's record.

    It gives the directory of the files to run on.
    """

    launching: Callable[[str, Record | None], str]

    def _launch(self, record: Record | None, folder: str) -> None:
        try:
            storage = self.launching(folder, record if self._instance else None)
        except BaseException:
            scratch.discard(folder)
            raise
        self._extras = self._extras._replace(storage=storage)
        super()._launch(record, folder)


def spec_to_run(stored: Stored, environ: Mapping[str, str], secrets: Mapping[str, str]) -> Spec:
    """With what is not stored: the values of its secrets and of the variables that it passes on."""
    values = {
        n: secrets.get(n) or environ.get(n) for n in settings.secret_names(stored["settings"])
    }
    missing = [name for name, value in values.items() if not value]
    if missing := missing + [name for name in stored["passed"] if name not in environ]:
        raise InvalidError(
            f"sandbox {stored['name']} needs {printable(', '.join(missing))} in the environment "
            "in order to start, as such values are never stored. Export "
            f"{'it' if len(missing) == 1 else 'them'}, and try again.",
            "secret_missing",
        )
    spec = settings.to_spec(stored["settings"], {name: str(v) for name, v in values.items()})
    return spec._replace(env=spec.env | {name: environ[name] for name in stored["passed"]})


def spec_for_files(stored: Stored) -> Spec:
    """Enough to reach its files: no secret, no network, and no path that the host has lost."""
    own, there = dict(stored["settings"]), os.path.exists
    for row in having(NETWORK):
        if row.name in own:
            own[row.name] = False if row.arity == "switch" else None
    own |= {kind: [*filter(there, own[kind])] for kind in ("ro", "rw")}
    own |= {"gpus": None, "home": own["home"] if there(own["home"] or "") else None}
    if own["workspace"] and not there(own["workspace"]):
        own |= {"workspace": None, "review": False, "alias": None, "cwd": None}
        own |= {"hide": (), "hold_config": False}
    return settings.to_spec(own)


def new_handle(stored: Stored, base: Record, spec: Spec, extras: Extras) -> StoredHandle:
    source = spec.workspace
    if source and os.path.realpath(source) != source:
        message = f"a link has taken the place of the workspace {printable(source)}"
        raise InvalidError(f"{message}, and a sandbox could have made it", "bad_mount")
    origin.require_ids(base, "sandbox")
    fresh = not base["trees"] and (base["image"] or spec.filesystem == "host")
    spec = spec._replace(image=base["image"] if fresh else None)
    intercept = bool(spec.vault and spec.vault.bindings)  # Their hosts may be denied by now.
    handle = StoredHandle(spec, None if fresh else Unstored(base), extras, intercept)
    handle.id = stored["id"]
    return handle


def next_files(state: str, folder: str, stored: Stored, record: Record) -> Stored:
    """Move a sandbox to empty trees above `record`. A crash leaves it on one side or the other."""
    from pinfold.rootfs import layers

    old, name = stored["files"], f"files-{int(stored['files'].partition('-')[2]) + 1}"
    if os.path.exists(f"{folder}/{name}"):
        store.discard_files(f"{folder}/{name}")
    with store.storing():
        os.mkdir(f"{folder}/{name}", 0o700)
        origin.pin(record, state, f"{folder}/{name}")
        layers.make_durable(state, [layer for tree in record["trees"].values() for layer in tree])
        sync_directory(f"{folder}/{name}/pins")
    stored = {**stored, "base": origin.without_memory(record), "files": name}
    store.save(folder, stored)
    store.discard_files(f"{folder}/{old}")
    return stored


def await_clean_up(last: str | None) -> None:
    """After a crash, the last run must be gone, and its git directories be the host's."""
    deadline = time.monotonic() + _CLEAN_UP_PATIENCE
    while last and os.path.exists(last):
        abandoned = fcntl.LOCK_EX | fcntl.LOCK_NB  # Its keeper was killed, and none sweeps it up.
        with suppress(OSError), FileLock(os.path.dirname(last), abandoned):
            scratch.discard(last)
        if time.monotonic() > deadline:
            message = "the sandbox's last run has not ended yet; run `pinfold gc`, and try again"
            raise StateError(message, "sandbox_busy")
        time.sleep(0.005)


def check_change(state: str, old: Stored, new: Stored) -> None:
    """For an ordinary user, the owners of an image's files depend on whether it shares any."""
    if old["settings"] == new["settings"] or not (image := old["base"]["image"]):
        return
    before, after = (origin.shares_files(settings.to_spec(s["settings"])) for s in (old, new))
    user = old["settings"]["user"] or old["base"]["user"]
    user = user or origin.image_store(state).get(image).config.user
    if before != after and user not in ("", "0", "root", "0:0", "root:root"):
        changed = settings.differences(old["settings"], new["settings"])
        setting = next(name for name in changed if name in ("rw", "home", "volumes"))
        why = "its files' owners depend on whether it can write any path of the host"
        fix = "Take a snapshot, and start a new sandbox from that."
        raise settings.refusal(old["name"], setting, f"{why}. {fix}")


def rebase(folder: str, stored: Stored) -> None:
    """Under review, what the host has changed since the last run is no conflict in itself."""
    files, own = f"{folder}/{stored['files']}", stored["settings"]
    if (
        own["review"]
        and os.path.exists(index := f"{files}/source.index")
        and os.path.isdir(f"{files}/workspace")
    ):
        from pinfold.trees.rebase import rebase_index

        owner(rebase_index, own["workspace"], f"{files}/workspace", index)


def settle(folder: str, stored: Stored, undecided: list[str]) -> None:
    """With nothing undecided, a reviewed workspace starts afresh from the host's."""
    from pinfold.trees.rebase import drop_unchanged

    files = f"{folder}/{stored['files']}"
    if undecided:
        owner(drop_unchanged, stored["settings"]["workspace"], f"{files}/workspace")
        return rebase(folder, stored)
    for name in ("workspace", "workspace.work"):
        store.discard_files(f"{files}/{name}")
    for name in ("workspace.index", "source.index"):
        with suppress(FileNotFoundError):
            os.unlink(f"{files}/{name}")
    return None
