import contextlib
import socket
import subprocess
import sys

import pytest

from pinfold.network.inbound import Inbound
from pinfold.spec.errors import HostError, InvalidError, StateError
from tests.network.box import Box, rest
from tests.rigs.network import inside
from tests.sandbox.rig import refused


@inside
def test_connect_reaches_either_loopback_of_a_sandbox_with_no_gateway(rig):
    with Box() as box, contextlib.closing(Inbound(box.enter)) as inbound:
        for port, host in ((8000, "127.0.0.1"), (8001, "::1")):
            with box.listen(port, host) as server:
                for _ in range(10):
                    inbound.connect(port).sendall(b"hi")
                    assert server.accept()[0].recv(9) == b"hi"
        with socket.create_server(("127.0.0.1", 0)) as outside, pytest.raises(StateError) as caught:
            inbound.connect(outside.getsockname()[1])
        assert caught.value.code == "port_not_listening"
        with refused("port_invalid", InvalidError):
            inbound.connect(0)


@inside
def test_a_published_port_relays_follows_a_restart_and_closes(rig):
    with Box() as first, Box() as second:
        inbound = Inbound(first.enter)
        address = ("127.0.0.1", inbound.publish(8000, 0))
        with contextlib.suppress(ConnectionResetError):
            assert rest(socket.create_connection(address)) == b""
        with refused("port_unavailable", HostError, match="in use"):
            inbound.publish(8000, address[1])
        for box in (first, second):
            inbound.attach(box.enter)
            with box.listen(8000) as server, socket.create_connection(address) as client:
                client.sendall(b"question")
                client.shutdown(socket.SHUT_WR)
                with server.accept()[0] as served:
                    served.sendall(rest(served).upper())
                assert rest(client) == b"QUESTION"
        inbound.close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with refused("sandbox_closed", StateError):
            inbound.connect(8000)


@pytest.mark.parametrize("module", ["netns", "inbound"])
def test_entering_a_namespace_loads_nothing_of_the_gateway(module):
    code = f"import sys, pinfold.network.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "dataclasses", "h11", "ssl"} & set(loaded)
