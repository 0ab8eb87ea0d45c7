import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from pinfold import AsyncSandbox
from pinfold.execd import idempotency
from tests.sandbox.rig import output, refused
from tests.support import eventually


def test_a_repeat_of_a_running_command_waits_for_it(box):
    script = "echo x >>log; echo early; read word <gate; echo $word"
    output(box, "mkfifo gate")
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(box.run, script, id=1) for _ in range(3)]
        eventually(lambda: len(box._twin._handle.instance.connection.streams) == 3)
        output(box, "echo late >gate")
    assert [call.result().stdout for call in calls] == ["early\nlate\n"] * 3
    assert box.files.read("log") == b"x\n"


def test_a_repeat_supplies_the_input_that_an_interrupted_call_left_unsent():
    data = bytes(range(256)) * 20_000

    async def main():
        async with AsyncSandbox() as box:
            await box.run("mkfifo gate")
            first = asyncio.create_task(box.run("read _ <gate; md5sum", stdin=data, id=1))
            while not await box.processes():
                pass
            first.cancel()
            await box.run("echo >gate")
            result = await box.run("read _ <gate; md5sum", stdin=data, id=1)
            assert result.stdout.split()[0] == hashlib.md5(data).hexdigest()

    asyncio.run(main())


def test_an_id_whose_record_was_dropped_is_refused_and_never_run(box):
    box.run("echo x >>log", id=1)
    for number in range(2, 14):
        box.run("head -c 1000000 /dev/zero", id=number)
    with refused("id_expired"):
        box.run("echo x >>log", id=1)
    assert box.files.read("log") == b"x\n"


def test_a_replay_says_when_it_lacks_the_start_of_the_output(box):
    first, second = (box.run("seq 400000", id=1) for _ in range(2))
    assert (first.truncated, second.truncated) == (False, True)
    assert second.stdout and first.stdout.endswith(second.stdout)


@given(st.lists(st.integers(1, 60)))
def test_spent_ids_are_exactly_those_added(actions):
    spent = idempotency.Spent()
    for action in actions:
        spent.add(action)
    assert {n for n in range(62) if n in spent} == set(actions)


def test_a_full_set_of_spent_ids_forgets_none(monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_RUNS", 100)
    spent, actions = idempotency.Spent(), [n * n for n in range(1, 1000)]
    for action in actions:
        spent.add(action)
    assert all(action in spent for action in actions)
    assert len(spent._runs) <= 100
