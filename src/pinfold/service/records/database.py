"""The connection to SQLite or PostgreSQL, and the threads that wait for it.

Work with the same `key` runs on the same thread, so a row's writes and reads happen in the order
in which they were asked for. SQLite has one thread for all.
"""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from pinfold.service.tasks import log
from pinfold.spec.errors import HostError, InvalidError, printable

T = TypeVar("T")

_UNAVAILABLE = "store_unavailable"
_CONNECTIONS = 4
_LONGEST_WAIT = 10
_REST = 1  # After failing to connect, we fail at once for this long, so that no queue builds up.
# Without these, libpq waits many minutes for a server that has gone silent.
_DEFAULTS = {
    "connect_timeout": "3",
    "keepalives_idle": "3",
    "keepalives_interval": "1",
    "tcp_user_timeout": "5000",
    "application_name": "pinfold",
}
_FORM = (
    "the database is postgresql://USER[:PASSWORD]@HOST[:PORT]/NAME, with any @ or other special "
    "character in the password percent-encoded"
)


def parse_url(text: str) -> sa.URL:
    """No error repeats the text. With a second @, part of the password would pass for the host."""
    try:
        url = sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):
        raise InvalidError(_FORM, "config_invalid") from None
    if url.drivername not in ("postgresql", "postgres") or "@" in f"{url.host}{url.database}":
        raise InvalidError(_FORM, "config_invalid")
    return url.set(drivername="postgresql+psycopg", query=_DEFAULTS | dict(url.query))


def take_turn(db: sa.Connection, name: str) -> None:
    """Until this transaction ends, any other that asks for the same turn waits."""
    if db.dialect.name == "postgresql":
        number = int.from_bytes(hashlib.sha256(f"pinfold {name}".encode()).digest()[:8]) >> 1
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(number, sa.BigInteger))))


async def persist(write: Callable[[], Awaitable[T]]) -> T:
    """For the outcome of long work, which nobody else would record: wait for the database."""
    while True:
        with suppress(HostError):
            return await write()
        await asyncio.sleep(_REST)


class Database:
    """Making one blocks, while it brings the tables up to date."""

    def __init__(self, url: str | sa.URL) -> None:
        self._engine = sa.create_engine(url, hide_parameters=True)
        self.shared = self._engine.dialect.name == "postgresql"
        self.failures = 0
        if self.shared:
            sa.event.listen(self._engine, "connect", _tune_postgresql)
        else:
            sa.event.listen(self._engine, "connect", _tune_sqlite)
            sa.event.listen(self._engine, "begin", lambda db: db.exec_driver_sql("BEGIN"))
        count = _CONNECTIONS if self.shared else 1
        self._threads = [ThreadPoolExecutor(1, "pinfold-store") for _ in range(count)]
        self._in_turn = itertools.count()
        self._resting_until = 0.0
        try:
            with self._engine.begin() as db:
                _migrate(db)
        except sa.exc.DBAPIError as error:
            self._engine.dispose()
            raise HostError(f"cannot use the database: {_why(error)}", _UNAVAILABLE) from None

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
        self._engine.dispose()

    async def run(self, work: Callable[[sa.Connection], T], key: str | None = None) -> T:
        """In a transaction of its own."""
        number = next(self._in_turn) if key is None else hash(key)
        thread = self._threads[number % len(self._threads)]
        done = asyncio.get_running_loop().run_in_executor(
            thread, self._transact, work, time.monotonic() + _LONGEST_WAIT
        )
        try:
            # Shielded, or cancelling the caller would drop a write that is still in the queue.
            async with asyncio.timeout(_LONGEST_WAIT if self.shared else None):
                return await asyncio.shield(done)
        except TimeoutError:
            # It may yet be done, after whoever watches `failures` has put things right.
            done.add_done_callback(self._finished_late)
            raise self._failure(f"it did not answer in {_LONGEST_WAIT} s") from None

    def _finished_late(self, done: asyncio.Future[Any]) -> None:
        self.failures += done.exception() is None

    def _transact(self, work: Callable[[sa.Connection], T], deadline: float) -> T:
        if self.shared and not self._resting_until <= time.monotonic() < deadline:
            raise self._failure(None)
        for last in (False, True):
            stage = "connect"
            try:
                with self._engine.begin() as db:
                    stage = "work"
                    result = work(db)
                    stage = "commit"
                return result
            except sa.exc.DBAPIError as error:
                why = _why(error)
                if stage == "connect":
                    self._resting_until = time.monotonic() + _REST
                # A connection from before a restart is found to be dead only when it is used.
                if last or not (stage == "work" and error.connection_invalidated):
                    break
        raise self._failure(why)

    def _failure(self, why: str | None) -> HostError:
        self.failures += 1
        if not self.shared:
            return HostError(f"the server's database failed: {why}", _UNAVAILABLE)
        if why:  # It names hosts and users, which are not for tenants to see.
            log.warning("the database failed", extra={"why": why})
        return HostError("the server's database is unavailable; try again later", _UNAVAILABLE)


def _why(error: sa.exc.DBAPIError) -> str:
    return printable(str(error.orig).strip().partition("\n")[0], 300)


def _tune_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # The driver would leave a migration outside a transaction.
    connection.execute("PRAGMA journal_mode=WAL")
    # A crash of the server loses nothing. A power cut may lose the last commits, which is why a
    # start compares the records with what is on disk.
    connection.execute("PRAGMA synchronous=NORMAL")


def _tune_postgresql(connection: Any, _: object) -> None:
    # A node that is cut off within a transaction must not keep a tenant's turn.
    connection.execute("SET idle_in_transaction_session_timeout = '10s'")
    # Quotas rely on seeing, after waiting for a turn, what its last holder wrote.
    connection.execute("SET default_transaction_isolation = 'read committed'")
    connection.commit()


def _migrate(db: sa.Connection) -> None:
    config = Config(attributes={"connection": db})
    scripts = os.path.join(os.path.dirname(__file__), "migrations")
    config.set_main_option("script_location", scripts.replace("%", "%%"))
    take_turn(db, "migrations")
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        message = f"the server's database is from a newer Pinfold; upgrade this one ({error})"
        raise HostError(message, "state_unusable") from None
