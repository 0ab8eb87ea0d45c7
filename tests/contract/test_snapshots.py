import time
from contextlib import ExitStack

import pytest

from pinfold import Change, ImageError, InvalidError, StateError
from tests.contract.rig import refused
from tests.sandbox.rig import output
from tests.support import eventually


@pytest.mark.parametrize("image", [None, "test-busybox"])
def test_changes_are_listed_and_forks_restores_and_rollbacks_have_their_own_files(
    target, busybox, image
):
    with target.sandbox(image=image, env={"A": "kept"}) as box:
        box.files.write("f", "one")
        taken = box.snapshot()
        box.files.write("f", "two")
        output(box, "touch /tmp/new")
        assert box.changes(taken) == [Change("/tmp/new", "added"), Change("f", "changed")]
        assert Change("f", "added") in box.changes()
        waiting = box.start("sleep 900")
        with box.fork() as fork, target.sandbox(snapshot=taken) as restored:
            box.rollback(taken)
            boxes = box, fork, restored
            assert [output(each, "cat f") for each in boxes] == ["one", "two", "one"]
            assert [output(each, "echo $A") for each in boxes] == ["kept\n", "kept\n", "\n"]
            assert [each.processes() for each in boxes] == [[], [], []]
            assert len({each.id for each in boxes}) == 3
        with refused("sandbox_closed", StateError):
            waiting.wait()
        assert box.changes(taken) == []
        taken.delete()


@pytest.mark.parametrize("name", ["named", "before the update / 2é", "0123456789abcdef", "a" * 20])
def test_a_snapshot_is_found_by_its_id_and_the_newest_by_its_name(target, box, name):
    box.files.write("f", "old")
    old = box.snapshot(name)
    box.files.write("f", "new")
    new = box.snapshot(name)
    box.files.write("f", "newer")
    assert box.changes(name) == [Change("f", "changed")]
    with target.sandbox(snapshot=name) as restored:
        assert restored.files.read("f") == b"new"
    for ref, content in ((name, b"new"), (old.id, b"old")):
        box.rollback(ref)
        assert box.files.read("f") == content
    new.delete()
    box.rollback(name)
    assert box.files.read("f") == b"old"
    old.delete()


def test_a_snapshot_is_a_value_that_can_be_deleted_twice(target, box):
    before = time.time()
    taken, other = box.snapshot("value"), box.snapshot()
    assert (taken.name, other.name) == ("value", None)
    assert before - 1 <= taken.created <= other.created <= time.time()
    assert len({taken, other}) == 2
    for each in (taken, taken, other):
        each.delete()
    for ref in (taken, taken.id, "value", "no such name!"):
        for call in (box.rollback, box.changes, lambda ref: target.sandbox(snapshot=ref)):
            with refused("snapshot_not_found", ImageError):
                call(ref)


def test_a_paused_sandbox_is_captured_forked_and_rolled_back(box):
    box.start("while :; do echo >>ticks; done")
    eventually(lambda: box.files.exists("ticks"))
    box.pause()
    taken = box.snapshot()
    with box.fork() as fork:
        size = fork.files.stat("ticks").size
    assert box.changes(taken) == []
    with refused("sandbox_paused", StateError):
        box.run("true")
    box.rollback(taken)
    assert (box.files.stat("ticks").size, box.processes()) == (size, [])
    taken.delete()


def test_many_forks_are_of_one_instant_and_apart(box):
    box.start("while :; do echo >>ticks; done")
    eventually(lambda: box.files.exists("ticks"))
    with ExitStack() as stack:
        forks = [stack.enter_context(fork) for fork in box.fork_many(5)]
        assert len({fork.files.stat("ticks").size for fork in forks}) == 1
        assert len({box.id, *(fork.id for fork in forks)}) == 6
        forks[0].files.write("own", "")
        assert [each.files.exists("own") for each in (box, *forks[:2])] == [False, True, False]


def test_a_wrong_request_is_refused_and_changes_nothing(target, box, busybox):
    with target.sandbox(image=busybox) as other:
        foreign = other.snapshot()
    process = box.start("cat", stdin=True)
    for call in (
        lambda: box.rollback(foreign),
        lambda: box.changes(foreign),
        lambda: target.sandbox(snapshot=foreign, image=busybox),
        *(lambda wrong=wrong: box.rollback(wrong) for wrong in (None, "", 5)),
        *(lambda wrong=wrong: box.changes(wrong) for wrong in ("", 0, 5)),
        *(lambda wrong=wrong: box.snapshot(wrong) for wrong in ("", "a\0", 5, b"x")),
        *(lambda wrong=wrong: box.fork(share_workspace=wrong) for wrong in (True, 1, "no")),
        *(lambda wrong=wrong: box.fork_many(wrong) for wrong in (0, 1001, True, "2")),
        lambda: box.fork_many(2, share_workspace=True),
        box.review,
    ):
        with refused("invalid_argument", InvalidError):
            call()
    process.close_stdin()
    assert process.wait().ok
    foreign.delete()


def test_a_fork_shares_a_host_workspace_only_when_asked(target, tmp_path):
    target.needs("host directories")
    with target.sandbox(workspace=tmp_path) as box:
        with box.fork() as apart, box.fork(share_workspace=True) as sharing:
            apart.files.write("apart", "")
            sharing.files.write("sharing", "")
        assert [path.name for path in tmp_path.iterdir()] == ["sharing"]


def test_a_review_holds_changes_back_until_they_are_applied(target, tmp_path):
    target.needs("host directories")
    with target.sandbox(workspace=tmp_path, review=True) as box:
        box.files.write("f", "new\n")
        review = box.review()
        assert review.changes == [Change("f", "added")]
        assert b"\n+new\n" in review.diff() and not (tmp_path / "f").exists()
        assert review.apply() == []
        with refused("already_applied", StateError):
            review.apply()
    assert (tmp_path / "f").read_text() == "new\n"
