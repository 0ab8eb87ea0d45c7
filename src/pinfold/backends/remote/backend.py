"""The backend of a server."""

from __future__ import annotations

import builtins
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlencode

from pinfold.backends.base import Backend
from pinfold.backends.remote import convert
from pinfold.backends.remote.handle import RemoteHandle, snapshot_id
from pinfold.backends.remote.networks import RemoteNetworkHandle
from pinfold.backends.remote.transport import Transport, path_of
from pinfold.spec.checks import check_text
from pinfold.spec.errors import InvalidError, PinfoldError
from pinfold.spec.network import Network, Policy
from pinfold.spec.sandbox import Spec
from pinfold.spec.secrets import Vault
from pinfold.spec.values import SandboxInfo


class RemoteBackend(Backend):
    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def create(
        self,
        spec: Spec,
        snapshot: object = None,
        *,
        pool: str | None = None,
        entrypoint: Sequence[str] | None = None,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> RemoteHandle:
        vault, network = spec.vault or Vault(), spec.network or Network()
        if network.mode == "host":
            raise InvalidError("a server does not share its network", "network_mode_invalid")
        body: dict[str, Any] = convert.origin_json(
            spec.image, snapshot is not None, pool, entrypoint
        ) | {
            "env": spec.env | dict(vault.variables) or None,
            "timeout": timeout,
            "metadata": metadata and dict(metadata),
            "volumes": convert.volumes_json(spec.volumes) or None,
            "secureAccess": True,
        }
        if (limits := convert.limits_json(spec.limits, spec.gpus)) or not pool:
            body["resourceLimits"] = limits
        if spec.network or not pool:  # A pool has a policy of its own.
            body["networkPolicy"] = convert.policy_json(network.policy or Policy())
        if spec.join:
            joins = json.dumps({join.network: join.entries for join in spec.join})
            body["extensions"] = body.get("extensions", {}) | {"pinfold.join": joins}
        if vault.bindings:
            body["credentialProxy"] = {"enabled": True}
        post = partial(self._post, body, snapshot, vault, network.policy or Policy())
        return RemoteHandle(self.transport, post, owned=True)

    def _post(self, body: dict[str, Any], snapshot: object, vault: Vault, policy: Policy) -> str:
        call, given = self.transport.call, {k: v for k, v in body.items() if v is not None}
        if snapshot is not None:
            given["snapshotId"] = snapshot_id(self.transport, snapshot)
        id: str = call("POST", "/sandboxes", given)["id"]
        path = path_of("sandboxes", id)
        try:
            if trusted := len(policy.trusted):
                call("PUT", f"{path}/networkpolicy", given["networkPolicy"], trusted=trusted)
            if vault.bindings:
                call("POST", f"{path}/proxy/18080/credential-vault", convert.vault_json(vault))
        except BaseException:
            with suppress(PinfoldError):
                self.kill(id)
            raise
        return id

    def create_network(self, subnet: str | None, beside: str | None = None) -> RemoteNetworkHandle:
        body = {"subnet": subnet, "beside": beside}
        post = partial(self.transport.call, "POST", "/pinfold/networks", body)
        return RemoteNetworkHandle(self.transport, post)

    def networks(self) -> builtins.list[RemoteNetworkHandle]:
        found = [
            RemoteNetworkHandle(self.transport, row.copy) for row in self._rows("/pinfold/networks")
        ]
        for each in found:
            each.start()
        return found

    def _rows(self, path: str, **query: object) -> builtins.list[dict[str, Any]]:
        """Of every page. One that moves to the next page meanwhile is given once."""
        found: dict[str, dict[str, Any]] = {}
        for page in itertools.count(1):
            reply = self.transport.call("GET", path, page=page, pageSize=200, **query)
            found |= {row["id"]: row for row in reply["items"]}
            if not reply["pagination"]["hasNextPage"]:
                break
        return [*found.values()]

    def open(self, id: str) -> RemoteHandle:
        return RemoteHandle(self.transport, lambda: check_text("an id", id), owned=False)

    def list(
        self, states: Iterable[str] = (), metadata: Mapping[str, str] | None = None
    ) -> Sequence[SandboxInfo]:
        rows = self._rows("/sandboxes", state=[*states], metadata=urlencode(metadata or {}) or None)
        return [
            SandboxInfo(
                id=row["id"],
                state=row["status"]["state"],
                image=(row.get("image") or {}).get("uri"),
                created=row["createdAt"],
                expires=row.get("expiresAt"),
                metadata=row.get("metadata") or {},
            )
            for row in rows
        ]

    def logs(self, id: str) -> bytes:
        return self.transport.request("GET", path_of("sandboxes", id) + "/pinfold/logs")

    def kill(self, id: str) -> None:
        self.transport.call("DELETE", path_of("sandboxes", id))
