"""The records, and the tables that hold them."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from pinfold.service.records.database import Database, take_turn
from pinfold.service.records.model import (
    BaseRecord,
    BuildRecord,
    ImageRecord,
    NetworkRecord,
    PoolRecord,
    SandboxRecord,
    SecretRecord,
    SnapshotRecord,
    TemplateRecord,
)
from pinfold.spec.errors import ImageError, InvalidError, PinfoldError, StateError, printable

R = TypeVar("R", bound=BaseRecord)

# Runs in the transaction that adds a row, before it does so, and refuses by raising.
Guard = Callable[[sa.Connection], None]

SCHEMA = sa.MetaData()
_FACTS = sa.Table(
    "facts",
    SCHEMA,
    sa.Column("node", sa.String(253), primary_key=True),
    sa.Column("name", sa.String(1024), primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)
NODES = sa.Table(
    "nodes",
    SCHEMA,
    sa.Column("name", sa.String(253), primary_key=True),
    sa.Column("home", sa.String(32), nullable=False),
    sa.Column("seen", sa.Double, nullable=False),
    sa.Column("draining", sa.Boolean, nullable=False),
    sa.Column("report", sa.Text, nullable=False),
)
VOLUMES = sa.Table(
    "volumes",
    SCHEMA,
    sa.Column("tenant", sa.String(63), primary_key=True),
    sa.Column("name", sa.String(253), primary_key=True),
    sa.Column("node", sa.String(253), nullable=False, index=True),
)
_WORD = re.compile(r"[A-Za-z0-9_/-]{1,128}")


def _table(name: str, *own: sa.Column[Any]) -> sa.Table:
    return sa.Table(
        name,
        SCHEMA,
        sa.Column("id", sa.String(128), primary_key=True),
        sa.Column("tenant", sa.String(63), nullable=False),
        sa.Column("node", sa.String(253), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("ended", sa.Double),
        sa.Column("hidden", sa.Boolean, nullable=False),
        sa.Column("handle", sa.String(64)),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("document", sa.Text, nullable=False),
        *own,
        sa.Index(f"{name}_by_age", "tenant", "hidden", "created"),
        sa.Index(f"{name}_by_handle", "tenant", "handle"),
        sa.Index(f"{name}_by_end", "ended", "node"),
    )


SANDBOXES = _table(
    "sandboxes",
    sa.Column("pool", sa.String(63)),
    *(sa.Column(name, sa.Double) for name in ("memory", "cpus", "gpus")),
)
SNAPSHOTS, TEMPLATES, POOLS = map(_table, ("snapshots", "templates", "pools"))
IMAGES, BUILDS, SECRETS = map(_table, ("images", "builds", "secrets"))
NETWORKS = _table("networks", sa.Column("family", sa.String(128), nullable=False, index=True))


class Query(NamedTuple):
    """Any of `states`, and all of `metadata`. Pages count from 1."""

    states: Sequence[str] = ()
    metadata: Sequence[tuple[str, str]] = ()
    handle: str | None = None
    page: int = 1
    size: int = 20
    remembered: bool = False  # With the hidden sandboxes that are that.


_REMEMBERED = "<remembered>"  # Among the labels, which saves a column.


def _label(pair: tuple[str, str]) -> str:
    """A digest, which any database can search for whatever characters the pair has."""
    return f"<{hashlib.sha256(json.dumps(pair).encode()).hexdigest()[:32]}>"


class Store(Database):
    """`node` is this process's name in a cluster. Facts are that node's own."""

    def __init__(self, url: str | sa.URL, node: str = "") -> None:
        super().__init__(url)
        self.node = node
        self.sandboxes = Rows(self, SANDBOXES, SandboxRecord, "sandbox")
        self.snapshots = Rows(self, SNAPSHOTS, SnapshotRecord, "snapshot")
        self.templates = Rows(self, TEMPLATES, TemplateRecord, "template")
        self.pools = Rows(self, POOLS, PoolRecord, "pool")
        self.networks = Rows(self, NETWORKS, NetworkRecord, "network")
        self.images = Rows(self, IMAGES, ImageRecord, "image")
        self.builds = Rows(self, BUILDS, BuildRecord, "build")
        self.secrets = Rows(self, SECRETS, SecretRecord, "secret")

    async def secret(self) -> bytes:
        """Made on first use, and the same for all who use this database."""

        def work(db: sa.Connection) -> str:
            take_turn(db, "secret")
            query = sa.select(_FACTS.c.value).where(_FACTS.c.node == "*", _FACTS.c.name == "secret")
            if (found := db.scalar(query)) is None:
                found = os.urandom(32).hex()
                db.execute(sa.insert(_FACTS).values(node="*", name="secret", value=found))
            return str(found)

        return bytes.fromhex(await self.run(work))

    async def facts(self, prefix: str) -> dict[str, str]:
        named = _FACTS.c.name.startswith(prefix, autoescape=True)
        query = sa.select(_FACTS).where(_FACTS.c.node == self.node, named)
        rows = await self.run(lambda db: db.execute(query).all(), "facts")
        return {row.name.removeprefix(prefix): row.value for row in rows}

    async def set_fact(self, name: str, value: str | None) -> None:
        def work(db: sa.Connection) -> None:
            db.execute(sa.delete(_FACTS).where(_FACTS.c.node == self.node, _FACTS.c.name == name))
            if value is not None:
                db.execute(sa.insert(_FACTS).values(node=self.node, name=name, value=value))

        await self.run(work, "facts")


class Rows(Generic[R]):
    def __init__(self, store: Store, table: sa.Table, kind: type[R], noun: str) -> None:
        self._run = store.run
        self._table = table
        self._kind = kind
        self._noun = noun
        self._columns = [c.name for c in table.c if c.name not in ("id", "labels", "document")]
        self._insert = sa.insert(table)
        self._replace = sa.update(table).where(table.c.id == sa.bindparam("row"))
        self._update = self._replace.where(table.c.ended.is_(None))
        self._update_own = self._update.where(table.c.node == sa.literal(store.node))
        self._by_id = sa.select(table.c.document).where(table.c.id == sa.bindparam("row"))

    def missing(self, id: str) -> PinfoldError:
        """Another tenant's gets the same answer as one that never was."""
        message = f"there is no {self._noun} '{printable(id, 100)}'"
        kinds = {"sandbox": StateError, "network": StateError, "snapshot": ImageError}
        return kinds.get(self._noun, InvalidError)(message, f"{self._noun}_not_found")

    def _row(self, record: R) -> dict[str, object]:
        row: dict[str, Any] = {name: getattr(record, name) for name in self._columns}
        row["labels"] = "".join(map(_label, record.metadata.items()))
        row["labels"] += _REMEMBERED * getattr(record, "remembered", False)
        row["document"] = record.model_dump_json()
        return row

    async def add(self, record: R, guard: Guard | None = None) -> None:
        def work(db: sa.Connection) -> None:
            if guard:
                guard(db)
            self.add_in(db, record)

        await self._run(work, record.id)

    def add_in(self, db: sa.Connection, record: R) -> None:
        db.execute(self._insert, self._row(record) | {"id": record.id})

    def update_in(self, db: sa.Connection, record: R) -> bool:
        return bool(db.execute(self._update, self._row(record) | {"row": record.id}).rowcount)

    async def update(self, record: R) -> bool:
        """False if the row is gone or has ended: a node that was given up cannot revive it."""
        return await self._run(lambda db: self.update_in(db, record), record.id)

    async def update_own(self, record: R) -> bool:
        """As `update`, and also False if the row has moved to another node."""
        query = self._update_own, self._row(record) | {"row": record.id}
        return await self._run(lambda db: bool(db.execute(*query).rowcount), record.id)

    async def replace(self, record: R) -> None:
        """As `update`, even if it has ended."""
        row = self._row(record) | {"row": record.id}
        await self._run(lambda db: db.execute(self._replace, row), record.id)

    async def remove(self, id: str) -> None:
        query = sa.delete(self._table).where(self._table.c.id == id)
        await self._run(lambda db: db.execute(query), id)

    async def purge(self, ended_before: float) -> None:
        query = sa.delete(self._table).where(self._table.c.ended < ended_before)
        await self._run(lambda db: db.execute(query))

    def _parse(self, documents: Iterable[str]) -> list[R]:
        return list(map(self._kind.model_validate_json, documents))

    def where_in(self, db: sa.Connection, **wanted: object) -> list[R]:
        """Those whose columns have these values."""
        return self._parse(db.scalars(sa.select(self._table.c.document).filter_by(**wanted)))

    async def unended(self, **wanted: object) -> list[R]:
        return await self._run(lambda db: self.where_in(db, ended=None, **wanted))

    async def find(self, id: str) -> R | None:
        """Whoever's it is, and even if it is hidden."""
        if not _WORD.fullmatch(id):
            return None
        found = await self._run(lambda db: self._parse(db.scalars(self._by_id, {"row": id})), id)
        return found[0] if found else None

    async def get(self, tenant: str | None, id: str) -> R:
        """A `tenant` of None is any."""
        found = await self.find(id)
        if not found or found.hidden or tenant not in (None, found.tenant):
            raise self.missing(id)
        return found

    async def visible(self, ids: Iterable[str]) -> set[str]:
        """Those of `ids` that `get` would find."""
        c, wanted, found = self._table.c, list(ids), set[str]()
        for at in range(0, len(wanted), 1000):
            query = sa.select(c.id).where(c.id.in_(wanted[at : at + 1000]), ~c.hidden)
            found |= await self._run(partial(_set_of, query))
        return found

    async def by_handle(self, tenant: str, handle: str) -> list[R]:
        return await self._run(lambda db: self.where_in(db, tenant=tenant, handle=handle))

    async def page(self, tenant: str, query: Query) -> tuple[list[R], int]:
        """One page, newest first, and the number on all pages."""
        c = self._table.c
        shown = [c.hidden == sa.false(), *[c.labels.contains(_REMEMBERED)] * query.remembered]
        where = [c.tenant == tenant, sa.or_(*shown)]
        where += [c.labels.contains(_label(pair)) for pair in query.metadata]
        if query.states:
            where.append(c.state.in_(_words(state.capitalize() for state in query.states)))
        if query.handle is not None:
            where.append(c.handle.in_(_words([query.handle])))

        def work(db: sa.Connection) -> tuple[list[R], int]:
            total = db.scalar(sa.select(sa.func.count()).where(*where)) or 0
            skip = min((query.page - 1) * query.size, total)
            rows = sa.select(c.document).where(*where).order_by(c.created.desc(), c.id)
            return self._parse(db.scalars(rows.offset(skip).limit(query.size))), total

        return await self._run(work)


def _set_of(query: sa.Select[Any], db: sa.Connection) -> set[str]:
    return set(db.scalars(query))


def _words(values: Iterable[str]) -> list[str]:
    return [value for value in set(values) if _WORD.fullmatch(value)]
