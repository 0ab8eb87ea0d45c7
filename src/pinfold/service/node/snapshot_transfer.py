"""Snapshots on their way from node to node, through one repository of an OCI registry.

A snapshot travels as up to three images: the one beneath it, that with the changes to its root, and
its workspace if that is apart. On arrival it becomes the snapshot that it was, under the same id.
Tags are keyed digests, so knowing an id does not lead to them.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import cast
from weakref import WeakValueDictionary

from pinfold.backends.local import origin
from pinfold.backends.local import snapshots as stored
from pinfold.concurrency.waiting import offload
from pinfold.host.keeper_client import ids, owner
from pinfold.images import reference
from pinfold.keeper import scratch
from pinfold.rootfs import layers
from pinfold.service.records.model import RegistrySnapshot, SnapshotBacked
from pinfold.spec.errors import HostError, ImageError, InvalidError
from pinfold.trees.merge import merge


class SnapshotTransfer:
    def __init__(self, repository: str, state: str, digest: Callable[[str, str], str]) -> None:
        self._repository = repository
        self._state = state
        self._digest = digest
        self._images = origin.image_store(state)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check_image(self, image: str) -> None:
        """The node's own login would let one tenant pull another's snapshot as an image."""
        if not reference.id_prefix(image):
            theirs, ours = reference.parse(image), reference.parse(self._repository)
            if (theirs.registry, theirs.repository) == (ours.registry, ours.repository):
                message = "that repository holds the server's snapshots; give a snapshot's id"
                raise InvalidError(message, "image_name_invalid")

    def _name(self, kind: str, of: str) -> str:
        return f"{self._repository}:{kind}-{self._digest('tag', of)[:40]}"

    async def send(self, snapshot: stored.Snapshot) -> RegistrySnapshot:
        return await offload(partial(self._send, cast(origin.Stored, stored.record_of(snapshot))))

    async def send_image(self, image: str) -> str:
        return await offload(partial(self._push, image, self._name("base", image)))

    def _send(self, record: origin.Stored) -> RegistrySnapshot:
        id, base, sent = record["id"], record["image"], {}
        with scratch.temporary() as holder:
            origin.pin(record, self._state, holder)
            if base:
                sent["base"] = self._push(base, self._name("base", base))
            for tree in record["trees"]:
                name, below = self._name(tree, id), base if tree == "root" else None
                # The label keeps two snapshots from sharing a manifest, which either could delete.
                label = {"Labels": {"pinfold.snapshot": f"{id} {tree}"}}
                folders = origin.stack(record, self._state, tree)
                self._images.commit(below, folders, label, name, "pinfold snapshot")
                try:
                    sent[tree] = self._push(name, name)
                finally:
                    self._images.remove(name, force=True)
        depths = {tree: len(stack) for tree, stack in record["trees"].items()}
        facts = {key: value for key, value in record.items() if key not in ("ids", "trees")}
        return RegistrySnapshot(images=sent, depths=depths, facts=facts)

    def _push(self, ref: str, name: str) -> str:
        """Gives the name by digest, so that what arrives is what was sent."""
        from pinfold.images import push

        image = self._images.get(ref).id
        return f"{name}@{push.push_image(f'{self._state}/images', owner, image, name)}"

    async def fetch(self, record: SnapshotBacked) -> None:
        """Have it in this node's state directory."""
        if (copy := record.in_registry) and not self._here(record):
            async with self._turns.setdefault(record.id, asyncio.Lock()):
                if not self._here(record):
                    # A caller who is cancelled keeps the turn until the thread has finished.
                    await offload(partial(self._fetch, copy), interrupted="finish")

    def _here(self, record: SnapshotBacked) -> bool:
        return os.path.exists(f"{self._state}/snapshots/{record.stored}/snapshot.json")

    def _fetch(self, copy: RegistrySnapshot) -> None:
        try:
            with scratch.temporary() as draft, ExitStack() as held:
                leases = {}
                for part, name in copy.images.items():
                    held.callback(self._forget, name)  # The snapshot will hold its base.
                    leases[part] = held.enter_context(self._images.acquire(name))
                trees = {}
                for tree, depth in copy.depths.items():
                    trees[tree] = [layer := layers.new(draft)]
                    folders = leases[tree].layers[-depth:]
                    owner(merge, folders, layers.draft(draft, layer), durable=False)
                    layers.publish(self._state, draft, layer)
                layers.make_durable(self._state, [layer for (layer,) in trees.values()])
                record = {**copy.facts, "ids": ids().key, "trees": trees}
                stored.publish(cast(origin.Stored, record), self._state, draft)
        except ImageError as error:
            if error.code == "disk_full":
                raise
            message = f"the snapshot could not be brought to this node: {error}"
            raise HostError(message, "snapshot_unavailable") from None

    def _forget(self, name: str) -> None:
        with suppress(ImageError):
            self._images.remove(name, force=True)


async def withdraw(copy: RegistrySnapshot) -> None:
    """Remove it from the registry, but for the image beneath, which other snapshots share."""
    from pinfold.images import push

    for tree in copy.depths:
        await offload(partial(push.delete_manifest, copy.images[tree]))
