"""The docker CLI, docker-py, Compose and Testcontainers, unmodified. See scripts/lanes/docker."""

import json
import os
from pathlib import Path

import pytest

from tests.cli.rig import write
from tests.docker.projects import services, sharing, with_clients, write_project  # noqa: F401
from tests.docker.reference import CASES
from tests.rigs import docker_clients as clients
from tests.rigs.images import busybox_rootfs
from tests.rigs.services import services_rootfs

COMPOSE = """
docker compose up --build --wait >&2
curl -s localhost:8080
docker compose exec -T db psql -U app -Atc 'select count(*) from visits'
docker compose logs --no-log-prefix web 2>&1 | head -1
docker compose ps --format '{{.Service}} {{.Health}}'
docker compose down >&2
echo -n 'again ' >site/greeting
docker compose up --wait >&2
docker compose run --rm -T --no-deps web curl -s web
docker compose restart web >&2
docker compose down --volumes --rmi local >&2
docker ps -aq; docker volume ls -q; docker network ls -q -f type=custom
"""
TESTCONTAINERS = """
import socket
from testcontainers.core.container import DockerContainer
from testcontainers.core.image import DockerImage
from testcontainers.core.network import Network
from testcontainers.core.wait_strategies import LogMessageWaitStrategy
from testcontainers.community.postgres import PostgresContainer

with Network() as network, DockerImage("db", tag="db:test") as image:
    redis = DockerContainer("services").with_command("redis-server --protected-mode no")
    redis.with_exposed_ports(6379).with_network(network).with_network_aliases("cache")
    with redis.waiting_for(LogMessageWaitStrategy("Ready to accept connections")):
        place = redis.get_container_host_ip(), int(redis.get_exposed_port(6379))
        with socket.create_connection(place) as sock:
            sock.sendall(b"set key value\\r\\n")
            print(sock.recv(100).strip().decode())
        with PostgresContainer(str(image), driver=None).with_network(network) as db:
            print(db.exec("redis-cli -h cache get key").output.decode().strip())
            print(db.exec("psql -U test -Atc 'select 6 * 7'").output.decode().strip())
"""


@pytest.fixture
def user(user):
    write_project(user.project)
    return with_clients(user)


@pytest.fixture(params=["on the host", "in a sandbox"])
def run(request, user):
    """Runs a script whose engine has the image `services`."""
    if request.param == "in a sandbox":
        load = f"docker import {services_rootfs()} services >&2\n"
        return lambda script: user.run(load + script, *sharing(user)).stdout
    request.getfixturevalue("services")
    # The reaper's image is on no registry here.
    env = {"TESTCONTAINERS_RYUK_DISABLED": "true"}
    return lambda script: user.pinfold("docker", "--", "sh", "-ec", script, env=env).stdout


def test_one_suite_gives_the_same_answers_as_under_docker(user):
    theirs = json.loads(Path(os.environ["PINFOLD_TEST_DOCKERS_ANSWERS"]).read_text())
    assert all(theirs.values()) and [name for name in theirs if "FAILED" in theirs[name]] == []
    python = clients.python_with("docker-py")
    user.pinfold("docker", "--", python, CASES, busybox_rootfs(), user.tmp / "answers")
    assert json.loads((user.tmp / "answers").read_text()) == theirs


def test_compose_runs_an_app_with_postgresql(run):
    assert run(COMPOSE) == "visit 1\n1\nserving\ndb healthy\nweb healthy\nagain 2\n"


def test_testcontainers_runs_redis_and_postgresql(run, user):
    write(user.project / "check.py", TESTCONTAINERS)
    assert run(f"{clients.python_with('docker-py')} check.py") == "+OK\nvalue\n42\n"
