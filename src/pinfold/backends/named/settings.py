"""A named sandbox's stored settings, and what becomes of those that are given on re-entering it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pinfold.spec import stored
from pinfold.spec.errors import InvalidError, StateError, printable
from pinfold.spec.sandbox import Spec, make_spec
from pinfold.spec.settings import ARGUMENTS

if TYPE_CHECKING:
    from pinfold.spec.network import Policy
    from pinfold.spec.secrets import Vault

Settings = dict[str, Any]

# The stored files depend on these.
FIXED = ("workspace", "image", "user", "review", "filesystem", "runtime", "track_changes")
LIVE = ("network", "env", "cwd")  # These can change while it runs.
_UNKNOWN = "unknown"  # Stands for the value of a secret.


def to_store(
    spec: Spec, passed: Iterable[str] = (), resolve: bool = True
) -> tuple[Settings, dict[str, str]]:
    """The settings, and apart from them the secrets' values, which must reach no disk."""
    env = {name: value for name, value in spec.env.items() if name not in passed}
    if spec.workspace and resolve:
        from pinfold.rootfs.shares import real_workspace

        spec = spec._replace(workspace=real_workspace(spec.workspace))
    spec = spec._replace(env=env, home=spec.home and os.path.abspath(spec.home))
    settings: Settings = json.loads(json.dumps(stored.settings_of(spec)))
    credentials = (settings["secrets"] or {}).get("credentials", ())
    values = {each["name"]: each.pop("value") for each in credentials}
    for name, _ in spec.vault.variables if spec.vault else ():
        settings["env"].pop(name, None)  # Its placeholder wins, and it may be the secret itself.
    return settings, values


def secret_names(settings: Settings) -> list[str]:
    return [each["name"] for each in (settings["secrets"] or {}).get("credentials", ())]


def to_spec(settings: Settings, values: Mapping[str, str] | None = None) -> Spec:
    """Without `values`, it is only good for looking at."""
    if secrets := settings["secrets"]:
        credentials = [
            {"name": name, "value": _UNKNOWN if values is None else values[name]}
            for name in secret_names(settings)
        ]
        secrets = secrets | {"credentials": credentials}
    return stored.spec_from(**settings | {"secrets": secrets})


def differences(before: Settings, after: Settings) -> list[str]:
    if after.keys() - before.keys():  # Settings that are newer than the sandbox.
        before = to_store(make_spec())[0] | before
    return [name for name, value in after.items() if before[name] != value]


def refusal(name: str, setting: str, why: str) -> InvalidError:
    return InvalidError(f"{setting} conflicts with sandbox {name}: {why}", "setting_conflict")


def merge(
    name: str, before: Settings, given: Mapping[str, Any], passed: Iterable[str] = ()
) -> tuple[Settings, dict[str, str]]:
    """As `to_store`. Lists and maps are added to, and other values are replaced."""
    spec = to_spec(before)
    own = {key: value for key, value in before.items() if key not in ("network", "secrets")}
    own["network"] = spec.network and (spec.network.policy or spec.network.mode)
    own["secrets"] = spec.vault
    network = {key: given[key] for key in given if ARGUMENTS[key].kind in ("mode", "rules")}
    for key in given.keys() - network.keys():
        own[key] = _combined(key, own[key], given[key])
    for kind, other in (("ro", "rw"), ("rw", "ro")):
        moved = make_spec(**{kind: given.get(kind, ())})._asdict()[kind]
        own[other] = [path for path in own[other] if path not in moved or other in given]
    if network:
        own["ask"] = given.get("ask", spec.ask and network.get("network") not in ("deny", "host"))
        own["network"] = _network(own["network"], network)
    after, _ = to_store(make_spec(**own), passed, resolve="workspace" in given)
    for key in differences(before, after):
        if key in FIXED:
            was = "none" if before[key] is None else printable(str(before[key]), 300)
            why = f"it was created with {was}, and that cannot change. Use another name"
            raise refusal(name, key, f"{why}, or `pinfold rm {name}` first.")
    require_reachable(to_spec(after), fresh := make_spec(secrets=given.get("secrets")).vault)
    return after, {each.name: each.value for each in fresh.credentials} if fresh else {}


def require_reachable(spec: Spec, vault: Vault | None) -> None:
    if vault and vault.bindings:
        from pinfold.network.gateway import require_allowed

        require_allowed(spec.network.policy if spec.network else None, vault)


def _combined(key: str, old: Any, new: Any) -> Any:
    row = ARGUMENTS[key]
    if row.arity != "many":
        return new
    checked = make_spec(**{key: new})
    if row.kind == "secrets":
        return _vault(old, checked.vault)
    new = checked._asdict()[key]
    if row.kind == "volumes":
        return [*(each for each in old if each[1] not in [v.target for v in new]), *new]
    return old | new if isinstance(new, dict) else [*old, *new]


def _vault(old: Vault | None, new: Vault | None) -> Vault | None:
    if old is None or new is None:
        return old or new
    credentials = {each.name: each for each in (*old.credentials, *new.credentials)}
    bindings = {each.name: each for each in (*old.bindings, *new.bindings)}
    variables = dict([*old.variables, *new.variables])
    return type(old)([*credentials.values()], [*bindings.values()], [*variables.items()])


def _network(old: Policy | str | None, given: dict[str, Any]) -> Policy | str | None:
    """A new denial goes first and a new allowance last, so no stored denial is passed by."""
    from pinfold.spec.network import Network, Policy

    mode = given.pop("network", None)
    if not isinstance(old, Policy) or mode not in (None, "open", "allowlist"):
        new = Network.parse(mode or (old if old == "host" else None), **given)
        return new.policy or (None if new.mode == "deny" else new.mode)
    added = Network.parse(Policy(), **given).policy or Policy()
    fresh = [rule for rule in dict.fromkeys(added.rules) if rule not in old.rules]
    fresh = [r for r in fresh if r.action == "deny" or type(r)("deny", r.target) not in added.rules]
    kept = [rule for rule in old.rules if rule.target not in [each.target for each in fresh]]
    denied, allowed = ([r for r in fresh if r.action == action] for action in ("deny", "allow"))
    default = old.default if mode is None else "allow" if mode == "open" else "deny"
    trusted = dict.fromkeys([*old.trusted, *added.trusted])
    return Policy([*denied, *kept, *allowed], default, trusted)


def policy_of(settings: Settings) -> Policy:
    from pinfold.spec.network import Policy

    if (network := settings["network"]) == "host":
        message = "a sandbox on the host's network has no gateway, and so no policy and no log"
        raise StateError(message, "no_gateway")
    return stored.policy_from(network) if isinstance(network, dict) else Policy()


def with_values(vault: Vault, values: Mapping[str, str]) -> Vault:
    credentials = [type(c)(c.name, values.get(c.name, c.value)) for c in vault.credentials]
    return type(vault)(credentials, vault.bindings, vault.variables)
