"""The credential vault's routes. No reply and no error holds a credential's value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Generic, Literal, TypeVar

from fastapi import APIRouter, Response
from pydantic import Field

from pinfold.api.access import ReachedEvenPaused
from pinfold.api.errors import HttpError
from pinfold.api.opensandbox.egress import SidecarRoute
from pinfold.api.parsing import Items, Strict
from pinfold.service.managed.vaults import Entry, SandboxVault
from pinfold.spec import secrets
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.network import SCHEME_PORTS

router = APIRouter(tags=["egress"], route_class=SidecarRoute)

T = TypeVar("T")
Named = TypeVar("Named", secrets.Credential, secrets.Binding)

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


class InlineCredentialSource(Strict):
    type: Literal["inline"] = "inline"
    value: str = Field(repr=False)


class Credential(Strict):
    name: str = Field(min_length=1)
    source: InlineCredentialSource

    def parse(self) -> secrets.Credential:
        return secrets.Credential(self.name, self.source.value)


class CredentialMatch(Strict):
    hosts: Items[str]
    schemes: Items[Literal["https", "http"]] | None = None
    ports: Items[int] | None = None
    methods: Items[str] | None = None
    paths: Items[str] | None = None


class CredentialSubstitution(Strict):
    credential: str
    placeholder: str
    places: Items[str] = Field(alias="in")


class CustomHeaderEntry(Strict):
    name: str
    credential: str


class CredentialAuth(Strict):
    type: Literal["bearer", "basic", "apiKey", "customHeaders", "passthrough"]
    credential: str | None = None
    name: str | None = None
    headers: Items[CustomHeaderEntry] | None = None
    substitutions: Items[CredentialSubstitution] | None = None

    def parse(self) -> secrets.Auth:
        given = [field for field in ("credential", "name", "headers") if getattr(self, field)]
        match self.type, given:
            case "bearer", ["credential"]:
                return secrets.Auth.bearer(self.credential or "")
            case "basic", ["credential"]:
                return secrets.Auth.basic(self.credential or "")
            case "apiKey", ["credential", "name"]:
                return secrets.Auth.api_key(self.name or "", self.credential or "")
            case "customHeaders", ["headers"]:
                headers = tuple((each.name, "", each.credential) for each in self.headers or ())
                return secrets.Auth("customHeaders", headers)
            case "passthrough", []:
                return secrets.Auth()
        raise InvalidError(
            "bearer and basic take credential, apiKey takes name and credential, customHeaders "
            "takes headers, and passthrough takes none of those",
            "secret_invalid",
        )


class CredentialBinding(Strict):
    name: str = Field(min_length=1)
    match: CredentialMatch
    auth: CredentialAuth

    def parse(self) -> secrets.Binding:
        return secrets.Binding(
            self.name,
            tuple(self.match.hosts),
            self.auth.parse(),
            tuple(
                secrets.Substitution(each.credential, each.placeholder, tuple(each.places))
                for each in self.auth.substitutions or ()
            ),
            schemes=tuple(self.match.schemes or ("https",)),
            ports=tuple(self.match.ports or ()),
            methods=tuple(self.match.methods or _METHODS),
            paths=tuple(self.match.paths or ("/*",)),
        )


class CredentialVaultCreateRequest(Strict):
    credentials: Items[Credential]
    bindings: Items[CredentialBinding]

    def parse(self, variables: Mapping[str, str] = {}) -> secrets.Vault:
        credentials = tuple(each.parse() for each in self.credentials)
        bindings = tuple(each.parse() for each in self.bindings)
        return secrets.Vault(credentials, bindings, tuple(variables.items()))


class MutationSet(Strict, Generic[T]):
    add: Items[T] = Field(default=[])
    replace: Items[T] = Field(default=[])
    delete: Items[str] = Field(default=[])


class CredentialVaultMutationRequest(Strict):
    expected_revision: int | None = Field(None, alias="expectedRevision")
    credentials: MutationSet[Credential] = MutationSet()
    bindings: MutationSet[CredentialBinding] = MutationSet()


def _mutated(now: Iterable[Named], changes: MutationSet[Any], what: str) -> tuple[Named, ...]:
    entries: dict[str, Named] = {entry.name: entry for entry in now}
    for name in (*changes.delete, *(entry.name for entry in changes.replace)):
        if name not in entries:
            raise InvalidError(f"the vault has no {what} '{printable(name)}'", "secret_invalid")
    entries |= {entry.name: entry.parse() for entry in changes.replace}
    for name in changes.delete:
        entries.pop(name, None)
    # A name that is added twice is refused when these become a vault.
    return tuple(entries.values()) + tuple(entry.parse() for entry in changes.add)


def _state(vault: SandboxVault) -> dict[str, Any]:
    def named(entry: Entry) -> dict[str, Any]:
        return {"name": entry.name, "revision": vault.revision_of(entry)}

    now = vault.get()
    return {
        "revision": vault.revision,
        "credentials": [named(each) | {"sourceType": "inline"} for each in now.credentials],
        "bindings": [named(each) | _describe(each) for each in now.bindings],
    }


def _describe(binding: secrets.Binding) -> dict[str, Any]:
    auth = {"type": binding.auth.kind}
    match = {name: getattr(binding, name) for name in ("schemes", "hosts", "methods", "paths")}
    return {
        "match": match | {"ports": binding.ports or [SCHEME_PORTS[s] for s in binding.schemes]},
        "auth": auth | {"name": binding.auth.headers[0][0]} if auth["type"] == "apiKey" else auth,
    }


@router.post("", status_code=201)
async def create_vault(
    managed: ReachedEvenPaused, body: CredentialVaultCreateRequest
) -> dict[str, Any]:
    vault = SandboxVault(managed)
    vault.require_absent()
    await vault.change(lambda _: body.parse(), vault.revision)
    return _state(vault)


@router.get("")
async def get_vault(managed: ReachedEvenPaused) -> dict[str, Any]:
    return _state(SandboxVault(managed))


@router.patch("")
async def patch_vault(
    managed: ReachedEvenPaused, body: CredentialVaultMutationRequest
) -> dict[str, Any]:
    def edit(old: secrets.Vault) -> secrets.Vault:
        credentials = _mutated(old.credentials, body.credentials, "credential")
        bindings = _mutated(old.bindings, body.bindings, "binding")
        return replace(old, credentials=credentials, bindings=bindings)

    vault = SandboxVault(managed)
    vault.get()
    await vault.change(edit, body.expected_revision)
    return _state(vault)


@router.delete("", status_code=204)
async def delete_vault(managed: ReachedEvenPaused) -> Response:
    await SandboxVault(managed).delete()
    return Response(status_code=204)


Kind = Literal["credentials", "bindings"]


@router.get("/{kind}")
async def list_entries(managed: ReachedEvenPaused, kind: Kind) -> dict[str, Any]:
    state = _state(SandboxVault(managed))
    return {"revision": state["revision"], kind: state[kind]}


@router.get("/{kind}/{name:path}")
async def get_entry(managed: ReachedEvenPaused, kind: Kind, name: str) -> dict[str, Any]:
    entries: list[dict[str, Any]] = _state(SandboxVault(managed))[kind]
    if found := next((entry for entry in entries if entry["name"] == name), None):
        return found
    raise HttpError(404, "NOT_FOUND", f"the vault's {kind} have no '{printable(name, 80)}'")
