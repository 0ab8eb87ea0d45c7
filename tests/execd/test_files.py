import os

import pytest

from pinfold import FileError, Sandbox
from tests.sandbox.rig import execd_kib, instance, output, refused
from tests.trees.rig import picture


def test_what_is_written_is_read_back_whole_or_in_ranges(here, work):
    info = here.files.write("new/deep/file", b"0123456789")
    assert (info.name, info.kind, info.size) == ("file", "file", 10)
    assert here.files.read("new/deep/file") == (work / "new/deep/file").read_bytes()
    assert here.files.read("new/deep/file", offset=3, length=4) == b"3456"
    assert here.files.read(work / "new/deep/file", offset=8, length=99) == b"89"
    assert here.files.stat("new").is_dir


def test_reading_at_the_end_is_empty_and_past_it_is_refused(here):
    assert here.files.read("lib/poem", offset=15) == b""
    with refused("invalid_argument", match="15 bytes"):
        here.files.read("lib/poem", offset=16)


def test_a_file_too_large_to_collect_is_refused_with_its_size_and_read_in_ranges(box):
    output(box, "truncate -s 3000000000 sparse")
    with refused("too_large", match="3000000000 bytes are over the"):
        box.files.read("sparse")
    assert box.files.read("sparse", offset=2_999_999_995) == bytes(5)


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


def test_a_dot_dot_that_stays_inside_is_an_ordinary_path(here, work):
    here.files.write("lib/../lib/other", "x")
    assert here.files.read("lib/../lib/other") == (work / "lib/other").read_bytes() == b"x"


def test_links_are_written_through_and_removed_without_their_targets(here, work):
    (work / "link").symlink_to("lib/poem")
    here.files.write("link", "through")
    assert here.files.stat("link", follow_symlinks=False).target == "lib/poem"
    for path in ("link", "exit"):
        here.files.remove(path, recursive=True)
    assert (work / "lib/poem").read_text() == "through"
    assert (work.parent / "beside/canary").exists()


def test_a_listing_is_sorted_and_paged_however_large(box):
    output(box, "seq -f 'a-rather-long-name-%05g' 5000 | xargs touch")
    names = [f"a-rather-long-name-{n:05}" for n in range(1, 5001)]
    assert [entry.name for entry in box.files.list()] == names
    page = box.files.list(offset=4000, limit=2)
    assert ([entry.name for entry in page], page.total) == (names[4000:4002], 5000)
    assert box.files.list(offset=5000) == []


def test_folders_are_made_moved_and_removed(box):
    box.files.mkdir("a/b", mode=0o750)
    box.files.mkdir("a/b")
    box.files.write("a/b/caf\udce9\n", "x")
    box.files.move("a", "c/d")
    assert box.files.stat("c/d/b").mode == 0o750
    assert [entry.name for entry in box.files.list("c/d/b")] == ["caf\udce9\n"]
    box.files.remove("c", recursive=True)
    assert box.files.list() == []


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


def test_an_images_files_are_used_with_each_users_rights(busybox):
    with Sandbox(image=busybox) as box:
        app = box.rootfs.as_user("app")
        assert app.write("/home/app/mine", "x").uid == 1000
        assert box.rootfs.write("/home/app/mine", "y").uid == 1000
        for call in (lambda: app.list("/root"), lambda: app.write("/etc/passwd", "")):
            with refused("permission_denied"):
                call()
        box.rootfs.chown("/home/app/mine", "nobody")
        box.rootfs.chown("/home/app/mine", group="nogroup")
        box.rootfs.chmod("/home/app/mine", 0o4711)
        assert output(box, "stat -c '%U %G %a' /home/app/mine") == "nobody nogroup 4711\n"
