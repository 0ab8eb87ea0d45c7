from pinfold import FileError, InvalidError
from tests.contract.rig import refused
from tests.sandbox.rig import output


def test_a_repeated_command_gives_its_first_result_and_runs_once(box):
    first, second = (box.run("echo x >>log; echo $$; exit 5", id=1) for _ in range(2))
    assert first == second
    assert (first.exit_code, box.files.read("log")) == (5, b"x\n")


def test_an_id_cannot_be_used_for_a_different_request(box):
    box.run("cat", stdin="a", id=1)
    box.files.write("f", "a", id=2)
    for call in (
        lambda: box.run("touch other", id=1),
        lambda: box.run("cat", stdin="b", id=1),
        lambda: box.files.mkdir("other", id=1),
        lambda: box.files.write("f", "b", id=2),
    ):
        with refused("id_conflict", InvalidError):
            call()
    assert ([entry.name for entry in box.files.list()], box.files.read("f")) == (["f"], b"a")


def test_a_refusal_does_not_use_up_the_id(box):
    with refused("path_escapes", FileError):
        box.files.write("../out", "x", id=1)
    with refused("not_found", FileError):
        box.run("true", cwd="missing", id=1)
    assert box.files.write("in", "x", id=1).size == 1


def test_a_command_that_timed_out_is_not_run_again_with_more_time(box):
    first = box.run("sleep 900", timeout=0.05, id=1)
    assert first.cause == "timeout"
    assert box.run("sleep 900", id=1) == first


def test_file_changes_and_patches_are_not_made_twice(box):
    diff = "--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+line\n"
    for _ in range(2):
        assert box.patch(diff, id=1) == [("new", "added")]
        box.files.move("new", "moved", id=2)
        box.files.write("kept", "first", id=3)
        output(box, "echo + >>kept")
    assert box.files.read("kept") == b"first+\n+\n"
