"""What each node says of itself, once a second, in the table `nodes`.

A report guides placement and promises nothing: the node itself admits each sandbox. Ages are by
the database's clock, so machines need not agree on the time.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel

from pinfold.service.records.database import take_turn
from pinfold.service.records.store import NODES

TICK = 1
FRESH = 5  # A node whose report is younger than this is surely running.

_NOW = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()), sa.Double)
_AGE = (_NOW - NODES.c.seen).label("age")


class Stock(BaseModel):
    """A node's part of a pool, as of the pool's change at the time `version`."""

    version: float
    warm: int
    settled: bool
    failure: tuple[str, str] | None = None  # Its message and its code.


class Report(BaseModel):
    """Unknown fields are passed over, as a newer node may report to an older replica."""

    used: int = 0
    most: int = 0
    memory: int = 0
    cpus: int = 0
    gpus: int = 0
    images: frozenset[str] = frozenset()
    pools: dict[str, Stock] = {}


class Heard(NamedTuple):
    seen: float
    age: float
    draining: bool
    report: Report


def everyone(db: sa.Connection) -> dict[str, Heard]:
    return {
        row.name: Heard(row.seen, row.age, row.draining, Report.model_validate_json(row.report))
        for row in db.execute(sa.select(NODES, _AGE))
    }


def takers(db: sa.Connection, within: float) -> list[str]:
    """The nodes that take new sandboxes, in the same order for all who ask."""
    query = sa.select(NODES.c.name).where(within > _AGE, ~NODES.c.draining)
    return sorted(db.scalars(query))


def enter(db: sa.Connection, name: str, home: str) -> str | None:
    """Take a name for the state directory `home`, or give that of a running server in the way.

    A server on its own has the empty name, and shares the database with nobody.
    """
    take_turn(db, "nodes")
    others = sa.select(NODES.c.name).where(_AGE < FRESH, NODES.c.home != home)
    for other in db.scalars(others).all():
        if not name or other in (name, ""):
            return str(other)
    db.execute(sa.delete(NODES).where((NODES.c.name == name) | (NODES.c.home == home)))
    publish(db, name, home, True, Report())
    return None


def publish(
    db: sa.Connection, name: str, home: str, draining: bool, report: Report
) -> Literal["known", "forgotten", "replaced"]:
    """`forgotten`: it had been given up for lost. `replaced`: another has its name now."""
    values = {"seen": _NOW, "draining": draining, "report": report.model_dump_json()}
    if db.execute(sa.update(NODES).filter_by(name=name, home=home).values(values)).rowcount:
        return "known"
    take_turn(db, "nodes")
    if db.scalar(sa.select(NODES.c.home).filter_by(name=name)):
        return "replaced"
    db.execute(sa.insert(NODES).values(name=name, home=home, **values))
    return "forgotten"


def leave(db: sa.Connection, name: str, home: str) -> None:
    db.execute(sa.delete(NODES).filter_by(name=name, home=home))


def forget(db: sa.Connection, name: str, silence: float) -> bool:
    """Remove a node's report, unless it has just made one. It can make none until the commit."""
    take_turn(db, "nodes")
    db.execute(sa.delete(NODES).where(NODES.c.name == name, silence < _AGE))
    return db.scalar(sa.select(NODES.c.name).filter_by(name=name)) is None
