"""New content for a file that exists, by `files.write` and by a patch alike."""

import os

import pytest

from pinfold import Sandbox
from tests.rigs.acl import ACCESS, DEFAULT, grant, identity
from tests.sandbox.rig import instance, output, refused
from tests.support import need
from tests.trees.rig import picture

OLD, NEW = "red\ngreen\nblue\n", "red\ngold\nblue\n"
STRANGER = 4321  # An id that no sandbox maps.


def edit(path):
    return f"--- a/{path}\n+++ b/{path}\n@@ -2 +2 @@\n-green\n+gold\n"


@pytest.fixture(params=["write", "patch"])
def save(request):
    if request.param == "write":
        return lambda box, path: box.files.write(path, NEW)
    return lambda box, path: box.patch(edit(path))


@pytest.fixture(scope="module")
def nobody(busybox):
    """A sandbox of nobody's, whose commands can also be root's."""
    with Sandbox(image=busybox, user="65534:65534") as box:
        need(instance(box).layout.owner != (0, 0), "there are no subordinate ids")
        yield box


@pytest.fixture
def place(nobody):
    """Makes a file of root's in a directory of root's, and runs a script there."""

    def make(script):
        folder = f"d{os.urandom(4).hex()}"
        script = f"mkdir {folder}; cd {folder}; printf '{OLD}' > f; {script}"
        output(nobody, ["sh", "-ec", script], user="0")
        return f"{folder}/f"

    return make


def described(box, path):
    """Its content, its owner and mode, and what is beside it."""
    script = f"cat {path}; stat -c %u:%g:%a {path}; ls -A $(dirname {path})"
    return output(box, script, user="0")


@pytest.mark.parametrize("folder", ["777", "755", "1777"])
def test_the_files_own_mode_decides_and_it_keeps_its_owner(nobody, place, save, folder):
    path = place(f"chmod 444 f; chmod {folder} .")
    with refused("permission_denied"):
        save(nobody, path)
    assert described(nobody, path) == f"{OLD}0:0:444\nf\n"
    output(nobody, f"chmod 666 {path}", user="0")
    save(nobody, path)
    assert described(nobody, path) == f"{NEW}0:0:666\nf\n"


def test_only_the_owner_sets_a_mode_and_a_refusal_changes_nothing(nobody, place):
    path = place("chmod 666 f; chmod 777 .")
    with refused("permission_denied"):
        nobody.files.write(path, NEW, mode=0o600)
    with refused("permission_denied"):
        nobody.patch(
            f"diff --git a/{path} b/{path}\nold mode 100644\nnew mode 100755\n" + edit(path)
        )
    assert described(nobody, path) == f"{OLD}0:0:666\nf\n"
    assert nobody.files.write(path, NEW, mode=0o666).size == len(NEW)


def test_a_move_needs_the_directories_and_keeps_the_file(nobody, place):
    path = place("chmod 444 f")
    with refused("permission_denied"):
        nobody.files.move(path, path + "2")
    output(nobody, f"chmod 777 {os.path.dirname(path)}", user="0")
    nobody.files.move(path, path + "2")
    assert described(nobody, path + "2") == f"{OLD}0:0:444\nf2\n"


def test_it_is_one_step_for_an_owner_and_for_root(nobody, place):
    path = place("chown 65534:65534 f; chmod 777 .")
    for files in (nobody.files, nobody.files.as_user("0")):
        before = output(nobody, f"stat -c %i {path}")
        assert files.write(path, NEW).uid == 65534
        assert output(nobody, f"stat -c %i {path}") != before


def test_what_is_new_in_a_setgid_directory_has_its_group(nobody, place):
    folder = os.path.dirname(place("chown 0:33 .; chmod 2777 ."))
    nobody.files.mkdir(f"{folder}/made", mode=0o750)
    assert nobody.files.stat(f"{folder}/made").mode & 0o777 == 0o750
    nobody.patch(f"--- /dev/null\n+++ b/{folder}/a/patched\n@@ -0,0 +1 @@\n+x\n")
    assert nobody.files.write(f"{folder}/b/written", "x").gid == 33
    assert nobody.files.stat(f"{folder}/a/patched").gid == 33
    root = nobody.files.as_user("0")  # The kernel takes the bit from a chmod by a non-member.
    root.mkdir(f"{folder}/roots", mode=0o750)
    assert root.write(f"{folder}/roots/file", "x").gid == 33


@pytest.mark.parametrize("uid", [os.getuid(), STRANGER], ids=["mapped", "unmapped"])
def test_an_acl_and_other_attributes_stay(here, work, save, uid):
    grant(poem := work / "lib/poem", uid)
    os.setxattr(poem, "user.note", b"kept")
    before = identity(poem)
    save(here, "lib/poem")
    assert (poem.read_text(), identity(poem), os.listdir(work / "lib")) == (NEW, before, ["poem"])


def test_a_default_acl_is_for_new_files_only(here, work, save):
    grant(work / "lib", STRANGER, DEFAULT)
    before = identity(work / "lib/poem")
    save(here, "lib/poem")
    assert identity(work / "lib/poem") == before
    here.files.write("lib/new", "x")
    output(here, "echo > lib/shells")
    assert identity(work / "lib/new") == identity(work / "lib/shells")
    assert ACCESS in os.listxattr(work / "lib/new")


def test_hard_links_stay_one_file(here, work, save):
    os.link(work / "lib/poem", work / "twin")
    save(here, "lib/poem")
    assert (work / "twin").read_text() == NEW
    here.files.write("twin", NEW * 100_000)
    assert (work / "lib/poem").read_text() == NEW * 100_000


def test_a_renamed_and_edited_file_keeps_its_links(here, work):
    os.link(work / "lib/poem", work / "twin")
    head = "diff --git a/lib/poem b/ode\nrename from lib/poem\nrename to ode\n"
    here.patch(head + edit("lib/poem").replace("b/lib/poem", "b/ode"))
    assert (work / "twin").samefile(work / "ode")
    assert ((work / "ode").read_text(), os.listdir(work / "lib")) == (NEW, [])


def test_an_owners_read_only_file_is_refused_as_by_the_shell(here, work, save):
    (work / "lib/poem").chmod(0o444)
    assert not here.run("echo > lib/poem").ok
    with refused("permission_denied"):
        save(here, "lib/poem")
    assert (work / "lib/poem").read_text() == OLD


def test_a_file_that_is_shared_by_itself_can_be_written(work, save):
    with Sandbox(work, ro=[work / "lib"], rw=[work / "lib/poem"]) as box:
        save(box, "lib/poem")
    assert (work / "lib/poem").read_text() == NEW


def test_a_write_in_place_drops_setuid(here, work, save):
    os.link(work / "lib/poem", work / "twin")
    (work / "twin").chmod(0o6755)
    save(here, "lib/poem")
    assert (work / "twin").stat().st_mode & 0o7777 == 0o755


def test_a_write_in_place_that_is_cut_short_changes_nothing(here, work):
    def pieces():
        yield bytes(2_000_000)
        raise ZeroDivisionError

    os.link(work / "lib/poem", work / "twin")
    before = picture(work)
    with pytest.raises(ZeroDivisionError):
        here.files.write("lib/poem", pieces())
    here.files.stat(".")
    assert picture(work) == before


def test_a_patch_that_fails_late_takes_back_what_it_wrote_in_place(nobody, place):
    first, second = place("chmod 666 f"), place("chmod 666 f")
    removal = f"--- a/{second}\n+++ /dev/null\n@@ -1,3 +0,0 @@\n-red\n-green\n-blue\n"
    with refused("permission_denied"):
        nobody.patch(edit(first) + removal)
    assert described(nobody, first) == f"{OLD}0:0:666\nf\n"


def test_the_links_that_layers_share_cost_no_atomicity(box):
    box.files.write("f", OLD)
    with box.fork(), box.fork() as second, second.files.watch(".") as watch:
        second.files.write("f", NEW)  # The second capture has linked it to the first.
        assert watch.get(60) == ("f", "added")  # As a rename is reported.
