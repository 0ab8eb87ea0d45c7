"""Faults under the library. Each trial has a caller of its own, beside a bystander that stays.

A scene's `prepare` and `act` run in the caller. `act` yields each thing that was acknowledged, and
`verify` is given those once the fault has passed.
"""

import contextlib
import os
import time
import warnings
from itertools import product

from pinfold import PinfoldError, PinfoldWarning, Sandbox, Snapshot
from pinfold.backends.local.origin import image_store
from pinfold.backends.named.backend import NamedBackend
from pinfold.execd.root import is_staged
from pinfold.host.keeper_client import keeper, owner
from pinfold.trees.remove import remove_tree
from tests.faults import fuse
from tests.faults.census import any_on_host, descendants, until
from tests.faults.ground import FILES, IMAGE, Child, Span, content, diff, lines
from tests.live.rig import add, counting
from tests.rigs.images import busybox_rootfs
from tests.rigs.named import remove_all
from tests.rigs.runsc import newer_runsc


class Scene:
    def __init__(self, ground):
        self.ground, self.work = ground, ground.disk / "work"
        self.store = image_store(str(ground.home))
        self.settings = {"image": ground.rng.choice([IMAGE, None]), "tools": False}
        self.work.mkdir()
        for name in FILES:
            (self.work / name).write_bytes(content(name, 0))
            (self.work / f"{name}.txt").write_bytes(lines(0))
        self.box = None

    def prepare(self):
        self.box = Sandbox(self.work, **self.settings)

    def wind_down(self, acknowledged):
        """End what is meant to outlast the caller."""

    def verify(self, acknowledged):
        pass


class Create(Scene):
    def prepare(self):
        pass

    def act(self):
        super().prepare()
        if self.box.run("echo ran >> count").ok:
            yield "ran"

    def verify(self, acknowledged):
        ran = (self.work / "count").read_text().split() if (self.work / "count").exists() else []
        assert ran in (acknowledged, ["ran"]), ran


class Write(Scene):
    def act(self):
        for name in FILES:
            self.box.files.write(name, content(name, 1))
            yield name

    def verify(self, acknowledged):
        for name in FILES:
            whole = [content(name, 1)] + [content(name, 0)] * (name not in acknowledged)
            assert (self.work / name).read_bytes() in whole, f"{name} is torn or lost"


class Patch(Scene):
    def act(self):
        for count in (1, 2, 3):
            self.box.patch(diff(count))
            yield count

    def verify(self, acknowledged):
        found = [(self.work / f"{name}.txt").read_bytes() for name in FILES]
        done = len(acknowledged)
        assert set(found) <= {lines(done), lines(done + 1)}, found
        if self.fault in ("disk", "gc"):  # execd lived, so it was all or nothing.
            assert len(set(found)) == 1 and not any(map(is_staged, os.listdir(self.work)))


class Capture(Scene):
    def prepare(self):
        super().prepare()
        self.box.rootfs.write("/tmp/root", content("root", 0))

    def act(self):
        yield (taken := self.box.snapshot()).id
        self.box.fork().close()
        Sandbox(snapshot=taken, tools=False).close()

    def verify(self, acknowledged):
        stored = [each for each in Snapshot.all() if each.name != "bystander"]
        assert set(acknowledged) <= {each.id for each in stored}, "a snapshot is lost"
        for snapshot in stored:  # One that was never acknowledged may be there, but only whole.
            assert not snapshot.image or f"snapshot:{snapshot.id}" in self.store.holds()
            with Sandbox(snapshot=snapshot, tools=False) as box:
                assert box.rootfs.read("/tmp/root") == content("root", 0)
                assert [box.files.read(n) for n in FILES] == [content(n, 0) for n in FILES]


class Pull(Scene):
    def prepare(self):
        pass

    def act(self):
        self.box = Sandbox(image=self.ground.remote_image)
        yield "pulled"

    def verify(self, acknowledged):
        named = any(self.ground.remote_image in image.names for image in self.store.list())
        assert named or not acknowledged, "the image is lost"
        if named or self.ground.rng.random() < 0.3:  # A second pull would hide what gc missed.
            with Sandbox(image=self.ground.remote_image) as box:
                found = [box.rootfs.read(f"/{name}") for name in FILES]
                assert found == [content(name, "pulled") for name in FILES]


class Delete(Capture):
    def prepare(self):
        super().prepare()
        self.doomed = self.box.snapshot("doomed")
        self.doomed.to_image("doomed")

    def act(self):
        self.store.remove("doomed")
        yield "image"
        self.doomed.delete()
        yield "snapshot"
        self.box.close()

    def verify(self, acknowledged):
        super().verify([])
        assert "snapshot" not in acknowledged or len(Snapshot.all()) == 1
        assert "image" not in acknowledged or len(self.store.list()) == 1


class Named(Scene):
    """A stored sandbox is started, written, snapshotted, stopped, and started again."""

    def prepare(self):
        with Sandbox(name="dev", **self.settings) as box:
            for name in FILES:
                box.files.write(name, content(name, 0))

    def act(self):
        for name in FILES[:2]:
            with Sandbox.open("dev") as box:
                box.files.write(name, content(name, 1))
                yield name
                box.snapshot()

    def verify(self, acknowledged):
        with Sandbox.open("dev") as box:
            for name in FILES:
                whole = [content(name, 1)] + [content(name, 0)] * (name not in acknowledged)
                assert box.files.read(name) in whole, f"{name} is torn or lost"
        remove_all()
        self.ground.gc()


class Live(Capture):
    """Memory is saved in a snapshot and for a fork, and resumed from both."""

    def prepare(self):
        self.settings |= {"runtime": "gvisor"}
        super().prepare()
        counting(self.box, 10)

    def act(self):
        yield (taken := self.box.snapshot(live=True)).id
        self.box.fork(live=True).close()
        self.box.rollback(taken)

    def verify(self, acknowledged):
        stored = [each for each in Snapshot.all() if each.name != "bystander"]
        assert set(acknowledged) <= {each.id for each in stored}, "a snapshot is lost"
        for snapshot in stored:
            with Sandbox(snapshot=snapshot, tools=False, runtime="gvisor") as box:
                assert add(box, 1) == 11 and box.rootfs.read("/tmp/root") == content("root", 0)


class Hibernate(Named):
    """It goes on from where it was saved, or has lost only its processes, as any that ran would."""

    def prepare(self):
        box = Sandbox(name="dev", runtime="gvisor", **self.settings)
        box.files.write("kept", content("kept", 0))
        counting(box, 10).detach()

    def act(self):
        Sandbox.open("dev").stop(keep_memory=True)
        yield "hibernated"
        yield "waking"
        with Sandbox.open("dev") as box:
            yield "woken"
            box.files.write("after", "")

    def wind_down(self, acknowledged):
        if self.fault in ("disk", "caller") and not acknowledged:  # It runs on, or was saved.
            with Sandbox.open("dev") as box:
                assert add(box, 0) == 10, "the processes are lost"
                box.stop(keep_memory=True)

    def verify(self, acknowledged):
        saved = NamedBackend().open("dev").info().is_hibernated
        assert saved or acknowledged != ["hibernated"], "the memory is lost"
        with Sandbox.open("dev") as box:
            assert box.files.read("kept") == content("kept", 0)
            if saved:
                assert add(box, 1) == 11 and not box.run("test -e after").ok
        remove_all()
        self.ground.gc()


class Library:
    scenes = {  # noqa: RUF012
        "create": Create,
        "write": Write,
        "patch": Patch,
        "snapshot": Capture,
        "pull": Pull,
        "delete": Delete,
        "live": Live,
        "named": Named,
        "hibernate": Hibernate,
    }
    faults = ("caller", "keeper", "daemon", "job", "template", "execd", "everything", "gc")
    impossible = (
        *product(["job"], ["write", "patch"]),
        *product(["daemon"], [*scenes][:-2]),
        *product(["template", "execd"], ["live", "hibernate"]),  # Neither is the host's process.
    )

    def __init__(self, ground):
        warnings.simplefilter("ignore", PinfoldWarning)
        os.environ["PINFOLD_RUNSC"] = newer_runsc()
        self.ground = ground
        self.store = image_store(str(ground.home))
        self.image = self.store.import_image(str(busybox_rootfs()), IMAGE).id
        with Sandbox(image=IMAGE) as first:
            first.files.write("kept", content("kept", 0))
            first.snapshot("bystander")
            self.bystander = first.fork()  # Nothing but this sandbox pins its layer.
        self.before = ground.census.take()

    def _spared(self):
        """This process's own keeper, with all that it has started."""
        return {keeper().pid, *(each.pid for each in descendants(keeper().pid))}

    def close(self):
        self.bystander.close()
        owner(remove_tree, str(self.ground.home))

    def _call(self, scene, step, pipe):
        fuse.install(self.ground.fuse_path)
        for _ in range(2 * scene.warm):
            Sandbox(image=IMAGE).close()
        scene.prepare()
        self.ground.arm(step)
        pipe.send(("ready", None))
        acknowledged = self.ground.folder / "acknowledged"
        try:
            with open(acknowledged, "a", buffering=1) as file:
                for each in scene.act():
                    file.write(f"{each}\n")
            pipe.send(("done", None))
        except PinfoldError as error:
            pipe.send(("failed", f"{error.code}: {error}"))
        pipe.recv()
        if scene.box:
            scene.box.close()
        with Sandbox(tools=False) as box:  # Whatever befell it, the caller can go on.
            assert box.run("echo fine").stdout == "fine\n"
        pipe.send(("closed", None))

    def trial(self, name, fault, span):
        """Gives whether the fault landed, and how long the work was."""
        ground, scene = self.ground, self.scenes[name](self.ground)
        (record := ground.folder / "acknowledged").write_text("")
        (step, seconds), spared = ground.choose(span), self._spared()
        # A keeper's first sandbox also starts the zygote.
        scene.warm = name not in ("named", "hibernate") and (
            fault == "template" or ground.rng.random() < 0.5
        )
        caller = Child(lambda pipe: self._call(scene, step, pipe))
        caller.hear()
        started = time.monotonic()
        landed = ground.reach(seconds, caller.pipe.poll) and ground.strike(
            fault, spared, caller.pid
        )
        took = Span(ground.fuse[fuse.COUNT], time.monotonic() - started)
        ground.disarm()
        scene.fault = fault = landed and fault
        if fault not in ("caller", "everything"):
            self._see_out(caller, fault)
        caller.end()
        scene.wind_down(acknowledged := record.read_text().split())
        self._clear_up(fault, spared)
        scene.verify(acknowledged)
        self._reset(scene)
        return landed, took

    def _see_out(self, caller, fault):
        outcome, why = caller.hear()
        assert outcome == "done" or fault not in (False, "gc"), why
        assert not (why or "").startswith("internal"), why
        if fault == "disk":
            self.ground.gc()
            self.ground.make_room()
        caller.pipe.send("close")
        caller.hear()

    def _clear_up(self, fault, spared):
        def remaining():
            return [p for p in self.ground.census.processes() if p.pid not in spared]

        until(lambda: not any_on_host(remaining()), remaining)
        if fault in (
            False,
            "caller",
            "template",
            "execd",
        ):  # The keeper has seen to these by itself.
            now = self.ground.census.take()
            assert not remaining() and now["run/*"] == 1, (remaining(), now)
            assert now["cgroups"] == self.before["cgroups"], now
        self.ground.gc()

    def _reset(self, scene):
        for snapshot in Snapshot.all():
            if snapshot.name != "bystander":
                snapshot.delete()
        for image in self.store.list():
            if image.id != self.image:
                self.store.remove(image.id)
        with contextlib.suppress(FileNotFoundError):
            remove_tree(str(scene.work))
        self.ground.census.returns_to(self.before)
        assert self.bystander.files.read("kept") == content("kept", 0)
