"""Real sandboxes on images whose layers are stubs of shared contents."""

import hashlib
import json
import random
import subprocess
import sys

from pinfold import Images, Sandbox
from pinfold.images.objects import name_of
from tests.images.rig import Made, file, folder
from tests.rigs.images import busybox_rootfs

BIG = random.Random(0).randbytes(300_000)


def load(path, name, *layers):
    return Images().load(Made(*layers, compression="").layout(path / name), name)[0].id


def test_a_higher_layers_files_deletions_and_owners_are_right_everywhere(tmp_path):
    own = {"uid": 1000, "gid": 1000}
    middle = [file(name, BIG, **own) for name in ("d/gone", "d/kept", "hid/gone")]
    top = [file("d/.wh.gone"), folder("hid"), file("hid/.wh..wh..opq"), file("hid/new", BIG, **own)]
    image = load(tmp_path, "stubbed", busybox_rootfs().read_bytes(), middle, top)
    (tmp_path / "work").mkdir()
    for how in ({}, {"workspace": tmp_path / "work", "user": "1000:1000"}):
        with Sandbox(image=image, **how) as box:
            assert box.run("cd /; ls d hid; cmp d/kept hid/new").stdout == "d:\nkept\n\nhid:\nnew\n"
            assert box.run("echo >>/hid/new").ok
            with box.fork() as copy:
                assert [copy.rootfs.read(p) for p in ("/d/kept", "/hid/new")] == [BIG, BIG + b"\n"]
    command = [sys.executable, "-m", "pinfold", "df", "--json"]
    shown = json.loads(subprocess.check_output(command))
    assert shown["total"] > shown["image_files"] > len(BIG)
    assert shown["sharing"] != "overlay" or shown["saved"] > 2 * len(BIG)


def test_a_forged_stub_leads_nowhere(tmp_path, debian):
    secret = random.Random(1).randbytes(300_000)
    load(tmp_path, "private", [file("secret", secret)])
    name = b"/" + name_of(hashlib.sha256(secret).digest())
    forge = f"""
import os
for prefix in ("user.overlay.", "user.overlay.overlay."):
    os.close(os.open(path := "/" + prefix, os.O_CREAT)); os.truncate(path, {len(secret)})
    try: os.setxattr(path, prefix + "metacopy", b""); os.setxattr(path, prefix + "redirect", {name})
    except OSError: pass
"""
    paths = ("/user.overlay.", "/user.overlay.overlay.")
    with Sandbox(image=debian) as box:
        assert box.run(["python3", "-c", forge]).ok
        snapshot = box.snapshot()
    for how in ({"snapshot": snapshot}, {"image": snapshot.to_image("forged")}):
        with Sandbox(**how) as box:
            assert {box.rootfs.read(path) for path in paths} == {bytes(len(secret))}
    snapshot.delete()
