"""The network policy, as the egress sidecar serves it and as the lifecycle API does."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse

from pinfold.api.access import EGRESS_PORT, ReachedEvenPaused
from pinfold.api.auth import service_of
from pinfold.api.errors import class_header, describe
from pinfold.api.opensandbox.convert import rules_of
from pinfold.api.opensandbox.schema import NetworkPolicy, NetworkRule
from pinfold.api.parsing import Items
from pinfold.api.streaming import INERT
from pinfold.service.node.checks import check_policy
from pinfold.service.tenants.fairness import compute
from pinfold.spec.errors import PinfoldError
from pinfold.spec.network import Policy, Rule


class SidecarRoute(APIRoute):
    """On the sidecar's port, and only there, the spec's errors are plain text."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except (PinfoldError, HTTPException, RequestValidationError) as error:
                if f"/proxy/{EGRESS_PORT}/" not in request.scope["path"]:
                    raise
                status, code, message = describe(error)
                text = f"{code}: {message}\n".encode(errors="backslashreplace")
                return PlainTextResponse(text, status, INERT | class_header(error))

        return handle


router = APIRouter(tags=["egress"], route_class=SidecarRoute)


async def checked_rules(request: Request, given: list[NetworkRule]) -> tuple[Rule, ...]:
    def parse() -> tuple[Rule, ...]:
        rules = tuple(Rule(*rule) for rule in rules_of(given))
        check_policy(service_of(request).settings, Policy(rules))
        return rules

    return await compute(len(given), parse)


def status_of(policy: Policy) -> dict[str, Any]:
    rules = [
        {"action": rule.action, "target": rule.target} for rule in policy.trusted + policy.rules
    ]
    return {
        "status": "ok",
        "mode": "enforcing" if rules else f"{policy.default}_all",
        "enforcementMode": "gateway",
        "policy": {"defaultAction": policy.default, "egress": rules},
        **({"trusted": len(policy.trusted)} if policy.trusted else {}),
    }


@router.get("")
async def get_policy(managed: ReachedEvenPaused) -> dict[str, Any]:
    return status_of(await managed.box.network_policy())


@router.put("")
@router.post("", include_in_schema=False)
async def replace_policy(
    request: Request,
    managed: ReachedEvenPaused,
    body: NetworkPolicy,
    trusted: Annotated[int, Query(ge=0, include_in_schema=False)] = 0,
) -> dict[str, Any]:
    """With `trusted`, which is Pinfold's own, that many leading rules stay ahead of any patch."""
    rules = await checked_rules(request, body.egress or [])
    policy = Policy(rules[trusted:], body.default_action or "deny", rules[:trusted])
    return status_of(await managed.box.replace_network_policy(policy))


@router.patch("")
async def patch_policy(
    request: Request,
    managed: ReachedEvenPaused,
    body: Annotated[Items[NetworkRule], Body(min_length=1)],
) -> dict[str, Any]:
    return status_of(await managed.box.patch_network_policy(await checked_rules(request, body)))


@router.delete("")
async def delete_rules(
    managed: ReachedEvenPaused, body: Annotated[Items[str], Body(min_length=1)]
) -> dict[str, Any]:
    return status_of(await managed.box.patch_network_policy(remove=body))
