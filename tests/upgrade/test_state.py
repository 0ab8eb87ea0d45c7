"""Today's code opens every state directory that a release has written."""

import hashlib
import json
import os
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from pinfold import HostError, ImageError, PinfoldWarning, Sandbox, Snapshot, connect
from pinfold.host.keeper_client import ids, owner
from pinfold.service.records.store import Store
from pinfold.trees.remove import remove_tree
from tests.api.e2b.rig import plain
from tests.rigs.postgres import real_postgres
from tests.rigs.server import serving
from tests.support import eventually, need
from tests.upgrade.archive import unpack
from tests.upgrade.make import HERE, pinfold, write_project

CONFIG = """
api_key_file = "home/server/api-key"
keep_ended = 9000000000
tenants.other.api_keys = ["the-other-tenants-key"]
"""


@pytest.fixture(params=sorted(HERE.glob("state-*.json")), ids=lambda path: path.stem)
def made(request, tmp_path, monkeypatch):
    """What the fixture's maker noted. The directory is `tmp_path / "home"`, and is in use."""
    need(ids().count > 1, "files of several owners need subordinate ids")
    notes = json.loads(request.param.read_text())
    write_project(tmp_path / "project")
    (home := tmp_path / "home").mkdir()
    unpack(request.param.with_suffix(".tar.gz"), home, notes, tmp_path / "project")
    with monkeypatch.context() as patch:
        patch.setenv("PINFOLD_HOME", str(home))
        yield notes
    for stored in ("images", "layers", "volumes"):
        if (home / stored).exists():
            owner(remove_tree, str(home / stored))


def names(files, folder):
    return [entry.name for entry in files.list(folder)]


def test_gc_finds_nothing_to_remove_and_the_snapshots_are_whole(made):
    cleared = json.loads(pinfold("gc", "--json").stdout)
    assert not any(cleared[key] for key in ("layers", "holds", "image_bytes", "problems"))
    assert {name: Snapshot(name).id for name in made["snapshots"]} == made["snapshots"]

    with Sandbox(snapshot="on-image") as box:
        assert names(box.rootfs, "/srv") == ["emptied", "kept", "owned"]
        assert names(box.rootfs, "/srv/emptied") == ["new"]
        assert box.rootfs.read("/srv/kept") == b"from the image\n"
        assert box.files.read("second") == b"in a second layer\n"
        owned = box.rootfs.stat("/srv/owned")
        assert (owned.uid, owned.gid, owned.mode) == (1000, 1000, 0o640)

    with Sandbox(snapshot="on-host") as box:
        assert names(box.files, ".") == ["go", "link", "notes.txt", "pinfold.toml"]
        done = box.run("./go; cat link /tmp/left ~/rc; echo more >>notes.txt")
        assert (done.stdout, done.stderr) == ("ran\nfrom the project\nscratch\nhome\n", "")


def test_images_keep_their_names_blobs_holds_and_build_cache(made, tmp_path):
    rebuilt = pinfold("image", "build", tmp_path / "project")
    assert rebuilt.stdout.strip() == made["images"]["built:1"]
    pinfold("image", "export", "built:1", tmp_path / "built.tar")
    copied = pinfold("image", "import", tmp_path / "built.tar", "copy:1")
    assert copied.stdout.strip() == made["images"]["built:1"]
    with Sandbox(image="built:1") as box:
        assert names(box.rootfs, "/srv") == ["deleted", "emptied", "kept", "notes.txt"]
    removed = pinfold("image", "rm", "tiny:1")
    assert f"held by snapshot:{made['snapshots']['on-image']}" in removed.stdout + removed.stderr


def test_a_trusted_config_is_still_trusted(made, tmp_path):
    run = ["run", "--", "printenv", "PASSED_ON"]
    options = {"cwd": tmp_path / "project", "env": os.environ | {"PASSED_ON": "yes"}}
    assert pinfold(*run, **options).stdout == "yes\n"
    with open(tmp_path / "project/pinfold.toml", "a") as file:
        file.write("\n")
    assert "pinfold trust" in pinfold(*run, status=125, **options).stderr


def test_a_server_has_its_key_records_and_volume(made, tmp_path):
    check_server(made["server"], tmp_path)


@pytest.mark.parametrize(
    "made", sorted(HERE.glob("postgres-*.json")), indirect=True, ids=lambda path: path.stem
)
def test_a_server_has_them_in_postgresql_too(made, tmp_path, request):
    dump = request.node.callspec.params["made"].with_suffix(".sql")
    assert not (tmp_path / "home/server/records.db").exists()
    with real_postgres() as postgres:
        postgres.ask(url := postgres.new_database(), dump.read_text())
        check_server(made["server"], tmp_path, {"PINFOLD_DATABASE": url})


def check_server(was, tmp_path, env=None):
    with serving(tmp_path, config=CONFIG, env=env) as server:

        def get(path):
            return server.http.get(f"/v1/{path}").raise_for_status().json()

        listed = {item["id"]: item["status"] for item in get("sandboxes")["items"]}
        assert listed.keys() == {was["ended"], was["running"]}
        assert listed[was["running"]]["reason"] == "sandbox_lost"
        (labelled,) = get("sandboxes?metadata=team%3Dupgrade")["items"]
        assert labelled["id"] == was["running"]
        logs = server.http.get(f"/v1/sandboxes/{was['ended']}/diagnostics/logs")
        assert "last words" in logs.text
        again = {"entrypoint": ["sh", "-c", "echo last words; exit 3"]}
        assert server.create(**again, headers={"Idempotency-Key": "once"}) == was["ended"]

        volume = {"name": "v", "pvc": {"claimName": "data"}, "mountPath": "/mnt/v"}
        restored = server.create(snapshotId=was["snapshot"], volumes=[volume])
        said = server.run(restored, "cat /tmp/file /mnt/v/made /mnt/v/notes.txt")
        assert said == "served\nby a sandbox\nfrom the project"
        from_template = server.create(templateId=was["template"], timeout=600)
        assert server.run(from_template, "cat /tmp/file; echo $FROM") == "prepared\ntemplate"

        eventually(lambda: get("pools/warm")["status"]["available"])
        assert get("pools/warm")["capacitySpec"]["poolMax"] == 3
        pooled = server.create(extensions={"poolRef": "warm"})
        assert server.run(pooled, "echo $FROM") == "pool"
        assert "allowed.test" in json.dumps(get(f"sandboxes/{pooled}/networkpolicy"))

        with server.client("the-other-tenants-key") as other:
            theirs = {item["name"] for item in other.get("/v1/pinfold/images").json()["items"]}
        assert {item["name"] for item in get("pinfold/images")["items"]} - theirs == {
            was["private"]
        }


@contextmanager
def unchanged(home):
    def contents():
        kept = [home / "format", *home.glob("snapshots/**/*"), *home.glob("layers/*/pin")]
        kept += [p for kind in ("blobs", "holds", "images") for p in home.glob(f"images/{kind}/*")]
        return {p: hashlib.sha256(p.read_bytes()).digest() for p in kept if p.is_file()}

    before = contents()
    yield
    assert contents() == before


def from_the_future(record):
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))


def test_a_newer_directory_is_refused_by_name(made, tmp_path):
    (tmp_path / "home/format").write_text("99\n")
    with unchanged(tmp_path / "home"):
        for command in ("run --no-workspace true", "gc", "image prune", "volume rm data"):
            assert "has format 99" in pinfold(*command.split(), status=125, cwd=tmp_path).stderr
    assert (tmp_path / "home/volumes/default/data").exists()


def test_a_newer_snapshot_is_refused_by_name_and_kept(made, tmp_path):
    id = made["snapshots"]["on-image"]
    from_the_future(tmp_path / f"home/snapshots/{id}/snapshot.json")
    with unchanged(tmp_path / "home"):
        with pytest.raises(ImageError, match=r"has format 99.*upgrade Pinfold") as caught:
            Sandbox(snapshot=id)
        assert caught.value.code == "store_too_new"
        with pytest.warns(PinfoldWarning, match="has format 99"):
            assert Snapshot("on-host") in Snapshot.all()
        pinfold("gc")


def test_a_newer_image_is_refused_by_name_and_kept(made, tmp_path):
    id = made["images"]["built:1"].removeprefix("sha256:")
    for record in (f"images/{id}", f"ready/{ids().key}/{id}"):
        from_the_future(tmp_path / "home/images" / record)
    with unchanged(tmp_path / "home"):
        with pytest.raises(ImageError, match="has format 99") as caught:
            Sandbox(image="built:1")
        assert caught.value.code == "store_too_new"
        assert "has format 99" in pinfold("image", "prune", "--all", status=125).stderr


def test_a_newer_database_is_refused_by_name(made, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "home/server/records.db")) as db:
        with db:
            db.execute("UPDATE alembic_version SET version_num = '99'")
        before = list(db.iterdump())
        with pytest.raises(HostError, match=r"newer Pinfold.*99") as caught:
            Store(f"sqlite:///{path}")
        assert caught.value.code == "state_unusable"
        assert list(db.iterdump()) == before


def test_stored_networks_can_be_joined(tmp_path):
    (tmp_path / "home/server").mkdir(0o700, parents=True)
    with closing(sqlite3.connect(tmp_path / "home/server/records.db")) as db:
        db.executescript((HERE / "records-2.sql").read_text())
    with serving(tmp_path) as served, connect(served.url, served.key) as server:
        networks = server.networks()
        with server.sandbox(join=dict.fromkeys(networks, "db")):
            assert [each.members()[0].address for each in networks] == ["172.20.0.2", "10.208.0.2"]


def test_stored_templates_images_and_secrets_are_listed(tmp_path):
    (tmp_path / "home/server").mkdir(0o700, parents=True)
    with closing(sqlite3.connect(tmp_path / "home/server/records.db")) as db:
        db.executescript((HERE / "records-3.sql").read_text())
    with serving(tmp_path) as served, connect(served.url, served.key) as server:
        (template,) = served.http.get("/v2/templates").json()
        assert (template["names"], template["buildStatus"]) == (["built"], "ready")
        assert server.images.list()[0].config["config"]["User"] == "user"
        with plain(served, {"X-API-Key": served.key}) as http:
            assert http.get("/secrets/token").json()["currentVersion"] == 1


def test_a_published_image_runs(tmp_path, monkeypatch):
    subprocess.run(["tar", "-xf", HERE / "store-1.tar.gz", "-C", tmp_path], check=True)
    monkeypatch.setenv("PINFOLD_IMAGE_STORES", str(tmp_path))
    with Sandbox(image="published:1") as box:
        assert box.rootfs.read("/one") == box.rootfs.read("/two") == b"shared\n" * 40_000
