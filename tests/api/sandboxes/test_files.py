import io
import random

import pytest
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.filesystem import (
    ContentReplaceEntry,
    DirectoryListEntry,
    MoveEntry,
    SearchEntry,
    SetPermissionEntry,
    WriteEntry,
)

from tests.api.sandboxes.rig import printed


def status_of(action, *args, **kwargs):
    with pytest.raises(SandboxApiException) as refusal:
        action(*args, **kwargs)
    return refusal.value.status_code


def test_files_of_any_content_go_both_ways(either, folder):
    data = random.Random(1).randbytes(3_000_000) + b"\r\n--"
    odd = f'{folder}/deep/a "b" é%20#.bin'
    either.files.write_files(
        [
            WriteEntry(path=odd, data=io.BytesIO(data), mode=640),
            WriteEntry(path=f"{folder}/e", data=""),
        ]
    )
    assert either.files.read_bytes(odd) == data
    assert b"".join(either.files.read_bytes_stream(odd)) == data
    assert either.files.read_bytes(f"{folder}/e") == b""
    info = either.files.get_file_info([odd])[odd]
    assert (info.size, info.mode, info.entry_type) == (len(data), 640, "file")


def test_a_relative_path_means_what_it_does_to_a_command(either):
    either.files.write_file("relative.txt", "here")
    either.files.write_file("~/home.txt", "there")
    assert printed(either.commands.run("cat relative.txt ~/home.txt")) == ["herethere"]


def test_ranges_and_lines_select_part_of_a_file(host, execd, folder):
    host.files.write_file(folder, "one\r\ntwo\n\nfour\n")
    read = host.files.read_file
    assert [read(folder, range_header=f"bytes={r}") for r in ("0-2", "10-", "-2", "13-99")] == [
        "one", "four\n", "r\n", "r\n",
    ]  # fmt: skip
    assert status_of(read, folder, range_header="bytes=15-") == 416
    assert read(folder, offset=2, limit=3) == "two\n\nfour"
    assert (read(folder, limit=1), read(folder, offset=4), read(folder, offset=9)) == (
        "one",
        "four",
        "",
    )
    reply = execd.get("/files/download", params={"path": folder}, headers={"Range": "bytes=1-2"})
    assert (reply.status_code, reply.headers["Content-Range"]) == (206, "bytes 1-2/15")
    assert reply.headers["X-Content-Type-Options"] == "nosniff"


def test_lines_are_counted_across_pieces(host, folder):
    host.commands.run(f"seq 200000 > {folder}")
    expected = "\n".join(map(str, range(50_000, 150_000)))
    assert host.files.read_file(folder, offset=50_000, limit=100_000) == expected


def test_what_is_missing_or_not_a_file_is_refused(host):
    assert status_of(host.files.read_file, "/no/such") == 404
    assert status_of(host.files.get_file_info, ["/no/such"]) == 404
    assert status_of(host.files.read_file, "/tmp") == 400
    assert status_of(host.files.read_file, "/dev/zero") == 400
    assert "Pid:" in host.files.read_file("/proc/1/status")


def test_owners_and_modes_are_set_by_name(image, folder):
    image.files.create_directories([WriteEntry(path=folder, mode=1770, owner="app")])
    image.files.write_file(f"{folder}/f", "x", mode=600, owner="app", group="app")
    image.files.set_permissions([SetPermissionEntry(path=f"{folder}/f", mode=444, owner="nobody")])
    found = image.files.get_file_info([folder, f"{folder}/f"]).values()
    assert [(f.owner, f.group, f.mode) for f in found] == [
        ("app", "root", 1770),
        ("nobody", "app", 444),
    ]
    assert status_of(image.files.write_file, f"{folder}/g", "x", owner="stranger") == 400
    assert status_of(image.files.write_file, f"{folder}/g", "x", mode=999) == 400
    assert status_of(image.files.read_file, f"{folder}/g") == 404


def test_making_a_folder_that_exists_leaves_its_mode(image):
    image.files.create_directories([WriteEntry(path="/tmp")])
    assert image.files.get_file_info(["/tmp"])["/tmp"].mode == 1777


def test_an_identity_has_only_its_own_rights(image, folder):
    image.files.write_file(folder, "private", mode=600)
    app = image.files.with_identity(1000, 1000)
    assert status_of(app.read_file, folder) == 400
    app.write_file("/home/app/own", "x")
    assert image.files.get_file_info(["/home/app/own"])["/home/app/own"].owner == "app"


def test_listing_and_searching_do_not_follow_links(either, folder):
    either.commands.run(
        f"mkdir -p {folder}/a/b.py; cd {folder}; touch z.py a/x.py a/b.py/y.md; ln -s a l"
    )

    def listed(**settings):
        found = either.files.list_directory(DirectoryListEntry(path=folder, **settings))
        return [entry.path.removeprefix(folder + "/") for entry in found]

    def search(pattern):
        found = either.files.search(SearchEntry(path=folder, pattern=pattern))
        return [entry.path.removeprefix(folder + "/") for entry in found]

    assert listed() == ["a", "l", "z.py"]
    assert listed(depth=2) == ["a", "a/b.py", "a/x.py", "l", "z.py"]
    assert listed(depth=0) == []
    assert status_of(either.files.list_directory, DirectoryListEntry(path=f"{folder}/l")) == 400
    assert search("*.py") == search("**/*.py") == ["a/x.py", "z.py"]
    assert search("{y,z}.*") == ["a/b.py/y.md", "z.py"]
    assert search("a/**/x.*") == ["a/x.py"]


def test_odd_names_and_dates_and_large_folders_are_listed(host, folder):
    host.commands.run(
        rf"mkdir {folder}; cd {folder}; seq 4500 | xargs touch; touch -d @-99999999 $'\xff'"
    )
    found = host.files.list_directory(DirectoryListEntry(path=folder))
    assert (len({entry.path for entry in found}), found[-1].path) == (4501, f"{folder}/\ufffd")


def test_text_is_replaced_and_the_mode_kept(either, folder):
    either.files.write_file(folder, "a-a-é", mode=750)
    entry = ContentReplaceEntry(path=folder, old_content="a-", new_content="b")
    assert [r.replaced_count for r in either.files.replace_contents_detailed([entry])] == [2]
    either.files.replace_contents(
        [ContentReplaceEntry(path=folder, old_content="é", new_content="")]
    )
    assert either.files.read_file(folder) == "bb"
    assert either.files.get_file_info([folder])[folder].mode == 750


def test_a_move_crosses_mounts_and_replaces_nothing(either, folder):
    far = folder.replace("/tmp", "/dev/shm")
    either.files.write_files([WriteEntry(path=f"{folder}/{name}", data=name) for name in "ab"])
    either.files.move_files([MoveEntry(src=f"{folder}/a", dest=f"{far}/new/a")])
    assert either.files.read_file(f"{far}/new/a") == "a"
    assert (
        status_of(either.files.move_files, [MoveEntry(src=f"{folder}/a", dest=f"{folder}/c")])
        == 404
    )
    assert (
        status_of(either.files.move_files, [MoveEntry(src=f"{folder}/b", dest=f"{far}/new/a")])
        == 400
    )


def test_deleting_files_spares_folders_and_minds_nothing_missing(either, folder):
    either.files.write_file(f"{folder}/sub/f", "x")
    assert status_of(either.files.delete_files, [f"{folder}/sub/f", f"{folder}/sub"]) == 400
    assert either.files.read_file(f"{folder}/sub/f") == "x"
    either.files.delete_files([f"{folder}/sub/f", "/no/such"])
    either.files.delete_directories([folder, f"{folder}/sub"])
    assert status_of(either.files.get_file_info, [folder]) == 404


def test_an_upload_keeps_hard_links(host, folder):
    host.files.write_file(folder, "old")
    host.commands.run(f"ln {folder} {folder}.twin")
    host.files.write_file(folder, "new")
    assert host.files.read_file(f"{folder}.twin") == "new"


def test_an_upload_that_is_cut_short_changes_nothing(host, execd, folder):
    host.files.write_file(folder, "old")
    body = (
        f'--x\r\nContent-Disposition: form-data; name="metadata"\r\n\r\n{{"path": "{folder}"}}\r\n'
        '--x\r\nContent-Disposition: form-data; name="file"\r\n\r\nnew'
    )
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert execd.post("/files/upload", content=body, headers=headers).status_code == 400
    assert host.files.read_file(folder) == "old"
    assert execd.post("/files/upload", content=body + "\r\n--x--\r\n", headers=headers).is_success
    assert host.files.read_file(folder) == "new"
