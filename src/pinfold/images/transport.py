"""HTTP to one registry: TLS, redirects, and which failures are worth another try."""

from __future__ import annotations

import email.utils
import glob
import logging
import os
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2

from pinfold.images.credentials import docker_folder
from pinfold.images.endpoints import INSECURE, RegistryEndpoint, Route, is_loopback
from pinfold.spec.errors import ImageError, printable

MAX_REDIRECTS = 10
_TIMEOUT = httpx2.Timeout(60, connect=15)


class TransientError(ImageError):
    """A failure that may not happen again. `wait` is how long the server asked us to stay away."""

    def __init__(self, message: str, code: str, wait: float = 0) -> None:
        super().__init__(message, code)
        self.wait = wait


class _Quiet(logging.Filter):
    """httpx2 logs every URL, and the query of a signed link is a credential."""

    ours = threading.local()

    def filter(self, record: logging.LogRecord) -> bool:
        return not getattr(self.ours, "sending", False)


_QUIET = _Quiet()


def origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def host_of(url: httpx2.URL) -> str:
    return printable(url.netloc.decode(errors="replace"), 300)


def retry_after(response: httpx2.Response) -> float:
    text = response.headers.get("retry-after", "").strip()
    if text.isascii() and text.isdigit():
        return float(text[:9])
    try:
        return max(0, email.utils.parsedate_to_datetime(text).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


@contextmanager
def translated(url: httpx2.URL) -> Iterator[None]:
    """Only the kind of a protocol error is kept: its text may quote a header."""
    try:
        yield
    except (httpx2.InvalidURL, UnicodeError, OverflowError):
        raise ImageError(f"{host_of(url)} gave or has no valid address", "registry_error") from None
    except httpx2.HTTPError as error:
        host = host_of(url)
        if "CERTIFICATE_VERIFY_FAILED" in str(error) or "WRONG_VERSION_NUMBER" in str(error):
            raise ImageError(
                f"TLS with {host} failed ({printable(str(error), 200)}); put its authority in "
                f"{docker_folder()}/certs.d/{host}/ca.crt, or list it in {INSECURE}",
                "registry_tls",
            ) from None
        plain = isinstance(error, httpx2.NetworkError) and str(error)
        why = printable(plain or type(error).__name__, 200)
        raise TransientError(
            f"the connection to {host} failed ({why})", "registry_unreachable"
        ) from None


def _along(route: Route, url: httpx2.URL, tls: ssl.SSLContext) -> httpx2.HTTPTransport:
    if route.tunnel:
        port = url.port or (443 if url.scheme == "https" else 80)
        return httpx2.HTTPTransport(tls, uds=route.tunnel(url.host, port))
    given = {
        n.lower().removesuffix("_proxy"): v
        for n, v in sorted(route.environ.items())  # The lower-case name wins.
        if n.lower().endswith("_proxy")
    }
    direct = is_loopback(url.host) or proxy_bypass_environment(url.netloc.decode(), given)
    proxy = None if direct else given.get(url.scheme) or given.get("all")
    return httpx2.HTTPTransport(
        tls, proxy=(proxy and ("" if "://" in proxy else "http://") + proxy) or None
    )


class RegistryTransport:
    def __init__(self, endpoint: RegistryEndpoint) -> None:
        self._endpoint = endpoint
        try:
            self._netloc = httpx2.URL(f"https://{endpoint.host}").netloc
        except (httpx2.InvalidURL, UnicodeError):
            raise ImageError(f"'{endpoint.host}' is not a host", "registry_config") from None
        self._clients: dict[tuple[object, ...], httpx2.Client] = {}
        self._lock = threading.Lock()
        logging.getLogger("httpx2").addFilter(_QUIET)

    def close(self) -> None:
        with self._lock:
            for client in self._clients.values():
                client.close()

    def send(
        self, url: httpx2.URL, headers: Mapping[str, str], form: Mapping[str, str] | None = None
    ) -> httpx2.Response:
        """GET, or POST a form, following redirects. The caller closes the response."""
        sent = {"User-Agent": "pinfold", "Accept-Encoding": "identity", **headers}
        for _ in range(MAX_REDIRECTS + 1):
            response = self.once("POST" if form else "GET", url, headers=sent, data=form)
            location = response.headers.get("location")
            if form or response.status_code not in (301, 302, 303, 307, 308) or not location:
                return response
            response.close()
            target = self.onward(url, location)
            if origin(target) != origin(url):
                sent.pop("Authorization", None)
            url = target
        raise ImageError(f"{host_of(url)} redirects over {MAX_REDIRECTS} times", "registry_error")

    def onward(self, url: httpx2.URL, location: str) -> httpx2.URL:
        """Where a server sends us, provided that it is no less private than where we are."""
        try:
            target = url.join(location).copy_with(username=None, password=None)
        except (httpx2.InvalidURL, ValueError):
            target = httpx2.URL("")
        plain = url.scheme == "http" or not self._endpoint.verify
        if not target.host or target.scheme not in ("https", "http" if plain else "https"):
            message = f"{host_of(url)} sends us on to an address that is not HTTPS"
            raise ImageError(message, "registry_tls")
        return target

    def once(self, method: str, url: httpx2.URL, **parts: Any) -> httpx2.Response:
        """Follows no redirect. `parts` are those of httpx2's `build_request`."""
        client = self._client(url)
        _Quiet.ours.sending = True
        try:
            with translated(url):
                return client.send(client.build_request(method, url, **parts), stream=True)
        finally:
            _Quiet.ours.sending = False

    def _client(self, url: httpx2.URL) -> httpx2.Client:
        # An insecure registry is no reason to trust the hosts that it sends us on to.
        verify = self._endpoint.verify or url.netloc != self._netloc
        key, route = (verify, origin(url)), self._endpoint.route or Route(os.environ)
        with self._lock:
            if key not in self._clients:
                try:
                    tls = self._tls(verify)
                    client = httpx2.Client(
                        trust_env=False,
                        # The Harbor registry takes a client with a cookie for a browser.
                        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
                        timeout=_TIMEOUT,
                        transport=_along(route, url, tls),
                    )
                except (ValueError, ImportError, httpx2.InvalidURL):
                    message = "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not a proxy that we can use"
                    raise ImageError(message, "registry_config") from None
                self._clients[key] = client
            return self._clients[key]

    def _tls(self, verify: bool) -> ssl.SSLContext:
        """The system's authorities, with those and the client certificate in Docker's certs.d."""
        context = ssl.create_default_context() if verify else httpx2.create_ssl_context(False)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Which refuses `openssl req -x509`'s.
        if route := self._endpoint.route:
            if os.path.isfile(bundle := route.environ.get("SSL_CERT_FILE", "")):
                context.load_verify_locations(bundle)
            if route.authority:
                context.load_verify_locations(cadata=route.authority)
            if route.tunnel:
                return context  # A client certificate is a login.
        for base in ("/etc/docker", docker_folder()):
            folder = glob.escape(os.path.join(base, "certs.d", self._endpoint.host))
            for path in sorted(glob.glob(f"{folder}/*.crt") + glob.glob(f"{folder}/*.cert")):
                try:
                    if path.endswith(".crt"):
                        with open(path, encoding="utf-8-sig") as file:
                            context.load_verify_locations(cadata=file.read())
                    else:
                        context.load_cert_chain(path, path.removesuffix("cert") + "key", "")
                except (OSError, ValueError, TypeError) as error:
                    message = f"cannot use {printable(path)} as PEM: {printable(str(error), 200)}"
                    raise ImageError(message, "registry_config") from None
        return context
