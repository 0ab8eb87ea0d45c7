"""The requests of rtnetlink that Pinfold needs, so that `ip` need not be installed."""

from __future__ import annotations

import _socket as socket  # `socket` would take longer to import than a request takes.
import os
import struct

RTM_NEWLINK, RTM_DELLINK, RTM_GETLINK = 16, 17, 18
RTM_NEWADDR, RTM_NEWROUTE, RTM_GETROUTE = 20, 24, 26
NLMSG_ERROR = 2
NLM_F_REQUEST, NLM_F_ACK, NLM_F_REPLACE, NLM_F_EXCL, NLM_F_CREATE = 1, 4, 0x100, 0x200, 0x400
NLM_F_APPEND = 0x800
IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_MASTER, IFLA_LINKINFO = 1, 3, 4, 10, 18
IFLA_AF_SPEC, IFLA_NET_NS_FD, IFLA_NUM_TX_QUEUES, IFLA_NUM_RX_QUEUES = 26, 28, 31, 32
IFLA_INFO_KIND, IFLA_INFO_DATA, VETH_INFO_PEER, IFLA_BR_MCAST_SNOOPING = 1, 2, 1, 23
IFLA_INET6_ADDR_GEN_MODE, IN6_ADDR_GEN_MODE_NONE = 8, 1
IFF_UP, IFF_RUNNING = 1, 0x40
IFA_LOCAL, IFA_BROADCAST, IFA_F_NODAD = 2, 4, 2
IFLA_INET_CONF, IPV4_DEVCONF_FORWARDING = 1, 1
RTA_DST, RTA_OIF, RTA_GATEWAY = 1, 4, 5
RTN_UNICAST, RTN_LOCAL = 1, 2
RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_LINK = 254, 4, 253
LOOPBACK_IFINDEX = 1

_SET = NLM_F_ACK | NLM_F_REPLACE | NLM_F_CREATE
_NEW = NLM_F_ACK | NLM_F_EXCL | NLM_F_CREATE
_KERNEL = (0, 0)


def _packed(value: bytes | int | str) -> bytes:
    if isinstance(value, int):
        return struct.pack("I", value)
    return value.encode() + b"\0" if isinstance(value, str) else value


def _attribute(kind: int, *values: bytes | int | str) -> bytes:
    value = b"".join(map(_packed, values))
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def connect() -> socket.socket:
    """A socket whose requests are about this network namespace, whoever sends them later."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def _request(link: socket.socket | None, kind: int, flags: int, *parts: bytes) -> bytes:
    body, number = b"".join(parts), os.urandom(4)
    head = struct.pack("IHH4sI", 16 + len(body), kind, NLM_F_REQUEST | flags, number, 0)
    connection = link or connect()
    try:
        # With an address, the kernel asks for the sender's rights alone, not also the opener's.
        connection.sendto(head + body, _KERNEL)
        while (reply := connection.recv(65536))[8:12] != number:
            pass  # It was for a process that had the socket earlier, and was killed.
    finally:
        if link is None:
            connection.close()
    failed = struct.unpack_from("H", reply, 4)[0] == NLMSG_ERROR
    if failed and (error := -struct.unpack_from("i", reply, 16)[0]):
        raise OSError(error, os.strerror(error))
    return reply[16:]


def add_address(family: int, address: str) -> None:
    """Give `lo` one more address."""
    packed = socket.inet_pton(family, address)
    ifaddrmsg = struct.pack("BBBBI", family, 8 * len(packed), IFA_F_NODAD, 0, LOOPBACK_IFINDEX)
    _request(None, RTM_NEWADDR, _SET, ifaddrmsg, _attribute(IFA_LOCAL, packed))


def add_default_route(family: int) -> None:
    """Send everything to `lo`."""
    # IPv6 turns an ordinary route through the loopback device into a rejecting one.
    kind, scope = (RTN_UNICAST, RT_SCOPE_LINK) if family == socket.AF_INET else (RTN_LOCAL, 0)
    rtmsg = struct.pack("8BI", family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, scope, kind, 0)
    _request(None, RTM_NEWROUTE, _SET, rtmsg, _attribute(RTA_OIF, LOOPBACK_IFINDEX))


def route_type(packed: bytes) -> int:
    """How the kernel would route to an address. Nothing is sent to it."""
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    rtmsg = struct.pack("8BI", family, 8 * len(packed), 0, 0, 0, 0, 0, 0, 0)
    return _request(None, RTM_GETROUTE, 0, rtmsg, _attribute(RTA_DST, packed))[7]


def _device(name: str, up: bool | None = None, index: int = 0) -> bytes:
    flags = (0, 0) if up is None else (IFF_UP * up, IFF_UP)
    return struct.pack("BxHiII", 0, 0, index, *flags) + _attribute(IFLA_IFNAME, name)


def _kind(name: str, data: bytes) -> bytes:
    kind = _attribute(IFLA_INFO_KIND, name)
    return _attribute(IFLA_LINKINFO, kind, _attribute(IFLA_INFO_DATA, data))


def add_bridge(link: socket.socket, name: str, index: int) -> None:
    """It floods multicast, as there is no querier to keep a table of groups fresh."""
    kind = _kind("bridge", _attribute(IFLA_BR_MCAST_SNOOPING, b"\0"))
    _request(link, RTM_NEWLINK, _NEW, _device(name, True, index), kind)


def add_veth(
    link: socket.socket, name: str, bridge: int, peer: str, mac: bytes, namespace: int, mtu: int
) -> None:
    """A port of `bridge`, unless that is 0, and its peer in another namespace. Both are down."""
    # Otherwise each end gets a queue for every CPU, which is slow to set up.
    both = _attribute(IFLA_NUM_TX_QUEUES, 1) + _attribute(IFLA_NUM_RX_QUEUES, 1)
    both += _attribute(IFLA_MTU, mtu)
    there = _device(peer), both, _attribute(IFLA_ADDRESS, mac)
    kind = _kind("veth", _attribute(VETH_INFO_PEER, *there, _attribute(IFLA_NET_NS_FD, namespace)))
    master = _attribute(IFLA_MASTER, bridge) if bridge else b""
    _request(link, RTM_NEWLINK, _NEW, _device(name), both, master, kind)


def set_up(link: socket.socket, name: str, up: bool) -> None:
    _request(link, RTM_NEWLINK, NLM_F_ACK, _device(name, up))


def forgo_ipv6(link: socket.socket, name: str) -> None:
    """Keep a device from giving itself a link-local address."""
    mode = _attribute(IFLA_INET6_ADDR_GEN_MODE, bytes([IN6_ADDR_GEN_MODE_NONE]))
    spec = _attribute(IFLA_AF_SPEC, _attribute(socket.AF_INET6, mode))
    try:
        _request(link, RTM_NEWLINK, NLM_F_ACK, _device(name), spec)
    except OSError as error:
        if error.errno != 97:  # EAFNOSUPPORT: the kernel has no IPv6.
            raise


def delete_link(link: socket.socket, name: str) -> None:
    _request(link, RTM_DELLINK, NLM_F_ACK, _device(name))


def link_state(link: socket.socket, name: str) -> tuple[int, bool]:
    """A device's index, and whether it carries traffic."""
    index, flags = struct.unpack_from("iI", _request(link, RTM_GETLINK, 0, _device(name)), 4)
    return index, bool(flags & IFF_RUNNING)


def add_subnet(link: socket.socket, index: int, address: bytes, prefix: int, last: bytes) -> None:
    """Give a device an IPv4 address. `last` is the subnet's broadcast address."""
    ifaddrmsg = struct.pack("BBBBI", socket.AF_INET, prefix, 0, 0, index)
    addresses = _attribute(IFA_LOCAL, address), _attribute(IFA_BROADCAST, last)
    _request(link, RTM_NEWADDR, _SET, ifaddrmsg, *addresses)


def add_route(link: socket.socket, index: int, address: bytes, prefix: int) -> None:
    """Route a range of IPv4 to a device, unless an earlier route to it is still there."""
    fields = RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_LINK, RTN_UNICAST, 0
    rtmsg = struct.pack("8BI", socket.AF_INET, prefix, 0, 0, *fields)
    where = _attribute(RTA_DST, address), _attribute(RTA_OIF, index)
    _request(link, RTM_NEWROUTE, NLM_F_ACK | NLM_F_CREATE | NLM_F_APPEND, rtmsg, *where)


def add_gateway(link: socket.socket, address: bytes) -> None:
    """Make a neighbour the default route for IPv4."""
    rtmsg = struct.pack("8BI", socket.AF_INET, 0, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, 0, 1, 0)
    _request(link, RTM_NEWROUTE, _NEW, rtmsg, _attribute(RTA_GATEWAY, address))


def forward_from(link: socket.socket, name: str) -> None:
    """Route the IPv4 packets that arrive at a device. The sysctl may be read-only."""
    setting = _attribute(IFLA_INET_CONF, _attribute(IPV4_DEVCONF_FORWARDING, 1))
    spec = _attribute(IFLA_AF_SPEC, _attribute(socket.AF_INET, setting))
    _request(link, RTM_NEWLINK, NLM_F_ACK, _device(name), spec)
