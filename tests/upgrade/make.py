"""Make the upgrade fixtures with today's code: `.venv/bin/python -m tests.upgrade.make KIND N`.

`state 2`, as root, writes state-2.tar.gz and state-2.json. `evals 2` fills evals-2/, which starts
as a copy of the last one's config, questions and agent. `running 2`, as root, writes running-2/.
`records 2` writes records-2.sql, for a migration that changes nothing else in the directory.
`named 2`, as root, writes named-2.tar.gz and named-2.json, with a named sandbox and a kept review.
Do that when test_versions.py says so. A fixture that was released is never made again.
"""

import io
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from pinfold import Sandbox
from pinfold.host import wire
from pinfold.host.keeper_client import ids
from pinfold.host.lasting import every
from tests.cli.rig import User
from tests.docker.rig import in_sandbox, on_host, tar_of
from tests.rigs.images import busybox_rootfs
from tests.rigs.named import end_daemons
from tests.rigs.registry import PASSWORD, USER, real_registry
from tests.rigs.server import Server, serving
from tests.support import eventually
from tests.upgrade.archive import pack

HERE = Path(__file__).parent
PROJECT = {
    "pinfold.toml": 'env = ["PASSED_ON"]\n',
    "Dockerfile": "FROM tiny:1\nCOPY notes.txt /srv/\nENV BUILT=yes\n",
    "notes.txt": "from the project\n",
}
IMAGE = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh\n",
    "etc/group": "root:x:0:\napp:x:1000:\n",
    "srv/kept": "from the image\n",
    "srv/deleted": "from the image\n",
    "srv/emptied/old": "from the image\n",
}


def write_project(folder):
    folder.mkdir()
    for name, text in PROJECT.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o644)


def pinfold(*arguments, status=0, **options):
    command = [sys.executable, "-m", "pinfold", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def _images(folder):
    with tarfile.open(folder / "tiny.tar", "w") as tar:
        for name, text in IMAGE.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    imported = pinfold("image", "import", folder / "tiny.tar", "tiny:1")
    built = pinfold("image", "build", "-t", "built:1", folder / "project")
    return {"tiny:1": imported.stdout.strip(), "built:1": built.stdout.strip()}


def _snapshots(project):
    with Sandbox(image="tiny:1") as box:
        box.rootfs.write("/srv/owned", "the app's\n", mode=0o640)
        box.rootfs.chown("/srv/owned", "app", "app")
        box.rootfs.remove("/srv/deleted")
        box.rootfs.remove("/srv/emptied", recursive=True)
        box.rootfs.write("/srv/emptied/new", "new\n")
        with box.fork() as fork:
            fork.files.write("second", "in a second layer\n")
            on_image = fork.snapshot("on-image")
    with Sandbox(workspace=project) as box:
        assert box.run("echo scratch >/tmp/left; echo home >~/rc; ln -s notes.txt link").ok
        with box.fork() as fork:
            assert fork.run("rm Dockerfile; printf '#!/bin/sh\necho ran' >go; chmod +x go").ok
            on_host = fork.snapshot("on-host")
    return {"on-image": on_image.id, "on-host": on_host.id}


def _records(server, registry):
    def post(path, **body):
        return server.http.post(f"/v1/{path}", json=body).raise_for_status().json()

    def wait(path, field, value):
        eventually(lambda: server.http.get(f"/v1/{path}").json()["status"][field] == value)

    pinfold("image", "export", "--folder", "built:1", server.folder / "layout")
    private = registry.push(f"{server.folder}/layout", "private:1")
    login = {"username": USER, "password": PASSWORD}
    deleted = server.create(image={"uri": private, "auth": login})
    server.http.delete(f"/v1/sandboxes/{deleted}").raise_for_status()
    ended = server.create(
        entrypoint=["sh", "-c", "echo last words; exit 3"], headers={"Idempotency-Key": "once"}
    )
    wait(f"sandboxes/{ended}", "state", "Failed")
    running = server.create(
        metadata={"team": "upgrade"},
        resourceLimits={"pids": "64"},
        volumes=[{"name": "data", "pvc": {"claimName": "data"}, "mountPath": "/mnt/data"}],
        lifecycle={
            "preStart": {"command": ["true"]},
            "periodic": [{"name": "tick", "schedule": "@daily", "command": ["true"]}],
        },
    )
    assert not server.run(running, "echo by a sandbox >/mnt/data/made; echo served >/tmp/file")
    snapshot = post(f"sandboxes/{running}/snapshots", name="served")["id"]
    wait(f"snapshots/{snapshot}", "state", "Ready")
    template = post(
        "templates",
        image="host",
        publish="s3://bucket/path",
        entrypoint=["sh", "-c", "echo prepared >/tmp/file; exec sleep 600"],
        env={"FROM": "template"},
        readiness={"probe": "cmd://test -s /tmp/file"},
    )["templateId"]
    wait(f"templates/{template}", "phase", "Succeeded")
    policy = {"defaultAction": "deny", "egress": [{"action": "allow", "target": "allowed.test"}]}
    post(
        "pools",
        name="warm",
        template={"image": "host", "env": {"FROM": "pool"}, "networkPolicy": policy},
        capacitySpec={"bufferMin": 1, "bufferMax": 1, "poolMin": 0, "poolMax": 3},
    )
    names = {"ended": ended, "running": running, "deleted": deleted}
    return names | {"snapshot": snapshot, "template": template, "private": private}


def make_state(number):
    archive = HERE / f"state-{number}.tar.gz"
    assert not archive.exists(), f"{archive} exists"
    with tempfile.TemporaryDirectory(prefix="pinfold-fixture-") as temporary:
        folder = Path(temporary)
        os.environ["PINFOLD_HOME"] = str(folder / "home")
        write_project(project := folder / "project")
        pinfold("trust", project)
        pinfold("volume", "create", "data", "--from", project)
        made = {"ids": ids().key, "project": str(project), "images": _images(folder)}
        # In a process of its own, whose keeper has gone before anything is packed.
        script = f"import json, {__spec__.name} as m; print(json.dumps(m._snapshots('{project}')))"
        made["snapshots"] = json.loads(subprocess.check_output([sys.executable, "-c", script]))
        server = Server(folder, [], None, None, None)
        (folder / "registry").mkdir()
        server.start()
        try:
            with real_registry(folder / "registry") as registry:
                made["server"] = _records(server, registry)
        finally:
            server.kill(signal.SIGTERM)
            # As a reboot does, this ends the sandboxes and tells the records nothing.
            stop = "from pinfold.sandbox import hosted; hosted.stop()"
            subprocess.run([sys.executable, "-c", stop], check=True)
        pack(folder / "home", archive)
    (HERE / f"state-{number}.json").write_text(json.dumps(made, indent=1) + "\n")


def make_named(number):
    archive = HERE / f"named-{number}.tar.gz"
    assert not archive.exists(), f"{archive} exists"
    with tempfile.TemporaryDirectory(prefix="pinfold-fixture-") as temporary:
        folder = Path(temporary)
        os.environ |= {"PINFOLD_HOME": str(folder / "home"), "HOME": "/home/maker"}
        write_project(project := folder / "project")
        _images(folder)
        with Sandbox(name="kept", image="tiny:1", allow=["allowed.test:443"]) as box:
            box.rootfs.write("/srv/owned", "the app's\n")
            box.rootfs.chown("/srv/owned", "app", "app")
            box.rootfs.remove("/srv/deleted")
        end_daemons(folder / "home")
        for bundle in folder.glob("home/sandboxes/*/files-1/root/run/pinfold/*.pem"):
            bundle.write_text("")  # The maker's own CAs. Each start writes it anew.
        pinfold("run", "--no-config", "--review", "sh", "-c", "echo held back >new", cwd=project)
        pack(folder / "home", archive)
    made = {"ids": ids().key, "project": str(project)}
    (HERE / f"named-{number}.json").write_text(json.dumps(made, indent=1) + "\n")


def make_docker(number):
    archive = HERE / f"docker-{number}.tar.gz"
    assert not archive.exists(), f"{archive} exists"
    with tempfile.TemporaryDirectory(prefix="pinfold-fixture-") as temporary:
        folder = Path(temporary)
        os.environ |= {"PINFOLD_HOME": str(folder / "state"), "PINFOLD_RUNTIME": "namespaces"}
        user = User(folder)
        user.env["HOME"] = "/home/maker"
        for engine in (on_host(user, base=False), in_sandbox(user, "--no-workspace", base=False)):
            with engine as docker:
                docker("POST /images/create", tar_of(*IMAGE.items()), fromSrc="-", repo="base")
                docker("POST /networks/create", {"Name": "back", "Internal": True})
                docker.create(name="kept", NetworkMode="back", Binds=["data:/data"])
                docker(
                    "PUT /containers/kept/archive",
                    tar_of(("data/f", "volume"), ("f", "own")),
                    path="/",
                )
        end_daemons(folder / "state")
        for path in folder.glob("state/sandboxes/*/files-1/root/run/pinfold/*.pem"):
            path.write_text("")  # The maker's own CAs. Each start writes it anew.
        pack(folder / "state", archive)
    (HERE / f"docker-{number}.json").write_text(json.dumps({"ids": ids().key}) + "\n")


def make_store(number):
    """A shared store, which has a layer's recipe and its objects."""
    archive = HERE / f"store-{number}.tar.gz"
    assert not archive.exists(), f"{archive} exists"
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["PINFOLD_HOME"] = f"{temporary}/home"
        (root := Path(temporary, "root")).mkdir()
        for name in ("one", "two"):
            (root / name).write_bytes(b"shared\n" * 40_000)
        pinfold("image", "import", root, "published:1")
        pinfold("image", "publish", "published:1", "--to", f"{temporary}/store")
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(f"{temporary}/store", ".")


def make_records(number):
    from e2b import Secret, Template

    from tests.api.e2b.rig import options

    target = HERE / f"records-{number}.sql"
    assert not target.exists(), f"{target} exists"
    with tempfile.TemporaryDirectory() as temporary, serving(temporary) as server:
        first = server.http.post("/v1/pinfold/networks").json()
        server.http.post(
            "/v1/pinfold/networks", json={"subnet": "172.20.0.0/24", "beside": first["id"]}
        ).raise_for_status()
        server.command("image", "import", busybox_rootfs(), "tiny")
        Template.build(Template().from_image("tiny"), "built:v1", **(how := options(server)))
        Secret.create("token", "value", **how)
        with closing(sqlite3.connect(server.home / "server/records.db")) as db:
            db.execute("DELETE FROM sandboxes")
            db.execute("DELETE FROM facts")  # No key is committed.
            target.write_text("\n".join(db.iterdump()) + "\n")


def make_running(number):
    """What the keeper holds for a real server's sandbox, and the index in its scratch folder."""
    (target := HERE / f"running-{number}").mkdir()
    with tempfile.TemporaryDirectory(prefix="pinfold-fixture-") as temporary:
        os.environ["PINFOLD_HOME"] = home = f"{temporary}/home"
        pinfold("image", "import", busybox_rootfs(), "tiny:1")
        server = Server(Path(temporary), [], None, None, None)
        server.start()
        try:
            id = _busy_sandbox(server)
            server.kill(signal.SIGTERM)
            for keeper in every(home):
                (data, scratch, *_), _ = wire.result(keeper.ask(("take_over", id)))
            shutil.copy(f"{scratch}/root.index", target)
        finally:
            pinfold("serve", "--stop")
    manifest = json.loads(data)
    manifest["server"]["authority"] = "a certificate and its key"  # No key is committed.
    (target / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def _busy_sandbox(server):
    rules = [{"action": "deny", "target": "10.0.0.0/8"}, {"action": "allow", "target": "a.test"}]
    id = server.create(
        image={"uri": "tiny:1"},
        env={"MODE": "fixture"},
        resourceLimits={"cpu": "500m", "memory": "256Mi", "ephemeral-storage": "1Gi"},
        volumes=[{"name": "data", "pvc": {"claimName": "data"}, "mountPath": "/mnt/data"}],
        networkPolicy={"defaultAction": "deny", "egress": rules},
        credentialProxy={"enabled": True},
    )
    credential = {"name": "token", "source": {"type": "inline", "value": "not-a-real-token"}}
    binding = {
        "name": "api",
        "match": {"hosts": ["a.test"], "paths": ["/v1/*"]},
        "auth": {"type": "bearer", "credential": "token"},
    }
    vault = {"credentials": [credential], "bindings": [binding]}
    server.http.post(
        f"/v1/sandboxes/{id}/proxy/18080/credential-vault", json=vault
    ).raise_for_status()
    server.http.post(f"/v1/sandboxes/{id}/pause").raise_for_status()
    eventually(lambda: server.http.get(f"/v1/sandboxes/{id}").json()["status"]["state"] == "Paused")
    return id


def make_evals(number):
    os.chdir(HERE / f"evals-{number}")
    assert not os.path.exists("recorded"), "it has a recording"
    config = ["--config", "eval.toml"]
    with tempfile.TemporaryDirectory(prefix="pinfold-fixture-") as temporary:
        os.environ["PINFOLD_HOME"] = f"{temporary}/home"
        record = ["eval", "record", *config, "--synthetic", "--repeats", 2]
        pinfold(*record, env=os.environ | {"CRASH_ON": "none"})
        pinfold(*record, "--out", "stopped", env=os.environ | {"CRASH_ON": "task"}, status=4)
        pinfold("eval", "baseline", *config)
        pinfold("eval", "gate", *config, "--out", f"{temporary}/audits")
        shutil.copy(*Path(temporary).glob("audits/*/report.json"), "report.json")


if __name__ == "__main__":
    globals()[f"make_{sys.argv[1]}"](int(sys.argv[2]))
