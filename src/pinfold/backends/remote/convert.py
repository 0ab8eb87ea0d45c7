"""The library's values, as the server's API spells them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pinfold.spec.errors import InvalidError
from pinfold.spec.limits import Gpus, Limits
from pinfold.spec.network import Policy, Rule
from pinfold.spec.secrets import Binding, Vault
from pinfold.spec.settings import ARGUMENTS
from pinfold.spec.volumes import Volume

Json = dict[str, Any]

_IDLE = ("tail", "-f", "/dev/null")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


def rules_json(rules: tuple[Rule, ...]) -> list[Json]:
    return [{"action": rule.action, "target": rule.target} for rule in rules]


def policy_json(policy: Policy) -> Json:
    return {"defaultAction": policy.default, "egress": rules_json(policy.trusted + policy.rules)}


def policy_from(status: Json) -> Policy:
    rules = tuple(Rule(rule["action"], rule["target"]) for rule in status["policy"]["egress"])
    trusted = status.get("trusted", 0)
    return Policy(rules[trusted:], status["policy"]["defaultAction"], rules[:trusted])


def origin_json(
    image: str | None, snapshot: bool, pool: str | None, entrypoint: Sequence[str] | None
) -> Json:
    if sum(map(bool, (image, snapshot, pool))) > 1:
        raise InvalidError("give only one of image, snapshot and pool")
    if isinstance(entrypoint, str):
        raise InvalidError("entrypoint is a list of strings")
    given = {"entrypoint": list(entrypoint)} if entrypoint else {}
    if pool:
        return {"extensions": {"poolRef": pool}, **given}
    if snapshot:
        return given
    return {"image": {"uri": image or "host"}, "entrypoint": _IDLE, **given}


def limits_json(limits: Limits, gpus: Gpus | None) -> dict[str, str]:
    values = limits._asdict() | {
        "cpus": limits.cpus and f"{round(limits.cpus * 1000)}m",
        "gpus": f"device={','.join(map(str, gpus))}" if isinstance(gpus, tuple) else gpus,
    }
    return {ARGUMENTS[name].resources[0]: str(value) for name, value in values.items() if value}


def volumes_json(volumes: Sequence[Volume]) -> list[Json]:
    return [
        {"name": f"volume-{number}", "mountPath": each.target, "readOnly": each.mode == "ro"}
        | (
            {"pvc": {"claimName": each.source}}
            if each.is_named
            else {"host": {"path": each.source}}
        )
        for number, each in enumerate(volumes)
    ]


def _binding_json(binding: Binding) -> Json:
    auth: Json = {"type": binding.auth.kind}
    headers = [{"name": name, "credential": key} for name, _, key in binding.auth.headers]
    if binding.auth.kind == "customHeaders":
        auth["headers"] = headers
    elif headers:
        auth |= headers[0] if auth["type"] == "apiKey" else {"credential": headers[0]["credential"]}
    auth["substitutions"] = [
        {"credential": each.credential, "placeholder": each.placeholder, "in": each.places}
        for each in binding.substitutions
    ]
    match = {name: getattr(binding, name) for name in ("hosts", "schemes", "ports", "paths")}
    match["methods"] = binding.methods or _METHODS
    return {"name": binding.name, "match": match, "auth": auth}


def vault_json(vault: Vault) -> Json:
    return {
        "credentials": [
            {"name": each.name, "source": {"type": "inline", "value": each.value}}
            for each in vault.credentials
        ],
        "bindings": [_binding_json(binding) for binding in vault.bindings],
    }
