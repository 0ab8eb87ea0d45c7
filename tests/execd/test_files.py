import os

import pytest

from pinfold import FileError
from tests.sandbox.rig import execd_kib, instance, refused
from tests.trees.rig import picture


def test_a_large_file_streams_both_ways_in_flat_memory(box):
    box.files.write("small", "x")
    before = execd_kib(box, "VmHWM")
    box.files.write("big", (bytes([n]) * 1_000_000 for n in range(64)))
    assert sum(piece.count(63) for piece in box.files.stream("big")) == 1_000_000
    assert execd_kib(box, "VmHWM") - before < 8000


def test_a_write_replaces_the_file_in_one_step(here, work):
    gvisor = instance(here).spec.runtime == "gvisor"

    def pieces():
        yield bytes(3_000_000)
        assert here.files.read("lib/poem").startswith(b"red")
        if not gvisor:  # It has no files without a name.
            assert os.listdir(work / "lib") == ["poem"]
        yield b"end"

    with open(work / "lib/poem") as opened_before:
        here.files.write("lib/poem", pieces())
        if not gvisor:  # It hides the ACLs of the host's files, so those are written in place.
            assert opened_before.read() == "red\ngreen\nblue\n"
    assert (work / "lib/poem").read_bytes() == bytes(3_000_000) + b"end"
    assert os.listdir(work / "lib") == ["poem"]


def test_an_interrupted_write_leaves_no_file_and_no_folder(here, work):
    def pieces():
        yield b"half"
        raise ZeroDivisionError

    before = picture(work)
    for path in ("lib/poem", "new/folder/file"):
        with pytest.raises(ZeroDivisionError):
            here.files.write(path, pieces())
    here.files.stat(".")
    assert picture(work) == before


def test_a_write_spares_files_that_look_like_its_own(here, work):
    lookalike = work / (".pinfold-" + "0" * 24)
    lookalike.write_text("the user's")
    here.files.write("f", "x")
    assert list(work.glob(".pinfold*")) == [lookalike]
    assert lookalike.read_text() == "the user's"


def test_a_mode_is_set_exactly_kept_by_a_rewrite_and_reported_alike(here, work):
    assert here.files.write("lib/tool", "1", mode=0o777).mode == 0o777
    assert (work / "lib/tool").stat().st_mode & 0o7777 == 0o777
    (work / "lib/tool").chmod(0o710)
    assert here.files.write("lib/tool", "2").mode == 0o710
    assert here.files.stat("lib/tool").mode == here.files.list("lib")[1].mode == 0o710
    assert (work / "lib/tool").stat().st_mode & 0o7777 == 0o710


@pytest.mark.parametrize("folder", ["../beside", "exit", "exit/../beside", "absolute", "{beside}"])
def test_no_op_leaves_the_workspace(here, work, folder):
    (work / "absolute").symlink_to(work.parent / "beside")
    folder = folder.format(beside=work.parent / "beside")
    files, canary, before = here.files, f"{folder}/canary", picture(work.parent)
    for call in (
        lambda: files.read(canary),
        lambda: files.stat(canary),
        lambda: files.list(folder),
        lambda: files.watch(folder),
        lambda: files.write(canary, "x"),
        lambda: files.write(f"{folder}/new/file", "x"),
        lambda: files.mkdir(f"{folder}/new"),
        lambda: files.chmod(canary, 0o600),
        lambda: files.chown(canary),
        lambda: files.move(canary, "taken"),
        lambda: files.move("lib/poem", canary),
        lambda: files.remove(canary),
    ):
        with refused("path_escapes", FileError):
            call()
    assert picture(work.parent) == before


def test_links_are_written_through_and_removed_without_their_targets(here, work):
    (work / "link").symlink_to("lib/poem")
    here.files.write("link", "through")
    assert here.files.stat("link", follow_symlinks=False).target == "lib/poem"
    for path in ("link", "exit"):
        here.files.remove(path, recursive=True)
    assert (work / "lib/poem").read_text() == "through"
    assert (work.parent / "beside/canary").exists()


def test_each_failure_has_its_code(here, work):
    os.mkfifo(work / "fifo")
    files = here.files
    for code, call in (
        ("not_found", lambda: files.read("missing")),
        ("not_found", lambda: files.move("missing", "new/place")),
        ("is_a_directory", lambda: files.write("lib", "x")),
        ("is_a_directory", lambda: files.remove(".", recursive=True)),
        ("not_a_directory", lambda: files.write("lib/poem/x", "x")),
        ("not_a_file", lambda: files.read("fifo")),
        ("not_a_file", lambda: files.write("fifo", "x")),
        ("not_empty", lambda: files.remove("lib")),
        ("already_exists", lambda: files.move("fifo", "lib/poem", overwrite=False)),
        ("read_only", lambda: here.rootfs.write("/usr/x", "x")),
        ("cross_device", lambda: here.rootfs.move(work / "lib", "/var/tmp/lib")),
    ):
        with refused(code, FileError):
            call()
    assert sorted(os.listdir(work)) == ["exit", "fifo", "lib"]
