"""Later forks of a large tree get only what has changed, and many forks share one capture."""

import os

import pytest

from pinfold import HostError, Sandbox
from pinfold.backends.local.handle import LocalHandle
from pinfold.host.keeper_client import keeper
from tests.sandbox.rig import instance, output, refused

FILL = "mkdir many; cd many; seq 1500 | xargs touch"
LISTING = "ls -R . /tmp /etc | md5sum; cat note"


def layers_of(box):
    return instance(box).rootfs.base.layers


@pytest.mark.parametrize("root", ["image", "host", "workspace"])
def test_each_fork_has_its_parents_files_of_that_moment(root, busybox, tmp_path):
    settings = {"image": {"image": busybox}, "host": {}, "workspace": {"workspace": tmp_path}}
    tree, depths = "workspace" if root == "workspace" else "root", []
    with Sandbox(**settings[root]) as box:
        output(box, FILL)
        for n in range(1, 11):
            output(box, f"rm many/{n}; mkdir -p new/{n}; echo {n} >note")
            with box.fork() as fork:
                assert output(fork, LISTING) == output(box, LISTING)
                depths.append(len(layers_of(fork)[tree]))
        assert depths == [1, 2, 3, 4, 5, 6, 7, 8, 1, 2]
        with box.fork() as one, box.fork() as other:
            assert layers_of(one)[tree] == layers_of(other)[tree]
        stored = box.snapshot()
        with Sandbox(snapshot=stored) as restored:
            assert len(layers_of(restored)[tree]) == 1
            assert output(restored, LISTING) == output(box, LISTING)
        stored.delete()


def test_a_directory_that_is_as_pinfold_made_it_again_still_has_the_images_files(busybox):
    with Sandbox(image=busybox) as box:
        output(box, f"{FILL}; touch /etc/passing")
        box.fork().close()
        output(box, "rm /etc/passing")
        with box.fork() as fork:
            assert output(fork, "ls /etc") == output(box, "ls /etc")


def test_if_one_of_many_forks_cannot_start_none_is_left(monkeypatch):
    started, start = [], LocalHandle.start

    def fail_third(handle):
        started.append(handle)
        if started.index(handle) == 2:
            raise HostError("no room", "launch_failed")
        start(handle)

    with Sandbox() as box:
        before = os.listdir(keeper().folder)
        monkeypatch.setattr(LocalHandle, "start", fail_third)
        with refused("launch_failed", HostError, "no room"):
            box.fork_many(20)
        assert 3 <= len(started) < 20
        assert not any(handle.alive for handle in started)
        assert {*os.listdir(keeper().folder)} <= {*before}
