"""What the real clients are run on."""

import os
import sys

import pytest

from tests.cli.rig import User, write
from tests.rigs import docker_clients as clients
from tests.rigs.services import services_rootfs

POSTGRES = """
FROM services
COPY start /start
RUN install -d -o postgres -m 700 /data
USER postgres
VOLUME /data
EXPOSE 5432
STOPSIGNAL SIGINT
ENTRYPOINT ["/start"]
"""
START = """#!/bin/sh -e
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
if [ ! -e /data/PG_VERSION ]; then
  echo "$POSTGRES_PASSWORD" >/tmp/password
  initdb -D /data --no-sync -U "$POSTGRES_USER" --pwfile /tmp/password >/dev/null
  echo 'host all all all scram-sha-256' >>/data/pg_hba.conf
  echo "create database $POSTGRES_DB" | postgres --single -D /data postgres >/dev/null
fi
exec postgres -D /data -h '*'
"""
APP = """
import http.server, subprocess

def sql(text):
    return subprocess.check_output(["psql", "-Atc", text])

class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        sql("insert into visits default values")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(open("/site/greeting", "rb").read() + sql("select count(*) from visits"))

sql("create table if not exists visits ()")
server = http.server.HTTPServer(("", 80), Page)
print("serving", flush=True)
server.serve_forever()
"""
COMPOSE = """
services:
  db:
    build: db
    environment: {POSTGRES_USER: app, POSTGRES_PASSWORD: secret, POSTGRES_DB: app}
    volumes: [data:/data]
    networks: [back]
    restart: unless-stopped
    healthcheck: {test: pg_isready -h localhost, interval: 200ms, retries: 300}
  web:
    build: web
    init: true
    environment: {PGHOST: db, PGUSER: app, PGPASSWORD: secret}
    volumes: [./site:/site]
    ports: [8080:80]
    networks: [default, back]
    depends_on: {db: {condition: service_healthy}}
    healthcheck: {test: "bash -c '</dev/tcp/localhost/80'", interval: 200ms, retries: 300}
networks: {back: {internal: true}}
volumes: {data: {}}
"""


def write_project(folder):
    write(folder / "compose.yaml", COMPOSE)
    write(folder / "db/Dockerfile", POSTGRES)
    write(folder / "db/start", START, 0o755)
    write(folder / "web/Dockerfile", 'FROM services\nCOPY app.py /\nCMD ["python3", "/app.py"]\n')
    write(folder / "web/app.py", APP)
    write(folder / "site/greeting", "visit ")


def with_clients(user):
    """`docker` is on its PATH, and finds its compose plug-in."""
    cli = clients.docker_cli()
    user.env["PATH"] = f"{cli}/bin:{user.env['PATH']}"
    user.env["DOCKER_CONFIG"] = str(user.project / ".docker")
    (user.project / ".docker/cli-plugins").mkdir(parents=True)
    os.symlink(cli / "bin/docker-compose", user.project / ".docker/cli-plugins/docker-compose")
    return user


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    User(tmp_path_factory.mktemp("import")).pinfold(
        "image", "import", services_rootfs(), "services"
    )


def sharing(user):
    """The flags of a sandbox that has the clients, and the tar of the image."""
    shared = (clients.docker_cli(), clients.python_with("docker-py").parents[1], sys.base_prefix)
    flags = [word for path in (*shared, services_rootfs()) for word in ("--ro", path)]
    return [*flags, "--docker", "--env", "PATH", "--env", "DOCKER_CONFIG"]
