"""What members of a network can and cannot do to each other. It all stays in their namespaces."""

import gc
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ipaddress import IPv4Address

import pytest

import pinfold
from pinfold import InvalidError, Network, Rule, Sandbox, StateError
from pinfold.client.blocking import twin_of
from pinfold.client.sandbox import handle_of
from pinfold.kernel import nftables
from pinfold.network import bridge, netns
from tests.contract.rig import refused
from tests.network.test_transparency import serve_heads
from tests.rigs.network import MOCKS, TOKEN, hide_nftables, inside
from tests.sandbox.rig import output
from tests.support import eventually


def open_socket(pidfd, *kind):
    netns._join(pidfd)
    sock = socket.socket(*kind)
    if sock.family == socket.AF_PACKET:
        sock.bind(("eth1", 0x0806))  # It hears ARP.
    return None, [sock.detach()]


def loosen(pidfd):
    """As a namespace inherits them on a host of Docker's or Kubernetes's."""
    netns._join(pidfd)
    for name, value in {"forwarding": 1, "route_localnet": 1, "rp_filter": 0}.items():
        for device in os.listdir("/proc/sys/net/ipv4/conf"):
            with open(f"/proc/sys/net/ipv4/conf/{device}/{name}", "w") as file:
                file.write(str(value))
    return None, []


def enter(box, function, *args):
    return handle_of(twin_of(box)).instance.machine.enter(function, *args)[1]


@pytest.fixture
def sockets():
    """Makes a socket in a sandbox's namespace, of any kind, whatever the sandbox itself may."""
    with ExitStack() as stack:

        def make(box, kind=socket.SOCK_DGRAM, family=socket.AF_INET):
            sock = socket.socket(fileno=enter(box, open_socket, int(family), int(kind))[0])
            sock.settimeout(60)
            return stack.enter_context(sock)

        yield make


def frame(sender, receiver, source, target, text, *, options=b"", tag=b""):
    """A datagram to port 7000. The first two give the hardware addresses."""
    udp = struct.pack("!4H", 7000, 7000, 8 + len(text), 0) + text
    ends = IPv4Address(source).packed + IPv4Address(target).packed + options
    head = struct.pack("!BxH4xBB2x", 0x45 + len(options) // 4, 12 + len(ends + udp), 64, 17) + ends
    total = sum(struct.unpack(f"!{len(head) // 2}H", head)) % 0xFFFF
    head = head[:10] + (0xFFFF - total).to_bytes(2) + head[12:]
    return mac(receiver) + mac(sender) + tag + b"\x08\x00" + head + udp


def mac(address):
    return bridge.hardware_address(IPv4Address(address))


def on_one_cpu(work):
    """Frames that one CPU sends arrive in order, so the last shows that the rest were dropped."""

    def pinned():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        work()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(pinned).result()


@pytest.mark.parametrize("filtered", [True, False])
def test_a_forged_packet_reaches_nobody(sockets, monkeypatch, filtered):
    if not filtered:  # The control: it is the filter that stops each of them.
        monkeypatch.setattr(bridge, "port_rules", lambda _: [nftables.ACCEPT])
    a, b, other, b_back, c = "10.9.0.2", "10.9.0.3", "10.9.0.4", "10.9.1.3", "10.9.1.4"
    with (
        Network("10.9.0.0/24") as front,
        Network("10.9.1.0/24") as back,
        Sandbox(join={front: a}) as forger,
        Sandbox(join={front: b, back: b_back}) as both,
        Sandbox(join={back: c}) as hidden,
    ):
        enter(both, loosen)
        near, far = sockets(both), sockets(hidden)
        raw = sockets(forger, socket.SOCK_RAW, socket.AF_PACKET)
        for sock in (near, far):
            sock.bind(("", 7000))
        near.sendto(b"acquainted", (c, 7000))
        assert far.recv(99) == b"acquainted"
        forged = {
            b"to its loopback": (a, b, a, "127.0.0.1"),
            b"to its gateway's address": (a, b, a, netns.OWN_ADDRESSES[socket.AF_INET]),
            b"to its other address": (a, b, a, b_back),
            b"from another address": (a, b, other, b),
            b"from another device": (other, b, a, b),
        }
        frames = [frame(*ends, text) for text, ends in forged.items()]
        frames.append(frame(a, b, a, b, b"with options", options=b"\1\1\1\0"))
        frames.append(frame(a, b, a, b, b"in a VLAN", tag=b"\x81\0\0\0"))
        frames += [frame(a, b, a, c, b"through it"), frame(a, b, a, b, b"honest")]

        def send():
            for each in frames:
                raw.send(each)
            near.sendto(b"honest", (c, 7000))

        on_one_cpu(send)
        arrived = [[*iter(lambda s=sock: s.recv(99), b"honest")] for sock in (near, far)]
    unfiltered = [[*forged, b"with options", b"in a VLAN"], [b"through it"]]
    assert arrived == ([[], []] if filtered else unfiltered)


def test_a_member_cannot_claim_anothers_address_by_arp(sockets):
    a, b, other = "10.9.0.2", "10.9.0.3", "10.9.0.4"

    def asking(claimed):
        sender = mac(a) + IPv4Address(claimed).packed
        body = b"\x08\x06\0\1\x08\0\6\4\0\1" + sender + bytes(6) + IPv4Address(b).packed
        return mac(b) + mac(a) + body

    with (
        Network("10.9.0.0/24") as net,
        Sandbox(join={net: a}) as one,
        Sandbox(join={net: b}) as two,
    ):
        raw, ear = (sockets(box, socket.SOCK_RAW, socket.AF_PACKET) for box in (one, two))
        on_one_cpu(lambda: [raw.send(asking(each)) for each in (other, a)])
        assert ear.recv(99)[28:32] == IPv4Address(a).packed


def test_broadcast_and_multicast_reach_the_members(sockets):
    with Network("10.9.0.0/24") as net, Sandbox(join={net: ()}) as a, Sandbox(join={net: ()}) as b:
        mouth, ear = sockets(a), sockets(b)
        mouth.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        group = socket.inet_aton("239.1.2.3") + bytes(4)
        ear.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
        ear.bind(("", 7000))
        for target in ("239.1.2.3", "10.9.0.255", "255.255.255.255"):
            mouth.sendto(target.encode(), (target, 7000))
            assert ear.recv(99) == target.encode()


@inside
def test_each_member_keeps_its_own_policy_and_secrets(rig):
    os.environ["TOKEN"] = TOKEN
    rich = {"allow": ["allowed.test", "other.test"], "secrets": ["TOKEN@http://other.test"]}
    with Network() as net, Sandbox(join={net: "rich"}, **rich) as a, Sandbox(join={net: ()}) as b:
        assert output(a, "curl -sSf allowed.test") == "hello from allowed.test"
        for how in (
            "",
            f"-x rich:{netns.PROXY_PORT}",
            f"--connect-to ::rich:{netns.REDIRECT_PORT}",
        ):
            assert not b.run(f"curl -sf {how} http://allowed.test/borrowed").ok
        assert not b.run(f"curl -sf http://{MOCKS}/borrowed").ok
        assert "proxy" not in output(b, "env").lower()
        assert [request["path"] for request in rig.seen("http")] == ["/"]

        send = 'curl -sSf -H "X: $TOKEN" other.test/reflect'
        output(a, send)
        assert ["X", TOKEN] in rig.seen("http")[-1]["headers"]
        b.leave(net)
        at = b.join(net, "other.test")  # It takes the name of the host that has the secret.
        with socket.socket(fileno=enter(b, open_socket)[0]) as server:
            server.bind(("", 80))
            server.listen()
            serve_heads(server)
            a.patch_network_policy([Rule("allow", net.subnet)])  # Members still come first.
            for command in (send, f"{send} --noproxy '*'", send.replace("other.test", at)):
                assert f"X: {output(a, 'echo -n $TOKEN')}\r\n" in output(a, command)

        b.patch_network_policy([Rule("allow", "allowed.test")])
        assert output(b, "curl -sSf allowed.test") == "hello from allowed.test"


@pytest.mark.parametrize("user", ["root", "app"])
def test_an_images_users_ping_and_serve_on_their_host_name(busybox, user):
    settings = {"image": busybox, "user": user}
    with Network() as net, Sandbox(join={net: "web"}, **settings) as web, Sandbox() as client:
        own = net.members()[0].address
        assert output(web, "hostname -i").split() == [own]
        web.start("echo hello >index.html; httpd -fp $(hostname -i):80")
        client.join(net)
        assert eventually(lambda: client.run("curl -s web").stdout) == "hello\n"
        if user == "root":  # BusyBox's ping needs a raw socket.
            assert " 0% packet loss" in output(web, f"ping -c1 {net.members()[1].address}")
        web.leave(net)
        assert output(web, "hostname -i").split() == ["127.0.0.1"]


def test_a_full_network_refuses_until_a_member_goes_and_a_dropped_one_goes_by_itself():
    with Network("10.9.0.0/29") as net, ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        for box in threads.map(lambda _: Sandbox(join={net: "web"}), range(4)):
            stack.enter_context(box)
        last = Sandbox(join={net: "web"})
        found = output(box, "getent ahostsv4 web | cut -d' ' -f1").split()
        assert set(found) == {f"10.9.0.{n}" for n in range(2, 7)}
        with refused("network_full", StateError):
            Sandbox(join={net: ()})
        del last
        gc.collect()
        eventually(lambda: len(net.members()) == 4)
        with Sandbox(join={net: "new"}):
            assert output(box, "getent hosts new").split() == ["10.9.0.6", "new"]


def test_a_failed_start_gives_its_place_back(tmp_path):
    with Network() as net:
        with pytest.raises(pinfold.PinfoldError):
            Sandbox(tmp_path / "missing", join={net: "db"})
        with Network() as closed:
            pass
        with refused("network_not_found", StateError):
            Sandbox(join={net: "db", closed: "db"})
        with refused("network_not_started", InvalidError):
            Sandbox(join={pinfold.AsyncNetwork(): "db"})
        with Sandbox(network="host") as box, refused("no_gateway", StateError):
            box.join(net)
        assert net.members() == []


@inside
def test_without_nftables_nothing_joins(rig):
    hide_nftables()
    with refused("network_unavailable", pinfold.HostError, "nftables"):
        Network()


def test_a_sandbox_that_joins_nothing_loads_none_of_it():
    code = "import sys, pinfold; pinfold.Sandbox().close(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pinfold.client.sandbox" in loaded
    assert [
        name for name in loaded if "pinfold" in name and ("network" in name or "join" in name)
    ] == []
