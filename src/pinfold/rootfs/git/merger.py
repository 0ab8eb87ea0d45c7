"""Three-way merges of the index, the packed refs and the config, entry by entry."""

from __future__ import annotations

import os
import zlib

from pinfold.rootfs.git import formats, rules
from pinfold.rootfs.git.settings import Judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.rootfs.git.rules import Setup


class Merged:
    """Each side's new content, and the sandbox's entries that the host's does not take."""

    def __init__(self, host: bytes, inside: bytes, held: set[str]) -> None:
        self.host, self.inside, self.held = host, inside, held


class Merger:
    """It keeps in `folder` what the host's files had when the two sides were last in step."""

    def __init__(self, folder: str, setup: Setup) -> None:
        self._folder, self._setup = folder, setup
        self.holds_gitlinks = True  # Or `git status` would enter a repository of the sandbox's.

    def _base_path(self, name: str) -> str:
        return f"{self._folder}/base.{zlib.crc32(os.fsencode(name)):08x}"

    def base(self, name: str) -> bytes:
        try:
            with open(self._base_path(name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def keep_base(self, name: str, content: bytes) -> None:
        path = self._base_path(name)
        if content or os.path.exists(path):
            with open(f"{self._folder}/new", "wb") as file:
                file.write(content)
            os.rename(f"{self._folder}/new", path)

    def keep_first(self) -> None:
        for name in rules.CONFIGS:
            self.keep_base(f"first {name}", self.base(name))

    def format(self, name: str) -> formats.Format:
        root, leaf = os.path.split(name)
        bench = f"{self._folder}/bench"
        if leaf != "index":
            return (formats.Config if leaf in rules.CONFIGS else formats.PackedRefs)(bench)
        git_dir = os.path.join(self._setup["host"], root)
        own = "modules" in root.split("/")
        return formats.Index(bench, git_dir, git_dir if own else self._setup["common"])

    def merge(self, name: str, host: bytes, inside: bytes, made: bool) -> Merged:
        """`made` is whether the file's git directory came from the sandbox."""
        form, leaf = self.format(name), os.path.basename(name)
        before = self.base(name) if host else b""
        ours = form.parse(inside)
        if leaf == "config" and "core.repositoryformatversion" not in ours:
            raise formats.Unreadable
        links: set[str] = set()
        if leaf == "index" and self.holds_gitlinks:
            links = formats.gitlinks(ours) - set(self._setup["gitlinks"] if name == leaf else ())
        if leaf not in rules.CONFIGS and host == before and not links:
            return Merged(inside, inside, set())
        theirs = form.parse(host)
        base = theirs if host == before else form.parse(before)
        moved = formats.differences(base, theirs)
        wanted = {k: v for k, v in formats.differences(base, ours).items() if k not in moved}
        if leaf in rules.CONFIGS:
            held = wanted.keys() - self._judge(name, made).allowed(wanted, theirs)
        else:
            held = (links - formats.gitlinks(theirs)) & wanted.keys()
            if not held and not moved:  # As when the host's git has only refreshed its index.
                return Merged(inside, inside, held)
        if taken := {key: value for key, value in wanted.items() if key not in held}:
            host = form.patch(host, taken)
        if incoming := {key: value for key, value in moved.items() if ours.get(key, ()) != value}:
            inside = form.patch(inside, incoming)
        return Merged(host, inside, held)

    def _judge(self, name: str, made: bool) -> Judge:
        root, setup = os.path.dirname(name), self._setup
        first = self.base(name if root else f"first {name}")
        return Judge(
            os.path.join(setup["host"], root),
            "" if root else setup["checkout"],
            setup["writable"],
            None if made else self.format(name).parse(first),
        )
