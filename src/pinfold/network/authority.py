"""A sandbox's own certificate authority. Its key stays in this process's memory."""

from __future__ import annotations

import datetime
import hashlib
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pinfold.kernel.libc import syscall
from pinfold.spec.errors import InvalidError
from pinfold.spec.network import as_address

_MFD_CLOEXEC = 1
MAX_LEAVES = 256
_PEM = serialization.Encoding.PEM


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, *, ca: bool
) -> x509.CertificateBuilder:
    """Python 3.13 verifies strictly, and refuses a chain without these extensions."""
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(True, False, False, False, False, ca, ca, False, False)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650 if ca else 390))
        .add_extension(x509.BasicConstraints(ca, 0 if ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


class Authority:
    def __init__(self, saved: bytes | None = None) -> None:
        self._contexts: dict[tuple[str, str], ssl.SSLContext] = {}
        if saved is None:
            self._key = ec.generate_private_key(ec.SECP256R1())
            name = _name(f"Pinfold sandbox {os.urandom(8).hex()}")
            draft = _draft(name, self._key, ca=True).issuer_name(name)
            self._certificate = draft.sign(self._key, hashes.SHA256())
            return
        try:
            key = serialization.load_pem_private_key(saved, None)
            self._certificate = x509.load_pem_x509_certificate(saved)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InvalidError("the saved certificate authority is damaged", "authority_invalid")
        self._key = key

    @property
    def certificate(self) -> bytes:
        return self._certificate.public_bytes(_PEM)

    @property
    def subject_hash(self) -> str:
        """By which OpenSSL finds it in a directory: of the name in lower case, less its header."""
        name = _name(self._certificate.subject.rfc4514_string().removeprefix("CN=").lower())
        digest = hashlib.sha1(name.public_bytes()[2:], usedforsecurity=False).digest()
        return digest[3::-1].hex()

    def save(self) -> bytes:
        """The certificate and its private key."""
        return self.certificate + _key_pem(self._key)

    def context(self, host: str, protocol: str = "http/1.1") -> ssl.SSLContext:
        """For speaking TLS as `host`, and agreeing on `protocol`."""
        if (host, protocol) not in self._contexts:
            if len(self._contexts) >= MAX_LEAVES:
                del self._contexts[next(iter(self._contexts))]
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols([protocol])
            # `ssl` loads keys only by path, and this one must not touch a disk.
            with open(syscall("memfd_create", b"leaf", _MFD_CLOEXEC), "wb", buffering=0) as file:
                file.write(self._leaf(host))
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            self._contexts[host, protocol] = context
        return self._contexts[host, protocol]

    def _leaf(self, host: str) -> bytes:
        key = ec.generate_private_key(ec.SECP256R1())
        address = as_address(host)
        names: list[x509.GeneralName] = [x509.IPAddress(address) if address else x509.DNSName(host)]
        if host == "127.0.0.1":
            names.append(x509.DNSName("localhost"))
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _draft(_name("Pinfold gateway"), key, ca=False)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return certificate.public_bytes(_PEM) + _key_pem(key)
