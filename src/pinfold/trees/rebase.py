"""Keeping held-back changes in step with a directory that lives on. No overlay may be mounted."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.trees.changes import changes
from pinfold.trees.failures import Explaining, Suppress
from pinfold.trees.index import Index, write_index
from pinfold.trees.stack import Forest, lookup
from pinfold.trees.tree import DiskTree, join, split


def rebase_index(source: str, upper: str, index_path: str) -> None:
    """Record `source` anew, but for the paths that `upper` changes. Only those can conflict."""
    old = Index.load(index_path)
    write_index(source, fresh := f"{index_path}.fresh")
    new = Index.load(fresh)
    os.unlink(fresh)
    for path, _ in changes([source], [source, upper]):
        folder, name = split(path)
        new.witnesses.pop(path, None)
        new.folders.setdefault(folder, {}).pop(name, None)
        if stamp := old.get(path):
            new.folders[folder][name] = stamp
            new.witnesses |= {path: old.witnesses[path]} if path in old.witnesses else {}
    new.save(index_path, durable=True)


def drop_unchanged(source: str, upper: str) -> None:
    """Remove from `upper` what makes no difference, so that the host's later changes show."""
    changed = {path for path, _ in changes([source], [source, upper])}
    with Explaining("update", upper), Forest() as forest, DiskTree(upper, overlay=False) as raw:
        layers, folders = forest.stack([source, upper]), [""]
        for folder in folders:
            with raw.folder(folder, 0o700) as fd:
                entries = {n: os.lstat(n, dir_fd=fd).st_mode for n in os.listdir(fd)}
                for name, mode in entries.items():
                    if not stat.S_ISDIR(mode) and join(folder, name) not in changed:
                        os.unlink(name, dir_fd=fd)
            inner = [join(folder, name) for name, mode in entries.items() if stat.S_ISDIR(mode)]
            # One that hides the host's directory needs all that it has.
            folders += [p for p, node in lookup(layers, inner).items() if len(node.layers) > 1]
        for path in reversed([folder for folder in folders[1:] if folder not in changed]):
            with raw.folder(split(path)[0], 0o700) as fd, Suppress(errno.ENOTEMPTY):
                os.rmdir(split(path)[1], dir_fd=fd)
