"""What is wrong with a request, found before anything is changed."""

from __future__ import annotations

from collections.abc import Mapping
from ipaddress import ip_network

from pinfold.images.manifest import host_architecture
from pinfold.service.node import buckets, schedule
from pinfold.service.records.model import Bucket, CreateRequest, VolumeMount
from pinfold.service.settings import ServerSettings
from pinfold.service.tenants.fairness import compute
from pinfold.spec.checks import MAX_TIMEOUT, check_env, check_text, shown
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.network import AddressRange, Policy
from pinfold.spec.volumes import check_target

MAX_METADATA, MAX_METADATA_SIZE = 256, 64 * 1024
MAX_MOUNTS = 64
MAX_HOOKS = 32

_PRIVATE = [
    ip_network(text)
    for text in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
        *("172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
        *("::/96", "::ffff:0:0/96", "64:ff9b::/32", "2002::/16", "fc00::/6"),
    )
]


async def check_request(settings: ServerSettings, request: CreateRequest) -> None:
    items = len(request.env) + len(request.egress.rules if request.egress else ())
    items += len(request.entrypoint or ()) + sum(len(hook.command) for hook in request.periodic)
    await compute(items, lambda: _check_request(settings, request))


def _check_request(settings: ServerSettings, request: CreateRequest) -> None:
    if not (request.image or request.snapshot or request.template or request.pool):
        raise InvalidError("a sandbox needs an image, a snapshot, a template or a pool")
    check_lifetime(settings, request.timeout)
    check_metadata(request.metadata)
    check_metadata(request.extensions, "extensions")
    check_env(request.env)
    _check_platform(request.platform)
    _check_commands(request)
    _check_mounts(request.mounts)
    if request.egress:
        check_policy(settings, request.egress.policy())
    for name in ("memory", "cpus"):
        reserved, limit = getattr(request.reserved, name), getattr(request.limits, name)
        if reserved and limit and reserved > limit:
            raise InvalidError(f"the request for {name} is more than the limit on it")


def check_lifetime(settings: ServerSettings, seconds: float | None) -> None:
    most = settings.max_timeout or MAX_TIMEOUT
    if seconds is None and settings.max_timeout:
        raise InvalidError(f"this server needs a timeout, of at most {most} s", "timeout_too_long")
    if seconds is not None and seconds > most:
        raise InvalidError(f"this server allows a timeout of at most {most} s", "timeout_too_long")


def check_metadata(pairs: Mapping[str, str], name: str = "metadata") -> None:
    size = sum(len(key) + len(value) for key, value in pairs.items())
    if len(pairs) > MAX_METADATA or size > MAX_METADATA_SIZE:
        raise InvalidError(f"{name} may have {MAX_METADATA} keys, and 64 KiB in all")


def check_policy(settings: ServerSettings, policy: Policy) -> None:
    """A rule for a private address opens the operator's own network, so it needs their leave."""
    for rule in policy.trusted + policy.rules:
        if rule.port and rule.addresses and not rule.addresses.prefixlen:
            continue  # It means a port on the internet, and opens no private address.
        if rule.action == "allow" and rule.addresses and not may_reach(settings, rule.addresses):
            raise InvalidError(
                f"'{rule.target}' covers private addresses. The server's operator can allow "
                "them with --allow-network.",
                "network_target_forbidden",
            )


def may_reach(settings: ServerSettings, addresses: AddressRange) -> bool:
    ends = addresses.network_address, addresses.broadcast_address
    if any(all(end in allowed for end in ends) for allowed in settings.allow_networks):
        return True
    closed = _PRIVATE + settings.cluster_networks
    return not any(addresses.overlaps(r) for r in closed if r.version == addresses.version)


def _check_platform(wanted: tuple[str, str] | None) -> None:
    ours = ("linux", host_architecture())
    if wanted not in (None, ours):
        message = f"this server runs {'/'.join(ours)} only, not {'/'.join(wanted or ())}"
        raise InvalidError(printable(message), "platform_unsupported")


def _check_commands(request: CreateRequest) -> None:
    if len(request.periodic) > MAX_HOOKS:
        raise InvalidError(f"a sandbox may have {MAX_HOOKS} periodic hooks")
    if len({hook.name for hook in request.periodic}) < len(request.periodic):
        raise InvalidError("two periodic hooks have the same name")
    for hook in request.periodic:
        schedule.check(hook.schedule)
    hooks = [hook for hook in (request.pre_start, *request.periodic) if hook]
    for command in filter(None, (request.entrypoint, *(hook.command for hook in hooks))):
        check_text("a command's program", command[0])
        for word in command:
            check_text("a command's argument", word, empty=True)


def _check_mounts(mounts: tuple[VolumeMount, ...]) -> None:
    if len(mounts) > MAX_MOUNTS:
        raise InvalidError(f"a sandbox may have {MAX_MOUNTS} volumes", "volume_invalid")
    places = set()
    for mount in mounts:
        place = check_target(mount.path)
        if place in places:
            raise InvalidError(f"two volumes are mounted at {shown(place)}", "volume_invalid")
        places.add(place)
        sub = check_text("a volume's sub-path", mount.sub_path, empty=True)
        if sub.startswith("/") or ".." in sub.split("/"):
            message = f"the sub-path {shown(sub)} must be relative, and without .."
            raise InvalidError(message, "volume_invalid")
        if isinstance(mount.source, Bucket):
            buckets.check(mount.source)
