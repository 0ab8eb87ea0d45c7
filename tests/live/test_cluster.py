"""A hibernated sandbox outlives its node."""

import signal

import pytest

from tests.live.rig import ADD, COUNTER, kill_everything
from tests.rigs.images import busybox_rootfs
from tests.rigs.postgres import real_postgres
from tests.rigs.registry import real_registry
from tests.rigs.replicas import cluster
from tests.support import eventually


@pytest.mark.parametrize("how", ["lost", "drained"])
def test_it_wakes_on_another_node(tmp_path, how):
    with real_postgres() as postgres, real_registry(tmp_path) as registry:
        registry.log_in(tmp_path)
        config = (
            f'snapshot_repository = "{registry.host}/team/s"\nlost_after = 3\ndrain_seconds = 20'
        )
        images = {name: {"busy": busybox_rootfs()} for name in "ab"}
        more = {"replicas": 1, "images": images, "env": {"DOCKER_CONFIG": str(tmp_path)}}
        with cluster(tmp_path, postgres.new_database(), config, **more) as running:
            (api,) = running.replicas
            id = api.create(image="busy", entrypoint=["sh", "-c", COUNTER])
            assert api.run(id, ADD.format(10)) == "10"
            first, path = running.nodes[name := running.node_of(id)], f"/v1/sandboxes/{id}"
            assert api.http.post(f"{path}/pinfold/hibernate").status_code == 204
            first.kill(signal.SIGKILL if how == "lost" else signal.SIGTERM)
            kill_everything(first.home)
            eventually(lambda: api.http.post(f"{path}/resume").status_code == 202)
            assert api.run(id, ADD.format(1)) == "11"
            assert running.node_of(id) != name
