import os
import socket
import subprocess
import sys

import pytest

from pinfold.spec.errors import FileError
from pinfold.trees.capture import capture
from pinfold.trees.changes import changes, changes_since_index
from pinfold.trees.index import write_index
from pinfold.trees.remove import remove_tree
from tests.sandbox.rig import refused
from tests.trees.rig import build, in_namespace, nest, picture, whiteout

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make other users' files")


def test_links_holes_and_attributes_survive_and_forgeries_do_not(tmp_path, monkeypatch):
    live = build(tmp_path / "live", {"d/f": b"data", "sparse": b"", "out": "/etc"})
    monkeypatch.chdir(live)
    os.link("d/f", "twin")
    os.chmod("twin", 0o4755)
    os.setxattr("twin", "user.note", b"1")
    os.mkfifo("fifo")
    expected = picture(live, exact=True)
    with open("sparse", "r+b") as file:
        file.seek(1 << 39)
        file.write(b"middle")
        file.truncate(1 << 40)
    whiteout("forged")
    os.setxattr("d", "user.overlay.opaque", b"y")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    layer = f"{tmp_path}/layer"
    assert capture(live, layer, overlay=False) < 1 << 20
    assert changes([layer], [live], overlay=False) == []
    with open(f"{layer}/sparse", "r+b") as file:
        assert os.pread(file.fileno(), 6, 1 << 39) == b"middle"
        os.pwrite(file.fileno(), b"in a hole", 1 << 20)
    assert changes([layer], [live], overlay=False) == [("sparse", "changed")]
    os.unlink(f"{layer}/sparse")
    del expected["sparse"]
    assert picture(layer, exact=True) == expected
    assert os.path.samefile(f"{layer}/d/f", f"{layer}/twin")


def test_a_second_capture_stores_only_what_changed(tmp_path):
    live = build(tmp_path / "live", {"d/same": b"s" * 1000, "d/edited": b"old"})
    one, two, three = ((f"{tmp_path}/layer{n}", f"{tmp_path}/index{n}") for n in range(3))
    assert capture(live, one[0], overlay=False, index_path=one[1]) == 1003
    times = os.stat(f"{live}/d/edited")
    build(tmp_path / "live", {"d/edited": b"new"})
    os.utime(f"{live}/d/edited", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert capture(live, two[0], overlay=False, previous=one, index_path=two[1]) == 3
    assert os.path.samefile(f"{one[0]}/d/same", f"{two[0]}/d/same")
    assert picture(two[0]) == picture(live) != picture(one[0])
    remove_tree(two[0])
    assert capture(live, three[0], overlay=False, previous=two) == 1003


def test_a_write_in_the_same_clock_tick_is_not_missed(tmp_path):
    # ramfs stamps files by the tick, even on kernels where other filesystems no longer do.
    script = """
import os, pathlib, subprocess, sys
from pinfold.trees.capture import capture
from pinfold.trees.changes import changes_since_index
from pinfold.trees.index import write_index
top = sys.argv[1]
subprocess.run(["mount", "-t", "ramfs", "none", top], check=True)
os.mkdir(live := top + "/live")
file, index = pathlib.Path(live, "f"), top + "/index"
for n, size in enumerate([1, 9000] * 10):
    file.write_bytes(b"a" * size)
    write_index(live, index)
    file.write_bytes(b"b" * size)
    assert changes_since_index(index, live) == [("f", "changed")]
    capture(live, f"{top}/x{n}", overlay=False, index_path=index)
    file.write_bytes(b"c" * size)
    assert capture(live, f"{top}/y{n}", overlay=False, previous=(f"{top}/x{n}", index)) == size
"""
    in_namespace(script, tmp_path)


def test_scaffolding_is_left_out_until_the_sandbox_touches_it(tmp_path):
    made = {"proc": None, "etc/hosts": b"1", "etc/hostname": b"1", "mnt/in": None, "tmp": None}
    live = build(tmp_path / "live", made)
    write_index(live, index := f"{tmp_path}/index")
    scaffold = (index, [*made, "etc", "mnt"])
    build(tmp_path / "live", {"etc/hosts": b"2"})
    os.chmod(f"{live}/tmp", 0o711)
    capture(live, f"{tmp_path}/layer", overlay=True, scaffold=scaffold)
    assert sorted(picture(tmp_path / "layer")) == ["etc", "etc/hosts", "tmp"]
    assert [path for path, _ in changes([], [live], scaffold=scaffold)] == [
        "etc",
        "etc/hosts",
        "tmp",
    ]
    os.rmdir(f"{live}/proc")
    found = changes_since_index(index, live, scaffold=scaffold)
    assert found == [("etc/hosts", "changed"), ("tmp", "changed")]


@as_root
def test_owners_are_kept_swapped_or_replaced(tmp_path):
    live = build(tmp_path / "live", {"root": b"", "user": "link", "other": None})
    os.lchown(f"{live}/user", 1000, 100)
    os.chown(f"{live}/other", 100, 1000)
    previous = None
    for options, expected in [
        ({}, [(0, 0), (1000, 100), (100, 1000)]),
        ({"swap": (1000, 100)}, [(1000, 100), (0, 0), (100, 1000)]),
        ({"owner": (5, 6)}, [(5, 6)] * 3),
    ]:
        layer = f"{tmp_path}/{''.join(options)}layer"
        capture(live, layer, overlay=True, previous=previous, index_path=layer + ".i", **options)
        previous = (layer, layer + ".i")
        infos = [os.lstat(f"{layer}/{name}") for name in ("root", "user", "other")]
        assert [(info.st_uid, info.st_gid) for info in infos] == expected


def test_depth_has_a_stated_limit_and_a_failure_leaves_no_layer(tmp_path):
    fine, deep, layer = build(tmp_path / "fine", {}), build(tmp_path / "deep", {}), f"{tmp_path}/l"
    nest(fine, 1100)
    nest(deep, 2100)
    try:
        write_index(deep, index := f"{tmp_path}/index")
        assert changes_since_index(index, deep) == []
        write_index(fine, index)
        with refused("too_deep", FileError, match="4095"):
            changes_since_index(index, deep)
        with pytest.raises(FileError, match="4095") as caught:
            capture(deep, layer, overlay=False, durable=False)
        assert (caught.value.code, os.path.exists(layer)) == ("too_deep", False)
        assert capture(fine, layer, overlay=False, durable=False) == 65536
    finally:
        for path in (fine, deep, layer):
            remove_tree(path)


def test_a_full_disk_is_named_and_leaves_nothing_half_written(tmp_path):
    live, small = build(tmp_path / "live", {"f": b"x" * 99999}), build(tmp_path / "small", {})
    script = """
import os, subprocess, sys
from pinfold.trees.apply import apply
from pinfold.trees.capture import capture
_, live, small = sys.argv
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "none", small], check=True)
for work in (
    lambda: capture(live, small + "/layer", overlay=False),
    lambda: apply([live], small, [("f", "added")]),
):
    try:
        work()
    except Exception as error:
        print(error.code, os.listdir(small))
"""
    assert in_namespace(script, live, small) == "disk_full []\n" * 2


def test_entries_that_keep_changing_type_never_lead_outside(tmp_path):
    outside = build(tmp_path / "outside", {"f": b"secret"})
    live = build(
        tmp_path / "live", {"0/f": b"ours", "1": outside, "2": f"{outside}/f", "3": b"ours"}
    )
    os.mkfifo(f"{live}/4")
    script = """
import os, random, sys
from pinfold.kernel.paths import RENAME_EXCHANGE, renameat2
fd = os.open(sys.argv[1], os.O_PATH)
print(flush=True)
while True:
    renameat2(fd, random.choice("01234"), fd, random.choice("01234"), RENAME_EXCHANGE)
"""
    with subprocess.Popen([sys.executable, "-c", script, live], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            for n in range(100):
                capture(live, layer := f"{tmp_path}/{n}", overlay=False, durable=False)
                assert b"secret" not in [content for _, content in picture(layer).values()]
                changes([layer], [live], overlay=False)
            assert writer.poll() is None
        finally:
            writer.kill()


def test_the_modules_import_nothing_heavy():
    modules = ["apply", "capture", "changes", "merge", "reclaim", "remove", "usage"]
    script = (
        f"import sys; sys.path = {sys.path!r}; import pinfold.kernel.paths, pinfold.spec.errors;"
        f"had = set(sys.modules); from pinfold.trees import {','.join(modules)};"
        "print(*set(sys.modules) - had)"
    )
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], text=True).split()
    others = {name for name in loaded if not name.startswith("pinfold.trees")}
    assert others <= {"errno", "pinfold.kernel.rewrite"}
