"""Kernels' lives: dying, restarting, and following their sandbox."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import AsyncSandbox, HostError, InvalidError, Pool, Sandbox, StateError
from pinfold.client.notebook import context as contexts
from pinfold.client.notebook.interpreter import Interpreter, collect
from pinfold.client.notebook.kernel import Exchange, Pythons
from pinfold.concurrency.waiting import drive
from tests.support import eventually, need


@pytest.mark.parametrize("moment", ["__enter__", "__exit__"])
def test_an_interrupted_call_leaves_no_reader_that_holds_up_later_output(box, monkeypatch, moment):
    def interrupt(*_):
        raise KeyboardInterrupt

    box.run_code("kept = 7")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Exchange, moment, interrupt)
        box.run_code("1")
    cell = box.run_code("print('x' * 3_000_000); kept", timeout=30)
    assert (cell.error, cell.text) == (None, "7")


def test_a_kernel_that_dies_or_will_not_stop_is_replaced(box, monkeypatch):
    died = box.run_code("import os; print('last', flush=True); os._exit(3)")
    assert (died.error.name, died.state_lost) == ("DeadKernelError", True)
    assert "status 3" in died.error.value

    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(999)"
    stuck = box.run_code(deaf, timeout=1)
    assert (stuck.error.cause, stuck.state_lost) == ("timeout", True)

    box.run(f"kill -9 {box.run_code('import os; os.getpid()').text}")
    eventually(lambda: not box.processes())
    after = box.run_code("1 + 1")
    assert (after.text, after.state_lost) == ("2", True)

    # With the bridge stopped, only the host is left to apply the timeout.
    monkeypatch.setattr(contexts, "_GRACE", 1)
    frozen = box.run_code("import os; os.kill(os.getppid(), 19)", timeout=0.5)
    assert (frozen.error.cause, frozen.state_lost) == ("timeout", True)
    monkeypatch.undo()
    assert box.run_code("3").text == "3"


def test_a_cell_that_runs_out_of_memory_is_named_and_the_next_one_works():
    try:
        box = Sandbox(memory="300m")
    except HostError as error:
        need(False, str(error))
    with box:
        done = box.run_code("hog = [b'x' * 10**7 for _ in range(100)]")
        assert (done.error.name, done.error.cause) == ("OutOfMemoryError", "out_of_memory")
        assert box.run_code("1").text == "1"


def test_threads_and_other_clients_share_a_context_one_cell_at_a_time(box):
    made = box.create_context(env={"WHO": "me"})
    box.run_code("n = 0", made)
    # As a restarted server, or a remote client, has.
    other = Interpreter(box._twin._handle.channel, Pythons(host_root=True))

    def count(turn):
        if turn % 2:
            return box.run_code("n += 1; n", made).text
        return drive(collect(other.stream("n += 1; n", made.id, None, None, 1 << 20), None)).text

    with ThreadPoolExecutor(4) as threads:
        assert sorted(map(int, threads.map(count, range(20)))) == list(range(1, 21))
    drive(other.restart(made.id))
    done = box.run_code("import os; os.environ['WHO']", made)
    assert (done.text, done.state_lost, len(box.processes())) == ("'me'", True, 1)


def test_tasks_share_the_first_kernel_and_cancelling_one_interrupts_its_cell():
    async def main():
        async with AsyncSandbox() as box:
            await asyncio.gather(*(box.run_code(f"v{n} = {n}") for n in range(3)))
            begun = asyncio.Event()

            async def seen(_):
                begun.set()

            code = "import time; display(0); time.sleep(999)"
            task = asyncio.create_task(box.run_code(code, on_output=seen))
            await begun.wait()
            with pytest.raises(StateError, match="another cell"):
                await box.run_code("1", timeout=0.05)
            task.cancel()
            return [event async for event in box.stream_code("v0 + v1 + v2")][-1].text

    assert asyncio.run(main()) == "3"


def test_a_pool_hands_out_kernels_that_are_running_and_warmed_up():
    with Pool(1, kernels={"python": "ready = 1"}) as pool, pool.acquire() as box:
        assert len(box.processes()) == 1
        done = box.run_code("ready")
        assert (done.text, done.count, done.state_lost) == ("1", 1, False)


@pytest.mark.parametrize("kernels", ["python", ["cobol"], {"python": "1 / 0"}])
def test_a_pool_refuses_kernels_that_cannot_be_warmed(kernels):
    with pytest.raises(InvalidError):
        Pool(1, kernels=kernels)


def test_a_kernel_that_cannot_start_says_why(box):
    spec = '{"argv": ["sh", "-c", "echo no licence >&2; exit 4"], "language": "Odd"}'
    box.run(f"mkdir -p jupyter/kernels/k && echo '{spec}' > jupyter/kernels/k/kernel.json")
    with pytest.raises(StateError, match=r"status 4.*no licence"):
        box.create_context("odd", env={"JUPYTER_PATH": f"{box.workspace}/jupyter"})


def test_files_in_the_workspace_can_be_imported_but_do_not_replace_the_kernel(box):
    for name in ("ipykernel_launcher", "ipykernel", "pinfold_hook", "pathlib", "runpy", "types"):
        box.files.write(f"{name}.py", "raise SystemExit('planted')")
    box.files.write("mine.py", "value = 5")
    done = box.run_code("import mine; mine.value, get_ipython().pinfold_hook")
    assert done.text == "(5, '/dev/.pinfold/share/notebook/pinfold_hook.py')"


def test_a_hook_that_fails_says_so_once_and_the_kernel_lives(box):
    box.run("touch ~/.pinfold-kernel")
    first, second = box.run_code("1"), box.run_code("2")
    assert "start-up hook could not set up packages" in first.stderr
    assert (first.text, second.text, second.stderr) == ("1", "2", "")
