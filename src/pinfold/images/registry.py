"""The pulling half of the OCI distribution spec, for one repository on one server."""

from __future__ import annotations

import json
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import TypeVar

import httpx2

from pinfold.images.credentials import Login, find_login
from pinfold.images.endpoints import RegistryEndpoint, Route, routed
from pinfold.images.manifest import ACCEPT, digest_of
from pinfold.images.reference import DIGEST, Reference, canonical_registry
from pinfold.images.transport import (
    RegistryTransport,
    TransientError,
    host_of,
    origin,
    retry_after,
    translated,
)
from pinfold.spec.errors import ImageError, printable

T = TypeVar("T")

ATTEMPTS = 5
FIRST_PAUSE = 0.25
MAX_WAIT = 120
_MAX_ANSWER = 1 << 20
_CHALLENGE = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')


def challenges(header: str) -> dict[str, dict[str, str]]:
    """The parameters of each scheme in a WWW-Authenticate header."""
    found: dict[str, dict[str, str]] = {}
    current: dict[str, str] = {}
    for match in _CHALLENGE.finditer(header):
        name, quoted, bare = match.groups()
        if quoted is None and bare is None:
            current = found.setdefault(name.lower(), {})
        else:
            current[name.lower()] = bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
    return found


def _body(response: httpx2.Response, limit: int) -> bytes:
    data = bytearray()
    with closing(response), translated(response.url):
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > limit:
                raise ImageError(f"{host_of(response.url)} sent more than {limit:,} bytes")
    return bytes(data)


class Repository:
    """Safe for several threads. Setting `stop` ends their waits."""

    def __init__(
        self,
        endpoint: RegistryEndpoint,
        wanted: Reference,
        login: Login | None,
        stop: threading.Event,
    ) -> None:
        self.endpoint = endpoint
        self._wanted = wanted
        self._name = endpoint.prefix + wanted.repository
        self._schemes = endpoint.schemes
        self._transport = RegistryTransport(endpoint)
        self._login = login or (endpoint.route and Login("the client"))
        self._stop = stop
        self._authorization = ""
        self._authorizing = threading.Lock()

    def close(self) -> None:
        self._transport.close()

    def greet(self) -> None:
        """Ask for nothing but to be let in."""
        if (response := self._reach("/v2/", {})[1]).status_code == 401:
            response.close()
            response = self._reach("/v2/", {"Authorization": self._answer(response)})[1]
        if response.status_code != 200:
            raise self._refusal(response, "")
        response.close()

    def retrying(self, attempt: Callable[[], T], position: Callable[[], int] = int) -> T:
        """Try until ATTEMPTS in a row have failed without moving `position` any further."""
        failures, furthest = 0, position()
        while True:
            try:
                return attempt()
            except TransientError as error:
                failures = 1 if position() > furthest else failures + 1
                furthest = max(furthest, position())
                # A mirror has the registry itself behind it, so it gets less patience.
                spent = failures >= (2 if self.endpoint.mirror else ATTEMPTS)
                pause = FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.75, 1.25)
                if spent or error.wait > MAX_WAIT or self._stop.wait(max(pause, error.wait)):
                    raise ImageError(str(error), error.code) from None

    def document(self, kind: str, version: str, limit: int) -> bytes:
        """A manifest or a config."""

        def attempt() -> bytes:
            accept = ", ".join(ACCEPT) if kind == "manifests" else "*/*"
            response = self._get(kind, version, {"Accept": accept})
            data = _body(response, limit)
            stated = response.headers.get("docker-content-digest", "")
            # Schema 1 states the digest of something else, and is refused for what it is.
            signed = "prettyjws" in response.headers.get("content-type", "")
            if DIGEST.fullmatch(stated) and stated != digest_of(data) and not signed:
                message = f"what {self.endpoint.host} sent does not have the digest that it stated"
                raise ImageError(message, "digest_mismatch")
            return data

        return self.retrying(attempt)

    def blob(self, digest: str, offset: int) -> Iterator[tuple[int, bytes]]:
        """Chunks and their offsets: from `offset`, or from 0 if the server will not resume."""
        response = self._get("blobs", digest, {"Range": f"bytes={offset}-"} if offset else {})
        resumed = response.headers.get("content-range", "").startswith(f"bytes {offset}-")
        if offset and response.status_code != 200 and not resumed:
            response.close()
            response = self._get("blobs", digest, {})
        at = offset if response.status_code == 206 else 0
        with closing(response), translated(response.url):
            # Raw: some stores label a gzipped layer with Content-Encoding, and we want it as is.
            for chunk in response.iter_raw():
                yield at, chunk
                at += len(chunk)

    def _get(self, kind: str, version: str, headers: Mapping[str, str]) -> httpx2.Response:
        for last in (False, True):
            used = self._authorization
            sent = {**headers, "Authorization": used} if used else headers
            url, response = self._reach(f"/v2/{self._name}/{kind}/{version}", sent)
            status = response.status_code
            if status in (200, 206) or (status == 416 and "Range" in headers):
                return response
            # A host that we were redirected to may not ask for the registry's login.
            if last or status != 401 or origin(response.url) != origin(url):
                break
            response.close()
            with self._authorizing:
                if self._authorization == used:  # Otherwise another thread has just renewed it.
                    self._authorization = self._answer(response)
        raise self._refusal(response, "" if version == self._wanted.version else version)

    def _reach(self, path: str, headers: Mapping[str, str]) -> tuple[httpx2.URL, httpx2.Response]:
        # The query tells a mirror of several registries which one is meant.
        query = {"ns": self._wanted.registry} if self.endpoint.mirror else None
        schemes = self._schemes
        for scheme in schemes:
            url = httpx2.URL(f"{scheme}://{self.endpoint.host}{path}", params=query)
            try:
                response = self._transport.send(url, headers)
                break
            except ImageError:
                if scheme == schemes[-1]:
                    raise
        self._schemes = (scheme,)
        return url, response

    def _answer(self, response: httpx2.Response) -> str:
        if self._login is None:
            self._login = find_login(canonical_registry(self.endpoint.host), self._name)
        offered = challenges(response.headers.get("www-authenticate", ""))
        if "realm" in offered.get("bearer", {}):
            token = self._login.token or self._token(response.url, offered["bearer"], self._login)
            if not re.fullmatch(r"[!-~]+", token):
                raise ImageError(f"{self.endpoint.host} gave no usable token", "registry_auth")
            return f"Bearer {token}"
        if "basic" in offered and self._login.basic:
            return self._login.basic
        raise self._denied("")

    def _token(self, url: httpx2.URL, challenge: dict[str, str], login: Login) -> str:
        realm = self._transport.onward(url, challenge["realm"])
        scope = challenge.get("scope") or (self._name and f"repository:{self._name}:pull")
        fields = {"scope": scope} if scope else {}
        if "service" in challenge:
            fields["service"] = challenge["service"]
        if login.refresh:
            grant = {"grant_type": "refresh_token", "refresh_token": login.refresh}
            response = self._transport.send(realm, {}, {**fields, **grant, "client_id": "pinfold"})
        else:
            headers = {"Authorization": login.basic} if login.basic else {}
            response = self._transport.send(realm.copy_merge_params(fields), headers)
        if response.status_code in (400, 401, 403, 404):
            response.close()  # Unread: a token server may quote what it was sent.
            raise self._denied("")
        if response.status_code != 200:
            raise self._refusal(response, "")
        try:
            answer = json.loads(_body(response, _MAX_ANSWER))
            return str(answer.get("token") or answer.get("access_token") or "")
        except (ValueError, AttributeError, RecursionError):
            return ""

    def _denied(self, said: str) -> ImageError:
        host = canonical_registry(self.endpoint.host)
        if self._login:
            why = f"the login from {self._login.source} is wrong, or has no access to it"
        else:
            source = self._login.source if self._login is not None else "none was asked for"
            why = f"it needs a login ({printable(source)}); use `docker login {host}`"
        message = f"{host} refused access{said}: the image does not exist, or {why}"
        return ImageError(message, "registry_auth")

    def _refusal(self, response: httpx2.Response, part: str) -> ImageError:
        host, status, said = host_of(response.url), response.status_code, self._said(response)
        elsewhere = host.lower() not in (
            self.endpoint.host.lower(),
            self.endpoint.host.lower().removesuffix(":443"),
        )
        if (
            status == 403
            and not said
            and (elsewhere or "html" in response.headers.get("content-type", ""))
        ):
            what = f"{host}, to which {self.endpoint.host} sent us," if elsewhere else host
            return ImageError(
                f"{what} answered HTTP 403; a firewall or a proxy may block it", "registry_error"
            )
        if status in (401, 403):
            return self._denied(said)
        if status == 404 and part:
            return ImageError(f"{host} lacks its part {part}{said}", "registry_error")
        if status == 404:
            return ImageError(f"{host} has no such image{said}", "image_not_found")
        if status == 429:
            wait = retry_after(response)
            advice = f"try again in {wait:.0f} seconds" if wait else "try again later"
            message = f"{host} is limiting our requests{said}; {advice}, log in, or use a mirror"
            return TransientError(message, "registry_rate_limited", wait)
        message = f"{host} answered HTTP {status}{said}"
        if status == 408 or status >= 500:
            return TransientError(message, "registry_error", retry_after(response))
        return ImageError(message, "registry_error")

    def _said(self, response: httpx2.Response) -> str:
        """The registry's own explanation, less anything secret that it echoes."""
        try:
            text = str(json.loads(_body(response, _MAX_ANSWER))["errors"][0]["message"])
        except (ImageError, ValueError, LookupError, TypeError, RecursionError):
            return ""
        secrets = [self._authorization.partition(" ")[2], *(self._login or Login("")).secrets]
        for secret in filter(None, secrets):
            text = text.replace(secret, "…")
        return f" ({printable(text, 300)})"


def check_login(registry: str, login: tuple[str, str], route: Route | None) -> None:
    endpoint, wanted = routed(registry, route)[-1], Reference(registry, "", "")
    with closing(
        Repository(endpoint, wanted, Login("the caller", *login), threading.Event())
    ) as it:
        it.greet()
