import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from pinfold import HostError, StateError
from pinfold.service.cluster import reports
from pinfold.service.records.database import parse_url
from pinfold.service.records.model import CreateRequest, SandboxRecord
from pinfold.service.records.store import NODES, SCHEMA, Query, Store
from pinfold.service.resources.admission import Admission
from pinfold.service.settings import load
from pinfold.spec.limits import Limits
from tests.rigs.postgres import real_postgres
from tests.sandbox.rig import refused


@pytest.fixture(scope="module")
def postgres():
    with real_postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/db"
    return parse_url(request.getfixturevalue("postgres").new_database())


@pytest.fixture
def store(url):
    with closing(Store(url)) as opened:
        yield opened


@pytest.fixture
def shared(postgres):
    """Four servers' stores, which began on an empty database at the same moment."""
    url = parse_url(postgres.new_database())
    with ThreadPoolExecutor(4) as threads:
        stores = list(threads.map(lambda node: Store(url, node), "abcd"))
    yield stores
    for each in stores:
        each.close()


def record(id, **more):
    common = {
        "tenant": "t",
        "created": 0,
        "changed": 0,
        "state": "Running",
        "request": CreateRequest(),
    }
    return SandboxRecord(id=id, family=id, **common | more)


def test_the_migrations_make_the_tables_that_the_code_uses(store):
    compare = store.run(lambda db: compare_metadata(MigrationContext.configure(db), SCHEMA))
    assert asyncio.run(compare) == []


def test_a_database_from_a_newer_version_is_refused(store, url):
    newer = sa.text("UPDATE alembic_version SET version_num = '999'")
    asyncio.run(store.run(lambda db: db.execute(newer)))
    with refused("state_unusable", HostError, match="newer Pinfold"):
        Store(url)


def test_records_are_found_by_any_text_and_purged_when_old(store):
    async def scenario():
        rows, odd = store.sandboxes, {"k%_\0": "'; --\U0001f600"}
        await rows.add(record("old", ended=1))
        await rows.add(record("recent", ended=9, created=2, metadata=odd))
        await rows.add(record("going", created=1))
        await rows.add(record("theirs", tenant="u"))
        await rows.purge(5)
        found, total = await rows.page("t", Query(size=1, page=2))
        assert ([r.id for r in found], total) == (["going"], 2)
        (found,), _ = await rows.page("t", Query(metadata=list(odd.items())))
        assert (found.id, found.metadata) == ("recent", odd)
        assert await rows.page("t", Query(["\0"], handle="\0", page=10**30)) == ([], 0)
        for id in ("old", "theirs", "\0"):
            with refused("sandbox_not_found", StateError):
                await rows.get("t", id)

    asyncio.run(scenario())


def test_a_record_that_has_ended_or_gone_is_not_brought_back(store):
    async def scenario():
        rows = store.sandboxes
        await rows.add(record("x"))
        assert await rows.update(record("x", state="Failed", ended=1))
        assert not await rows.update(record("x"))
        assert (await rows.get("t", "x")).state == "Failed"
        await rows.purge(5)
        assert not await rows.update(record("x")) and await rows.find("x") is None

    asyncio.run(scenario())


def test_servers_share_one_secret_and_one_quota_but_not_their_facts(shared):
    settings = load(None, {"tenants": {"t": {"max_memory": "5Gi"}}})
    settings = settings.model_copy(update={"role": "node"})
    request = CreateRequest(limits=Limits(memory=1 << 30))

    async def add(number):
        store, new = shared[number % 4], record(str(number), request=request)
        await store.sandboxes.add(new, Admission(settings, store).sandbox(new, None))

    async def scenario():
        assert len(set(await asyncio.gather(*(store.secret() for store in shared)))) == 1
        await shared[0].set_fact("private x", "1")
        assert [await store.facts("private ") for store in shared[:2]] == [{"x": "1"}, {}]
        outcomes = await asyncio.gather(*map(add, range(48)), return_exceptions=True)
        assert outcomes.count(None) == 5
        assert {type(outcome) for outcome in outcomes if outcome} == {StateError}

    asyncio.run(scenario())


def test_a_nodes_name_passes_to_another_only_once_it_is_silent(shared):
    def scenario(db):
        def report(home):
            return reports.publish(db, "a", home, False, reports.Report())

        assert reports.enter(db, "a", "first") is None
        assert [reports.enter(db, name, "second") for name in ("a", "")] == ["a", "a"]
        assert not reports.forget(db, "a", 30) and report("first") == "known"
        db.execute(sa.update(NODES).values(seen=0))
        assert reports.forget(db, "a", 30) and report("first") == "forgotten"
        db.execute(sa.update(NODES).values(seen=0))
        assert reports.enter(db, "a", "second") is None and report("first") == "replaced"

    asyncio.run(shared[0].run(scenario))


def test_a_restart_of_postgresql_costs_no_request_after_it(postgres, shared):
    postgres.stop()
    with pytest.raises(HostError, match="unavailable") as down:
        asyncio.run(shared[0].sandboxes.unended())
    assert down.value.code == "store_unavailable" and shared[0].failures == 1
    postgres.start()
    assert asyncio.run(shared[1].sandboxes.unended()) == []
