"""Credentials that the gateway adds to requests, and the requests that get them.

A value is held only by `Credential`, and no repr or error shows it.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.network import SCHEME_PORTS, Rule, format_endpoint, parse_endpoint, split_url

MAX_ENTRIES = 1024
MAX_VALUE_BYTES = 32 * 1024

_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,256}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,255}")
_PLACES = ("header", "path", "query", "body")
# These say where a request goes and where it ends, which a credential must never decide.
FRAMING_HEADERS = frozenset(
    {"connection", "content-length", "expect", "host", "te", "transfer-encoding", "upgrade"}
)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidError(printable(message), "secret_invalid")


def _freeze(value: object, *names: str) -> None:
    for name in names:
        items = getattr(value, name)
        _require(not isinstance(items, str), f"{name} is a list, not a string")
        object.__setattr__(value, name, tuple(items))
        _require(len(getattr(value, name)) <= MAX_ENTRIES, f"at most {MAX_ENTRIES} {name} fit")


@dataclass(frozen=True)
class Credential:
    """A secret value that the gateway adds to requests. The sandbox never sees it.

    Args:
        name: The name by which bindings refer to it.
        value: The secret. No repr or error shows it.

    Raises:
        InvalidError: A value is wrong. The code is "secret_invalid".
    """

    name: str
    value: str = field(repr=False)

    def __post_init__(self) -> None:
        _require(0 < len(self.name) <= 256, "a credential's name has 1 to 256 characters")
        _require(
            isinstance(self.value, str)
            and self.value
            and not re.search("[\ud800-\udfff]", self.value),
            f"credential {self.name} is empty or is not UTF-8 text",
        )
        _require(
            len(self.value.encode()) <= MAX_VALUE_BYTES,
            f"credential {self.name} is longer than {MAX_VALUE_BYTES} bytes",
        )


@dataclass(frozen=True)
class Auth:
    """The headers that a binding sets, in place of the client's own.

    Make one with `bearer`, `basic`, `api_key` or `custom_headers`.
    """

    kind: Literal["bearer", "basic", "apiKey", "customHeaders", "passthrough"] = "passthrough"
    headers: Sequence[tuple[str, str, str]] = ()

    def __post_init__(self) -> None:
        _freeze(self, "headers")
        names = [name.lower() for name, _, _ in self.headers]
        _require(bool(names) != (self.kind == "passthrough"), f"wrong headers for {self.kind}")
        _require(len(set(names)) == len(names), "a binding sets each header once")
        for name in names:
            _require(_TOKEN.fullmatch(name), f"'{name}' is not a header name")
            _require(name not in FRAMING_HEADERS, f"a credential cannot go in {name}")

    @classmethod
    def bearer(cls, credential: str) -> Auth:
        """Send `Authorization: Bearer VALUE`.

        Args:
            credential: The name of a `Credential` in the same vault.

        Returns:
            The `auth` for a binding.
        """
        return cls("bearer", (("Authorization", "Bearer ", credential),))

    @classmethod
    def basic(cls, credential: str) -> Auth:
        """Send `Authorization: Basic VALUE`.

        Args:
            credential: The name of a `Credential` in the same vault. Its value is `user:password`,
                already in base64.

        Returns:
            The `auth` for a binding.
        """
        return cls("basic", (("Authorization", "Basic ", credential),))

    @classmethod
    def api_key(cls, header: str, credential: str) -> Auth:
        """Send a credential as the value of one header.

        Args:
            header: The header's name, such as `X-API-Key`.
            credential: The name of a `Credential` in the same vault.

        Returns:
            The `auth` for a binding.

        Raises:
            InvalidError: The header cannot carry a credential.
        """
        return cls("apiKey", ((header, "", credential),))

    @classmethod
    def custom_headers(cls, credentials: Mapping[str, str]) -> Auth:
        """Send several headers, each with a credential as its value.

        Args:
            credentials: For each header's name, the name of a `Credential` in the same vault.

        Returns:
            The `auth` for a binding.

        Raises:
            InvalidError: There is no header, or one cannot carry a credential.
        """
        return cls("customHeaders", tuple((h, "", name) for h, name in credentials.items()))


@dataclass(frozen=True)
class Substitution:
    """Replaces a placeholder in a request with a credential's value.

    Args:
        credential: The name of a `Credential` in the same vault.
        placeholder: The text to replace: ASCII, without spaces.
        places: Where to look: any of "header", "path", "query" and "body".

    Raises:
        InvalidError: A value is wrong. The code is "secret_invalid".
    """

    credential: str
    placeholder: str
    places: Sequence[str] = ("header",)

    def __post_init__(self) -> None:
        _freeze(self, "places")
        _require(
            re.fullmatch(r"[!-~]{1,1024}", self.placeholder),
            "a placeholder is 1 to 1024 ASCII characters without spaces",
        )
        _require(
            self.places and set(self.places) <= set(_PLACES),
            f"a substitution's places are among {', '.join(_PLACES)}",
        )


@dataclass(frozen=True)
class Binding:
    """Which requests get a credential, and how.

    Args:
        name: Its name, unique in the vault.
        hosts: Host names, `*.names` or IP addresses, without ports.
        auth: The headers to set. The default sets none.
        substitutions: The placeholders to replace.
        schemes: "https", "http" or both.
        ports: The ports. By default, each scheme's own.
        methods: The HTTP methods. By default, all but TRACE.
        paths: Each is an exact path, or a prefix followed by `*`.

    Raises:
        InvalidError: A value is wrong.
    """

    name: str
    hosts: Sequence[str]
    auth: Auth = Auth()
    substitutions: Sequence[Substitution] = ()
    schemes: Sequence[str] = ("https",)
    ports: Sequence[int] = ()
    methods: Sequence[str] = ()
    paths: Sequence[str] = ("/*",)

    def __post_init__(self) -> None:
        _freeze(self, "hosts", "substitutions", "schemes", "ports", "methods", "paths")
        _require(0 < len(self.name) <= 1024, "a binding's name has 1 to 1024 characters")
        rules = [Rule("allow", host) for host in self.hosts]
        for correct, what in (
            (rules and all(r.port is None and "/" not in r.host for r in rules), "hosts, no ports"),
            (self.schemes and set(self.schemes) <= set(SCHEME_PORTS), "schemes of https or http"),
            (all(type(p) is int and 0 < p < 65536 for p in self.ports), "ports from 1 to 65535"),
            (all(_TOKEN.fullmatch(method) for method in self.methods), "HTTP methods"),
            (
                self.paths and all(re.fullmatch(r"(?=[!-~]+\Z)/[^*?#]*\*?", p) for p in self.paths),
                "paths that start with / and have a * only at the end",
            ),
        ):
            _require(correct, f"binding {self.name} needs {what}")
        object.__setattr__(self, "hosts", tuple(rule.host for rule in rules))
        object.__setattr__(self, "methods", tuple(method.upper() for method in self.methods))


@dataclass(frozen=True)
class Vault:
    """Credentials and their bindings, for a sandbox's `secrets`.

    Args:
        credentials: The secret values.
        bindings: The requests that get them.
        variables: Environment variables for the sandbox, each as (name, placeholder).

    Raises:
        InvalidError: A name is used twice, or a binding needs a credential that is missing or
            cannot go in a header.
    """

    credentials: Sequence[Credential] = ()
    bindings: Sequence[Binding] = ()
    variables: Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        _freeze(self, "credentials", "bindings", "variables")
        values = {credential.name: credential.value for credential in self.credentials}
        _require(len(values) == len(self.credentials), "two credentials have the same name")
        names = {binding.name for binding in self.bindings}
        _require(len(names) == len(self.bindings), "two bindings have the same name")
        for binding in self.bindings:
            uses = [(name, True) for _, _, name in binding.auth.headers]
            uses += [(s.credential, "header" in s.places) for s in binding.substitutions]
            for name, in_header in uses:
                _require(name in values, f"binding {binding.name} needs a credential named {name}")
                value = values[name]
                _require(
                    not in_header or (value.isprintable() and value == value.strip()),
                    f"credential {name} cannot go in a header: it has a line break, "
                    "a control character, or a space at one end",
                )


def parse_secrets(secrets: Iterable[str] | Vault, environ: Mapping[str, str]) -> Vault:
    """Read `ENVVAR@HOST[:PORT]` or `ENVVAR@URL` entries, taking values from `environ`."""
    if isinstance(secrets, Vault):
        return secrets
    _require(not isinstance(secrets, str), "secrets is a list, not a string")
    credentials: dict[str, Credential] = {}
    bindings: dict[str, Binding] = {}
    for number, entry in enumerate(secrets, 1):
        # A shell turns $TOKEN@host into the value itself, so the first part is never quoted.
        variable, _, where = entry.rpartition("@")
        _require(
            _VARIABLE.fullmatch(variable) and where,
            f"secret {number} is not ENVVAR@HOST[:PORT]; give a variable's name, not its value",
        )
        binding = _placeholder_binding(variable, where)
        _require(
            environ.get(variable),
            f"the variable of secret {number}, for {binding.hosts[0]}, is empty or not set; "
            "export it, and give its name without a $",
        )
        credentials[variable] = Credential(variable, environ[variable])
        bindings[binding.name] = binding
    variables = tuple((name, _placeholder(name)) for name in credentials)
    return Vault(tuple(credentials.values()), tuple(bindings.values()), variables)


def _placeholder(variable: str) -> str:
    # It depends on the name alone, so files that mention it stay good in a snapshot or a fork.
    return "pinfold-secret-" + hashlib.sha256(variable.encode()).hexdigest()[:24]


def _placeholder_binding(variable: str, where: str) -> Binding:
    scheme, authority, path = split_url(where) or ("", where, "")
    host, port = parse_endpoint(authority)
    schemes = (scheme,) if scheme else ("https",) if port in (None, 443) else ("https", "http")
    folder = path.removesuffix("*").rstrip("/")
    _require(not path.endswith("*") or path.endswith("/*"), "a secret's path is a whole directory")
    return Binding(
        f"{variable}@{where if scheme else format_endpoint(host, port)}",
        (host,),
        substitutions=(Substitution(variable, _placeholder(variable)),),
        schemes=schemes,
        ports=(port,) if port else (),
        paths=(folder, folder + "/*") if folder else ("/*",),
    )
