"""A sandbox's credentials, changed while it runs. They reach its gateway and never a record."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pinfold.concurrency.waiting import offload
from pinfold.network.gateway import require_allowed
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.spec.errors import StateError
from pinfold.spec.secrets import Binding, Credential, Vault

Entry = Credential | Binding


def _key(entry: Entry) -> str:
    return f"{type(entry).__name__} {entry.name}"


class SandboxVault:
    """The gateway's vault, with the revision of each entry."""

    def __init__(self, managed: ManagedSandbox) -> None:
        gateway = managed.handle.gateway
        assert gateway, "a server gives every sandbox a policy"
        self._live, self._gateway = managed, gateway

    @property
    def _exists(self) -> bool:
        """A fork or a rollback keeps the entries, and loses the notes."""
        return "vault" in self._live.notes or bool(self._gateway.vault.credentials)

    def get(self) -> Vault:
        if not self._exists:
            raise StateError("this sandbox has no credential vault", "vault_not_found")
        return self._gateway.vault

    @property
    def revision(self) -> int:
        return self._gateway.vault_revision

    def revision_of(self, entry: Entry) -> int:
        return int(self._live.notes.get("vault", {}).get(_key(entry), 1))

    def require_absent(self) -> None:
        if self._exists:
            raise StateError("this sandbox has a vault; patch it or delete it", "vault_exists")

    async def change(self, edit: Callable[[Vault], Vault], expected: int | None) -> None:
        """A new binding must be for a host that the policy allows."""
        if not self._live.record.request.intercept:
            message = "create the sandbox with credentialProxy.enabled, so that it trusts our CA"
            raise StateError(message, "credential_proxy_disabled")
        revisions: dict[str, int] = {}

        def checked(old: Vault) -> Vault:
            new, before = edit(old), self._live.notes.get("vault", {})
            same = {*old.credentials, *old.bindings}
            fresh = tuple(binding for binding in new.bindings if binding not in same)
            require_allowed(self._gateway.policy, dataclasses.replace(new, bindings=fresh))
            entries: tuple[Entry, ...] = (*new.credentials, *new.bindings)
            for entry in entries:
                key = _key(entry)
                revisions[key] = before.get(key, 1) if entry in same else before.get(key, 0) + 1
            return new

        await offload(lambda: self._gateway.replace_vault(checked, expected_revision=expected))
        self._live.notes["vault"] = revisions
        await self._live.save()

    async def replace(self, vault: Vault) -> None:
        """All of it, whatever the policy allows, for a caller who sets the two apart."""
        if vault.bindings or self._gateway.vault.bindings:
            await offload(lambda: self._gateway.replace_vault(vault))
            await self._live.save()

    async def delete(self) -> None:
        self.get()
        await offload(lambda: self._gateway.replace_vault(Vault()))
        self._live.notes.pop("vault", None)
        await self._live.save()
