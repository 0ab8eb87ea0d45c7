"""Trust stores as bytes: a sandbox's CA is put into them, and taken out again for a snapshot.

A store is a PEM bundle or a Java keystore. A JKS file is a magic number, a version, a count, the
entries, and a SHA-1 digest over the password and all that precedes it.
"""

from __future__ import annotations

import binascii
import hashlib
import re
import struct
from collections.abc import Iterator

MAX_STORE = 8 * 1024 * 1024
ALIAS = "pinfold-sandbox"
# Where `update-ca-certificates` and `update-ca-trust` look for more CAs. The first is Debian's.
ANCHOR_FOLDERS = (
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
)
BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/cert.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_STORE_NAMES = (
    *(path.rpartition("/")[2] for path in BUNDLES),
    *("tls-ca-bundle.pem", "email-ca-bundle.pem", "objsign-ca-bundle.pem", "ca-bundle.trust.crt"),
    *("cacerts", "jssecacerts", "java-cacerts", "java-cacerts.jks"),
)
_CA_FOLDERS = (
    *("etc/ssl/", "etc/pki/", "etc/ca-certificates/", "var/lib/ca-certificates/"),
    ANCHOR_FOLDERS[0][1:] + "/",
)
_SUBJECT = b"Pinfold sandbox "  # How the name of each sandbox's CA starts.
_NAMED = re.compile("pinfold[-_]sandbox", re.IGNORECASE)
_PEM = re.compile(
    rb"(?:^# Pinfold sandbox \w{16}\n)?"  # p11-kit's label.
    rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([^-]+)-----END \1-----\n?",
    re.MULTILINE,
)
_JKS = b"\xfe\xed\xfe\xed\0\0\0\2"
_KEY, _TRUSTED = 1, 2
_JKS_SECRET = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


def certificates(*bundles: bytes) -> bytes:
    """The certificates of PEM files, each once. A private key among them is left out."""
    found = (match[0].rstrip() for bundle in bundles for match in _PEM.finditer(bundle))
    return b"".join(each + b"\n" for each in dict.fromkeys(found))


def _der(match: re.Match[bytes]) -> bytes:
    try:
        return binascii.a2b_base64(match[2])
    except binascii.Error:
        return b""


def _jks_entries(store: bytes) -> Iterator[tuple[int, bytes]]:
    """Each entry's tag and bytes. Raises ValueError for a damaged store."""
    at, end = 12, len(store) - 20

    def take(size: int) -> int:
        nonlocal at
        if (at := at + size) > end:
            raise ValueError("the keystore is cut short")
        return int.from_bytes(store[at - size : at]) if size <= 4 else 0

    for _ in range(int.from_bytes(store[8:12])):
        start, tag, chain = at, take(4), 1
        take(take(2) + 8)  # The alias and the date.
        if tag == _KEY:
            take(take(4))
            chain = take(4)
        elif tag != _TRUSTED:
            raise ValueError("the keystore has an entry of an unknown kind")
        for _ in range(chain):
            take(take(2))
            take(take(4))
        yield tag, store[start:at]
    if at != end:
        raise ValueError("the keystore has bytes left over")


def _jks(entries: list[bytes]) -> bytes:
    body = _JKS + len(entries).to_bytes(4) + b"".join(entries)
    return body + hashlib.sha1(_JKS_SECRET + body, usedforsecurity=False).digest()


def _trusted(alias: str, der: bytes) -> bytes:
    name = alias.lower().encode("ascii", "replace")[:1000]
    head = struct.pack(f">IH{len(name)}sQH5sI", _TRUSTED, len(name), name, 0, 5, b"X.509", len(der))
    return head + der


def _pkcs12_entries(store: bytes) -> list[bytes]:
    """As JKS entries. Java reads either format, whichever it expects."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

    for password in (None, b"changeit"):
        try:
            found = pkcs12.load_pkcs12(store, password).additional_certs
        except (ValueError, UnsupportedAlgorithm):
            continue
        return [
            _trusted(
                (each.friendly_name or b"%d" % number).decode("latin-1"),
                each.certificate.public_bytes(Encoding.DER),
            )
            for number, each in enumerate(found)
        ]
    raise ValueError("it is neither JKS, nor PKCS#12 with Java's default password")


def keystore_with(store: bytes, certificate: bytes) -> bytes:
    """A Java keystore with a PEM certificate added. Raises ValueError if it cannot be read."""
    if store.startswith(_JKS):
        entries = [entry for _, entry in _jks_entries(store)]
    else:
        entries = _pkcs12_entries(store)
    return _jks(entries + [_trusted(ALIAS, _der(match)) for match in _PEM.finditer(certificate)])


def without_sandbox_ca(store: bytes) -> bytes:
    """Any other bytes, and a store that is damaged, come back as they are."""
    if not store.startswith(_JKS):
        return _PEM.sub(lambda match: b"" if _SUBJECT in _der(match) else match[0], store)
    try:
        entries = list(_jks_entries(store))
    except ValueError:
        return store
    kept = [entry for tag, entry in entries if tag == _KEY or _SUBJECT not in entry]
    return store if len(kept) == len(entries) else _jks(kept)


def is_store(name: str) -> bool:
    """By the file's name alone, so that a copy counts, and so does a package manager's backup."""
    return name.removesuffix(".dpkg-old").removesuffix(".bak") in _STORE_NAMES


def holds_cas(folder: str) -> bool:
    return f"{folder}/".startswith(_CA_FOLDERS)


def names_sandbox_ca(text: str) -> bool:
    """Whether a file name or a link's target is one that was made for the sandbox's CA."""
    return bool(_NAMED.search(text))
