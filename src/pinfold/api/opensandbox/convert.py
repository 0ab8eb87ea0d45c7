"""From the dialect's requests to the service's values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated

from fastapi import Query

from pinfold.api.opensandbox import schema
from pinfold.api.parsing import MAX_PAGE
from pinfold.service.records.model import (
    IDLE,
    ActivityProbe,
    AutoPause,
    Bucket,
    Claim,
    CreateRequest,
    Egress,
    Hook,
    HostFolder,
    VolumeMount,
)
from pinfold.spec.checks import shown
from pinfold.spec.errors import InvalidError
from pinfold.spec.joins import parse_joins
from pinfold.spec.limits import Gpus, Limits, parse_gpus, parse_limits
from pinfold.spec.network import MAX_RULES, Action
from pinfold.spec.settings import SETTINGS

Page = Annotated[int, Query(ge=1)]
PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE, alias="pageSize")]
States = Annotated[list[str] | None, Query()]

_RENEW = "access.renew.extend.seconds"
_JOIN = "pinfold.join"
_RESOURCES = {spelling: row.name for row in SETTINGS for spelling in row.resources}
_LABEL = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL}"


def create_request(request: schema.CreateSandboxRequest) -> CreateRequest:
    limits, gpus = resources(request.resource_limits)
    reserved, reserved_gpus = resources(request.resource_requests)
    if reserved.disk or reserved.pids or reserved_gpus not in (None, gpus):
        raise InvalidError("resourceRequests can reserve only cpu and memory")
    _refuse_reserved(request.metadata or ())
    if (request.extensions or {}).get("pinfold.output", "lines") not in ("lines", "exact"):
        raise InvalidError('the extension pinfold.output is "lines" or "exact"')
    image, platform = request.image, request.platform
    hooks = request.lifecycle or schema.SandboxLifecycle()
    entrypoint = tuple(request.entrypoint or IDLE)
    return CreateRequest(
        image=image.uri.strip() if image else None,
        login=(image.auth.username, image.auth.password) if image and image.auth else None,
        snapshot=request.snapshot_id,
        template=request.template_id,
        pool=request.pool_ref,
        platform=(platform.os, platform.arch) if platform else None,
        entrypoint=None if entrypoint == IDLE else entrypoint,
        env=request.env or {},
        limits=limits,
        reserved=reserved,
        gpus=gpus,
        egress=egress(request.network_policy),
        intercept=request.intercepts,
        secure_access=request.secure_access,
        mounts=tuple(map(_mount, request.volumes or ())),
        pre_start=_hook(hooks.pre_start, "preStart", "") if hooks.pre_start else None,
        periodic=tuple(_hook(hook, hook.name, hook.schedule) for hook in hooks.periodic or ()),
        timeout=request.timeout,
        renew_on_access=hooks.renewal_policy.extend_seconds
        if hooks.renewal_policy
        else _renewal(request.extensions or {}),
        auto_pause=_auto_pause(hooks.idle_policy),
        metadata=request.metadata or {},
        extensions=request.extensions or {},
        join=_join(request.extensions or {}),
    )


def resources(given: schema.ResourceLimits | None) -> tuple[Limits, Gpus | None]:
    values = {}
    for name, value in (given.root if given else {}).items():
        if name not in _RESOURCES:
            raise InvalidError(f"the resource {shown(name)} is not one of {', '.join(_RESOURCES)}")
        values[_RESOURCES[name]] = value
    gpus = parse_gpus(values.pop("gpus", None))
    return parse_limits(**values), gpus


def egress(policy: schema.NetworkPolicy | None) -> Egress | None:
    """An empty policy is no policy. In any other, the default is to deny."""
    if policy is None or not (policy.default_action or policy.model_fields_set):
        return None
    rules = rules_of(policy.egress)
    return Egress(default=policy.default_action or "deny", rules=rules)


def rules_of(given: list[schema.NetworkRule]) -> tuple[tuple[Action, str], ...]:
    if sum(len(rule.ports or [0]) for rule in given) > MAX_RULES:
        raise InvalidError(f"a policy has at most {MAX_RULES} rules", "network_policy_invalid")
    return tuple((rule.action, target) for rule in given for target in rule.targets())


def _auto_pause(policy: schema.IdlePolicy | None) -> AutoPause:
    if policy is None:
        return AutoPause()
    given = policy.active_probe
    probe = (
        ActivityProbe(port=given.port, path=given.path, timeout=given.timeout_seconds)
        if given
        else None
    )
    return AutoPause(
        after_idle=policy.idle_timeout_seconds, probe=probe, resumes_on_use=policy.wake_on_access
    )


def _hook(
    hook: schema.LifecycleHook | schema.PeriodicLifecycleHook, name: str, schedule: str
) -> Hook:
    seconds = hook.timeout_seconds or 60
    return Hook(name=name, command=tuple(hook.command), timeout=seconds, schedule=schedule)


def _mount(volume: schema.Volume) -> VolumeMount:
    source: HostFolder | Claim | Bucket
    if pvc := volume.pvc:
        temporary = pvc.delete_on_sandbox_termination
        source = Claim(name=pvc.claim_name, create=pvc.create_if_not_exists, temporary=temporary)
    elif oss := volume.ossfs:
        source = Bucket(
            bucket=oss.bucket,
            endpoint=oss.endpoint,
            options=tuple(oss.options or ()),
            key_id=oss.access_key_id,
            secret=oss.access_key_secret,
        )
    else:
        assert volume.host
        source = HostFolder(path=volume.host.path)
    sub_path = volume.sub_path or ""
    return VolumeMount(
        source=source, path=volume.mount_path, read_only=volume.read_only, sub_path=sub_path
    )


def _renewal(extensions: Mapping[str, str]) -> int | None:
    if (text := extensions.get(_RENEW)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 300 <= int(text) <= 86400:
        raise InvalidError(f"the extension {_RENEW} must be a whole number from 300 to 86400")
    return int(text)


def _join(extensions: Mapping[str, str]) -> dict[str, list[str]]:
    if (text := extensions.get(_JOIN)) is None:
        return {}
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        message = f'the extension {_JOIN} must be JSON, such as {{"NETWORK_ID": ["db"]}}'
        raise InvalidError(message) from None
    return {join.network: join.entries for join in parse_joins(given)}


def _refuse_reserved(keys: Iterable[str]) -> None:
    if any(key.startswith("opensandbox.io/") for key in keys):
        raise InvalidError("metadata keys under opensandbox.io/ are reserved", "metadata_invalid")


def check_labels(changes: Mapping[str, str | None]) -> None:
    """The specification holds a patch, but not a create, to Kubernetes's rules for labels."""
    _refuse_reserved(changes)
    for key, value in changes.items():
        if value is not None and not (
            re.fullmatch(_KEY, key) and re.fullmatch(_LABEL, value or "x")
        ):
            raise InvalidError(
                f"the metadata {shown(key)} is not a label: its name and value are up to 63 "
                "letters, digits, - _ and ., with a letter or a digit at each end",
                "metadata_invalid",
            )
