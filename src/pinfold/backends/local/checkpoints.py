"""A sandbox's memory, as one more layer of a snapshot. docs/internals/state.md describes its files.

A sandbox wrote it, so it is hostile: only its runtime reads it, within the usual confinement.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from pinfold.backends.local import origin
from pinfold.backends.local.origin import MEMORY, Record, unusable
from pinfold.protocol import VERSION
from pinfold.rootfs import layers
from pinfold.runtimes.base import runtime_named
from pinfold.spec.checks import shown
from pinfold.spec.errors import InvalidError
from pinfold.spec.limits import DEFAULT_PIDS
from pinfold.spec.runtimes import RUNTIMES
from pinfold.spec.sandbox import Spec
from pinfold.trees.failures import Explaining

if TYPE_CHECKING:
    from pinfold.backends.local.instance import Instance

FORMAT = 1
_STORING = Explaining("store", "the sandbox's memory")


class Checkpoint(NamedTuple):
    """`checkpoint.json`. The limits are those that its processes can never raise."""

    format: int
    protocol: int
    runtime: Any
    made_by: dict[str, Any]
    user: str | None
    pids: int
    disk: int | None
    authority: str  # The CA that its processes trust, with the private key, if there is one.


class Live:
    """What a capture does in order to take the memory too. `authority` is the gateway's CA."""

    def __init__(self, instance: Instance, authority: bytes) -> None:
        instance.machine.require_checkpoints()
        self._instance, self._authority = instance, authority

    def write(self, drafts: str) -> str:
        """While the sandbox is frozen. Gives the id of a new layer."""
        instance, folder = self._instance, layers.draft(drafts, layer := layers.new(drafts))
        with _STORING, instance.connection.silent():
            os.makedirs(image := f"{folder}/image")
            facts = Checkpoint(
                FORMAT,
                VERSION,
                instance.spec.runtime,
                instance.machine.checkpoint(image),
                instance.rootfs.base.user,
                instance.spec.limits.pids or DEFAULT_PIDS,
                instance.spec.limits.disk,
                self._authority.decode(),
            )
            with open(record := f"{folder}/checkpoint.json", "x") as file:
                json.dump(facts._asdict(), file)
            for path in (folder, image, record):  # They may be read under other ids.
                os.chmod(path, 0o755)
        return layer

    def publish(self, drafts: str, layer: str) -> str:
        """execd's own program is mapped into the memory, and must outlast an upgrade with it."""
        python, folder = self._instance.machine.state["python"], layers.draft(drafts, layer)
        with _STORING:
            shutil.copytree(python, f"{folder}/python", symlinks=True, copy_function=_share)
        layers.publish(self._instance.state, drafts, layer)
        return layer


def _share(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # It has other owners, or too many links.
        shutil.copy(source, target, follow_symlinks=False)


def _read(record: Record, state: str) -> Checkpoint:
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        with open(f"{origin.stack(record, state, MEMORY)[0]}/checkpoint.json", "rb") as file:
            fields = json.load(file)
        if fields["format"] != FORMAT:
            found = shown(int(fields["format"]))
            raise unusable(f"the checkpoint has format {found}, and this Pinfold reads {FORMAT}")
        if (saved := Checkpoint(**fields)).runtime in RUNTIMES:
            return saved
    raise unusable("the checkpoint is damaged")


def resuming(spec: Spec, record: Record, state: str) -> tuple[Spec, bytes]:
    """The settings under which a pinned checkpoint goes on, and its CA. Refuses if none can."""
    saved = _read(record, state)
    if spec.any_runtime and not spec.gpus:
        spec = spec._replace(runtime=saved.runtime, any_runtime=False)
    if saved.protocol != VERSION:
        raise unusable("a release of Pinfold with another protocol saved them")
    if why := runtime_named(spec.runtime).why_not_resumable(saved.made_by):
        raise unusable(why)
    disk = spec.limits.disk
    for name, wrong, had in (
        ("user", spec.user not in (None, saved.user), saved.user),
        ("pids", (spec.limits.pids or DEFAULT_PIDS) > saved.pids, saved.pids),
        ("disk", saved.disk and not (disk and disk <= saved.disk), saved.disk),
    ):
        if wrong:
            message = f"processes that are resumed keep their {name}, which was {shown(had)}"
            raise InvalidError(f"{message}; give that", "checkpoint_unusable")
    return spec, saved.authority.encode()
