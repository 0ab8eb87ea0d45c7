"""Where the nodes are, and whether they answer: as Kubernetes has it, or from a fixed list."""

from __future__ import annotations

import asyncio
import os
import ssl
from typing import Any, NamedTuple

import httpx2

from pinfold.service.settings import read_text
from pinfold.spec.errors import HostError, printable
from pinfold.spec.network import format_endpoint, parse_endpoint

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
PORT_NAME = "peer"


class NodeEndpoint(NamedTuple):
    host: str
    port: int
    serving: bool
    ready: bool  # It is serving, and is not on its way out.


def _failure(why: str) -> HostError:
    return HostError(f"cannot ask Kubernetes for the nodes: {why}", "discovery_failed")


class Kubernetes:
    """The pods behind a Service of our own namespace. It needs leave to list EndpointSlices."""

    def __init__(self, service: str, account: str = ACCOUNT) -> None:
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{n}", "") for n in ("HOST", "PORT"))
        if not (host and port.isdigit() and os.path.exists(f"{account}/token")):
            raise _failure("this is no pod with a service account's token. Elsewhere, use --node.")
        self._account = account
        self._service = service
        namespace = read_text(f"{account}/namespace").strip()
        self._url = (
            f"https://{format_endpoint(host, int(port))}"
            f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        )
        trust = ssl.create_default_context(cafile=f"{account}/ca.crt")
        # Old clusters' certificates lack extensions that Python 3.13 insists on.
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._client = httpx2.AsyncClient(verify=trust, trust_env=False, timeout=3)

    async def close(self) -> None:
        await self._client.aclose()

    async def look(self) -> dict[str, NodeEndpoint]:
        token = read_text(f"{self._account}/token").strip()  # The kubelet keeps replacing it.
        query = {
            "labelSelector": f"kubernetes.io/service-name={self._service}",
            "resourceVersion": "0",  # From the API server's cache.
        }
        try:
            answer = await self._client.get(
                self._url, params=query, headers={"Authorization": f"Bearer {token}"}
            )
            if answer.status_code != 200:
                raise _failure(f"it answered {answer.status_code}, {printable(answer.text, 300)}")
            return sightings(answer.json())
        except (httpx2.HTTPError, ValueError, LookupError) as error:
            raise _failure(printable(repr(error), 300)) from None


def sightings(slices: dict[str, Any]) -> dict[str, NodeEndpoint]:
    """By pod. One may be in two slices for a moment, or for its two kinds of address."""
    found: dict[str, NodeEndpoint] = {}
    for item in slices["items"] or ():
        port = next((p["port"] for p in item.get("ports") or () if p["name"] == PORT_NAME), None)
        for endpoint in item.get("endpoints") or ():
            name = endpoint.get("targetRef", {}).get("name")
            if not (name and port and endpoint["addresses"]):
                continue
            conditions = endpoint.get("conditions", {})
            serving = conditions.get("serving", conditions.get("ready", True))
            ready = serving and not conditions.get("terminating")
            new = NodeEndpoint(endpoint["addresses"][0], port, serving, ready)
            found[name] = max(new, found.get(name, new), key=lambda s: (s.ready, s.serving, s.host))
    return found


class StaticNodes:
    """Each address is asked for its node's name, which also shows that it is one of ours."""

    def __init__(self, addresses: list[str], default_port: int, tls: ssl.SSLContext) -> None:
        parsed = map(parse_endpoint, addresses)
        self._addresses = [(host, port or default_port) for host, port in parsed]
        self._names: dict[tuple[str, int], str] = {}
        self._client = httpx2.AsyncClient(verify=tls, trust_env=False, timeout=2)

    async def close(self) -> None:
        await self._client.aclose()

    async def look(self) -> dict[str, NodeEndpoint]:
        answered = await asyncio.gather(*map(self._ask, self._addresses))
        return {
            self._names[address]: NodeEndpoint(*address, serving, serving)
            for serving, address in sorted(zip(answered, self._addresses, strict=True))
            if address in self._names
        }

    async def _ask(self, address: tuple[str, int]) -> bool:
        try:
            answer = await self._client.get(f"https://{format_endpoint(*address)}/ready")
            self._names[address] = answer.json()["node"]
        except (httpx2.HTTPError, OSError, ValueError, LookupError):
            return False
        return True
