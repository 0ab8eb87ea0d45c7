"""Today's code opens the named sandboxes and the kept reviews that each release has written."""

import json
import os

import pytest

from pinfold import Sandbox
from pinfold.host.keeper_client import ids, owner
from pinfold.trees.remove import remove_tree
from tests.cli.rig import User
from tests.docker.rig import in_sandbox, on_host
from tests.rigs.named import remove_all
from tests.support import need
from tests.upgrade.archive import unpack_stores
from tests.upgrade.make import HERE, pinfold


@pytest.mark.parametrize("notes", sorted(HERE.glob("named-*.json")), ids=lambda path: path.stem)
def test_a_named_sandbox_starts_and_a_review_applies(notes, tmp_path, monkeypatch):
    need(ids().count > 1, "files of several owners need subordinate ids")
    made = json.loads(notes.read_text())
    (home := tmp_path / "home").mkdir()
    (project := tmp_path / "project").mkdir()
    unpack_stores(notes.with_suffix(".tar.gz"), home, made)
    (review,) = home.glob("reviews/*/review.json")
    review.write_text(review.read_text().replace(made["project"], str(project)))
    monkeypatch.setenv("PINFOLD_HOME", str(home))
    try:
        with Sandbox.open("kept") as box:
            assert box.rootfs.read("/srv/kept") == b"from the image\n"
            assert box.rootfs.read("/srv/owned") == b"the app's\n"
            assert box.rootfs.stat("/srv/owned").uid == 1000
            assert not box.rootfs.exists("/srv/deleted")
            assert [*map(str, box.network_policy().rules)] == ["allow allowed.test:443"]
        pinfold("review", "--apply", cwd=project)
        assert (project / "new").read_text() == "held back\n"
    finally:
        remove_all()
        for stored in filter(os.path.exists, (home / "images", home / "layers")):
            owner(remove_tree, str(stored))


@pytest.mark.parametrize("notes", sorted(HERE.glob("docker-*.json")), ids=lambda path: path.stem)
def test_dockers_containers_networks_and_volumes_open(notes, tmp_path, monkeypatch):
    (state := tmp_path / "state").mkdir()
    unpack_stores(notes.with_suffix(".tar.gz"), state, json.loads(notes.read_text()))
    monkeypatch.setenv("PINFOLD_HOME", str(state))
    user = User(tmp_path)
    try:
        for engine in (on_host(user, base=False), in_sandbox(user, base=False)):
            with engine as docker:
                (found,) = docker("GET /containers/json", all=1)
                assert found["Names"] == ["/kept"] and docker("GET /networks/back")["Internal"]
                assert [*found["NetworkSettings"]["Networks"]] == ["back"]
                assert docker("GET /images/base/json")["Id"] == found["ImageID"]
                assert b"own\0" in docker("GET /containers/kept/archive", path="/f")
                assert b"volume\0" in docker("GET /containers/kept/archive", path="/data/f")
    finally:
        remove_all()
        owner(remove_tree, str(state))
