"""Request to request with credentials. No I/O."""

from __future__ import annotations

import base64
import binascii
import json
import re
from collections.abc import Callable, Sequence
from urllib.parse import quote, unquote

from pinfold.network.refusal import GatewayError, oversized
from pinfold.network.sniff import MAX_HEAD
from pinfold.spec.network import SCHEME_PORTS, as_address, name_matches
from pinfold.spec.secrets import FRAMING_HEADERS, Binding, Vault

Headers = list[tuple[bytes, bytes]]


def bindings_for(vault: Vault, scheme: str, host: str, port: int) -> list[Binding]:
    named = as_address(host) is None
    return [
        binding
        for binding in vault.bindings
        if scheme in binding.schemes
        and port in (binding.ports or (SCHEME_PORTS[scheme],))
        and any(name_matches(each, host) if named else each == host for each in binding.hosts)
    ]


def _may_climb(path: str) -> bool:
    """Whether some server could read this path as lying outside the folder that it starts in."""
    for _ in range(4):
        if re.search(r"[\x00-\x1f\ufffd]|[/\\]\s*[.\uff0e]{2}[.\s]*([/\\;?#]|\Z)", path):
            return True
        if (decoded := unquote(path)) == path:
            return False
        path = decoded
    return True


def path_matches(patterns: Sequence[str], path: str) -> bool:
    if "/*" in patterns:
        return True
    return not _may_climb(path) and any(
        path.startswith(pattern[:-1]) if pattern.endswith("*") else path == pattern
        for pattern in patterns
    )


def _for_url(value: str) -> str:
    return quote(value, safe="")


def _for_json(value: str) -> str:
    return json.dumps(value)[1:-1]


class Injection:
    """The credentials due to one request, given the bindings for its scheme, host and port."""

    def __init__(self, vault: Vault, bindings: list[Binding], method: str, target: str) -> None:
        self._values = {credential.name: credential.value for credential in vault.credentials}
        self._bindings = [
            binding
            for binding in bindings
            if (method in binding.methods if binding.methods else method.upper() != "TRACE")
            and path_matches(binding.paths, target.partition("?")[0])
        ]
        # Bindings that only fill placeholders cannot contradict one another.
        if sum(bool(b.auth.headers) or not b.substitutions for b in self._bindings) > 1:
            message = "More than one credential binding matches this request."
            raise GatewayError(403, "secret_binding_ambiguous", message)
        self.used: set[str] = set()
        self._added = 0

    def _due(self, place: str) -> dict[str, str]:
        """Credential names by placeholder."""
        every = (each for binding in self._bindings for each in binding.substitutions)
        return {each.placeholder: each.credential for each in every if place in each.places}

    def _fill(self, data: bytes, place: str, escape: Callable[[str], str] = str) -> bytes:
        due = self._due(place)
        names = {form(text).encode(): due[text] for text in due for form in (str, escape)}
        if not names:
            return data

        def value(match: re.Match[bytes]) -> bytes:
            self.used.add(names[match[0]])
            filled = escape(self._values[names[match[0]]]).encode()
            self._added += 0 if place == "body" else len(filled)
            if self._added > MAX_HEAD:
                raise oversized("The total of the credentials in the request's head", MAX_HEAD)
            return filled

        # One pass, so that a value which contains a placeholder is left as it is.
        longest_first = sorted(names, key=len, reverse=True)
        return re.sub(b"|".join(map(re.escape, longest_first)), value, data)

    def _header(self, name: bytes, value: bytes) -> bytes:
        if name.lower().decode() in FRAMING_HEADERS:
            return value
        if basic := re.fullmatch(rb"(?i)(basic +)([A-Za-z0-9+/]+=*)", value):
            try:
                login = base64.b64decode(basic[2] + b"==")
            except binascii.Error:
                login = b""
            if (filled := self._fill(login, "header")) != login:
                return basic[1] + base64.b64encode(filled)
        return self._fill(value, "header")

    def headers(self, headers: Headers) -> Headers:
        result = [(name, self._header(name, value)) for name, value in headers]
        for binding in self._bindings:
            for header, prefix, credential in binding.auth.headers:
                result = [pair for pair in result if pair[0].lower() != header.lower().encode()]
                result.append((header.encode(), (prefix + self._values[credential]).encode()))
                self.used.add(credential)
        return result

    def target(self, target: bytes) -> bytes:
        path, mark, query = target.partition(b"?")
        return self._fill(path, "path", _for_url) + mark + self._fill(query, "query", _for_url)

    @property
    def needs_body(self) -> bool:
        return bool(self._due("body"))

    def growth(self, body: bytes) -> int:
        """An upper bound on what `body` would gain, known before the memory is spent."""
        return sum(
            sum(body.count(form.encode()) for form in {text, _for_url(text), _for_json(text)})
            * max(len(form(self._values[name])) for form in (_for_url, _for_json))
            for text, name in self._due("body").items()
        )

    def body(self, body: bytes, content_type: bytes) -> bytes:
        kind = content_type.lower().partition(b";")[0].strip()
        if kind == b"application/x-www-form-urlencoded":
            return self._fill(body, "body", _for_url)
        return self._fill(body, "body", _for_json if kind.endswith(b"json") else str)
