"""What the host's files keep through a review's apply and through a rollback."""

import os

import pytest

from pinfold import Sandbox
from pinfold.trees.apply import apply
from tests.rigs.acl import ACCESS, DEFAULT, grant, identity
from tests.sandbox.rig import output
from tests.trees.rig import build

STRANGER = 4321


def other_group():
    groups = [33] if os.getuid() == 0 else [g for g in os.getgroups() if g != os.getgid()]
    return groups[0] if groups else os.getgid()


def applied(work, script):
    with Sandbox(work, review=True) as box:
        output(box, script)
        box.review().apply()


def rolled_back(work, script):
    with Sandbox(work) as box:
        before = box.snapshot()
        output(box, script)
        box.rollback(before)


REPLACE = "cd lib; echo new > t; chmod 660 t; mv t poem"


@pytest.mark.parametrize("uid", [os.getuid(), STRANGER], ids=["mapped", "unmapped"])
def test_a_file_keeps_its_acl(work, uid):
    grant(poem := work / "lib/poem", uid)
    before = identity(poem)
    applied(work, REPLACE)
    assert (poem.read_text(), identity(poem)) == ("new\n", before)
    rolled_back(work, "echo more >> lib/poem")
    assert (poem.read_text(), identity(poem)) == ("new\n", before)
    assert os.listdir(work / "lib") == ["poem"]


def test_a_file_that_comes_back_without_its_acl_gives_its_group_nothing(work):
    grant(work / "lib/poem", os.getuid())
    rolled_back(work, "rm lib/poem")
    assert (work / "lib/poem").stat().st_mode & 0o777 == 0o600


def test_a_default_acl_is_for_new_files_only(work):
    grant(work, os.getuid(), DEFAULT)
    (work / "lib/poem").rename(work / "poem")
    applied(work, "echo new > poem; echo new > new")
    assert (os.listxattr(work / "poem"), os.listxattr(work / "new")) == ([], [ACCESS])


def test_a_group_stays_and_a_setgid_directory_gives_its_own(work):
    group = other_group()
    (work / "kept").write_text("x")
    for path in (work / "lib", work / "kept"):
        os.chown(path, -1, group)
    (work / "lib").chmod(0o2777)
    stack = [build(work.parent / "stack", {"lib/new": b"y", "kept": b"y"})]
    apply(stack, str(work), [("lib/new", "added"), ("kept", "changed")])
    assert (work / "lib/new").stat().st_gid == (work / "kept").stat().st_gid == group


def test_names_that_share_a_file_still_do(work):
    os.link(work / "lib/poem", work / "twin")
    rolled_back(work, "echo more >> twin")
    assert (work / "twin").samefile(work / "lib/poem")
    assert (work / "twin").read_text() == "red\ngreen\nblue\n"


@pytest.mark.parametrize("acl", [False, True])
def test_a_review_changes_nothing_through_a_hard_link(work, acl):
    os.link(poem := work / "lib/poem", outside := work.parent / "beside/twin")
    if acl:
        grant(poem, STRANGER)
    applied(work, REPLACE)
    assert (poem.read_text(), outside.read_text()) == ("new\n", "red\ngreen\nblue\n")
    assert not acl or ACCESS in os.listxattr(poem) or poem.stat().st_mode & 0o070 == 0
