"""Settings that are not stored, but worked out for each start from what the host has by then.

A stored key or directory that has since gone would keep the sandbox from starting.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypedDict

from pinfold.backends.local import origin
from pinfold.backends.named.extension import Extension
from pinfold.spec.sandbox import Spec, make_spec

if TYPE_CHECKING:
    from pinfold.backends.named.resident import Resident
    from pinfold.rootfs.plan import Extras
    from pinfold.spec.secrets import Vault


class Data(TypedDict):
    """`~/` at the start of a target or a value is the sandbox's home. Stored settings win."""

    env: dict[str, str]
    volumes: list[list[str]]
    secrets: list[str]  # Those whose variable is set, as ENVVAR@URL.
    copies: dict[str, str]  # A variable that gets another's placeholder.
    hide: list[str]


class Supplement(Extension["Resident"]):
    data: Data

    def for_files(self, spec: Spec, extras: Extras) -> tuple[Spec, Extras]:
        hide = [*filter(os.path.lexists, self.data["hide"])] if spec.workspace else []
        return spec._replace(hide=tuple(dict.fromkeys([*spec.hide, *hide]))), extras

    def prepare(self, spec: Spec, extras: Extras) -> tuple[Spec, Extras]:
        resident, data = self.resident, self.data
        home = spec.home or spec.env.get("HOME")
        home = home or origin.home_of(resident.stored["base"], spec.user, resident.state)

        def placed(text: str) -> str:
            return f"{home.rstrip('/')}{text[1:]}" if text.startswith("~/") else text

        taken = {volume.target for volume in spec.volumes}
        volumes = [
            (source, placed(target), mode)
            for source, target, mode in data["volumes"]
            if (source[0] != "/" or os.path.exists(source)) and placed(target) not in taken
        ]
        vault = self._vault(spec, extras)
        placeholders = dict(vault.variables if vault else ())
        env = {name: placed(value) for name, value in data["env"].items()}
        env |= {
            new: placeholders[old] for new, old in data["copies"].items() if old in placeholders
        }
        more = make_spec(volumes=volumes).volumes
        spec = spec._replace(env=env | spec.env, volumes=spec.volumes + more, vault=vault)
        return self.for_files(spec, extras)

    def _vault(self, spec: Spec, extras: Extras) -> Vault | None:
        from pinfold.network.gateway import require_allowed
        from pinfold.spec.errors import InvalidError
        from pinfold.spec.secrets import Vault, parse_secrets

        vault = spec.vault or Vault()
        for entry in self.data["secrets"]:
            name = entry.rpartition("@")[0]
            if not extras.environ.get(name) or name in spec.env or name in dict(vault.variables):
                continue
            new = parse_secrets([entry], extras.environ)
            try:
                require_allowed(spec.network.policy if spec.network else None, new)
            except InvalidError:
                continue  # The user has denied its host. `pinfold agent` says that it is left out.
            vault = Vault(
                [*vault.credentials, *new.credentials],
                [*vault.bindings, *new.bindings],
                [*vault.variables, *new.variables],
            )
        return vault if vault.credentials else None


def hidden(resident: Resident) -> list[str]:
    """For `NamedHandle.call`."""
    return [*resident.handle.spec.hide]
