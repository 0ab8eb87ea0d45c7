"""Redirecting a namespace's own traffic, and filtering a device's, by nftables' netlink messages.

The kernel loads these rules in under a millisecond, where the `nft` program takes twenty.
The numbers are those of linux/netfilter/nf_tables.h. Attributes' values are big-endian.
"""

from __future__ import annotations

import _socket
import os

from pinfold.kernel import mounts
from pinfold.kernel.libc import words

_NAME = b"pinfold\0"
_NETLINK_NETFILTER, _NFNL_SUBSYS_NFTABLES = 12, 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEWTABLE, _NEWCHAIN, _NEWRULE, _DELRULE = (_NFNL_SUBSYS_NFTABLES << 8 | n for n in (0, 3, 6, 8))
_DELTABLE = _NFNL_SUBSYS_NFTABLES << 8 | 2
_LOG_PACKET, _LOG_CONFIG = 4 << 8, 4 << 8 | 1  # From nfnetlink_log.h, like the next line.
_LOG_BIND, _LOG_COPY_PACKET, _LOG_PAYLOAD = 1, 2, 9
_REQUEST, _ACK, _EXCL, _CREATE, _APPEND = 1, 4, 0x200, 0x400, 0x800
_NESTED = 0x8000
_LOCAL_OUT, _NAT_PRIORITY = 3, -100
_NETDEV, _INGRESS = 5, 0
_VERDICT_REGISTER, _REGISTER = 0, 1
_META_MARK, _META_L4PROTO = 3, 16
_LINK_HEADER, _NETWORK_HEADER, _TRANSPORT_HEADER = 0, 1, 2
_DESTINATION_OFFSET = {4: 16, 16: 24}  # By the length of an address.
_SOURCE_OFFSET, _PORT_IS_GIVEN = 12, 2
PREROUTING, POSTROUTING = 0, 4
_LOG_GROUP, _LOGGED_BYTES = 1, 2048


def _attribute(kind: int, value: int | bytes | list[bytes]) -> bytes:
    if isinstance(value, list):
        kind, value = kind | _NESTED, b"".join(value)
    elif isinstance(value, int):
        value = value.to_bytes(4, signed=True)
    return words(2, 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _expression(name: bytes, *values: int | bytes | list[bytes]) -> bytes:
    """The values are those of its attributes 1, 2 and so on."""
    data = [_attribute(kind, value) for kind, value in enumerate(values, 1)]
    return _attribute(1, [_attribute(1, name + b"\0"), _attribute(2, data)])


def _equals(value: bytes) -> bytes:
    return _expression(b"cmp", _REGISTER, 0, [_attribute(1, value)])


def _header_has(header: int, offset: int, value: bytes, mask: bytes = b"") -> bytes:
    read = _expression(b"payload", _REGISTER, header, offset, len(value))
    if mask:
        keep, flip = [_attribute(1, mask)], [_attribute(1, bytes(len(mask)))]
        read += _expression(b"bitwise", _REGISTER, _REGISTER, len(mask), keep, flip)
    return read + _equals(value)


def _verdict(code: int) -> bytes:
    return _expression(b"immediate", _VERDICT_REGISTER, [_attribute(2, [_attribute(1, code)])])


# A rule is any of these, joined.
RETURN, DROP, ACCEPT = _verdict(-5), _verdict(0), _verdict(1)


def protocol(number: int) -> bytes:
    return _expression(b"meta", _REGISTER, _META_L4PROTO) + _equals(bytes([number]))


def to_port(port: int) -> bytes:
    return _header_has(_TRANSPORT_HEADER, 2, port.to_bytes(2))


def to_network(address: bytes, prefix: int | None = None) -> bytes:
    """With no `prefix`, that one address."""
    size = len(address)
    mask = b"" if prefix is None else ((1 << prefix) - 1 << 8 * size - prefix).to_bytes(size)
    address = bytes(map(int.__and__, address, mask)) or address
    return _header_has(_NETWORK_HEADER, _DESTINATION_OFFSET[size], address, mask)


def from_address(address: bytes) -> bytes:
    """For IPv4."""
    return _header_has(_NETWORK_HEADER, _SOURCE_OFFSET, address)


def frame_has(offset: int, value: bytes, mask: bytes = b"") -> bytes:
    """At most 16 bytes, counted from the start of the Ethernet header."""
    return _header_has(_LINK_HEADER, offset, value, mask)


def redirect(port: int) -> bytes:
    load = _expression(b"immediate", _REGISTER, [_attribute(1, port.to_bytes(2))])
    return load + _expression(b"redir", _REGISTER, _REGISTER, _PORT_IS_GIVEN)


def translate(address: bytes, port: int | None = None) -> bytes:
    """Give an IPv4 connection another destination."""
    values = [address] if port is None else [address, port.to_bytes(2)]
    loads = [_expression(b"immediate", n, [_attribute(1, v)]) for n, v in enumerate(values, 1)]
    ports = [] if port is None else [2, 2]
    return b"".join(loads) + _expression(b"nat", 1, _socket.AF_INET, 1, 1, *ports)


def masquerade() -> bytes:
    return _expression(b"masq")


def hold(mark: int) -> bytes:
    """Drop a TCP packet, and send a copy to the socket of `open_log`, unless it has this mark."""
    differs = _expression(b"cmp", _REGISTER, 1, [_attribute(1, words(4, mark))])
    log = _expression(b"log", _LOG_GROUP.to_bytes(2))
    return _expression(b"meta", _REGISTER, _META_MARK) + differs + log + DROP


def _message(
    kind: int, flags: int, family: int, *attributes: bytes, resource: int = _NFNL_SUBSYS_NFTABLES
) -> bytes:
    body = bytes([family, 0]) + resource.to_bytes(2) + b"".join(attributes)
    return words(4, 16 + len(body)) + words(2, kind, _REQUEST | flags) + bytes(8) + body


def _check(link: _socket.socket) -> None:
    """Read an acknowledgement. The kernel has sent it by now."""
    if number := -memoryview(link.recv(8192, _socket.MSG_DONTWAIT))[16:20].cast("i")[0]:
        raise OSError(number, os.strerror(number))


def connect() -> _socket.socket:
    return _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _NETLINK_NETFILTER)


def _apply(link: _socket.socket, family: int, changes: list[tuple[int, int, list[bytes]]]) -> None:
    """Make these changes, all or none."""
    # Only the last is acknowledged, but any that fails is answered before it.
    changes[-1] = (changes[-1][0], changes[-1][1] | _ACK, changes[-1][2])
    batch = [_message(what, how, family, *rest) for what, how, rest in changes]
    try:
        while True:
            link.recv(8192, _socket.MSG_DONTWAIT)  # The answers that followed an earlier failure.
    except BlockingIOError:
        pass
    # With an address, the kernel asks for the sender's rights alone, not also the opener's.
    link.sendto(
        b"".join([_message(_BATCH_BEGIN, 0, 0), *batch, _message(_BATCH_END, 0, 0)]), (0, 0)
    )
    _check(link)


def filter_device(link: _socket.socket, device: str, rules: list[bytes]) -> None:
    """Drop each frame that arrives at a device, unless a rule accepts it."""
    name = device.encode() + b"\0"
    table, hook = (
        _attribute(1, name),
        [_attribute(1, _INGRESS), _attribute(2, 0), _attribute(3, name)],
    )
    kind = _attribute(4, hook), _attribute(5, 0), _attribute(7, b"filter\0")  # 5 is the policy.
    changes = [(_NEWTABLE, _CREATE | _EXCL, [table])]
    changes.append((_NEWCHAIN, _CREATE, [table, _attribute(3, _NAME), *kind]))
    chain = _attribute(2, _NAME)
    changes += [(_NEWRULE, _CREATE | _APPEND, [table, chain, _attribute(4, [r])]) for r in rules]
    _apply(link, _NETDEV, changes)


def unfilter_device(link: _socket.socket, device: str) -> None:
    _apply(link, _NETDEV, [(_DELTABLE, 0, [_attribute(1, device.encode() + b"\0")])])


def _commit(
    family: int, first: int, name: bytes, priority: int, rules: list[bytes], at: int = _LOCAL_OUT
) -> None:
    """Give a NAT chain these rules, whole or not at all."""
    table, hook = _attribute(1, _NAME), [_attribute(1, at), _attribute(2, priority)]
    kind, chain = (_attribute(4, hook), _attribute(7, b"nat\0")), _attribute(2, name)
    changes = [(_NEWTABLE, _CREATE | first, [table])]
    changes.append((_NEWCHAIN, _CREATE, [table, _attribute(3, name), *kind]))
    changes.append((_DELRULE, 0, [table, chain]))
    changes += [(_NEWRULE, _CREATE | _APPEND, [table, chain, _attribute(4, [r])]) for r in rules]
    link = connect()
    try:
        _apply(link, family, changes)
    finally:
        link.close()


def load(family: int, rules: list[bytes]) -> bool:
    """Make a table with one chain. Raises OSError if the kernel cannot.

    If an earlier call has made it, it gets these rules, and the result is False.
    """
    try:
        _commit(family, _EXCL, b"output\0", _NAT_PRIORITY, rules)
    except FileExistsError:
        _commit(family, 0, b"output\0", _NAT_PRIORITY, rules)
        return False
    return True


def replace(family: int, chain: str, rules: list[bytes], hook: int = _LOCAL_OUT) -> None:
    """Set the rules of one more chain, which a connection meets before that of `load`."""
    _commit(family, 0, chain.encode() + b"\0", _NAT_PRIORITY - 1, rules, hook)


def open_log() -> _socket.socket:
    """The socket that gets the packets which `hold` drops. A namespace has one at a time."""
    mode = _LOGGED_BYTES.to_bytes(4) + bytes([_LOG_COPY_PACKET, 0])
    # The fifth attribute has each packet sent by itself, at once.
    settings = _attribute(1, bytes([_LOG_BIND])), _attribute(2, mode), _attribute(5, 1)
    link = connect()
    try:
        link.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, 8 << 20)
        link.send(_message(_LOG_CONFIG, _ACK, 0, *settings, resource=_LOG_GROUP))
        _check(link)
    except OSError:
        link.close()
        raise
    return link


def logged_packet(message: bytes) -> bytes:
    """The IP packet in a message from `open_log`'s socket. Empty if there is none."""
    at = 20 if message[4:6] == words(2, _LOG_PACKET) else len(message)
    while at + 4 <= len(message):
        size, kind = memoryview(message)[at : at + 4].cast("H")
        if kind == _LOG_PAYLOAD:
            return message[at + 4 : at + size]
        at += max(4, size + -size % 4)
    return b""


def trial() -> str:
    """What keeps a redirect from loading, or nothing. It moves the process into new namespaces."""
    try:
        mounts.unshare(mounts.CLONE_NEWUSER | mounts.CLONE_NEWNET)
    except OSError as error:
        return f"cannot be tried ({error.strerror})"
    try:
        load(_socket.AF_INET, [protocol(_socket.IPPROTO_TCP) + redirect(1)])
    except OSError as error:
        return f"cannot redirect ({error.strerror})"
    return ""
