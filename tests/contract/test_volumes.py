"""The server is on this machine, and allows the tests' directories."""

import os

import pytest

from pinfold import FileError, InvalidError
from tests.contract.rig import refused
from tests.sandbox.rig import output


@pytest.fixture
def name():
    return f"v-{os.urandom(4).hex()}"


@pytest.mark.parametrize("image", [None, "test-busybox"])
def test_a_path_is_mounted_at_its_target(target, busybox, tmp_path, image):
    (tmp_path / "a:b").mkdir()
    (tmp_path / "a:b/f").write_text("given")
    (tmp_path / "one").write_text("file")
    volumes = [
        (tmp_path / "a:b", "/in", "ro"),
        f"{tmp_path}/new/out:/deep/out",
        f"{tmp_path}/one:/1",
    ]
    with target.sandbox(image=image, volumes=volumes) as box:
        output(box, "cat /in/f /1 >/deep/out/f")
        with refused("read_only", FileError):
            box.rootfs.write("/in/f", "")
    assert (tmp_path / "new/out/f").read_text() == "givenfile"
    assert (tmp_path / "new/out/f").stat().st_uid == os.geteuid()


def test_a_named_volume_is_made_on_first_use_and_outlives_its_sandbox(target, busybox, name):
    with target.sandbox(volumes=[f"{name}:/data"]) as box:
        assert box.rootfs.list("/data") == []
        box.rootfs.write("/data/f", "kept")
    with target.sandbox(image=busybox, volumes=[f"{name}:/a:ro", f"{name}:/b:rw"]) as box:
        assert output(box, "echo -n + >>/b/f; cat /a/f") == "kept+"
        assert not box.run("touch /a/g").ok


def test_a_volume_is_shared_with_forks_and_is_in_no_snapshot(target, name):
    with target.sandbox(volumes=[f"{name}:/data"]) as box:
        box.rootfs.write("/data/f", "before")
        taken = box.snapshot()
        with box.fork() as fork:
            fork.rootfs.write("/data/f", "after")
        assert box.changes() == []
        box.rollback(taken)
        assert box.rootfs.read("/data/f") == b"after"
    with target.sandbox(snapshot=taken) as restored:
        assert not restored.rootfs.exists("/data/f")
    taken.delete()


def test_a_volume_can_be_the_workspace_or_lie_in_it(target, busybox, name):
    for place, path in (("/workspace", "f"), ("/workspace/sub", "sub/f")):
        for image in (None, busybox):
            with target.sandbox(image=image, volumes=[f"{name}:{place}"]) as box:
                output(box, f"echo -n + >>{path}")
                seen = box.files.read(path)
    assert seen == b"++++"


@pytest.mark.parametrize(
    "volumes",
    [
        "a:/a",
        {"a": "/a"},
        *([entry] for entry in (5, "/a", "a:", ":/a", "a:/a:ro:z", "a:/a:z", "a/b:/a", "-a:/a")),
        *([f"a:{place}"] for place in ("a", "/", "/dev/a", "/run/pinfold", "/a/../b")),
        ["a:/a", "b:/a/"],
    ],
    ids=str,
)
def test_a_wrong_volume_is_refused(target, volumes):
    with refused("volume_invalid", InvalidError):
        target.sandbox(volumes=volumes)


def test_a_read_only_path_must_exist(target, tmp_path):
    with refused("volume_invalid", InvalidError):
        target.sandbox(volumes=[f"{tmp_path}/absent:/in:ro"])
    assert os.listdir(tmp_path) == []
