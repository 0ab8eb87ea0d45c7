"""A tenant's stored secrets, for its sandboxes' gateways. The records alone give none away."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from pinfold.service.node.checks import check_metadata
from pinfold.service.records.database import take_turn
from pinfold.service.records.model import SecretRecord, handle_for, new_id
from pinfold.service.records.store import SECRETS, Store
from pinfold.service.tenants.keys import Keys
from pinfold.spec.errors import InvalidError, StateError, printable

MAX_SECRETS = 1000
_PREFIX = "sec_"


class Secrets:
    def __init__(self, store: Store, keys: Keys) -> None:
        self._rows, self._keys = store.secrets, keys

    async def create(
        self, tenant: str, name: str, value: str, metadata: Mapping[str, str], random: bool
    ) -> SecretRecord:
        """With `random`, it is referred to by a word that cannot be guessed, and not by name."""
        if not re.fullmatch(r"[a-z0-9_.-]{1,128}", name := name.lower()) or name.startswith(
            _PREFIX
        ):
            raise InvalidError(f"a secret's name has letters, digits, _ . and -, and no {_PREFIX}")
        check_metadata(metadata)
        record = SecretRecord(
            id=_PREFIX + new_id(),
            tenant=tenant,
            name=name,
            reference=_PREFIX + new_id() if random else name,
            metadata=dict(metadata),
            sealed=self._keys.seal(tenant, value),
        )

        def guard(db: sa.Connection) -> None:
            take_turn(db, f"tenant {tenant}")
            if self._rows.where_in(db, tenant=tenant, handle=record.handle):
                raise StateError(f"the secret {name} exists already", "secret_exists")
            count = sa.select(sa.func.count()).where(SECRETS.c.tenant == tenant)
            if (db.scalar(count) or 0) >= MAX_SECRETS:
                raise StateError(f"a tenant may have {MAX_SECRETS} secrets", "quota_exceeded")

        await self._rows.add(record, guard)
        return record

    async def get(self, tenant: str, ref: str) -> SecretRecord:
        """By its name or its id."""
        named = await self._rows.by_handle(tenant, handle_for(ref.lower()))
        return named[0] if named else await self._rows.get(tenant, ref)

    async def update(
        self, tenant: str, ref: str, value: str, metadata: Mapping[str, str] | None
    ) -> SecretRecord:
        check_metadata(metadata or {})
        before = await self.get(tenant, ref)
        record = before.but(
            sealed=self._keys.seal(tenant, value),
            version=before.version + 1,
            metadata=before.metadata if metadata is None else dict(metadata),
            changed=time.time(),
        )
        await self._rows.update(record)
        return record

    async def values(self, tenant: str, references: Iterable[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        if wanted := set(references):
            records = {each.reference: each for each in await self._rows.unended(tenant=tenant)}
            for word in wanted:
                if not (record := records.get(word.lower())):
                    raise InvalidError(
                        f"there is no secret '{printable(word, 128)}'", "secret_invalid"
                    )
                if (value := self._keys.unseal(tenant, record.sealed)) is None:
                    message = f"every API key has changed since {record.name} was set; set it again"
                    raise InvalidError(message, "secret_invalid")
                found[word] = value
        return found
