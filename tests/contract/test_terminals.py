import signal

from pinfold import InvalidError, StateError
from tests.contract.rig import refused
from tests.sandbox.rig import read_until, running


def test_a_terminal_has_a_size_that_can_change_and_takes_typing(target, shared):
    target.needs("Ctrl-D and /dev/tty on a terminal")
    shell = shared.terminal(cols=100, rows=30)
    pieces = iter(shell)
    shell.write("stty size\n")
    read_until(pieces, b"30 100")
    shell.resize(120, 40)
    shell.write("stty size </dev/tty; exit 4\n")
    read_until(pieces, b"40 120")
    assert shell.wait().exit_code == 4


def test_ctrl_c_interrupts_and_ctrl_d_ends_input(target, shared):
    target.needs("Ctrl-D and /dev/tty on a terminal")
    interrupted, ended = shared.terminal(["cat"]), shared.terminal(["cat"])
    interrupted.write("\x03")
    ended.close_stdin()
    assert (interrupted.wait().signal, ended.wait().ok) == (signal.SIGINT, True)


def test_a_terminals_last_output_is_not_lost(shared):
    assert shared.terminal("seq 100000").wait().stdout.split() == [*map(str, range(1, 100001))]


def test_a_killed_terminal_takes_its_jobs_along_and_no_more_typing(box):
    shell = box.terminal()
    shell.write("sleep 900 & echo $((6 * 7))up\n")
    read_until(iter(shell), b"42up")
    shell.kill()
    assert (shell.wait().cause, running(box)) == ("signalled", "")
    with refused("process_ended", StateError):
        shell.write("x")


def test_a_terminal_is_resized_typed_at_and_listed(shared):
    terminal = shared.terminal("stty size; read _; stty size; cat", cols=100, rows=30)
    pieces = iter(terminal)
    read_until(pieces, b"30 100")
    terminal.resize(90, 20)
    terminal.write("\n")
    read_until(pieces, b"20 90")
    assert terminal.info.terminal and terminal.info in shared.processes()
    with refused("invalid_argument", InvalidError):
        terminal.resize(0, 20)
    terminal.write("ping\n")  # A shell can lose a Ctrl-C that comes while it is starting cat.
    read_until(pieces, b"ping\r\nping")
    terminal.write("\x03")
    assert terminal.wait().exit_code == 128 + signal.SIGINT
