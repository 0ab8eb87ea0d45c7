"""A sandbox's files over time: capturing them, comparing them, and putting them back."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pinfold.backends.local import origin
from pinfold.backends.local.instance import Instance
from pinfold.backends.local.origin import Record
from pinfold.concurrency import cancellation
from pinfold.host.keeper_client import ids, owner
from pinfold.keeper import scratch
from pinfold.rootfs import layers
from pinfold.rootfs.mount import rebase, within
from pinfold.spec.errors import InvalidError, StateError
from pinfold.spec.values import Change
from pinfold.trees.apply import apply
from pinfold.trees.capture import capture
from pinfold.trees.changes import changes, changes_since_index
from pinfold.trees.index import Index
from pinfold.trees.merge import merge
from pinfold.trees.stubs import depth
from pinfold.trees.tree import lineage

if TYPE_CHECKING:
    from pinfold.backends.local.checkpoints import Live

Untracked = Callable[[str], object]

# A chain of forks adds a layer at each step. Past this many they are merged into one.
_MAX_DEPTH = 16
# Forks of a tree with over a thousand entries or so get deltas, until there are this many layers.
_LARGE_INDEX, _LONGEST_CHAIN = 64_000, 8
_MAX_LAYERS = 500  # The kernel's limit for an overlay.


class _Tree:
    """One of the two trees that a snapshot holds: the root, or a workspace that is not in it."""

    def __init__(self, instance: Instance, name: str) -> None:
        layout = instance.layout
        own = layout.trees.get(name)
        self.name = name
        self.place = "/" if name == "root" else layout.workspace
        self.live = f"{instance.storage}/{name}" if own else str(layout.source)
        self.lowers = [*filter(None, [own["review"]]), *own["layers"]] if own else []
        self.index = instance.index(name if own else "source")
        inherits = own and not own["review"]
        self.inherited = instance.rootfs.base.layers.get(name, []) if inherits else []
        self.captured: list[str] = []  # The last capture: a whole layer, and deltas on top of it.
        hidden = layout.guarded.get("hidden", ()) if name == "workspace" else ()
        self.hidden = tuple(rebase(path, str(layout.source), "") for path in hidden)
        self.view: dict[str, Any] = {"overlay": bool(self.lowers)}
        if own:
            made = {p for path in instance.machine.scaffold[name] for p in lineage(path)}
            self.view["scaffold"] = (self.index, sorted(made))
        if name == "root" and layout.image:
            self.ids = {"swap": layout.id_swap}
        else:
            # Whoever owns them now, they will be the restored sandbox's user's.
            self.ids = {} if own and layout.image else {"owner": layout.owner}

    def as_seen(self, path: str, kind: str) -> str | None:
        """The sandbox has always had its /tmp, /etc/hosts and so on, though no stored layer has."""
        index, made = self.view.get("scaffold", ("", ()))
        entry = Index.load(index).get(path) if kind == "added" and path in made else None
        if entry is None:
            return kind
        return None if stat.S_ISDIR(entry[0]) else "changed"


class History:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        layout = instance.layout
        separate = layout.source or "workspace" in layout.trees
        self._trees = [
            _Tree(instance, name) for name in ["root", "workspace"][: 2 if separate else 1]
        ]
        lease = instance.rootfs.lease
        self._image = instance.rootfs.base.image
        self._image_layers = lease.layers if lease else []

    def _require_capturable(self) -> None:
        instance = self._instance
        if instance.spec.review or instance.spec.filesystem == "host":
            raise InvalidError('a sandbox with review or filesystem="host" has no snapshots')
        if instance.layout.source and within(instance.state, instance.layout.source):
            raise InvalidError("the workspace holds PINFOLD_HOME, where its snapshot would go")

    def _previous(self, tree: _Tree) -> dict[str, Any]:
        if not tree.captured or not self._instance.is_open:
            return {}
        last = tree.captured[-1]
        return {"previous": (layers.path(self._instance.state, last), self._instance.index(last))}

    def _room(self, tree: _Tree) -> int:
        below = depth(self._image_layers) if tree.name == "root" else 0
        return min(_MAX_DEPTH, _MAX_LAYERS - below)

    def _copy(self, tree: _Tree, layer: str, drafts: str, durable: bool) -> list[str]:
        """Gives the layers that hold the tree. A stored one has no deleted file in it."""
        instance, chain, draft = self._instance, tree.captured, layers.draft(drafts, layer)
        options = {"index_path": instance.index(layer), "durable": False, "hidden": tree.hidden}
        options |= tree.view | tree.ids | self._previous(tree)
        options["beneath"] = [layers.path(instance.state, name) for name in chain[:-1]]
        fits = 0 < len(chain) < min(_LONGEST_CHAIN, self._room(tree) - len(tree.inherited))
        large = fits and os.path.getsize(instance.index(chain[-1])) > _LARGE_INDEX
        if large and not durable:
            stored = owner(capture, tree.live, draft, as_delta=True, **options)
            if stored is not None:
                return chain + [layer] * os.path.exists(draft)
        owner(capture, tree.live, draft, **options)
        return [layer]

    def capture(self, holder: str, durable: bool, live: Live | None = None) -> Record:
        """The files as they are now, in layers that `holder` pins. With `live`, the memory too."""
        self._require_capturable()
        instance = self._instance
        with scratch.temporary() as drafts, instance.lock:
            cancellation.check()
            fresh = {tree: layers.new(drafts) for tree in self._trees}
            with instance.still():
                memory = live.write(drafts) if live else None
                chains = {tree: self._copy(tree, fresh[tree], drafts, durable) for tree in fresh}
            stacks = {tree.name: self._keep(tree, chain, drafts) for tree, chain in chains.items()}
            if live and memory:
                stacks[origin.MEMORY] = [live.publish(drafts, memory)]
            record: Record = {
                "ids": ids().key,
                "image": self._image,
                "user": instance.rootfs.base.user,
                "home": instance.layout.home,
                "workspace": instance.layout.workspace,
                "source": instance.layout.source,
                "trees": stacks,
            }
            origin.pin(record, instance.state, holder)
        if durable:  # Only now, so that the sandbox does not stay frozen for the disk's sake.
            layers.make_durable(instance.state, [n for stack in stacks.values() for n in stack])
        return record

    def capture_apart(self, live: Live | None = None) -> tuple[Record, str]:
        """As `capture`, held by a new scratch folder, which the caller now owns."""
        holder = scratch.new()
        try:
            return self.capture(holder, False, live), holder
        except BaseException:
            scratch.discard(holder)
            raise

    def _keep(self, tree: _Tree, chain: list[str], drafts: str) -> list[str]:
        """Publish a capture, and give the tree's whole stack."""
        instance, state = self._instance, self._instance.state
        if chain != tree.captured:
            layers.publish(state, drafts, chain[-1])
            layers.pin(state, instance.scratch, chain[-1:])
            former, tree.captured = tree.captured, chain
            for old in {*former} - {*chain}:  # With its pin in the drafts, it goes when they do.
                os.rename(f"{instance.scratch}/pins/{old}", f"{drafts}/pins/{old}")
            if former:
                os.unlink(instance.index(former[-1]))
        stack = [*tree.inherited, *chain]
        if len(stack) <= self._room(tree):
            return stack
        merged = layers.new(drafts)
        paths = [layers.path(state, name) for name in stack]
        owner(merge, paths, layers.draft(drafts, merged), durable=False)
        layers.publish(state, drafts, merged)
        return [merged]

    def check_related(self, record: Record) -> None:
        layout, trees = self._instance.layout, origin.without_memory(record)["trees"]
        same = (self._image, layout.workspace, [tree.name for tree in self._trees])
        if same != (record["image"], record["workspace"], sorted(trees)):
            raise InvalidError("that snapshot is of a sandbox with another image or workspace")

    @contextmanager
    def _comparing(self, since: Record | None) -> Iterator[str]:
        """Keeps both sides in place, and gives a temporary folder."""
        instance = self._instance
        with instance.lock, scratch.temporary() as holder:
            instance.require_open()
            if since:
                self.check_related(since)
                origin.pin(since, instance.state, holder)
            yield holder

    def changes(self, since: Record | None, untracked: Untracked | None = None) -> list[Change]:
        """With `untracked`, a host workspace that has no index is left out, and that is told."""
        found = []
        with self._comparing(since):
            for tree in self._trees:
                if untracked and not (since or tree.lowers or os.path.exists(tree.index)):
                    untracked(tree.live)
                    continue
                for path, kind in self._compare(tree, since):
                    if seen := tree.as_seen(path, kind):
                        name = self._name(os.path.join(tree.place, path))
                        found.append(Change(name, seen))  # type: ignore[arg-type]
        return sorted(change for change in found if change.path)

    def diff(self, name: str, since: Record | None) -> bytes:
        """In git's format, for one path as `changes` names it. Empty if that has not changed."""
        from pinfold.trees.diff import render_diff

        with self._comparing(since) as holder:
            os.mknod(out := f"{holder}/diff")  # Ours, whoever writes it.
            for tree in self._trees:
                for path, kind in self._compare(tree, since):
                    if self._name(os.path.join(tree.place, path)) == name:
                        stacks = self._before(tree, since), [*tree.lowers, tree.live]
                        owner(
                            render_diff, *stacks, [(path, kind)], out, overlay=tree.view["overlay"]
                        )
            with open(out, "rb") as file:
                return file.read()

    def patch(self, since: Record | None, untracked: Untracked) -> int:
        """A descriptor of the whole diff. A host workspace has no earlier content to show."""
        from shutil import copyfileobj

        from pinfold.trees.diff import render_diff

        with self._comparing(since) as holder, open(f"{holder}/whole", "w+b") as whole:
            os.mknod(out := f"{holder}/diff")  # Ours, whoever writes it.
            for tree in self._trees:
                if not since and tree.live == self._instance.layout.source:
                    untracked(tree.live)
                    continue
                found = [each for each in self._compare(tree, since) if tree.as_seen(*each)]
                stacks = self._before(tree, since), [*tree.lowers, tree.live]
                owner(render_diff, *stacks, found, out, overlay=tree.view["overlay"])
                with open(out, "rb") as part:
                    copyfileobj(part, whole)
            whole.seek(0)
            return os.dup(whole.fileno())

    def _name(self, path: str) -> str:
        """As `files` would take it, if it is in the workspace, and else as `rootfs` would."""
        workspace = self._instance.layout.workspace
        return rebase(path, workspace, "") if within(path, workspace) else path

    def _compare(self, tree: _Tree, since: Record | None) -> list[tuple[str, str]]:
        found = self._compare_all(tree, since)
        return [each for each in found if not any(within(each[0], top) for top in tree.hidden)]

    def _compare_all(self, tree: _Tree, since: Record | None) -> list[tuple[str, str]]:
        instance = self._instance
        if since is None and not tree.lowers:
            if not os.path.exists(tree.index):
                raise StateError("changes since the start need track_changes=True", "not_tracked")
            scaffold = tree.view.get("scaffold", ())
            return instance.job(changes_since_index, tree.index, tree.live, scaffold=scaffold)
        stacks = self._before(tree, since), [*tree.lowers, tree.live]
        return owner(changes, *stacks, **tree.view | self._previous(tree))

    def _before(self, tree: _Tree, since: Record | None) -> list[str]:
        if since is None:
            return tree.lowers
        below = self._image_layers if tree.name == "root" else []
        stored = below + origin.stack(since, self._instance.state, tree.name)
        return [self._instance.rootfs.base.copies.get(layer, layer) for layer in stored]

    def check_rollback(self, record: Record) -> None:
        self._require_capturable()
        self.check_related(record)
        source = self._instance.layout.source
        if source and record["source"] != source:
            raise InvalidError("that snapshot is not of this workspace, which it would overwrite")

    def restore_workspace(self, record: Record) -> None:
        """Make the host's folder what the snapshot has. Call it once the sandbox has stopped."""
        layout = self._instance.layout
        if layout.source:
            tree, stack = self._trees[1], origin.stack(record, self._instance.state, "workspace")
            owner(apply, stack, tree.live, self._compare(tree, record), protected=layout.protected)

    def held_back(self) -> tuple[list[str], list[tuple[str, str]]]:
        """Under review: the sandbox's workspace, and how it differs from the host's."""
        tree = self._trees[1]
        return [*tree.lowers, tree.live], self._compare(tree, None)
