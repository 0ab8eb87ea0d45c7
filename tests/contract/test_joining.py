"""Networks between sandboxes. Each server here answers with the word that it was started with."""

import sys
from ipaddress import ip_address, ip_network

import pytest

from pinfold import InvalidError, Member, Policy, StateError
from tests.contract.rig import refused
from tests.sandbox.rig import output

SERVER = """
import select, socket, sys
tcp, udp = socket.create_server(("", 7000)), socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", 7000))
print(flush=True)
while True:
    if udp in select.select([tcp, udp], [], [])[0]:
        udp.sendto(sys.argv[1].encode(), udp.recvfrom(9)[1])
    else:
        with tcp.accept()[0] as client:
            client.sendall(sys.argv[1].encode())
"""
CLIENT = """
import socket, sys
def ask(host, kind):
    try:
        with socket.socket(type=kind) as sock:
            sock.settimeout(30)
            sock.connect((host, 7000))
            if kind == socket.SOCK_DGRAM:
                sock.send(b"?")
            return sock.recv(99).decode() or "-"
    except OSError:
        return "-"
for host in sys.argv[1:]:
    print("/".join({ask(host, kind) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)}))
"""


@pytest.fixture
def net(target):
    with target.network() as network:
        yield network


def serve(box, word):
    next(iter(box.start([sys.executable, "-ISc", SERVER, word])))


def answers(box, *hosts):
    """What each says over both TCP and UDP, or a dash."""
    return output(box, [sys.executable, "-ISc", CLIENT, *hosts]).split()


def address_of(net, box):
    return next(member.address for member in net.members() if member.sandbox == box.id)


def test_members_reach_each_other_and_nobody_else_does(target, net):
    with (
        target.sandbox(join={net.id: ["DB", "db.internal."]}) as db,
        target.sandbox(join={net.id: "app"}) as app,
        target.network() as other,
        target.sandbox(join={other.id: "db"}) as copy,
    ):
        serve(db, "first")
        serve(copy, "second")
        at = address_of(net, db)
        assert ip_address(at) in ip_network(net.subnet)
        assert net.members()[0] == Member(db.id, at, ("db", "db.internal"))
        assert answers(app, "db", "Db.Internal", at, "nobody") == ["first"] * 3 + ["-"]
        assert answers(db, "db", at) == ["first"] * 2
        assert answers(copy, "db", at, "db.internal") == ["second", "-", "-"]
        assert output(app, f"getent hosts {at}").split() == [at, "db"]
        assert app.network_policy() == Policy()
        assert [event for event in app.network_log() if event.allowed or event.host == "db"] == []


def test_a_running_sandbox_joins_and_leaves(target, net, box):
    with target.sandbox(join={net.id: "db"}) as db:
        serve(db, "db")
        serve(box, "late")
        at = address_of(net, db)
        assert answers(box, "db", at) == ["-", "-"]
        for _ in range(2):
            own = box.join(net.id, "late")
            assert answers(box, "db", at) + answers(db, "late", own) == ["db"] * 2 + ["late"] * 2
            with refused("already_joined", StateError):
                box.join(net.id)
            box.leave(net.id)
            box.leave(net.id)
            assert answers(box, "db", at) + answers(db, "late") == ["-"] * 3
        assert [member.sandbox for member in net.members()] == [db.id]


def test_a_member_of_two_networks_does_not_connect_them(target, net):
    with (
        target.network("172.29.8.0/24") as back,
        target.sandbox(join={back.id: ["db", "172.29.8.77"]}) as db,
        target.sandbox(join={net.id: "app", back.id: "app"}) as app,
        target.sandbox(join={net.id: "web"}) as web,
    ):
        for box, word in ((db, "db"), (app, "app"), (web, "web")):
            serve(box, word)
        assert answers(app, "db", "172.29.8.77", "web") == ["db", "db", "web"]
        assert answers(web, "app", "db", "172.29.8.77") == ["app", "-", "-"]
        with refused("address_in_use", StateError):
            web.join(back.id, "172.29.8.77")
        with refused("invalid_argument", InvalidError):
            web.join(back.id, "172.29.9.1")
        with target.network("172.29.0.0/16") as wide, refused("subnet_overlaps", InvalidError):
            app.join(wide.id)
        back.close()
        assert answers(app, "db", "172.29.8.77", "web") == ["-", "-", "web"]
        with refused("network_not_found", StateError):
            web.join(back.id)
        with refused("network_not_found", StateError):
            target.sandbox(join={back.id: "x"})


def test_a_rollback_keeps_its_place_and_a_fork_gets_one_without_names(target, net):
    with target.sandbox(join={net.id: "db"}) as db, target.sandbox(join={net.id: "app"}) as app:
        before, taken = net.members(), db.snapshot()
        serve(db, "old")
        assert answers(app, "db") == ["old"]
        db.rollback(taken)
        taken.delete()
        serve(db, "new")
        assert (answers(app, "db"), net.members()) == (["new"], before)
        with app.fork() as fork:
            assert answers(fork, "db") == ["new"]
            assert net.members() == [*before, Member(fork.id, address_of(net, fork), ())]
        assert net.members() == before
