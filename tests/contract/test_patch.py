"""tests/execd/patch has the formats."""

from pinfold import FileError, PatchError
from tests.contract.rig import refused
from tests.sandbox.rig import output


def edit(path, old="green", new="gold"):
    return f"--- a/{path}\n+++ b/{path}\n@@ -2 +2 @@\n-{old}\n+{new}\n"


def create(path):
    return f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+fresh\n"


def delete(path):
    return f"--- a/{path}\n+++ /dev/null\n@@ -1,3 +0,0 @@\n-red\n-green\n-blue\n"


def test_a_diff_changes_and_creates_files_and_says_which(poem):
    changes = poem.patch(edit("lib/poem") + create("lib/extra"))
    assert sorted(changes) == [("lib/extra", "added"), ("lib/poem", "changed")]
    assert poem.files.read("lib/poem") == b"red\ngold\nblue\n"
    assert poem.files.read("lib/extra") == b"fresh\n"


def test_a_file_is_deleted_once(poem):
    assert poem.patch(delete("lib/poem")) == [("lib/poem", "removed")]
    assert not poem.files.exists("lib/poem")
    with refused("patch_conflict", PatchError):
        poem.patch(delete("lib/poem"))


def test_a_diff_larger_than_a_frame_applies(box):
    box.patch("--- /dev/null\n+++ b/long\n@@ -0,0 +1,200000 @@\n" + "+some text\n" * 200_000)
    assert box.files.stat("long").size == 2_000_000


def test_a_diff_that_changes_nothing_is_an_error(box):
    with refused("patch_invalid", PatchError):
        box.patch("")


def test_one_bad_file_leaves_every_file_as_it_was(poem):
    output(poem, "ln -s lib/poem alias")
    everything = "find . /var/tmp -printf '%p %y %s\\n' | sort; cat lib/poem"
    before = output(poem, everything)
    for rest, code, kind in (
        (edit("lib/missing"), "patch_conflict", PatchError),
        (edit("lib/poem", new="grey"), "patch_invalid", PatchError),
        (edit("alias", new="grey"), "patch_invalid", PatchError),
        (delete("lib"), "is_a_directory", FileError),
        (create("lib/poem"), "patch_conflict", PatchError),
        (create("../var/tmp/beside/new"), "path_escapes", FileError),
        (create("exit/new"), "path_escapes", FileError),
        (create("exit/../new"), "path_escapes", FileError),
    ):
        with refused(code, kind):
            poem.patch(edit("lib/poem") + rest)
        assert output(poem, everything) == before
