"""What a sandbox starts from: the host, an image, or a snapshot of either."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from pinfold.host.keeper_client import ids, owner
from pinfold.protocol import Refusal, accounts
from pinfold.rootfs import layers
from pinfold.rootfs.plan import Origin
from pinfold.spec.checks import FILES_ONLY
from pinfold.spec.errors import HostError, ImageError, InvalidError, StateError, printable
from pinfold.spec.sandbox import Spec

if TYPE_CHECKING:
    from pinfold.images.model import Lease, Progress
    from pinfold.images.store import ImageStore

MEMORY = "memory"  # The tree of a live snapshot that holds its checkpoint.
ONE_ID = (
    "you have no subordinate ids, so the image's users are emulated, and not kept apart: chown and "
    "su succeed and change nothing. `pinfold doctor` says how to get real ones."
)


class Record(TypedDict):
    """A sandbox's files at one moment. docs/internals/state.md describes the keys."""

    ids: str
    image: str | None
    user: str | None
    home: str | None
    workspace: str
    source: str | None
    trees: dict[str, list[str]]


class Stored(Record):
    """A snapshot's `snapshot.json`."""

    format: int
    id: str
    name: str | None
    created: float


class Base(NamedTuple):
    """What a running sandbox's files lie on. docs/internals/state.md describes each."""

    image: str | None
    user: str | None
    layers: dict[str, list[str]]
    copies: dict[str, str]


def image_store(state: str) -> ImageStore:
    from pinfold.images.store import ImageStore

    return ImageStore(f"{state}/images", owner)


class RootfsLease:
    """Keeps a sandbox's image in the store. Its scratch folder pins the layers of its snapshot."""

    def __init__(self, base: Base, lease: Lease | None) -> None:
        self.base, self.lease = base, lease

    @classmethod
    def again(cls, base: Base, state: str) -> RootfsLease:
        return cls(base, image_store(state).acquire(base.image, pull=False) if base.image else None)

    def close(self) -> None:
        if self.lease:
            self.lease.close()


def acquire(
    spec: Spec,
    record: Record | None,
    state: str,
    scratch: str,
    progress: Progress | None,
    sharer: str = "",
) -> tuple[RootfsLease, Origin]:
    """`sharer` is the image's account that owns shared files, if that is not its user."""
    user = spec.user or (record["user"] if record else None)
    base, origin = Base(None, user, record["trees"] if record else {}, {}), Origin()
    if record:
        if spec.image or spec.filesystem == "host":
            raise InvalidError("a snapshot brings its own root, so it takes no image or filesystem")
        pin(record, state, scratch)
        root, workspace = (stack(record, state, tree) for tree in ("root", "workspace"))
        origin = Origin(root, workspace, record["workspace"], record["home"])
        origin = origin._replace(checkpoint=next(iter(stack(record, state, MEMORY)), None))
    if not (ref := spec.image or (record["image"] if record else None)):
        if user:
            raise InvalidError("user needs an image; a sandbox on the host's root has one user")
        return RootfsLease(base, None), origin
    lease = image_store(state).acquire(ref, progress)
    try:
        origin = _on_image(origin, spec, base, lease, scratch, sharer)
    except BaseException:
        lease.close()
        raise
    return RootfsLease(base._replace(image=lease.image.id), lease), origin


def _on_image(
    origin: Origin, spec: Spec, base: Base, lease: Lease, scratch: str, sharer: str
) -> Origin:
    """Fills `base.copies`."""
    config = lease.image.config
    root = [*lease.layers, *origin.root]
    try:
        account = _account(base.user or config.user, tuple(root))
        owner = _account(sharer, tuple(root)) if sharer else account
    except Refusal as error:
        raise InvalidError(printable(error.message), error.code) from None
    if (swap := owner[:2] if shares_files(spec) else (0, 0)) != (0, 0):
        # Only root can shift a mount's ids. For the image's user to be the caller, whose files
        # those are, the image's own files need the two exchanged.
        base.copies.update({layer: _swapped(layer, swap, scratch) for layer in root})
        root = list(base.copies.values())
    workdir = os.path.normpath("/" + config.workdir.lstrip("/")).rstrip("/")
    return origin._replace(
        root=root, account=account, env=config.env, workdir=workdir, id_swap=swap
    )


def home_of(base: Record, user: str | None, state: str) -> str:
    """What HOME will be in a sandbox that starts from `base`, unless its settings say."""
    if not base["image"]:
        return str(base["home"])
    with image_store(state).acquire(base["image"], pull=False) as lease:
        config, root = lease.image.config, (*lease.layers, *stack(base, state, "root"))
        try:
            return config.env.get("HOME") or _account(user or base["user"] or config.user, root)[3]
        except Refusal as error:
            raise InvalidError(printable(error.message), error.code) from None


def shares_files(spec: Spec) -> bool:
    """Whether an image's user must be the caller, as the owner of files that it can write."""
    writes = spec.workspace or spec.rw or spec.home or any(v.mode == "rw" for v in spec.volumes)
    return ids().count > 1 and not ids().real_root and bool(writes)


def bare(image: str | None, workspace: str) -> Record:
    """The record of an image that nothing has changed, with its workspace at a given place."""
    return Record(
        ids=ids().key, image=image, user=None, home=None, workspace=workspace, source=None, trees={}
    )


def is_live(record: Record | None) -> bool:
    return record is not None and MEMORY in record["trees"]


def unusable(why: str) -> StateError:
    way = f'Its files can still be started: add "{FILES_ONLY}" to the snapshot\'s id or name'
    return StateError(f"cannot resume the processes: {why}. {way}.", "checkpoint_unusable")


def without_memory(record: Record) -> Record:
    return {**record, "trees": {n: tree for n, tree in record["trees"].items() if n != MEMORY}}


def stack(record: Record, state: str, tree: str) -> list[str]:
    return [layers.path(state, layer) for layer in record["trees"].get(tree, ())]


def require_ids(record: Record, what: str = "snapshot") -> None:
    if record["ids"] != ids().key:
        raise HostError(
            f"the {what}'s files belong to the id mapping {printable(record['ids'])}, and yours "
            f"is now {ids().key}. Restore your former lines in /etc/subuid and /etc/subgid.",
            "ids_changed",
        )


def pin(record: Record, state: str, holder: str) -> None:
    require_ids(record)
    try:
        layers.pin(state, holder, [layer for tree in record["trees"].values() for layer in tree])
    except FileNotFoundError:
        raise ImageError("the snapshot has been deleted", "snapshot_not_found") from None


def _swapped(layer: str, swap: tuple[int, int], scratch: str) -> str:
    copy = f"{layer}-{swap[0]}-{swap[1]}"  # Beside the layer, and so removed with it.
    if not os.path.isdir(copy):
        from pinfold.backends.local.keeper_jobs import swapped_copy

        owner(swapped_copy, layer, copy, swap, f"{scratch}/swapping")
    return copy


@lru_cache(256)  # A layer at a path never changes.
def _account(user: str, root: tuple[str, ...]) -> tuple[int, int, list[int], str]:
    """From passwd and group, as the sandbox will see them."""
    from pinfold.trees.stack import Forest
    from pinfold.trees.view import View

    with Forest() as forest:
        view = View(forest, list(root))
        files = [view.text(f"etc/{name}", accounts.MAX_FILE) for name in ("passwd", "group")]
    return accounts.resolve(user, *files)
