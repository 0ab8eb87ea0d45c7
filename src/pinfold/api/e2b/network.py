"""E2B's network settings, as a policy and a vault."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pinfold.api.e2b.wire import Model, lacking
from pinfold.api.parsing import Filled, Items, Map, Text, at_most
from pinfold.service.records.model import Egress
from pinfold.spec.network import MAX_RULES, Action, Policy, Rule
from pinfold.spec.secrets import MAX_ENTRIES, Auth, Binding, Credential, Vault

EVERYWHERE = "0.0.0.0/0"
_SECRET = re.compile(r"\$\{e2b\.secrets\.([^{}]{1,128})\}")
_HIDDEN = "********"

Targets = Annotated[list[Filled], at_most(MAX_RULES)]


class Transform(Model):
    headers: Map[Filled, Text] | None = None


class HostRule(Model):
    transform: Transform | None = None


class Outbound(Model):
    allow_out: Targets | None = None
    deny_out: Targets | None = None
    rules: Annotated[dict[Filled, Items[HostRule]], at_most(MAX_ENTRIES)] | None = None
    dns_servers: Items[str] | None = None
    egress_proxy: Map[str, Any] | None = None

    def size(self) -> int:
        """How many targets and headers it has."""
        transforms = (rule.transform for rules in (self.rules or {}).values() for rule in rules)
        headers = sum(len(each.headers or ()) for each in transforms if each)
        return len(self.allow_out or ()) + len(self.deny_out or ()) + headers

    def egress(self, internet: bool | None) -> Egress | None:
        """What is allowed wins over what is denied. None if nothing was asked for."""
        if self.egress_proxy is not None:
            raise lacking("network.egress_proxy", "Its gateway connects out by itself.")
        if self.dns_servers:
            raise lacking("network.dns_servers", "Its gateway resolves the names that it allows.")
        allowed, denied = self.allow_out or [], self.deny_out or []
        if internet is False:
            denied = [*denied, EVERYWHERE]
        if not (allowed or denied):
            return None
        # As a rule, that range would open private addresses, and leave IPv6 out.
        default: Action = "deny" if EVERYWHERE in denied else "allow"
        if EVERYWHERE in allowed:
            default, denied = "allow", []
        rules: list[tuple[Action, str]] = [("allow", target) for target in allowed]
        rules += [("deny", target) for target in denied]
        return Egress(default=default, rules=tuple(r for r in rules if r[1] != EVERYWHERE))

    def references(self) -> set[str]:
        """The stored secrets that its headers name."""
        transforms = (rule.transform for rules in (self.rules or {}).values() for rule in rules)
        values = (value for each in transforms if each for value in (each.headers or {}).values())
        return {word for value in values for word in _SECRET.findall(value)}

    def vault(self, secrets: Mapping[str, str] = {}) -> Vault:
        """The headers that the gateway sets. A later rule for a host wins."""
        credentials: list[Credential] = []
        bindings = []
        for host, rules in (self.rules or {}).items():
            pairs = (p for r in rules if r.transform for p in (r.transform.headers or {}).items())
            names = {}
            for header, value in {pair[0].lower(): pair for pair in pairs}.values():
                if "${e2b." in _SECRET.sub("", value):
                    raise lacking("references to E2B's tokens", "Give the value itself.")
                value = _SECRET.sub(lambda found: secrets[found[1]], value)
                names[header] = f"{len(credentials) + 1} ({header[:64]})"
                credentials.append(Credential(names[header], value))
            if names:
                bindings.append(_binding(host, Auth.custom_headers(names)))
        return Vault(tuple(credentials), tuple(bindings))


def _binding(where: str, auth: Auth) -> Binding:
    """Only over HTTPS, unless a port is named: the sandbox must not choose to send it in clear."""
    rule = Rule("allow", where)
    if rule.port in (None, 443):
        return Binding(where, (rule.host,), auth)
    return Binding(where, (rule.host,), auth, schemes=("https", "http"), ports=(rule.port,))


def view(policy: Policy, vault: Vault) -> dict[str, Any]:
    allowed = [rule.target for rule in policy.rules if rule.action == "allow"]
    denied = [rule.target for rule in policy.rules if rule.action == "deny"]
    denied += [EVERYWHERE] * (policy.default == "deny")
    rules = {
        each.name: [{"transform": {"headers": {name: _HIDDEN for name, _, _ in each.auth.headers}}}]
        for each in vault.bindings
    }
    parts = {"allowOut": allowed, "denyOut": denied, "rules": rules}
    return {name: part for name, part in parts.items() if part}
