import asyncio

import pytest

from pinfold.service.settings import ServerSettings
from pinfold.service.tenants import fairness
from pinfold.service.tenants.fairness import STEP, Meter, TenantShares, meter, pace
from pinfold.service.tenants.tail import Tail, Tails


def test_many_streams_of_one_tenant_get_few_steps_in_each_round_and_all_get_some():
    shares, steps = TenantShares(ServerSettings()), []

    async def stream(tenant, name, count):
        meter.set(Meter(shares.of(tenant)))
        for _ in range(count):
            await pace(STEP)
            steps.append(name)

    async def main():
        floods = [asyncio.create_task(stream("noisy", n, 20)) for n in range(300)]
        await asyncio.sleep(0)
        floods.pop(1).cancel()
        await asyncio.gather(stream("quiet", "quiet", 10), *floods)

    asyncio.run(main())
    last = len(steps) - steps[::-1].index("quiet")
    assert last < 150  # Taking turns with each stream, it would be 3,000.
    assert len(set(steps[:320])) == 300


@pytest.mark.parametrize("others", [True, False])
def test_a_burst_of_requests_is_staggered_only_while_others_call(others, monkeypatch):
    monkeypatch.setattr(fairness, "_LATELY", 60)
    shares, begun = TenantShares(ServerSettings()), []

    async def request(tenant):
        (share := shares.of(tenant)).count_request()
        await share.stagger()
        begun.append(tenant)

    async def main():
        if others:
            shares.of("quiet").count_request()
        await asyncio.gather(*(request("noisy") for _ in range(30)), request("late"))

    asyncio.run(main())
    assert len(begun) == 31
    assert begun.index("late") < 15 if others else begun.index("late") == 30


def test_tails_lose_what_has_ended_first_and_then_the_longest():
    group = Tails(10)
    ended, short, long = tails = [Tail(8, group) for _ in range(3)]
    ended.add(b"abc")
    ended.finish()
    short.add(b"12")
    long.add(b"0123456")
    assert [tail.since(0) for tail in tails] == [b"c", b"12", b"0123456"]
    short.add(b"34")
    assert [tail.since(0) for tail in tails] == [b"", b"1234", b"123456"]
    for tail in tails:
        tail.close()
    long.add(b"late")
    assert (group.size, long.end) == (0, 11)
