"""A running sandbox as JSON, from which a later process, of any later release, takes it over.

docs/internals/state.md describes the keys. They are the public names of settings, or are spelled
out here, so renaming something in the code does not change the format.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pinfold.backends.local.origin import Base
from pinfold.rootfs.plan import Layout
from pinfold.spec import stored
from pinfold.spec.checks import shown
from pinfold.spec.errors import PinfoldError, StateError
from pinfold.spec.sandbox import Spec

FORMAT = 1


class Hosting(NamedTuple):
    """What a server adds to a sandbox's settings."""

    binds: Sequence[tuple[str, str, bool]]
    home: str | None
    intercept: bool
    authority: bytes  # The gateway's CA with its private key, if it has one.
    vault_revision: int
    note: bytes
    networks: Mapping[str, Any] = {}  # As `Memberships.save` gives them.


class Run(NamedTuple):
    """What became known only once the sandbox ran."""

    paused: bool
    scaffold: dict[str, list[str]]
    disk_baseline: int | None
    machine: dict[str, Any]


class Manifest(NamedTuple):
    spec: Spec
    layout: Layout
    base: Base
    run: Run
    hosting: Hosting


# Each section's keys with their types, in the order of the fields that they fill.
_LAYOUT = {
    "workspace": str,
    "source": str | None,
    "home": str,
    "cwd": str,
    "env": dict,
    "account": tuple,
    "owner": tuple,
    "id_swap": tuple,
    "image": bool,
    "staged": bool,
    "trees": dict,
    "writable": list,
    "protected": list,
    "guarded": dict,
}
_BASE = {"image": str | None, "user": str | None, "layers": dict, "copies": dict}
_RUN = {"paused": bool, "scaffold": dict, "disk_baseline": int | None, "machine": dict}
_SERVER = {
    "volumes": list,
    "home": str | None,
    "intercept": bool,
    "authority": bytes,
    "vault_revision": int,
    "note": bytes,
    "networks": dict,
}


def encode(manifest: Manifest) -> bytes:
    """It holds the sandbox's secrets, and must reach no disk and no log."""
    document = {
        "format": FORMAT,
        "settings": stored.settings_of(manifest.spec),
        "layout": dict(zip(_LAYOUT, manifest.layout, strict=True)),
        "base": dict(zip(_BASE, manifest.base, strict=True)),
        "run": dict(zip(_RUN, manifest.run, strict=True)),
        "server": dict(zip(_SERVER, manifest.hosting, strict=True)),
    }
    return json.dumps(document, default=os.fsdecode).encode()


def decode(data: bytes) -> Manifest:
    """Raises StateError, which quotes nothing from `data`."""
    try:
        document = json.loads(data)
        if (found := document["format"]) == FORMAT:
            return Manifest(
                stored.spec_from(**document["settings"]),
                Layout(*_values(_LAYOUT, document["layout"])),
                Base(*_values(_BASE, document["base"])),
                Run(*_values(_RUN, document["run"])),
                Hosting(*_values(_SERVER, {"networks": {}} | document["server"])),
            )
        why = f"has format {shown(int(found))}, and this Pinfold reads {FORMAT}"
    except (ValueError, LookupError, TypeError, AttributeError, PinfoldError):
        why = "is damaged"
    raise StateError(f"its manifest {why}", "sandbox_lost")


def _values(kinds: Mapping[str, Any], section: Mapping[str, Any]) -> Iterable[Any]:
    for key, kind in kinds.items():
        if not isinstance(value := section[key], {tuple: list, bytes: str}.get(kind, kind)):
            raise TypeError(key)
        yield tuple(value) if kind is tuple else os.fsencode(value) if kind is bytes else value
