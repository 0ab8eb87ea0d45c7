"""What the operator decides: the limits, and the host's own proxy and trusted certificates."""

from __future__ import annotations

import base64
import functools
import os
import re
import resource
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes

from pinfold.spec.errors import HostError, InvalidError
from pinfold.spec.network import SCHEME_PORTS, as_address, parse_endpoint, split_url

_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class GatewayLimits:
    """For one sandbox."""

    connections: int = 1024
    idle_seconds: float = 3600
    connect_seconds: float = 30
    log_events: int = 10_000
    audit_bytes: int = 2**30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise InvalidError(f"the network limit {name} must be above 0")

    def usable_connections(self) -> int:
        """A connection takes two descriptors, and a sandbox gets at most half of ours."""
        return min(self.connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    tls: bool
    headers: tuple[tuple[bytes, bytes], ...] = field(repr=False)


def _variable(environ: Mapping[str, str], name: str) -> str:
    return (environ.get(name) or environ.get(name.upper()) or "").strip()


def _proxy(environ: Mapping[str, str], name: str) -> Proxy | None:
    name = name if _variable(environ, name) else "all_proxy"
    if not (text := _variable(environ, name)):
        return None
    scheme, authority, _ = split_url(text) or ("http", text.rstrip("/"), "")
    user, _, endpoint = authority.rpartition("@")
    # The value may hold a password, so the message names only the variable.
    unusable = HostError(
        f"the host's {name} is not an http:// or https:// proxy; correct it or unset it",
        "upstream_proxy_unsupported",
    )
    if scheme not in SCHEME_PORTS:
        raise unusable
    try:
        host, port = parse_endpoint(endpoint)
    except InvalidError:
        raise unusable from None
    login = base64.b64encode(unquote_to_bytes(user if ":" in user else user + ":"))
    headers = ((b"Proxy-Authorization", b"Basic " + login),) if user else ()
    return Proxy(host, port or SCHEME_PORTS[scheme], scheme == "https", headers)


def _exempts(entry: str, host: str, port: int) -> bool:
    address = as_address(host)
    try:
        if "/" in entry:
            return address is not None and address in ip_network(entry, strict=False)
        name, only = parse_endpoint(entry.lstrip("*."))
    except (ValueError, InvalidError):
        return entry == "*"
    return only in (None, port) and (host == name or (not address and host.endswith("." + name)))


class Proxies:
    """The host's `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._plain, self._tunnel = _proxy(environ, "http_proxy"), _proxy(environ, "https_proxy")
        self._exempt = _variable(environ, "no_proxy").replace(",", " ").split()

    def choose(self, host: str, port: int, *, plain_http: bool) -> Proxy | None:
        proxy = self._plain if plain_http else self._tunnel
        if proxy is None or ((address := as_address(host)) and address.is_loopback):
            return None
        return None if any(_exempts(entry, host, port) for entry in self._exempt) else proxy


def host_certificates(environ: Mapping[str, str]) -> bytes:
    """What the host trusts, as PEM. A private key that shares a file with it is left out."""
    sources = {environ[name]: name for name in _BUNDLE_VARIABLES if environ.get(name)}
    # NODE_EXTRA_CA_CERTS adds to the system's bundle. The others replace it.
    if not any(environ.get(name) for name in _BUNDLE_VARIABLES[:-1]):
        known = (*_SYSTEM_BUNDLES, ssl.get_default_verify_paths().openssl_cafile)
        if system := next(filter(os.path.isfile, known), None):
            sources[system] = "the system"
    found: list[bytes] = []
    for path, source in sources.items():
        try:
            with open(path, "rb") as file:
                found += _CERTIFICATE.findall(file.read())
        except OSError as error:
            raise HostError(
                f"cannot read the CA bundle {path}, named by {source}: {error.strerror}",
                "ca_bundle_unreadable",
            ) from None
    return b"".join(certificate + b"\n" for certificate in dict.fromkeys(found))


@functools.lru_cache(maxsize=8)
def verifying_context(certificates: bytes, http2: bool = False) -> ssl.SSLContext:
    """For real servers. Loading a bundle takes tens of milliseconds, so sandboxes share this."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if certificates:
        context.load_verify_locations(cadata=certificates.decode("ascii", "ignore"))
    context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    return context
