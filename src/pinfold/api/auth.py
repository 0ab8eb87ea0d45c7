"""Who is calling."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends
from fastapi.security import APIKeyHeader
from starlette.requests import HTTPConnection

from pinfold.service.core import Service
from pinfold.service.tenants.fairness import meter

_HEADER = "OPEN-SANDBOX-API-KEY"


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


def api_key(connection: HTTPConnection) -> str | None:
    return connection.headers.get(_HEADER) or connection.headers.get("X-API-Key")


def admit(connection: HTTPConnection, tenant: str) -> str:
    """From here on the request is this tenant's, if its rate limit allows one more."""
    connection.scope["tenant"] = tenant
    meter.get().charge_to(service_of(connection).shares.of(tenant))
    meter.get().count_request()
    return tenant


def tenant_of(connection: HTTPConnection) -> str:
    return admit(connection, service_of(connection).keys.tenant(api_key(connection)))


def admit_by_key(connection: HTTPConnection) -> None:
    """For a call into a sandbox, so that it counts even if there is no such sandbox."""
    if tenant := connection.scope["tenant_by_key"]:
        admit(connection, tenant)


class _Tenant(APIKeyHeader):
    """A security scheme, so that the OpenAPI document says which routes need a key."""

    async def __call__(self, request: HTTPConnection) -> str:
        return tenant_of(request)


async def _service(connection: HTTPConnection) -> Service:
    return service_of(connection)  # FastAPI would call a plain function on another thread.


TenantOf = Annotated[str, Depends(_Tenant(name=_HEADER, scheme_name="apiKeyAuth"))]
ServiceOf = Annotated[Service, Depends(_service)]
