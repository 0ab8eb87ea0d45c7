"""Descriptors run out at every step of every call of the library."""

import asyncio
import contextlib
import errno
import gc
import itertools
import os
import resource
import subprocess
import sys
from pathlib import Path

import pinfold
from pinfold import HostError, Sandbox, Snapshot, StateError
from tests.faults.census import descendants, until
from tests.faults.steps import FILES, Calls, _at_each_system_call, _content

LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)


class MoreCalls(Calls):
    NAMES = (*Calls.NAMES, "usage", "publish", "gateway", "limited", "pool", "find", "export")
    NAMES += ("asyncio",)

    def rollback(self):
        """One that has begun cannot be undone."""
        self.box.run("for d in dir*; do echo later >$d/file; echo new >$d/new; done")
        yield lambda: self.box.rollback(self.taken)
        try:
            self.box.rollback(self.taken)
        except StateError as error:  # Its files were restored, and it could not start again.
            assert error.code == "sandbox_closed" and _content(self.work) == FILES
            self.box = Sandbox(self.work, **self.settings)
        assert _content(self.work) == FILES

    def usage(self):
        yield self.box.usage

    def publish(self):
        with Sandbox(**self.settings) as box:
            yield lambda: box.publish(9, 0)

    def gateway(self):
        yield lambda: Sandbox(allow=["a.test"], **self.settings).close()

    def limited(self):
        yield lambda: Sandbox(disk="1Gi", **self.settings).close()

    def pool(self):
        yield lambda: pinfold.Pool(1, snapshot=self.taken).close()

    def find(self):
        found = []
        yield lambda: found.append(Snapshot(self.taken.id) in Snapshot.all())
        assert found != [False], "a snapshot was left out of the list"

    def export(self):
        with open(os.devnull, "wb") as target:
            yield lambda: self.taken.export(target)
            self.taken.export(target)
        assert not [*Path(os.environ["PINFOLD_HOME"]).glob("images/names/*snapshot-export*")]

    def asyncio(self):
        async def tour():
            async with pinfold.AsyncSandbox(**self.settings) as box:
                await box.usage()
                await box.changes()

        with contextlib.closing(asyncio.new_event_loop()) as loop:
            yield lambda: loop.run_until_complete(tour())


@contextlib.contextmanager
def _hoarding():
    """Gives a list of descriptors that are held, and a function that takes all that are left."""
    taken = [os.open("/", os.O_PATH)]
    top = max(map(int, os.listdir("/proc/self/fd")))

    def take_all():
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(taken[0]))

    resource.setrlimit(resource.RLIMIT_NOFILE, (top + 64, LIMITS[1]))
    try:
        yield taken, take_all
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, LIMITS)
        while taken:
            os.close(taken.pop())


@contextlib.contextmanager
def with_spare(count):
    """Only so many descriptors can be opened."""
    with _hoarding() as (taken, take_all):
        take_all()
        for _ in range(count):
            os.close(taken.pop())
        yield


@contextlib.contextmanager
def none_from_step(step):
    """As when another thread takes them all at that step, and whatever is closed later."""
    steps = itertools.count()
    with _hoarding() as (_, take), _at_each_system_call(lambda: next(steps) >= step and take()):
        yield


def holdings():
    home = Path(os.environ["PINFOLD_HOME"])
    gc.collect()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "processes": len([each for each in descendants() if each.name != "template"]),
        **{name: len(list(home.glob(name))) for name in ("run/*/*", "snapshots/*")},
    }


def runs_out(calls, name, shortage):
    def inject(call):
        with shortage:
            return bool(refusal(call))

    return calls.around(name, inject)


def sweep(calls, name, shortage, amounts):
    """Until the call first succeeds. Gives how many times it failed, and so left nothing."""
    for failures, amount in enumerate(amounts):
        before = holdings()
        if not runs_out(calls, name, shortage(amount)):
            return failures

        def grown(before=before):
            return {k: (before[k], v) for k, v in holdings().items() if v > before[k]}

        until(lambda: not grown(), lambda amount=amount: f"{name} at {amount} left {grown()}")
    raise AssertionError(f"{name} never succeeded")


def sweep_all(work, names=MoreCalls.NAMES, stride=1):
    """Gives how many calls failed."""
    layers = Path(os.environ["PINFOLD_HOME"], "layers")
    calls, failures = MoreCalls(work), 0
    for name in names:
        for _ in range(2):  # What the first calls set up stays, such as a zygote.
            calls.around(name, lambda call: call())
        failures += sweep(calls, name, with_spare, range(64))
        failures += sweep(calls, name, none_from_step, range(0, 10_000, stride))
    calls.end()
    # Until now, the sandbox has kept its last capture, even one for a call that failed.
    until(lambda: not list(layers.glob("*")), "layers are left")
    assert failures, "no call ran out"
    return failures


class Exhausted:
    """The lane's part."""

    def __init__(self, ground, quick):
        self._work, self._stride = ground.disk / "work", 13 if quick else 1

    def run(self, only, landed):
        if names := [name for name in MoreCalls.NAMES if only in f"descriptors/{name}"]:
            landed["descriptors"] += sweep_all(self._work, names, self._stride)


def refusal(call):
    """The error, if the call fails. That must be with the code and the remedy."""
    try:
        call()
    except HostError as error:
        assert error.code == "out_of_descriptors" and "ulimit -n" in str(error), error
        return error
    return None


def first_sandbox():
    """Nothing is loaded yet, and there is no keeper."""
    for spare in itertools.count():
        with with_spare(spare):
            if not refusal(lambda: Sandbox(allow=["a.test"]).close()):
                break
    assert spare > 3


def to_the_limit():
    """Under a hard limit, which the keeper has too."""
    boxes = []
    while not refusal(lambda: boxes.append(Sandbox(tools=False))):
        pass
    assert len(boxes) > 3 and all(box.run("true").ok for box in boxes)
    while boxes:
        boxes.pop().close()
    until(lambda: not holdings()["run/*/*"], holdings)
    Sandbox(tools=False).close()


def none_is_swallowed():
    """One open fails, as when a descriptor is back a moment later. Each place has a turn."""
    subprocess.run(["sh", "-ec", "git init -q work; git init -q work/inner"], check=True)
    Sandbox("work").close()
    tried, failed = set(), []

    def hook(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int):
            frame = sys._getframe(1)
            place = frame.f_code.co_filename, frame.f_lineno
            if "/pinfold/rootfs/" in place[0] and not failed and place not in tried:
                tried.add(place)
                failed.append(place)
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    sys.addaudithook(hook)
    while refusal(lambda: Sandbox("work").close()):
        failed.clear()
    assert not failed, f"the sandbox started without what {failed} reads"
    assert len(tried) > 5
