"""Which servers to ask for a registry's images, and how far to trust the way to each."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from pinfold.images.reference import HUB, canonical_registry
from pinfold.spec.errors import ImageError, printable

MIRRORS = "PINFOLD_REGISTRY_MIRRORS"
INSECURE = "PINFOLD_INSECURE_REGISTRIES"
_HOST = r"(?:[a-zA-Z0-9.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_MIRROR = re.compile(rf"(?:({_HOST})=)?(?:(https?)://)?({_HOST})((?:/[a-z0-9._-]+)*)/?")


class Route(NamedTuple):
    """How registries are reached for another process, which gets none of this one's logins."""

    environ: Mapping[str, str]
    tunnel: Callable[[str, int], str] | None = None  # A sandbox's Unix socket to a host and port.
    authority: str = ""  # One more to trust, as PEM.


class RegistryEndpoint(NamedTuple):
    host: str
    schemes: tuple[str, ...]  # In the order to try them.
    verify: bool
    prefix: str = ""  # Put before repository names, for a mirror that keeps them in a project.
    mirror: bool = False
    route: Route | None = None


def is_loopback(host: str) -> bool:
    """`host` has no port and no brackets."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _items(environ: Mapping[str, str], name: str) -> list[str]:
    return environ.get(name, "").replace(",", " ").split()


def endpoints(registry: str, environ: Mapping[str, str] = os.environ) -> list[RegistryEndpoint]:
    """Its mirrors, and then the registry itself."""
    insecure = [item.lower() for item in _items(environ, INSECURE)]
    if not all(re.fullmatch(_HOST, item) for item in insecure):
        raise ImageError(f"{INSECURE} takes HOST[:PORT] items only", "registry_config")

    def reach(host: str, scheme: str | None) -> RegistryEndpoint:
        try:
            lax = host.lower() in insecure or is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            raise ImageError(f"'{printable(host)}' is not a host", "registry_config") from None
        schemes = (scheme,) if scheme else ("https", "http") if lax else ("https",)
        return RegistryEndpoint(host, schemes, verify=not lax)

    found = []
    for position, item in enumerate(_items(environ, MIRRORS), 1):
        match = _MIRROR.fullmatch(item)
        if not match:  # Not repeated, in case it has a password in it.
            raise ImageError(
                f"item {position} of {MIRRORS} is not [REGISTRY=][SCHEME://]HOST[:PORT][/PATH]; "
                "a mirror's login goes in Docker's config.json",
                "registry_config",
            )
        if canonical_registry(match[1] or HUB) == registry:
            prefix = match[4][1:] + "/" if match[4] else ""
            found.append(reach(match[3], match[2])._replace(prefix=prefix, mirror=True))
    return [*found, reach("registry-1.docker.io" if registry == HUB else registry, None)]


def routed(registry: str, route: Route | None) -> list[RegistryEndpoint]:
    found = endpoints(registry, route.environ if route else os.environ)
    return [endpoint._replace(route=route) for endpoint in found]
