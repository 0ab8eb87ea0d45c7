import io
import random

import pytest

from pinfold import FileError, InvalidError
from pinfold.host.keeper_client import ids
from tests.contract.rig import refused
from tests.sandbox.rig import output


def test_reading_at_the_end_is_empty_and_past_it_is_refused(poem):
    assert poem.files.read("lib/poem", offset=15) == b""
    with refused("invalid_argument", InvalidError, match="15 bytes"):
        poem.files.read("lib/poem", offset=16)


def test_a_file_too_large_to_collect_is_refused_with_its_size_and_read_in_ranges(box):
    output(box, "truncate -s 3000000000 sparse")
    with refused("too_large", FileError, match="3000000000 bytes are over the"):
        box.files.read("sparse")
    assert box.files.read("sparse", offset=2_999_999_995) == bytes(5)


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


def test_an_images_files_are_used_with_each_users_rights(target, busybox):
    if ids().count == 1:
        pytest.skip("one id lacks a capability: keeping an image's users apart")
    with target.sandbox(image=busybox) as box:
        app = box.rootfs.as_user("app")
        assert app.write("/home/app/mine", "x").uid == 1000
        assert box.rootfs.write("/home/app/mine", "y").uid == 1000
        for call in (lambda: app.list("/root"), lambda: app.write("/etc/passwd", "")):
            with refused("permission_denied", FileError):
                call()
        box.rootfs.chown("/home/app/mine", "nobody")
        box.rootfs.chown("/home/app/mine", group="nogroup")
        box.rootfs.chmod("/home/app/mine", 0o4711)
        assert output(box, "stat -c '%U %G %a' /home/app/mine") == "nobody nogroup 4711\n"


def test_files_are_written_from_any_source(shared):
    for data in ("é", "é".encode(), io.BytesIO("é".encode()), io.StringIO("é"), [b"\xc3", b"\xa9"]):
        shared.files.write("source", data)
        assert shared.files.read("source") == "é".encode()
    for data in (None, 5, [1]):
        with refused("invalid_argument", InvalidError):
            shared.files.write("source", data)
    assert shared.files.stat("source").size == 2


def test_what_is_written_is_read_back_whole_or_in_ranges(shared):
    files = shared.files
    info = files.write("new/deep/file", b"0123456789", mode=0o640)
    assert (info.name, info.kind, info.size, info.mode) == ("file", "file", 10, 0o640)
    assert files.read("new/../new/deep/file").decode() == output(shared, "cat new/deep/file")
    assert files.read("new/deep/file", offset=3, length=4) == b"3456"
    assert files.read(f"{shared.workspace}/new/deep/file", offset=8, length=99) == b"89"
    assert files.stat("new").is_dir
    assert [files.exists(path) for path in ("new", "old", "new/deep/file/x")] == [
        True,
        False,
        False,
    ]


def test_a_large_file_streams_both_ways(shared):
    data = random.Random(2).randbytes(4_000_000)
    shared.files.write("big", iter([data, data]))
    assert b"".join(shared.rootfs.stream(f"{shared.workspace}/big", offset=1)) == (data * 2)[1:]


def test_a_write_whose_source_fails_changes_nothing(poem):
    def pieces():
        yield b"half"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        poem.files.write("lib/poem", pieces())
    assert poem.files.read("lib/poem") == b"red\ngreen\nblue\n"


def test_a_link_is_followed_unless_asked_and_removed_by_itself(poem):
    output(poem, "ln -s lib/poem link")
    assert poem.files.stat("link").kind == "file"
    assert poem.files.stat("link", follow_symlinks=False).target == "lib/poem"
    poem.files.remove("link")
    assert [entry.name for entry in poem.files.list()] == ["exit", "lib"]
    assert poem.files.exists("lib/poem")


def test_each_failure_has_its_class_and_code(poem):
    output(poem, "mkfifo fifo")
    files = poem.files
    assert poem.rootfs.read(f"{poem.workspace}/exit/canary") == b"\n"
    for code, call in (
        ("not_found", lambda: files.read("missing")),
        ("not_found", lambda: list(files.stream("missing"))),
        ("not_found", lambda: files.move("missing", "new/place")),
        ("is_a_directory", lambda: files.write("lib", "x")),
        ("not_a_directory", lambda: files.write("lib/poem/x", "x")),
        ("not_a_file", lambda: files.read("fifo")),
        ("not_empty", lambda: files.remove("lib")),
        ("already_exists", lambda: files.move("fifo", "lib/poem", overwrite=False)),
        ("path_escapes", lambda: files.read("exit/canary")),
        ("path_escapes", lambda: files.exists("../../etc/passwd")),
        ("path_escapes", lambda: files.write("/var/tmp/beside/canary", "x")),
    ):
        with refused(code, FileError):
            call()
    for call in (
        lambda: files.read(""),
        lambda: files.list(limit=-1),
        lambda: files.chmod("lib", 0o10000),
        lambda: files.chown("lib", "a:b"),
        lambda: files.mkdir("new", mode="755"),
        lambda: files.remove("lib", recursive=1),
    ):
        with refused("invalid_argument", InvalidError):
            call()
    assert [entry.name for entry in files.list()] == ["exit", "fifo", "lib"]
