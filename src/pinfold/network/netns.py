"""Work done inside a sandbox's network namespace.

`prepare`, `listen` and `sockets` move the calling process into that namespace for good, so each
runs in a freshly forked process. They take the pidfd of a process in there and plain data, and
return `(plain data, descriptors)`. A socket stays in the namespace that it was made in, whoever
holds it afterwards.

The redirect is a convenience, not the barrier: the namespace has no device but `lo`.
"""

from __future__ import annotations

import _socket as socket  # `socket` would take longer to import than all of this takes.
import fcntl
import os

from pinfold.kernel import nftables
from pinfold.kernel.mounts import CLONE_NEWNET, CLONE_NEWUSER, setns
from pinfold.kernel.pidfd import Pidfd
from pinfold.network import netlink
from pinfold.spec.errors import HostError, StateError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Enter = Callable[..., tuple[Any, list[int]]]

# Above the ephemeral range, and far from the ports that people's own servers use.
PROXY_PORT = 61080
REDIRECT_PORT = 61081
DNS_PORT = 53
# With only loopback addresses, getaddrinfo's AI_ADDRCONFIG takes a family to be missing.
OWN_ADDRESSES = {socket.AF_INET: "198.18.0.1", socket.AF_INET6: "fd70:696e:666f::1"}

NS_GET_USERNS = 0xB701


def _join(pidfd: int) -> None:
    try:
        net = Pidfd(pidfd).open("ns/net")
    except ProcessLookupError:
        raise StateError("the sandbox has ended") from None
    if os.path.samestat(os.fstat(net), os.stat("/proc/self/ns/net")):
        raise StateError("the sandbox shares the host's network", "network_shared")
    # bubblewrap may nest a second user namespace, which has no rights over the network.
    owner = fcntl.ioctl(net, NS_GET_USERNS)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        setns(owner, CLONE_NEWUSER)
    setns(net, CLONE_NEWNET)
    os.close(owner)
    os.close(net)


def _bound(address: str, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    try:
        if kind == socket.SOCK_STREAM:
            made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind((address, port))
        if kind == socket.SOCK_STREAM:
            made.listen(1024)
    except OSError as error:
        made.close()
        raise StateError(
            f"cannot listen on port {port} of {address} in the sandbox: {error.strerror}",
            "network_port_unavailable",
        ) from None
    return made


def _has_ipv6() -> bool:
    try:
        _bound("::1", 0, socket.SOCK_DGRAM).close()
    except (OSError, StateError):
        return False
    return True


def _rules(family: int) -> list[bytes]:
    loopback = ("127.0.0.0", 1) if family == socket.AF_INET else ("::1", 16)
    own = socket.inet_pton(family, OWN_ADDRESSES[family])
    udp, tcp = nftables.protocol(socket.IPPROTO_UDP), nftables.protocol(socket.IPPROTO_TCP)
    dns = nftables.to_port(DNS_PORT) + nftables.redirect(DNS_PORT)
    return [
        udp + dns,
        tcp + dns,
        nftables.to_network(socket.inet_pton(family, loopback[0]), loopback[1]) + nftables.RETURN,
        nftables.to_network(own, len(own)) + nftables.RETURN,
        tcp + nftables.redirect(REDIRECT_PORT),
        nftables.DROP,  # It fails the sender's call at once, so QUIC falls back without a wait.
    ]


def _redirect() -> tuple[list[int], str]:
    """The families whose connections now reach the gateway, and why there are none, if so."""
    families, complaint = [], ""
    try:
        for family in [socket.AF_INET, socket.AF_INET6] if _has_ipv6() else [socket.AF_INET]:
            nftables.load(family, _rules(family))
            families.append(family)
    except OSError as error:  # A kernel can have NAT for IPv4 alone.
        complaint = f"nftables refused the redirect ({error.strerror}); see `pinfold doctor`"
    # A family with no redirect gets no route either, so its connections fail at once.
    for family in families:
        try:
            netlink.add_address(family, OWN_ADDRESSES[family])
            netlink.add_default_route(family)
        except OSError as error:
            raise HostError(
                f"cannot add a route in the sandbox: {error.strerror}", "network_unavailable"
            ) from None
    return families, "" if families else complaint


def prepare(pidfd: int) -> tuple[dict[str, object], list[int]]:
    """Set up the redirect and make the gateway's listeners, named in order by `roles`.

    It can be repeated once the earlier listeners are closed, as after a server's restart.
    """
    _join(pidfd)
    families, problem = _redirect()
    made = [("proxy", _bound("127.0.0.1", PROXY_PORT))]
    for address in ["127.0.0.1", "::1"][: len(families) or 1]:
        made.append(("dns", _bound(address, DNS_PORT, socket.SOCK_DGRAM)))
        made.append(("dns-tcp", _bound(address, DNS_PORT)))
        if families:
            made.append(("redirect", _bound(address, REDIRECT_PORT)))
    facts = {"roles": [role for role, _ in made], "ipv6": len(families) == 2, "problem": problem}
    return facts, [listener.detach() for _, listener in made]


def listen(pidfd: int, endpoints: list[tuple[str, int]]) -> tuple[None, list[int]]:
    """A listener on each of these loopback endpoints, or none at all."""
    _join(pidfd)
    made = [_bound(address, port) for address, port in endpoints]
    return None, [listener.detach() for listener in made]


def sockets(pidfd: int, family: int, count: int) -> tuple[None, list[int]]:
    """Unconnected TCP sockets, with which the host dials the sandbox's loopback."""
    _join(pidfd)
    return None, [socket.socket(family).detach() for _ in range(count)]
