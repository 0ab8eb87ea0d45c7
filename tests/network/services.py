"""Real servers and clients, in an image. Run it with `scripts/test slow services`."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest

from pinfold import Network, Sandbox
from pinfold.host.keeper_client import ids
from tests.conftest import _imported
from tests.network.test_trust import BOUND, HELLO
from tests.rigs.network import TOKEN, inside
from tests.rigs.services import services_rootfs
from tests.sandbox.rig import output
from tests.support import eventually, need, need_program

COPIES = 20
POSTGRES = """
/usr/lib/postgresql/*/bin/initdb -N -U app -A trust --no-locale /tmp/data
echo 'host all all samenet trust' >>/tmp/data/pg_hba.conf
"""
# Each visit is stored in PostgreSQL and counted in Redis. The answer has all that both hold.
WEB = """
import json, subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

def ask(*command):
    return subprocess.check_output(command, text=True).split()

class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        paths = ask("psql", "-Atqh", "db", "-Uapp", "postgres", "-c", f'''
            CREATE TABLE IF NOT EXISTS visits (path text);
            INSERT INTO visits VALUES ('{int(self.path[1:])}');
            SELECT path FROM visits''')
        count = ask("redis-cli", "-h", "cache", "incr", "visits")
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + json.dumps([paths, count]).encode())

HTTPServer(("", 80), Site).serve_forever()
"""


@pytest.fixture(scope="module")
def image(pinfold_home):
    return _imported("test-services", services_rootfs(), pinfold_home)


def test_twenty_copies_of_one_project_run_side_by_side(image):
    with Sandbox(image=image, user="postgres") as box:
        output(box, POSTGRES)
        database = box.snapshot()
    all_up = Barrier(COPIES, timeout=600)

    def start(stack):
        front, back = (stack.enter_context(Network()) for _ in range(2))
        db = stack.enter_context(Sandbox(snapshot=database, join={back: "db"}))
        cache, web, visitor = (
            stack.enter_context(Sandbox(image=image, join=join))
            for join in ({back: "cache"}, {front: "web", back: "web"}, {front: ()})
        )
        db.start("/usr/lib/postgresql/*/bin/postgres -D /tmp/data -F -h '*' -B 16MB")
        cache.start("redis-server --protected-mode no")
        web.start(["python3", "-c", WEB])
        for server in ("db/5432", "cache/6379", "web/80"):
            eventually(lambda at=server: web.run(["bash", "-c", f": </dev/tcp/{at}"]).ok)
        eventually(lambda: web.run("pg_isready -h db").ok)
        return visitor

    def project(number):
        with ExitStack() as stack:
            try:
                visitor = start(stack)
            except BaseException:
                all_up.abort()
                raise
            all_up.wait()
            pages = [output(visitor, f"curl -sSf web/{number}") for _ in range(3)]
            return json.loads(pages[-1]), visitor.run("redis-cli -h cache ping").ok

    with ThreadPoolExecutor(COPIES) as threads:
        found = list(threads.map(project, range(COPIES)))
    assert found == [([[str(number)] * 3, ["3"]], False) for number in range(COPIES)]


@pytest.fixture
def several_users():
    need(ids().count > 1, "sudo needs subordinate ids")


@inside
def test_sudo_curl_trusts_a_host_with_a_secret(rig, image, several_users):
    os.environ["TOKEN"] = TOKEN
    with Sandbox(image=image, **BOUND) as box:
        output(box, "useradd ann; echo 'ann ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ann")
        assert "SSL_CERT_FILE" not in output(box, "sudo env", user="ann")
        assert output(box, "sudo curl -sS https://allowed.test/", user="ann") == HELLO


def test_a_member_is_a_name_server_for_the_others_and_answers_ping():
    need_program("ping")
    serve = [need_program("dnsmasq"), "-dC/dev/null", "-R", "--address=/served.test/192.0.2.7"]
    ask = "import dns.resolver as r, sys; print(r.resolve_at(sys.argv[1], 'served.test')[0])"
    with Network() as net, Sandbox(join={net: "dns"}) as server, Sandbox(join={net: ()}) as client:
        next(iter(server.start(serve)))
        assert (
            output(client, [sys.executable, "-c", ask, net.members()[0].address]) == "192.0.2.7\n"
        )
        assert " 0% packet loss" in output(client, "ping -c1 dns")
