"""A sandbox's disk limit does not depend on its neighbours, here or under a server."""

import itertools
import os
import threading

import pytest

from pinfold import Sandbox
from pinfold.backends.local import disk
from pinfold.client.blocking import wrap_sandbox
from pinfold.concurrency.waiting import drive
from tests.rigs import hosted as server
from tests.sandbox.rig import instance
from tests.support import eventually, need


def hosted(**settings):
    return wrap_sandbox(drive(server.hosted(**settings).__aenter__()))


def fill(box):
    """The cause that ends a command which passes an 8 MiB limit, and then would wait for ever."""
    hog = "for n in 1 2 3 4 5 6; do head -c 4M /dev/zero >$n; done; sleep 600"
    return box.run(hog, timeout=30).cause


def watch_walks(box, meanwhile):
    walk = instance(box).disk._walk
    instance(box).disk._walk = lambda: (meanwhile(), walk())[1]


@pytest.mark.parametrize("start", [Sandbox, hosted])
def test_a_hog_is_ended_while_a_neighbour_is_being_measured(start):
    begun, released = threading.Event(), threading.Event()
    with start(disk="1Mi") as neighbour, start(disk="8Mi") as hog:
        # It stands for a neighbour with very many files.
        watch_walks(neighbour, lambda: (begun.set(), released.wait()))
        try:
            neighbour.start("for n in 1 2 3; do head -c 600K /dev/zero >$n; done; sleep 600")
            eventually(begun.is_set)
            assert fill(hog) == "disk_full"
        finally:
            released.set()


def test_an_idle_sandbox_is_not_walked_for_its_neighbours_writes(monkeypatch):
    monkeypatch.setattr(disk, "_LONGEST_UNMEASURED", 3600)
    with Sandbox(disk="8Mi") as idle, Sandbox(disk="8Mi") as hog:
        need(instance(idle).machine.cgroup.cpu_seconds() is not None, "there are no cgroups")
        idle.pause()
        instance(idle).disk.check(now=True)
        walks = []
        watch_walks(idle, lambda: walks.append(1))
        for _ in range(4):
            assert fill(hog) == "disk_full"
            assert hog.run("rm ./*").ok
        assert len(walks) <= 1  # For what moved while it was last seen to run.
        idle.resume()
        assert fill(idle) == "disk_full"


def test_a_neighbours_deletions_do_not_hide_a_short_commands_growth(monkeypatch):
    monkeypatch.setattr(disk, "_LONGEST_UNMEASURED", 3600)
    free = itertools.count()  # All but a byte of what it writes is freed at the same moment.
    monkeypatch.setattr(disk.DiskLimit, "_free_now", lambda self, known: next(free))
    with Sandbox(disk="1Mi") as box:
        assert box.run("head -c 600K /dev/zero | tee a b >c").cause == "disk_full"


def test_what_the_host_writes_in_an_idle_sandboxs_workspace_is_still_counted(tmp_path):
    with Sandbox(tmp_path, disk="8Mi") as box:
        with open(tmp_path / "big", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, 4 << 20)
        eventually(lambda: instance(box).disk.used >= 4 << 20)
