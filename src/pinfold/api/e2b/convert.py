"""E2B's request for a sandbox, as the service takes it."""

from __future__ import annotations

from functools import cache
from typing import Annotated, Any

from pydantic import Field

from pinfold.api.e2b.network import Outbound
from pinfold.api.e2b.wire import HOST_MASK, TEMPLATE, Model, lacking
from pinfold.api.parsing import Filled, Items, Map, Pairs
from pinfold.host.cgroups.discovery import diagnose
from pinfold.service.core import Service
from pinfold.service.managed import pausing
from pinfold.service.node.own_images import find_own
from pinfold.service.records.model import HOST_IMAGE, AutoPause, Claim, CreateRequest, VolumeMount
from pinfold.service.resources import builds, origins
from pinfold.spec import volumes
from pinfold.spec.errors import InvalidError
from pinfold.spec.limits import Limits, parse_limits

BUILT_IN = ("base", "code-interpreter-v1")
DEFAULT_IMAGE = "e2b-default"  # If there is one of this name, the built-in templates are that.
_HOME = "/home/user"
_CPUS, _MEMORY_MB, _TIMEOUT = 2, 2048, 300

Seconds = Annotated[int, Field(ge=1, le=2**32)]
VolumeName = Annotated[str, Field(pattern=f"^(?:{volumes.NAME})$")]
Size = Annotated[int, Field(ge=1, le=2**30)]


class NetworkConfig(Outbound):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = Field(
        default=None, pattern=r"^([A-Za-z0-9_.:-]|\$\{PORT\}){1,255}$"
    )
    https_ports: Items[int] | None = None


class AutoResume(Model):
    enabled: bool


class NamedVolume(Model):
    name: VolumeName
    path: Filled


class NewSandbox(Model):
    template: Filled = Field(alias="templateID")
    timeout: Seconds | None = None
    cpu_count: Size | None = None
    memory_mb: Size | None = Field(default=None, alias="memoryMB")
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    secure: bool | None = None
    allow_internet_access: bool | None = None
    network: NetworkConfig = NetworkConfig()
    metadata: Pairs | None = None
    env_vars: Pairs | None = None
    volume_mounts: Items[NamedVolume] | None = None
    mcp: Map[str, Any] | None = None
    iam: Map[str, Any] | None = None


def usual_timeout(service: Service) -> int:
    return min(_TIMEOUT, service.settings.max_timeout or _TIMEOUT)


def without_memory() -> Exception:
    instead = "A pause keeps processes. To start afresh with the files, create from a snapshot."
    return lacking("a pause or a resume that drops memory", instead)


def _refuse_what_we_lack(body: NewSandbox) -> None:
    if body.mcp is not None:
        raise lacking("mcp", "Start the server as a command, or give the agent `pinfold mcp`.")
    if body.iam:
        raise lacking("iam", "network.rules adds a credential that the sandbox never sees.")
    if body.secure is False:
        raise lacking("secure=False", "Leave it out: the SDKs send a sandbox's token themselves.")
    if body.auto_pause_memory is False:
        raise without_memory()
    if body.network.https_ports:
        raise lacking("network.https_ports", "Serve plain HTTP inside; the server adds the TLS.")
    if body.network.expose_localhost_ports is False:
        instead = "A sandbox has only loopback. allow_public_traffic=False guards every port."
        raise lacking("network.expose_localhost_ports=False", instead)


@cache
def usual_cpus(role: str | None) -> int | None:
    """An older systemd delegates memory and not CPU. Only a limit that was asked for is refused.

    A cluster's sandboxes run on other machines, so what this one lacks says nothing of them.
    """
    return _CPUS if role or "cpu" in diagnose().controllers else None


def limits_for(service: Service, cpus: float | None, memory_mb: int | None) -> Limits:
    memory = (memory_mb or _MEMORY_MB) << 20
    return parse_limits(memory=memory, cpus=cpus or usual_cpus(service.settings.role))


async def has_default_image(service: Service, tenant: str) -> bool:
    if service.replica:  # The node that it chooses will look at its own.
        return bool(await find_own(service.store, tenant, DEFAULT_IMAGE))
    return bool(await service.node.images.find(tenant, DEFAULT_IMAGE))


async def _origin(service: Service, tenant: str, name: str) -> CreateRequest:
    if found := await origins.find(service.store, service.pools, tenant, name):
        return found
    if build := await service.builds.find(tenant, name):
        return builds.request_for(build)
    if name in BUILT_IN and await has_default_image(service, tenant):
        return CreateRequest(image=DEFAULT_IMAGE)
    if name in (*BUILT_IN, HOST_IMAGE):
        return CreateRequest(image=HOST_IMAGE, home=_HOME)
    return CreateRequest(image=name)


async def create_request(service: Service, tenant: str, body: NewSandbox) -> CreateRequest:
    _refuse_what_we_lack(body)
    name, network = body.template, body.network
    egress = network.egress(body.allow_internet_access)
    start = await _origin(service, tenant, name)
    if (start.pool or start.template) and (body.cpu_count or body.memory_mb):
        raise InvalidError("a pool or a template fixes cpu_count and memory_mb; leave them out")
    memory_mb = body.memory_mb or (start.limits.memory or 0) >> 20
    mask = network.mask_request_host
    return start.but(
        env=body.env_vars or {},
        limits=limits_for(service, body.cpu_count or start.limits.cpus, memory_mb),
        egress=egress,
        intercept=network.rules is not None,
        secure_access=network.allow_public_traffic is False,
        mounts=tuple(
            VolumeMount(source=Claim(name=v.name), path=v.path) for v in body.volume_mounts or ()
        ),
        timeout=body.timeout or usual_timeout(service),
        auto_pause=AutoPause(
            on_expiry=bool(body.auto_pause),
            resumes_on_use=bool(body.auto_resume and body.auto_resume.enabled),
            keep=pausing.retention(service.settings, body.paused_retention_seconds),
        ),
        metadata=body.metadata or {},
        extensions={TEMPLATE: name} | ({HOST_MASK: mask} if mask else {}),
    )
