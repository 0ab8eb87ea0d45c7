"""What a server adds to networks between sandboxes. The contract has the rest."""

import json
import os
import sys

import pytest

import pinfold
from tests.contract.rig import refused
from tests.contract.test_joining import answers, serve
from tests.rigs.server import serving
from tests.support import eventually

CONFIG = """
tenants.ann.api_keys = ["ann-key"]
tenants.bob = {api_keys = ["bob-key"], max_networks = 1}
pools.ready = {size = 1, tenant = "ann"}
"""
# One connection, which appends what comes back for as long as it lasts.
ECHO = """
import socket
client = socket.create_server(("", 7001)).accept()[0]
while client.send(client.recv(1)): pass
"""
CHATTER = """
import socket, sys, time
while (sock := socket.socket()).connect_ex((sys.argv[1], 7001)): time.sleep(0.02)
with open(sys.argv[2], "ab", 0) as file:
    while sock.send(b".") and file.write(sock.recv(1)): time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    (folder / "shared").mkdir(0o777)
    flags = "--allow-host-path", folder / "shared"
    with serving(folder, *flags, config=CONFIG, key="ann-key") as running:
        yield running


@pytest.fixture
def ann(served):
    with pinfold.connect(served.url, "ann-key") as server:
        yield server


def test_a_network_is_its_tenants_alone(served, ann):
    with (
        pinfold.connect(served.url, "bob-key") as bob,
        ann.network() as hers,
        bob.network() as his,
        ann.sandbox(join={hers: "db"}) as db,
        ann.sandbox(pool="ready", join={hers: "app"}) as app,
        bob.sandbox(join={his: "db"}) as stranger,
    ):
        serve(db, "hers")
        serve(stranger, "his")
        at = hers.members()[0].address
        assert answers(app, "db", at) + answers(stranger, "db", at) == ["hers"] * 2 + ["his"] * 2
        assert [each.id for each in bob.networks()] == [his.id]
        for attempt in (
            lambda: stranger.join(hers),
            lambda: bob.sandbox(join={hers: "db"}),
            lambda: bob.network(beside=hers),
        ):
            with refused("network_not_found", pinfold.StateError):
                attempt()
        with served.client("bob-key") as http:
            for method in ("GET", "DELETE"):
                assert http.request(method, f"/v1/pinfold/networks/{hers.id}").status_code == 404
        with refused("quota_exceeded", pinfold.StateError, "max_networks"):
            bob.network()
        token = served.http.get(f"/v1/sandboxes/{app.id}/endpoints/44772").json()["headers"]
        with served.client(None) as http:
            own = f"/v1/sandboxes/{app.id}/pinfold"
            assert http.get(own, headers=token).status_code == 200
            for method in ("PUT", "DELETE"):
                answer = http.request(method, f"{own}/networks/{hers.id}", headers=token)
                assert answer.status_code == 401
        assert [member.sandbox for member in hers.members()] == [db.id, app.id]


@pytest.mark.parametrize(
    "text", ["", "[]", "[" * 9999, '{"x": "db"}', '{"ID": 1}', '{"ID": "a b"}', '{"ID": [[]]}']
)
def test_a_malformed_join_creates_nothing(served, ann, text):
    with ann.network() as net:
        answer = served.post(extensions={"pinfold.join": text.replace("ID", net.id)})
        assert (answer.status_code, ann.list()) == (400, []), answer.text


def test_traffic_flows_while_the_server_is_away_and_names_return_with_it(served, ann):
    beats = served.folder / "shared/beats"
    net = ann.network()
    db, app = (
        served.create(
            extensions={"pinfold.join": json.dumps({net.id: name})},
            entrypoint=[sys.executable, "-ISc", *code],
            volumes=[{"name": "v", "host": {"path": str(beats.parent)}, "mountPath": "/v"}],
        )
        for name, code in (("db", [ECHO]), ("app", [CHATTER, "10.208.0.2", "/v/beats"]))
    )

    def goes_on():
        size = eventually(lambda: beats.exists() and beats.stat().st_size)
        return eventually(lambda: beats.stat().st_size > size + 2)

    before = net.members()
    assert goes_on()
    served.kill()
    assert goes_on()
    served.start()
    assert goes_on() and sorted(net.members()) == sorted(before)
    with ann.get(db) as old, ann.sandbox(join={net: "new"}) as new:
        serve(old, "old")
        serve(new, "new")
        assert answers(new, "db") + answers(old, "new") == ["old", "new"]
        old.leave(net)
        assert answers(new, "db") == ["-"]
    for id in (db, app):
        ann.kill(id)
    net.close()


def test_a_network_without_members_holds_no_descriptor(served, ann):
    def netlink_sockets():
        found, folder = 0, f"/proc/{served.pid}/fd"
        for name in os.listdir(folder):
            try:
                found += os.getxattr(f"{folder}/{name}", "system.sockprotoname") == b"NETLINK\0"
            except OSError:
                pass  # It is no socket, or has been closed.
        return found

    with ann.network() as net, ann.sandbox() as box:
        box.join(net)
        joined = netlink_sockets()
        box.leave(net)
        eventually(lambda: netlink_sockets() <= joined - 2)
        assert box.join(net) == net.members()[0].address
