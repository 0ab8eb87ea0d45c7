"""Faults under a server. Requests carry idempotency keys, and are sent again after the fault."""

import contextlib
import json
import os
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx2

import pinfold
from pinfold.backends.local.origin import image_store
from tests.faults import fuse
from tests.faults.census import PATIENCE, descendants, until
from tests.faults.ground import FILES, IMAGE, Span, content, diff, lines
from tests.rigs.images import busybox_rootfs
from tests.rigs.server import IDLE, KEY_HEADER, serving

_CUSTOMIZE = "import runpy; runpy.run_path({!r})['install']({!r})\n"


class RefusedError(Exception):
    pass


def sent(answer):
    if not answer.is_success:
        raise RefusedError(f"{answer.json()['code']}: {answer.json()['message']}")
    return answer.json() if answer.content else None


class Line:
    """A relay on loopback between client and server, which is cut after so many bytes."""

    def __init__(self, port, limit):
        self._port, self._limit, self._ends = port, limit, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried, self.was_cut = 0, False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._ends.append(near := self._listener.accept()[0])
                self._ends.append(far := socket.create_connection(("127.0.0.1", self._port)))
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()
        self.cut()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                room, self.carried = self._limit - self.carried, self.carried + len(data)
                sink.sendall(data[: max(room, 0)])
                if len(data) > room:
                    self.was_cut = True
                    return self.cut()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        return None

    def cut(self):
        for end in (self._listener, *self._ends):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        return True


class Scene:
    """`act` yields what was acknowledged. It is run again whole, with the same keys."""

    def __init__(self, ground, server):
        self.ground, self.server, self.key = ground, server, os.urandom(8).hex()
        self.id = None

    def prepare(self):
        self.id = self.server.create(image=IMAGE, entrypoint=IDLE)
        self.at = f"/v1/sandboxes/{self.id}"
        for name in FILES:
            self.upload(self.server.http, name, content(name, 0))
            self.upload(self.server.http, f"{name}.txt", lines(0))

    def upload(self, http, name, data):
        parts = [("metadata", ("m", json.dumps({"path": name}))), ("file", ("f", data))]
        sent(http.post(f"{self.at}/proxy/44772/files/upload", files=parts))

    def read(self, path, id=None):
        route = f"/v1/sandboxes/{id or self.id}/proxy/44772/files/download"
        return self.server.http.get(route, params={"path": path}).raise_for_status().content

    def once(self, name=""):
        return {"Idempotency-Key": f"{self.key}{name}"}

    def verify(self, acknowledged, alive):
        """`alive` says that the fault was not one that ends sandboxes."""


class Create(Scene):
    image = IMAGE

    def prepare(self):
        pass

    def act(self, http):
        body = {"image": {"uri": self.image}, "resourceLimits": {}, "metadata": {"key": self.key}}
        body["entrypoint"] = ["sh", "-c", "echo ran >> /dev/shm/count; sleep 1000"]
        yield sent(http.post("/v1/sandboxes", json=body, headers=self.once()))["id"]

    def verify(self, acknowledged, alive):
        def running():
            query = {"metadata": f"key={self.key}", "state": "Running"}
            page = sent(self.server.http.get("/v1/sandboxes", params=query))
            return [sandbox["id"] for sandbox in page["items"]]

        assert len(running()) <= 1, running()
        if alive and acknowledged:
            # Listings come from the records, which catch up once a full disk has room.
            assert until(running, lambda: self.server.status(acknowledged[0])) == acknowledged
            count = "until [ -s /dev/shm/count ]; do :; done; cat /dev/shm/count"
            assert self.server.run(acknowledged[0], count) == "ran"


class Pull(Create):
    def prepare(self):
        self.image = self.ground.remote_image

    def verify(self, acknowledged, alive):
        super().verify(acknowledged, alive)
        for id in acknowledged if alive else ():
            assert [self.read(f"/{n}", id) for n in FILES] == [content(n, "pulled") for n in FILES]


class Run(Scene):
    def act(self, http):
        body = {"command": "echo ran >> count; seq 3000; sleep 0.02; echo ended >> count"}
        route = f"{self.at}/proxy/44772/command"
        answer = http.post(route, json=body, headers=self.once())
        if not answer.is_success:
            sent(answer)
        last = json.loads(answer.text.strip().splitlines()[-1])
        if last["type"] != "execution_complete":
            raise RefusedError(last)
        yield "ran"

    def verify(self, acknowledged, alive):
        assert not (alive and acknowledged) or self.read("count") == b"ran\nended\n"


class Write(Scene):
    """The three ways in which bytes stream: an upload, the library's WebSocket, and a download."""

    def act(self, http):
        self.upload(http, "a", content("a", 1))
        yield "a"
        with pinfold.connect(str(http.base_url), self.server.key) as client:
            box = client.get(self.id)
            try:
                box.files.write("b", content("b", 1))
            finally:
                box.detach()
        yield "b"
        answer = http.get(f"{self.at}/proxy/44772/files/download", params={"path": "c"})
        assert answer.content == content("c", 0) if answer.is_success else sent(answer)

    def verify(self, acknowledged, alive):
        for name in FILES if alive else ():
            whole = [content(name, 1)] + [content(name, 0)] * (name not in acknowledged)
            assert self.read(name) in whole, f"{name} is torn or lost"


class Patch(Scene):
    def act(self, http):
        for count in (1, 2, 3):
            route = f"{self.at}/pinfold/patch"
            sent(http.post(route, content=diff(count), headers=self.once(count)))
            yield count

    def verify(self, acknowledged, alive):
        if alive:
            found, done = {self.read(f"{name}.txt") for name in FILES}, len(acknowledged)
            assert found in ({lines(done)}, {lines(min(done + 1, 3))}), found


class Capture(Scene):
    def act(self, http):
        taken = sent(http.post(f"{self.at}/snapshots"))
        if taken["status"]["state"] != "Ready":
            raise RefusedError(taken["status"])
        yield taken["id"]

    def verify(self, acknowledged, alive):
        ready = [s["id"] for s in snapshots(self.server) if s["status"]["state"] == "Ready"]
        assert set(acknowledged) <= set(ready), "a snapshot is lost"
        for snapshot in ready:
            id = self.server.create(snapshotId=snapshot)
            assert [self.read(n, id) for n in FILES] == [content(n, 0) for n in FILES]
        if alive and self.id:
            assert self.server.run(self.id, "echo thawed") == "thawed"


class Delete(Capture):
    def prepare(self):
        super().prepare()
        self.doomed = [f"/v1/snapshots/{next(super().act(self.server.http))}", self.at]

    def act(self, http):
        for route in self.doomed:
            if (answer := http.delete(route)).status_code != 404:
                sent(answer)
            yield route

    def verify(self, acknowledged, alive):
        assert all(self.server.http.get(route).status_code == 404 for route in acknowledged)
        super().verify([], False)


def snapshots(server):
    """Once none is half made: a client that left did not call its request off."""

    def settled():
        found = sent(server.http.get("/v1/snapshots"))
        return all(s["status"]["state"] in ("Ready", "Failed") for s in found["items"]) and found

    return until(settled, "a snapshot stays unfinished")["items"]


class Served:
    scenes = {  # noqa: RUF012
        "create": Create,
        "run": Run,
        "write": Write,
        "patch": Patch,
        "snapshot": Capture,
        "pull": Pull,
        "delete": Delete,
    }
    faults = ("client", "gc", "execd", "template", "keeper", "server", "everything")
    impossible = ()

    def __init__(self, ground):
        self.ground, self._stack, self._bytes = ground, contextlib.ExitStack(), {}
        customize = _CUSTOMIZE.format(fuse.__file__, ground.fuse_path)
        (ground.folder / "sitecustomize.py").write_text(customize)
        path = ":".join(filter(None, [str(ground.folder), os.environ.get("PYTHONPATH")]))
        ground.home.mkdir(0o700)
        (ground.folder / "home").symlink_to(ground.home)
        options = {"images": {IMAGE: busybox_rootfs()}, "env": {"PYTHONPATH": path}}
        options["config"] = "min_free_disk = 0"
        self.server = self._stack.enter_context(serving(ground.folder, **options))
        self.store = image_store(str(ground.home))
        self.image = self.store.get(IMAGE).id
        self.empty = ground.census.take()
        self._new_bystander()

    def close(self):
        self._stack.close()

    def _new_bystander(self):
        self.bystander = self.server.create(image=IMAGE, entrypoint=IDLE)
        self.server.run(self.bystander, "echo kept > kept")
        self._apart = {p.pid for p in descendants() if p.name in ("bwrap", "pinfold-execd")}
        self.before = self.ground.census.take()

    def _act(self, scene, url, acknowledged):
        """Gives the error, which must be one that a client is meant to get."""
        headers = {KEY_HEADER: self.server.key}
        with httpx2.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
            try:
                for each in scene.act(http):
                    acknowledged.append(each)
            except (RefusedError, httpx2.TransportError, pinfold.PinfoldError) as error:
                assert "its log has the cause" not in str(error), self.server.log()[-3000:]
                return error
        return None

    def _descriptors(self):
        folder = f"/proc/{self.server.pid}/fd"
        kinds = []
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                kinds.append(os.readlink(f"{folder}/{name}").partition(":")[0])
        return kinds.count("socket") + kinds.count("pipe")

    def trial(self, name, fault, span):
        ground, server = self.ground, self.server
        scene, acknowledged = self.scenes[name](ground, server), []
        descriptors, logged = self._descriptors(), len(server.log())
        scene.prepare()
        step, seconds = ground.choose(span)
        by_bytes = fault == "client" and ground.rng.random() < 0.7
        line = Line(server.port, ground.rng.randrange(self._bytes[name]) if by_bytes else 2**62)
        ground.arm(0 if by_bytes else step)
        started, pool = time.monotonic(), ThreadPoolExecutor(1)
        acting = pool.submit(self._act, scene, line.url, acknowledged)
        pool.shutdown(wait=False)
        landed = ground.reach(None if by_bytes else seconds, acting.done) and (
            line.cut() if fault == "client" else self._strike(fault)
        )
        took = Span(ground.fuse[fuse.COUNT], time.monotonic() - started)
        ground.disarm()
        assert wait([acting], PATIENCE).done, "the client hung"
        fault = (landed or line.was_cut) and fault
        assert not acting.result() or fault not in (False, "gc"), acting.result()
        self._bytes.setdefault(name, line.carried)
        line.cut()
        self._recover(scene, fault, acknowledged)
        self._reset(fault)
        if fault == "client":
            until(lambda: self._descriptors() <= descriptors, "the server has kept descriptors")
        said = server.log()[logged:]
        assert "Traceback" not in said or fault == "disk", said[-3000:]
        return bool(fault), took

    def _strike(self, fault):
        spared = self._apart if fault == "execd" else ()
        return self.ground.strike(fault, spared, self.server.pid)

    def _recover(self, scene, fault, acknowledged):
        if fault == "disk":
            self.ground.gc()
            self.ground.make_room()
        if fault in ("server", "everything"):
            self.server.kill()
            self.server.start()
        alive = fault not in ("execd", "template", "keeper", "everything")
        scene.verify(acknowledged, alive)
        if fault in ("client", "server"):
            failure = self._act(scene, self.server.url, again := [])
            assert not failure, f"the retry failed: {failure}"
            scene.verify(again, alive)

    def _reset(self, fault):
        server, shared = self.server, fault in ("template", "keeper", "everything")
        if fault in ("keeper", "everything"):
            until(lambda: server.status(self.bystander)["state"] == "Failed", "its loss is untold")
        if shared:
            self.bystander, self.before = None, self.empty
            assert server.run(server.create(entrypoint=IDLE), "echo fine") == "fine"
        for snapshot in snapshots(server):
            sent(server.http.delete(f"/v1/snapshots/{snapshot['id']}"))
        for sandbox in sent(server.http.get("/v1/sandboxes"))["items"]:
            if sandbox["id"] != self.bystander:
                sent(server.http.delete(f"/v1/sandboxes/{sandbox['id']}"))
        self.ground.gc()
        self._remove_images()
        self.ground.census.returns_to(self.before, self._remove_images)
        until(lambda: self._listed() == [self.bystander] * (not shared), self._listed)
        if shared:
            self._new_bystander()
        assert server.run(self.bystander, "cat kept") == "kept"

    def _listed(self):
        return [each["id"] for each in sent(self.server.http.get("/v1/sandboxes"))["items"]]

    def _remove_images(self):
        """A pull runs on when its client has left."""
        for image in self.store.list():
            if image.id != self.image and not image.in_use:
                done = self.server.command("image", "rm", image.id)
                assert done.returncode == 0, done.stderr
