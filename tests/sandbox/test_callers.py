"""Threads, tasks, forks, and a sandbox that goes away under them."""

import asyncio
import gc
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import AsyncSandbox, PinfoldError, Sandbox, StateError
from pinfold.host.keeper_client import keeper
from tests.sandbox.rig import instance, output, refused
from tests.support import eventually


def test_a_sandbox_outlives_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as pool:
        box = pool.submit(Sandbox).result()
    with box:
        assert output(box, "echo here") == "here\n"


def test_tasks_run_side_by_side_and_everything_has_an_async_form():
    async def pieces():
        yield b"streamed"

    async def main():
        async with AsyncSandbox() as box:
            await box.run("mkfifo pipe")
            reader, _ = await asyncio.gather(box.run("cat pipe"), box.run("echo met >pipe"))
            assert reader.stdout == "met\n"
            async with await box.files.watch() as watch:
                await box.files.write("f", pieces())
                assert await watch.get() == ("f", "added")
            assert [piece async for piece in box.files.stream("f")] == [b"streamed"]
            assert [piece.data async for piece in await box.start("cat f")] == [b"streamed"]

    asyncio.run(main())


def test_cancelling_a_run_ends_its_command_but_cancelling_a_wait_does_not():
    async def main():
        async with AsyncSandbox() as box:
            process = await box.start("cat", stdin=True)
            tasks = [asyncio.create_task(call) for call in (box.run("sleep 900"), process.wait())]
            while len(await box.processes()) < 2:
                pass
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            while [info.command for info in await box.processes()] != ["cat"]:
                pass
            await process.write("still here")
            await process.close_stdin()
            assert (await process.wait()).stdout == "still here"

    asyncio.run(main())


def test_a_cancelled_start_leaves_no_sandbox():
    async def main():
        task = asyncio.create_task(box.__aenter__())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    box, before = AsyncSandbox(), set(os.listdir(keeper().folder))
    with refused("sandbox_not_started"):
        asyncio.run(box.run("true"))
    asyncio.run(main())
    eventually(lambda: box._handle.state == "gone" and set(os.listdir(keeper().folder)) <= before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_errors_from_its_parents_sandbox_and_can_make_its_own(box):
    process, watch = box.start("cat", stdin=True), box.files.watch()

    def child():
        for call in (lambda: box.run("true"), process.wait, watch.get):
            with refused("sandbox_closed", match="forked"):
                call()
        box.close()
        with Sandbox() as own:
            output(own, "true")

    worker = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    worker.start()
    worker.join()
    process.write("untouched")
    process.close_stdin()
    assert (worker.exitcode, process.wait().stdout) == (0, "untouched")


def test_a_dropped_sandbox_is_cleared_away():
    box = Sandbox()
    box.run("sleep 900 &")
    paths = (instance(box).scratch, f"/proc/{instance(box).machine.pid}")
    del box
    gc.collect()
    eventually(lambda: not any(map(os.path.exists, paths)))


@pytest.mark.parametrize("end", ["close", "execd", "keeper"])
def test_callers_get_an_error_when_the_sandbox_goes_away(end, monkeypatch, tmp_path):
    if end == "keeper":
        monkeypatch.setenv("PINFOLD_HOME", str(tmp_path))  # A keeper that no other test uses.
    code = "sandbox_closed" if end == "close" else "sandbox_lost"
    with ThreadPoolExecutor() as pool, Sandbox() as box:
        process = box.start("sleep 900", stdin=True)
        calls = [pool.submit(process.wait), pool.submit(box.files.watch().get)]
        calls += [pool.submit(process.write, bytes(9_000_000)), pool.submit(box.run, "sleep 901")]
        eventually(lambda: len(box.processes()) == 2)
        if end == "close":
            box.close()
        else:
            os.kill(instance(box).machine.pid if end == "execd" else keeper().pid, signal.SIGKILL)
        errors = [call.exception() for call in calls]
        assert [(type(error), error.code) for error in errors] == [(StateError, code)] * 4
        with refused(code, PinfoldError):
            box.files.read("x")
    with Sandbox() as another:
        output(another, "true")
