"""Image names, by Docker's rules. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple

from pinfold.spec.errors import InvalidError, printable

HUB = "docker.io"
MAX_NAME = 255

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-fA-F:]+\])(?::[0-9]{{1,5}})?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,127}")
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Reference(NamedTuple):
    """Where an image lives. `version` is a tag or a digest."""

    registry: str
    repository: str
    version: str

    @property
    def digest(self) -> str | None:
        return self.version if ":" in self.version else None

    @property
    def full(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if self.digest else ':'}{self.version}"

    def __str__(self) -> str:
        """The shortest spelling that parses back to this reference, with its tag."""
        first, slash, rest = self.repository.partition("/")
        if self.registry != HUB or _is_registry(first) or (first, rest) == ("library", "host"):
            return self.full
        short = self.full.removeprefix(f"{HUB}/")
        return short.removeprefix("library/") if slash and "/" not in rest else short


def id_prefix(text: str) -> str | None:
    """The hex digits, when `text` is an image id or at least its first twelve digits."""
    match = _ID.fullmatch(text)
    return match[1] if match else None


def canonical_registry(host: str) -> str:
    host = host.lower()
    return HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def _is_registry(component: str) -> bool:
    return "." in component or ":" in component or component == "localhost"


def parse(text: str) -> Reference:
    """Read `[registry/]repository[:tag][@digest]`. A digest wins over a tag."""
    rest, at, digest = text.partition("@")
    if "://" in text or (at and ("/" in digest or ":" not in digest)):
        # The text is not repeated: it may be a URL with a password in it.
        raise InvalidError(
            "an image name is [REGISTRY/]NAME[:TAG][@sha256:DIGEST], with no scheme or login",
            "image_name_invalid",
        )
    if at and not DIGEST.fullmatch(digest):
        raise _invalid(text, "a digest is sha256: and 64 lower-case hex digits")
    name, colon, tag = rest.rpartition(":")
    if not colon or "/" in tag:
        name, tag = rest, "latest"
    if not _TAG.fullmatch(tag):
        raise _invalid(text, "a tag is 1 to 128 letters, digits, '_', '.' and '-'")
    if name == "host":
        raise InvalidError(
            "the image name 'host' is reserved for the host's own root; choose another",
            "image_name_reserved",
        )
    if len(name) > MAX_NAME:
        raise _invalid(text, f"it is longer than {MAX_NAME} characters")
    if id_prefix(text):
        raise _invalid(text, "it reads as an image id")
    return Reference(*_split(name, text), digest or tag)


def _split(name: str, text: str) -> tuple[str, str]:
    first, slash, repository = name.partition("/")
    if slash and (_is_registry(first) or first != first.lower()):
        port = first.rpartition("]")[2].partition(":")[2]
        if not _REGISTRY.fullmatch(first) or int(port or 0) > 65535:
            raise _invalid(text, "its registry is not a host name with an optional port")
        # A bare host such as "Build" is told from a repository only by its capital letter.
        registry = canonical_registry(first) if _is_registry(first) else first
    else:
        registry, repository = HUB, name
    if not all(_COMPONENT.fullmatch(part) for part in repository.split("/")):
        raise _invalid(text, "use lower-case letters and digits, joined by '.', '_', '-' or '/'")
    if registry == HUB and "/" not in repository:
        repository = f"library/{repository}"
    return registry, repository


def parse_tag(text: str) -> Reference:
    """A name to give to an image that is made here, which has no digest in any registry."""
    reference = parse(text)
    if reference.digest:
        raise _invalid(text, "only a pulled image can be named by digest")
    return reference


def _invalid(text: str, why: str) -> InvalidError:
    message = f"'{printable(text, 300)}' is not an image name: {why}"
    return InvalidError(message, "image_name_invalid")
