"""Three-way merges of the index, the packed refs and the config, entry by entry."""

from __future__ import annotations

import os

from pinfold.rootfs.git import formats, rules
from pinfold.rootfs.git.settings import Judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.rootfs.git.bases import Bases
    from pinfold.rootfs.git.rules import Setup


class Merged:
    """Each side's new content. The host's has not taken the sandbox's entries `held`, which the
    sandbox keeps, nor those in `lost`, which the host has changed too.
    """

    def __init__(self, host: bytes, inside: bytes, held: set[str], lost: formats.Table) -> None:
        self.host, self.inside, self.held, self.lost = host, inside, held, lost


class Merger:
    def __init__(self, folder: str, setup: Setup, bases: Bases) -> None:
        self._folder, self._setup, self._bases = folder, setup, bases

    def format(self, name: str) -> formats.Format:
        root, leaf = os.path.split(name)
        bench = f"{self._folder}/bench"
        if leaf != "index":
            return (formats.Config if leaf in rules.CONFIGS else formats.PackedRefs)(bench)
        git_dir = os.path.join(self._setup["host"], root)
        own = "modules" in root.split("/")
        return formats.Index(bench, git_dir, git_dir if own else self._setup["common"])

    def merge(self, name: str, host: bytes, inside: bytes, made: bool, holds_links: bool) -> Merged:
        """`made` is whether the file's git directory came from the sandbox. `holds_links` keeps
        back new gitlinks, by which `git status` would enter a repository of the sandbox's.
        """
        form, leaf = self.format(name), os.path.basename(name)
        before = self._bases.get(name) if host else b""
        whole = form.whole(inside)
        ours = form.parse(whole)
        if leaf == "config" and "core.repositoryformatversion" not in ours:
            raise formats.Unreadable
        links: set[str] = set()
        if leaf == "index" and holds_links:
            links = formats.gitlinks(ours) - set(self._setup["gitlinks"] if name == leaf else ())
        if leaf not in rules.CONFIGS and host == before and not links:
            return Merged(whole, inside, set(), {})
        theirs = form.parse(host)
        base = theirs if host == before else form.parse(before)
        moved = formats.differences(base, theirs)
        changes = formats.differences(base, ours)
        wanted = {key: value for key, value in changes.items() if key not in moved}
        if leaf in rules.CONFIGS:
            held = wanted.keys() - self._judge(name, made).allowed(wanted, theirs)
        else:
            held = (links - formats.gitlinks(theirs)) & wanted.keys()
            if not held and not moved:  # As when the host's git has only refreshed its index.
                return Merged(whole, inside, held, {})
        if taken := {key: value for key, value in wanted.items() if key not in held}:
            host = form.patch(host, taken)
        if incoming := {key: value for key, value in moved.items() if ours.get(key, ()) != value}:
            inside = form.patch(inside, incoming)
        return Merged(host, inside, held, {key: changes[key] for key in incoming if key in changes})

    def _judge(self, name: str, made: bool) -> Judge:
        root, setup = os.path.dirname(name), self._setup
        first = self._bases.get(name if root else f"first {name}")
        return Judge(
            os.path.join(setup["host"], root),
            "" if root else setup["checkout"],
            setup["writable"],
            None if made else self.format(name).parse(first),
        )
