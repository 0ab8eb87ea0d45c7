"""The three requests of rtnetlink that the gateway needs, so that `ip` need not be installed."""

from __future__ import annotations

import _socket as socket  # See netns.py.
import os
import struct

RTM_NEWADDR, RTM_NEWROUTE, RTM_GETROUTE = 20, 24, 26
NLMSG_ERROR = 2
NLM_F_REQUEST, NLM_F_ACK, NLM_F_REPLACE, NLM_F_CREATE = 1, 4, 0x100, 0x400
IFA_LOCAL, IFA_F_NODAD = 2, 2
RTA_DST, RTA_OIF = 1, 4
RTN_UNICAST, RTN_LOCAL = 1, 2
RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_LINK = 254, 4, 253
LOOPBACK_IFINDEX = 1

_SET = NLM_F_ACK | NLM_F_REPLACE | NLM_F_CREATE


def _request(kind: int, flags: int, body: bytes, attribute: int, value: bytes) -> bytes:
    body += struct.pack("HH", 4 + len(value), attribute) + value
    connection = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    try:
        connection.send(
            struct.pack("IHHII", 16 + len(body), kind, NLM_F_REQUEST | flags, 1, 0) + body
        )
        reply = connection.recv(8192)
    finally:
        connection.close()
    if struct.unpack_from("H", reply, 4)[0] == NLMSG_ERROR:
        number = -struct.unpack_from("i", reply, 16)[0]
        if number:
            raise OSError(number, os.strerror(number))
    return reply[16:]


def add_address(family: int, address: str) -> None:
    """Give `lo` one more address."""
    packed = socket.inet_pton(family, address)
    ifaddrmsg = struct.pack("BBBBI", family, 8 * len(packed), IFA_F_NODAD, 0, LOOPBACK_IFINDEX)
    _request(RTM_NEWADDR, _SET, ifaddrmsg, IFA_LOCAL, packed)


def add_default_route(family: int) -> None:
    """Send everything to `lo`."""
    # IPv6 turns an ordinary route through the loopback device into a rejecting one.
    kind, scope = (RTN_UNICAST, RT_SCOPE_LINK) if family == socket.AF_INET else (RTN_LOCAL, 0)
    rtmsg = struct.pack("8BI", family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, scope, kind, 0)
    _request(RTM_NEWROUTE, _SET, rtmsg, RTA_OIF, struct.pack("I", LOOPBACK_IFINDEX))


def route_type(packed: bytes) -> int:
    """How the kernel would route to an address. Nothing is sent to it."""
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    rtmsg = struct.pack("8BI", family, 8 * len(packed), 0, 0, 0, 0, 0, 0, 0)
    return _request(RTM_GETROUTE, 0, rtmsg, RTA_DST, packed)[7]
