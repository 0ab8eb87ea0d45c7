"""Storing a new named sandbox, and working out what re-entering one with other settings changes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pinfold.backends.named import settings, store
from pinfold.backends.named.store import Definition
from pinfold.kernel.paths import sync_directory
from pinfold.spec.checks import check_name
from pinfold.spec.errors import InvalidError
from pinfold.spec.sandbox import Spec, warn_of_slips

if TYPE_CHECKING:
    from pinfold.images.model import Progress


def create(
    state: str,
    id: str,
    name: str,
    spec: Spec,
    snapshot: object,
    definition: Definition,
    progress: Progress | None,
) -> dict[str, str]:
    """Gives the values of its secrets. The image is pulled here, with the caller's own logins."""
    from pinfold.backends.local import origin
    from pinfold.rootfs.host_root import home_path

    settings.require_reachable(spec, spec.vault)
    base: origin.Record = {**origin.bare(None, ""), "home": home_path()}
    if snapshot is not None:
        from pinfold.backends.local.snapshots import record_of

        if spec.image or spec.filesystem == "host":
            raise InvalidError("a snapshot brings its own root, so it takes no image or filesystem")
        if origin.is_live(base := record_of(snapshot)):
            from pinfold.backends.local.checkpoints import resuming

            spec = resuming(spec, base, state)[0]
    own, secrets = settings.to_store(spec, definition.get("passed", ()))
    check_name(name)
    warn_of_slips(spec)
    with ExitStack() as held:
        if ref := spec.image or base["image"]:
            lease = held.enter_context(origin.image_store(state).acquire(ref, progress))
            base = {**base, "image": lease.image.id}
        folder = held.enter_context(store.drafting(state, id))
        with store.storing():
            os.mkdir(files := f"{folder}/files-1", 0o700)
            if base["trees"]:
                origin.pin(base, state, files)
                sync_directory(f"{files}/pins")
        store.claim_volumes(state, folder, own)
        store.publish(state, store.new(id, name, own, base, definition))
    return secrets


def changed(folder: str, given: Mapping[str, Any], definition: Definition) -> dict[str, Any]:
    """The arguments of `Resident.start` that apply `given` and add to the stored definition."""
    stored, given = store.load(folder), dict(given)
    name, before = stored["name"], stored["settings"]
    if (snapshot := given.pop("snapshot", None)) is not None:
        _require_snapshot(name, stored, snapshot)
    literal = set(given.get("env") or ()) - set(definition.get("passed", ()))
    passed = [*dict.fromkeys([*stored["passed"], *definition.get("passed", ())])]
    passed = [each for each in passed if each not in literal]
    after, secrets = settings.merge(name, before, given, passed)
    change = {"before": before, "settings": after, "passed": passed}
    new = definition.get("ports", [])
    kept = [each for each in stored["ports"] if not each[1] or each[1:] not in [n[1:] for n in new]]
    if any(each not in stored["ports"] for each in new):
        change["ports"] = [*kept, *(each for each in new if each not in kept)]
    change["labels"] = stored["labels"] | definition.get("labels", {})
    change["extensions"] = stored["extensions"] | definition.get("extensions", {})
    change["programs"] = [*dict.fromkeys([*stored["programs"], *definition.get("programs", ())])]
    return {"change": change, "secrets": secrets}


def _require_snapshot(name: str, stored: store.Stored, snapshot: object) -> None:
    from pinfold.backends.local.origin import without_memory
    from pinfold.backends.local.snapshots import record_of

    if without_memory(record_of(snapshot))["trees"] != without_memory(stored["base"])["trees"]:
        why = f"it has files of its own by now. `pinfold rollback {name} SNAPSHOT` replaces them."
        raise settings.refusal(name, "snapshot", why)
