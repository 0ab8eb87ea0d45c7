"""The first packet of a TCP connection, and the reset that refuses it. No I/O."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

_SYN, _RST, _ACK = 0x02, 0x04, 0x10


class Syn(NamedTuple):
    """The addresses are packed. `segment` is the TCP header, and any data for Fast Open."""

    source: bytes
    destination: bytes
    segment: bytes

    @property
    def family(self) -> int:
        return socket.AF_INET if len(self.source) == 4 else socket.AF_INET6

    @property
    def port(self) -> int:
        return int.from_bytes(self.segment[2:4])

    @property
    def identity(self) -> bytes:
        """What it shares with its retransmissions: addresses, ports and sequence number."""
        return self.source + self.destination + self.segment[:8]

    def again(self) -> bytes:
        """As an IP packet. On loopback, the kernel had left its checksum unfinished."""
        return _packet(self.source, self.destination, self.segment)

    def reset(self) -> bytes:
        """The IP packet with which a closed port answers."""
        ours, theirs, sequence = struct.unpack_from(">HHI", self.segment)
        next_byte = (sequence + 1) % 2**32
        segment = struct.pack(">HHIIBB6x", theirs, ours, 0, next_byte, 5 << 4, _RST | _ACK)
        return _packet(self.destination, self.source, segment)


def parse(packet: bytes) -> Syn | None:
    """None for anything but a whole SYN. With raw sockets, a sandbox can send any bytes."""
    version = packet[0] >> 4 if len(packet) >= 40 else 0
    if version == 4:
        start, size, protocol = 4 * (packet[0] & 15), int.from_bytes(packet[2:4]), packet[9]
        if start < 20 or int.from_bytes(packet[6:8]) & 0x3FFF:  # A fragment.
            return None
        source, destination = packet[12:16], packet[16:20]
    elif version == 6:
        start, size, protocol = 40, 40 + int.from_bytes(packet[4:6]), packet[6]
        source, destination = packet[8:24], packet[24:40]
        while protocol in (0, 60) and start + 2 <= len(packet):  # Options, which are left out.
            protocol, start = packet[start], start + 8 + 8 * packet[start + 1]
    else:
        return None
    segment = packet[start:size]
    if protocol != socket.IPPROTO_TCP or len(segment) < 20:
        return None
    header = 4 * (segment[12] >> 4)
    if not 20 <= header <= len(segment) or segment[13] & (_SYN | _RST | _ACK) != _SYN:
        return None
    # The log cuts a long one short. Its sender repeats whatever data is not acknowledged.
    return Syn(source, destination, segment if size <= len(packet) else segment[:header])


def _packet(source: bytes, destination: bytes, segment: bytes) -> bytes:
    size, tcp = len(segment), socket.IPPROTO_TCP
    summed = source + destination + segment[:16] + segment[18:] + bytes(size % 2)
    # The ones' complement sum of 16-bit words is the whole number's remainder by 2**16 - 1.
    checksum = -(int.from_bytes(summed) + size + tcp) % 0xFFFF
    if len(source) == 4:  # The kernel fills in this header's own checksum.
        header = struct.pack(">BxHxxHBBxx", 0x45, 20 + size, 0x4000, 64, tcp)
    else:
        header = struct.pack(">IHBB", 6 << 28, size, tcp, 64)
    return header + source + destination + segment[:16] + checksum.to_bytes(2) + segment[18:]
