"""tests/sandbox/notebook has the kinds of output, and the kernels' troubles."""

import pytest

from pinfold import CellText, Display, Execution, HostError, InvalidError, StateError
from tests.sandbox.rig import refused
from tests.support import eventually


def test_a_cell_gives_its_value_and_both_streams_and_keeps_its_variables(shared):
    first = shared.run_code("import sys; x = 20; print('out'); print('err', file=sys.stderr)")
    assert (first.ok, first.text, first.stdout, first.stderr) == (True, None, "out\n", "err\n")
    second = shared.run_code("x + 22")
    assert (second.text, second.count, second.state_lost) == ("42", first.count + 1, False)


def test_an_exception_has_a_name_a_value_and_a_plain_traceback(shared):
    error = shared.run_code("def f(): raise KeyError('k')\nf()").error
    assert (error.name, error.value, error.cause) == ("KeyError", "'k'", "exception")
    assert "in f" in error.traceback
    assert "\x1b" not in error.traceback


def test_a_stream_gives_output_while_the_cell_runs_and_an_interrupt_keeps_the_variables(shared):
    events = shared.stream_code(
        "import time; y = 5; print(end='begun', flush=True); time.sleep(999)"
    )
    assert next(events) == CellText(stream="stdout", text="begun")
    shared.interrupt_context()
    (done,) = events
    assert isinstance(done, Execution)
    assert (done.error.name, done.error.cause) == ("KeyboardInterrupt", "interrupted")
    assert shared.run_code("y").text == "5"


def test_an_interrupt_that_the_sleeping_thread_missed_still_arrives(shared):
    events = shared.stream_code(
        "import signal, time\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Another thread takes it.\n"
        "try:\n"
        "    print(end='begun', flush=True); time.sleep(999)\n"
        "finally:\n"
        "    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])"
    )
    assert next(events) == CellText(stream="stdout", text="begun")
    shared.interrupt_context()
    (done,) = events
    assert done.error.name == "KeyboardInterrupt"


def test_leaving_a_stream_interrupts_its_cell(shared):
    for event in shared.stream_code("import time; z = 1; display(0); time.sleep(999); z = 2"):
        assert isinstance(event, Display)
        break
    assert shared.run_code("z").text == "1"


def test_a_call_that_would_wait_for_its_own_stream_is_refused(shared):
    events = shared.stream_code("import time; display(0); time.sleep(999)")
    next(events)
    with pytest.raises(StateError) as caught:
        shared.run_code("1")
    assert caught.value.code == "context_busy"
    events.close()


@pytest.mark.parametrize(
    "call",
    [
        lambda shared: shared.run_code(b"1"),
        lambda shared: shared.run_code("1", timeout=0),
        lambda shared: shared.run_code("1", max_output=1),
        lambda shared: shared.run_code("1", on_output=1),
        lambda shared: shared.run_code("1", "no-such-context"),
        lambda shared: shared.run_code("1", "python", language="bash"),
        lambda shared: shared.create_context(""),
        lambda shared: shared.create_context(env={"A=": ""}),
    ],
)
def test_a_wrong_call_is_refused(shared, call):
    shared.run_code("")
    with pytest.raises(InvalidError):
        call(shared)


def test_an_absent_language_is_refused_with_those_present(shared):
    with pytest.raises(InvalidError, match=r"no kernel for cobol; it has .*python") as caught:
        shared.run_code("1", language="COBOL")
    assert caught.value.code == "unknown_language"
    assert "cobol" not in [context.id for context in shared.contexts()]
    assert "python" in shared.languages()


def test_contexts_are_separate_and_can_be_listed_restarted_and_deleted(box):
    box.files.mkdir("sub")
    made = box.create_context(cwd="sub", env={"WHO": "me"})
    box.run_code("x = 1", made)
    assert box.run_code("x").error.name == "NameError"
    assert [context.id for context in box.contexts()] == [made.id, "python"]

    box.restart_context(made.id)
    done = box.run_code("import os; 'x' in dir(), os.environ['WHO'], os.getcwd()[-4:]", made)
    assert (done.text, done.state_lost) == ("(False, 'me', '/sub')", False)

    code = "import subprocess; subprocess.Popen(['sleep', '999'], start_new_session=True).pid"
    pid = box.run_code(code, made).text
    running = box.stream_code("import time; display(0); time.sleep(999)", made)
    next(running)
    box.delete_context(made)
    assert next(running).error.cause == "kernel_died"
    eventually(lambda: not box.rootfs.exists(f"/proc/{pid}"))
    assert [context.id for context in box.contexts()] == ["python"]
    with refused("context_not_found", InvalidError, match="no context"):
        box.run_code("1", made)


def test_kernels_survive_a_pause_but_not_a_fork_a_rollback_or_a_close(box):
    box.run_code("x = 1; open('note', 'w').write('a')")
    box.pause()
    with refused("sandbox_paused", StateError, match="paused"):
        box.run_code("x")
    box.resume()
    snapshot = box.snapshot()
    with box.fork() as child:
        assert child.contexts() == []
        assert child.run_code("'x' in dir(), open('note').read()").text == "(False, 'a')"
    assert box.run_code("x").text == "1"

    box.rollback(snapshot)
    done = box.run_code("'x' in dir()")
    assert (done.text, done.state_lost) == ("False", True)
    snapshot.delete()

    running = box.stream_code("import time; display(0); time.sleep(999)")
    next(running)
    box.close()
    for call in (lambda: next(running), lambda: box.run_code("1"), box.contexts):
        with refused("sandbox_closed", StateError, match="closed"):
            call()


def test_an_image_without_ipykernel_says_what_to_add(target, busybox):
    with target.sandbox(image=busybox) as box:
        assert box.languages() == []
        with refused("kernel_unavailable", HostError, match="pip install ipykernel"):
            box.run_code("1")
