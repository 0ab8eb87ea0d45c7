import signal
import time
from concurrent.futures import ThreadPoolExecutor

from pinfold import InvalidError, StateError
from tests.contract.rig import refused
from tests.sandbox.rig import output, read_until, running
from tests.support import eventually


def test_a_process_converses_and_its_streams_stay_apart(shared):
    process = shared.start("read a; echo got $a; cat >&2", stdin=True)
    process.write("one\n")
    assert next(iter(process)) == ("stdout", b"got one\n")
    process.write(b"two")
    process.close_stdin()
    result = process.wait()
    assert (result.stdout, result.stderr, result.ok) == ("", "two", True)
    assert process.wait() is result


def test_waiting_can_give_up_without_losing_output_or_ending_the_process(shared):
    process = shared.start("echo before; cat", stdin=True)
    for seconds in (0, 0.05):
        with refused("still_running", StateError):
            process.wait(seconds)
    process.close_stdin()
    assert process.wait().stdout == "before\n"


def test_a_signal_reaches_the_handler(shared):
    process = shared.start("trap 'exit 9' USR1; echo ready; while :; do sleep 0.05; done")
    read_until(iter(process), b"ready")
    process.signal(signal.SIGUSR1)
    assert process.wait().exit_code == 9


def test_what_a_process_cannot_take_is_refused(shared):
    process = shared.start(["sleep", "900"])
    with refused("stdin_closed", StateError):
        process.write("x")
    with refused("invalid_argument", InvalidError):
        process.resize(10, 10)
    process.kill()
    process.wait()
    process.kill()
    with refused("process_ended", StateError):
        process.signal(signal.SIGTERM)
    with refused("no_such_process", StateError):
        shared.attach(424242)


def test_a_dropped_process_runs_on_and_is_found_again(box):
    before = time.time()
    number = box.start("echo one; cat", stdin=True).id
    [info] = box.processes()
    assert (info.id, info.command, info.terminal) == (number, "echo one; cat", False)
    assert before <= info.started <= time.time()
    again = box.attach(number)
    again.close_stdin()
    assert again.wait().stdout == box.attach(number).wait().stdout == "one\n"
    assert box.processes() == []


def test_reattaching_resumes_where_it_left_off(shared):
    process = shared.start("echo one; read _; echo two", stdin=True)
    read_until(iter(process), b"one\n")
    process.detach()
    process.write("\n")
    assert process.wait().stdout == "two\n"


def test_a_detached_process_is_never_held_up_and_says_what_was_missed(box):
    process = box.start("seq 1000000")
    process.detach()
    eventually(lambda: not box.processes())
    result = process.wait()
    assert result.truncated and result.stdout.endswith("\n1000000\n")


def test_threads_that_wait_together_all_get_the_whole_output(shared):
    process = shared.start("seq 1500000")
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: process.wait(), range(4)))
    assert [result.stdout for result in results] == [output(shared, "seq 1500000")]


def test_killing_a_command_finds_a_daemon_that_is_known_to_be_up(box):
    process = box.start("(setsid sh -c 'echo up; exec sleep 901' &); sleep 902")
    read_until(iter(process), b"up")
    process.kill()
    assert running(box) == ""


def test_a_reader_that_stalls_holds_up_nothing_else(box):
    flood = box.start("yes")
    next(output := iter(flood))
    assert box.run("echo free").stdout == "free\n"
    flood.kill()
    assert sum(len(piece.data) for piece in output) < 8 << 20


def test_a_process_has_the_pid_that_the_sandbox_sees(shared):
    process = shared.start("echo $$")
    assert int(process.wait().stdout) == process.pid == process.info.pid
