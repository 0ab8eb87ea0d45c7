import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import FileError, InvalidError
from tests.contract.rig import refused
from tests.sandbox.rig import output, running
from tests.support import eventually, need_program


def test_both_streams_and_the_status_come_back(shared):
    result = shared.run(["sh", "-c", "printf left; printf right >&2; exit 42"])
    assert (result.stdout, result.stderr, result.exit_code) == ("left", "right", 42)
    assert (result.cause, result.signal, result.truncated) == ("exited", None, False)


def test_a_command_that_cannot_start_fails_as_in_a_shell(box):
    box.files.write("plain", "echo without a first line")
    assert [box.run([name]).exit_code for name in ("no-such", "./plain", "/usr")] == [127, 126, 126]
    box.files.chmod("plain", 0o755)
    assert output(box, ["./plain"]) == "without a first line\n"


def test_a_script_may_be_longer_than_the_kernel_allows_one_argument(shared):
    text = 'é "$x" \'\\\n' * 40_000
    assert output(shared, f"cat <<'END'\n{text}END\necho $#") == text + "0\n"


def test_every_byte_passes_in_and_out_unchanged(shared):
    data = random.Random(1).randbytes(5_000_000)
    result = shared.run("tee /dev/stderr", stdin=data)
    assert result.stdout_bytes == result.stderr_bytes == data


def test_only_what_is_collected_is_capped_and_the_result_says_so(shared):
    result = shared.run("head -c 3000000 /dev/zero; echo end >&2", max_output=10)
    assert (result.stdout_bytes, result.stderr, result.ok) == (bytes(10), "end\n", True)
    assert result.truncated
    assert not shared.run("printf 0123456789", max_output=10).truncated


def test_a_command_returns_while_its_child_holds_the_pipes_and_lives_on(box):
    script = "mkfifo go; (read _ <go; seq 500000 && touch survived) & echo parent"
    assert output(box, script) == "parent\n"
    output(box, "echo >go")
    eventually(lambda: box.files.exists("survived"))


def test_a_timeout_ends_daemons_and_orphans_but_no_other_command(box):
    output(box, "setsid sleep 900 &")
    script = "setsid sleep 901 & (env -i setsid sleep 902 &); trap '' TERM; echo up; sleep 903"
    result = box.run(script, timeout=0.5)
    assert (result.cause, result.exit_code, result.ok) == ("timeout", 124, False)
    assert result.stdout in ("up\n", "")  # A busy machine may not have got that far.
    assert running(box).split() == ["sleep", "900"]


def test_the_environment_is_only_what_was_declared(target, monkeypatch):
    monkeypatch.setenv("CANARY", "from the host")
    with target.sandbox(env={"A": "1", "B": "2"}) as box:
        env = dict(line.split("=", 1) for line in output(box, ["env"], env={"B": "3"}).splitlines())
    assert (env["A"], env["B"]) == ("1", "3")
    assert "/usr/bin" in env["PATH"].split(":")
    assert not {"CANARY", "PYTHONHOME", "PYTHONPATH"} & set(env)


def test_a_command_runs_in_an_image_as_any_of_its_users(target, busybox):
    with target.sandbox(image=busybox) as box:
        assert output(box, "id -u; echo $HOME >/dev/stdout", user="app") == "1000\n/home/app\n"
        assert output(box, "id -u") == "0\n"
        assert box.run("setsid sleep 90 & sleep 91", user="app", timeout=0.2).cause == "timeout"
        assert running(box) == ""
        with refused("unknown_user", InvalidError):
            box.run("true", user="ghost")


def test_without_an_image_there_is_one_user(shared):
    with refused("unknown_user", InvalidError):
        shared.run("true", user=os.getuid() % 1000 + 7)


def test_a_signal_is_a_result_and_differs_from_the_same_exit_code(shared):
    killed, exited = shared.run("kill -TERM $$"), shared.run("exit 143")
    assert (killed.exit_code, killed.cause, killed.signal) == (143, "signalled", 15)
    assert (exited.exit_code, exited.cause, exited.signal) == (143, "exited", None)


def test_text_never_fails_to_decode_and_a_result_is_read_only(shared):
    result = shared.run(r"printf 'é\377'")
    assert (result.stdout, result.stdout_bytes) == ("é\ufffd", b"\xc3\xa9\xff")
    with pytest.raises(AttributeError):
        result.exit_code = 1


def test_a_list_is_not_read_by_a_shell_and_unread_input_is_dropped(shared, tmp_path):
    assert output(shared, ["printf", "%s|", "$HOME; *", "", tmp_path]) == f"$HOME; *||{tmp_path}|"
    assert shared.run(["true"], stdin=bytes(5_000_000)).ok


@pytest.mark.parametrize(
    "arguments",
    [
        *({"command": value} for value in (None, [], b"ls", ["ls", 1], "a\0b", "\ud800")),
        *({"timeout": value} for value in (0, -1, "5", True, float("nan"), float("inf"))),
        *({"env": value} for value in (["A=1"], {"A": 1}, {"A=B": ""}, {"": ""})),
        *({"id": value} for value in (0, -1, 2**63, "1", True)),
        *({"cwd": ""}, {"stdin": 5}, {"max_output": -1}, {"user": ""}),
    ],
    ids=ascii,
)
def test_a_bad_argument_is_refused_and_nothing_runs(shared, arguments):
    with refused("invalid_argument", InvalidError):
        shared.run(**{"command": "touch ran"} | arguments)
    assert not shared.files.exists("ran")


def test_many_threads_share_one_sandbox(shared):
    def work(number):
        shared.files.write(f"t{number}", str(number) * 100_000)
        return output(shared, f"cat t{number} -", stdin="!") == str(number) * 100_000 + "!"

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(64)))


def test_a_command_gets_its_directory_and_its_input(poem):
    assert output(poem, "pwd; cat", cwd="lib", stdin="typed") == f"{poem.workspace}/lib\ntyped"
    assert output(poem, "pwd; cat") == f"{poem.workspace}\n"


def test_an_absolute_cwd_may_be_anywhere_and_a_relative_one_stays_in_the_workspace(poem):
    assert output(poem, "pwd", cwd="/tmp") == "/tmp\n"
    assert poem.start("pwd", cwd="/usr").wait().stdout == "/usr\n"
    assert poem.terminal("pwd", cwd="/usr").wait().stdout == "/usr\r\n"
    for cwd, code in (("..", "path_escapes"), ("exit", "path_escapes"), ("/none", "not_found")):
        with refused(code, FileError):
            poem.run("true", cwd=cwd)


def test_git_works_on_the_workspace_and_nowhere_else(poem):
    need_program("git")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.test")
    assert poem.git("init", "-q").ok
    assert poem.git("-P", "--literal-pathspecs", "add", "poem", cwd="lib").ok
    assert poem.git(*author, "commit", "-qF-", stdin="First").ok
    log = poem.git("--no-pager", "--no-optional-locks", "log", "-C", "--format=%s")
    assert log.stdout == "First\n"
    assert poem.git("rev-parse", "--show-toplevel").stdout == f"{poem.workspace}\n"
    with refused("path_escapes", FileError):
        poem.git("status", cwd="/usr")
    with refused("invalid_argument", InvalidError):
        poem.git("-C", "..", "status")
