"""A state directory as an archive that any user can lay onto their own ids.

Both directions run as the owner of stored trees, where a file's owner is its id inside a sandbox.
Root packs it, and there root's own files have the id CALLER, which no sandbox has.
"""

import hashlib
import json
import os
import tarfile

from pinfold.host.keeper_client import ids, owner
from pinfold.spec.ids import ID_COUNT

CALLER = ID_COUNT
XATTR = "SCHILY.xattr."


def pack(state, archive):
    assert ids().real_root, "only root's files can be told from those of a sandbox's root"
    owner(_pack, str(state), str(archive))
    os.chown(archive, 0, 0)


def _pack(state, archive):
    def described(entry):
        path = os.path.join(state, entry.name)
        for name in os.listxattr(path, follow_symlinks=False):
            value = os.getxattr(path, name, follow_symlinks=False)
            entry.pax_headers[XATTR + name] = os.fsdecode(value)
        entry.uname = entry.gname = ""
        return None if entry.name.startswith("./runtime") else entry  # It is rebuilt.

    with tarfile.open(archive, "w:gz") as tar:
        tar.add(state, ".", filter=described)


def unpack_stores(archive, state, made):
    owner(_unpack, str(archive), str(state), CALLER if ids().real_root else 0)
    for folder in ("trees", "ready"):
        os.rename(state / "images" / folder / made["ids"], state / "images" / folder / ids().key)
    for record in [
        *state.glob("snapshots/*/snapshot.json"),
        *state.glob("sandboxes/*/sandbox.json"),
    ]:
        record.write_text(record.read_text().replace(*map(json.dumps, (made["ids"], ids().key))))


def unpack(archive, state, made, project):
    """Changes only what names the maker: its id mapping, and the place of its trusted project."""
    unpack_stores(archive, state, made)
    then, now = (os.fsencode(f"{folder}/pinfold.toml") for folder in (made["project"], project))
    os.rename(*(state / "trust" / hashlib.sha256(path).hexdigest() for path in (then, now)))


def _unpack(archive, state, caller):
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda entry, _: entry  # Whiteouts are devices.
        for entry in tar:
            if entry.uid == CALLER:
                entry.uid = entry.gid = caller
        tar.extractall(state, numeric_owner=True)
        for entry in tar:
            for key, value in entry.pax_headers.items():
                if key.startswith(XATTR):
                    path = os.path.join(state, entry.name)
                    os.setxattr(path, key.removeprefix(XATTR), os.fsencode(value))
