"""Whose key is this? Keys are held only as digests, so a look-up's time tells nothing of one."""

from __future__ import annotations

import base64
import hashlib
import os
import re
import secrets
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from pinfold.host.state import write_whole
from pinfold.service.settings import DEFAULT_TENANT, ServerSettings, Tenant, read_text
from pinfold.spec.errors import InvalidError, printable


class Keys:
    """With no key in the settings, one is made in `folder`, and `own_file` says where."""

    def __init__(self, settings: ServerSettings, folder: str) -> None:
        self._tenants: dict[bytes, str] = {}
        self.own_file: str | None = None
        self._add(DEFAULT_TENANT, _keys_of(settings))
        for name, tenant in settings.tenants.items():
            keys = _keys_of(tenant)
            if not keys and name != DEFAULT_TENANT:
                message = f"the tenant {name} needs api_keys or api_key_file"
                raise InvalidError(message, "config_invalid")
            self._add(name, keys)
        if not self._tenants:
            self.own_file = f"{folder}/api-key"
            if not os.path.exists(self.own_file):
                write_whole(self.own_file, f"{secrets.token_hex(24)}\n".encode(), 0o600)
            self._add(DEFAULT_TENANT, _read(self.own_file))

    def _add(self, tenant: str, keys: list[str]) -> None:
        for key in keys:
            if not re.fullmatch(r"[!-~]{1,512}", key):
                message = f"a key of the tenant {tenant} is not 1 to 512 visible ASCII characters"
                raise InvalidError(message, "config_invalid")
            if (owner := self._tenants.setdefault(_digest(key), tenant)) != tenant:
                raise InvalidError(
                    f"the tenants {owner} and {tenant} share a key", "config_invalid"
                )

    def find(self, key: str | None) -> str | None:
        return self._tenants.get(_digest(key)) if key else None

    def _ciphers(self, tenant: str) -> list[Fernet]:
        digests = (digest for digest, whose in self._tenants.items() if whose == tenant)
        return [
            Fernet(base64.urlsafe_b64encode(hashlib.sha256(b"seal" + d).digest())) for d in digests
        ]

    def seal(self, tenant: str, value: str) -> tuple[str, ...]:
        """Once with each of its keys, so that any one of them opens it."""
        return tuple(cipher.encrypt(value.encode()).decode() for cipher in self._ciphers(tenant))

    def unseal(self, tenant: str, sealed: tuple[str, ...]) -> str | None:
        for token in sealed:
            with suppress(InvalidToken):
                return MultiFernet(self._ciphers(tenant)).decrypt(token).decode()
        return None

    def tenant(self, key: str | None) -> str:
        if tenant := self.find(key):
            return tenant
        message = "the API key is not one of this server's" if key else "an API key is needed"
        raise InvalidError(message, "unauthorized")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode("utf-8", "replace")).digest()


def _keys_of(section: ServerSettings | Tenant) -> list[str]:
    return section.api_keys + (_read(section.api_key_file) if section.api_key_file else [])


def _read(path: str) -> list[str]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise InvalidError(f"there is no key in {printable(path)}", "config_invalid")
