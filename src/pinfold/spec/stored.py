"""A sandbox's settings as JSON data, under their public names, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pinfold.spec.sandbox import Spec, make_spec

if TYPE_CHECKING:
    from pinfold.spec.network import Policy
    from pinfold.spec.secrets import Vault


def settings_of(spec: Spec) -> dict[str, Any]:
    """They include the values of its secrets."""
    settings = spec._asdict() | spec.limits._asdict()
    del settings["limits"], settings["vault"], settings["any_runtime"]
    settings["join"] = {join.network: join.entries for join in spec.join}
    network: object = spec.network and spec.network.mode
    if spec.network and spec.network.policy:
        network = data_of(spec.network.policy)
    if spec.vault:
        from dataclasses import asdict

        return settings | {"network": network, "secrets": asdict(spec.vault)}
    return settings | {"network": network, "secrets": None}


def spec_from(network: Any, secrets: Any, **settings: Any) -> Spec:
    network = policy_from(network) if isinstance(network, dict) else network
    return make_spec(**settings, network=network, secrets=secrets and _vault(**secrets))


def data_of(policy: Policy) -> dict[str, Any]:
    rules, trusted = ([*map(str, some)] for some in (policy.rules, policy.trusted))
    return {"default": policy.default, "rules": rules, "trusted": trusted}


def policy_from(data: dict[str, Any]) -> Policy:
    from pinfold.spec.network import Policy, Rule

    rules, trusted = ([Rule(*r.split()) for r in data[key]] for key in ("rules", "trusted"))
    return Policy(rules, data["default"], trusted)


def _vault(credentials: Any, bindings: Any, variables: Any) -> Vault:
    from pinfold.spec.secrets import Auth, Binding, Credential, Substitution, Vault

    def binding(auth: Any, substitutions: Any, **rest: Any) -> Binding:
        auth = Auth(auth["kind"], tuple(map(tuple, auth["headers"])))
        return Binding(
            **rest, auth=auth, substitutions=tuple(Substitution(**s) for s in substitutions)
        )

    return Vault(
        tuple(Credential(**entry) for entry in credentials),
        tuple(binding(**entry) for entry in bindings),
        tuple(map(tuple, variables)),
    )
