"""The index, packed refs and config as tables, so that both sides' changes can be merged.

The host's git reads them, since what matters is what that git will take them to mean. It does so in
an empty repository of ours, the bench, whose config names no program.
"""

from __future__ import annotations

import os

from pinfold.rootfs.git import config, settings

MAX_CHANGED_SETTINGS = 200
GITLINK = "160000 "
_MODES = ("100644 ", "100755 ", "120000 ", GITLINK)
_TREE_MODE = b"\0\0\x40\0"  # As an entry of a sparse index has it.
_PACKED_HEADER = "# pack-refs with: peeled fully-peeled sorted \n"

Table = dict[str, tuple[str, ...]]  # In a table of changes, an empty value is a removal.


class Unreadable(Exception):
    pass


def differences(old: Table, new: Table) -> Table:
    return {key: new.get(key, ()) for key in {**old, **new} if old.get(key) != new.get(key)}


class Format:
    def __init__(self, bench: str) -> None:
        self._bench = bench
        self._file = f"{bench}/file"

    def parse(self, content: bytes) -> Table:
        raise NotImplementedError

    def patch(self, content: bytes, changes: Table) -> bytes:
        raise NotImplementedError

    def whole(self, content: bytes) -> bytes:
        """The same, with nothing left to other files, which could change once it is judged."""
        return content

    def _lay_out(self, content: bytes) -> None:
        os.makedirs(self._bench, 0o700, exist_ok=True)
        _write(self._file, content)

    def _git(self, *arguments: str, env: dict[str, str] | None = None, stdin: str = "") -> str:
        alone = {"GIT_CONFIG_NOSYSTEM": "1", "HOME": self._bench, "GIT_DIR": self._bench}
        argv = ["git", "-C", self._bench, *arguments]
        output, succeeded = config.run(argv, self._bench, alone | (env or {}), stdin, large=True)
        if not succeeded:
            raise Unreadable
        return os.fsdecode(output)

    def _result(self) -> bytes:
        with open(self._file, "rb") as file:
            return file.read()


class PackedRefs(Format):
    def parse(self, content: bytes) -> Table:
        table: Table = {}
        name = ""
        for line in os.fsdecode(content).split("\n"):
            if line.startswith("^") and name:
                table[name] = (table[name][0], line)
            elif line and not line.startswith("#"):
                name = line.partition(" ")[2]
                table[name] = (line,)
        return table

    def patch(self, content: bytes, changes: Table) -> bytes:
        table = self.parse(content) | changes
        lines = [f"{line}\n" for name in sorted(table, key=os.fsencode) for line in table[name]]
        return os.fsencode(_PACKED_HEADER + "".join(lines))


class Config(Format):
    def parse(self, content: bytes) -> Table:
        if not content:
            return {}
        self._lay_out(content)
        values: dict[str, list[str]] = {}
        for setting in self._git("config", "--file", self._file, "--list", "-z").split("\0")[:-1]:
            key, has_value, value = setting.partition("\n")
            values.setdefault(key, []).append(value if has_value else "true")
        return {key: tuple(each) for key, each in values.items()}

    def patch(self, content: bytes, changes: Table) -> bytes:
        """What is not changed keeps its place and its comments."""
        present = [key for key in self.parse(content) if key in changes]
        if len(present) > MAX_CHANGED_SETTINGS:
            raise Unreadable
        for key in present:
            self._git("config", "--file", self._file, "--unset-all", "--", key)
        content = self._result() if present else content
        added = settings.render((key, value) for key, each in changes.items() for value in each)
        # The blank line ends a last value that a backslash would continue.
        gap = b"" if not content or content.endswith(b"\n") else b"\n"
        gap += b"\n" * content.rstrip(b"\r\n").endswith(b"\\")
        return content + gap + os.fsencode(added)


class Index(Format):
    """The index of `git_dir`, whose objects and config are those of `common`."""

    def __init__(self, bench: str, git_dir: str, common: str) -> None:
        super().__init__(bench)
        self._git_dir, self._common = git_dir, common

    def _prepare(self, content: bytes) -> dict[str, str]:
        self._lay_out(content)
        if not content:
            os.unlink(self._file)
        os.makedirs(f"{self._bench}/refs", exist_ok=True)
        os.makedirs(f"{self._bench}/empty", exist_ok=True)
        _write(f"{self._bench}/HEAD", b"ref: refs/heads/main\n")
        lines = config.text(f"{self._common}/config").lower().replace('"', "").split("\n")
        wide = any("".join(line.split()) == "objectformat=sha256" for line in lines)
        layout = "[core]\nrepositoryformatversion=1\n[extensions]\nobjectformat=sha256\n"
        _write(f"{self._bench}/config", layout.encode() * wide)
        for name in _shared_indexes(self._bench):
            os.unlink(f"{self._bench}/{name}")
        for name in _shared_indexes(self._git_dir):
            os.symlink(f"{self._git_dir}/{name}", f"{self._bench}/{name}")
        objects = f"{self._common}/objects"  # A sparse index has trees in place of entries.
        return {
            "GIT_INDEX_FILE": self._file,
            "GIT_WORK_TREE": f"{self._bench}/empty",
            "GIT_OBJECT_DIRECTORY": objects if os.path.isdir(objects) else f"{self._bench}/empty",
        }

    def parse(self, content: bytes) -> Table:
        table: Table = {}
        if content:
            listing = self._git("ls-files", "--stage", "-z", env=self._prepare(content))
            for entry in listing.split("\0")[:-1]:
                facts, _, path = entry.partition("\t")
                if not facts.startswith(_MODES):
                    raise Unreadable
                table[path] = (*table.get(path, ()), facts)
        return table

    def whole(self, content: bytes) -> bytes:
        split = _shared_indexes(self._git_dir)
        return self.patch(content, {}) if split or _TREE_MODE in content else content

    def patch(self, content: bytes, changes: Table) -> bytes:
        old = self.parse(content) if changes else {}
        lines = [f"0 {old[path][0].split()[1]}\t{path}\0" for path in changes if path in old]
        lines += [f"{facts}\t{path}\0" for path, stages in changes.items() for facts in stages]
        env = self._prepare(content)
        _write(orders := f"{self._bench}/orders", os.fsencode("".join(lines)))
        options = "--no-split-index", "--force-write-index", "-z", "--index-info"
        self._git("update-index", *options, env=env, stdin=orders)
        return self._result()


def _shared_indexes(git_dir: str) -> list[str]:
    """A split index has most of its entries in these."""
    names = os.listdir(git_dir) if os.path.isdir(git_dir) else ()
    return [name for name in names if name.startswith("sharedindex.")]


def gitlinks(table: Table) -> set[str]:
    """The paths at which git looks for another repository, and runs git in it."""
    return {path for path, stages in table.items() for each in stages if each.startswith(GITLINK)}


def _write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
