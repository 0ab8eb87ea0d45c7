"""A network between sandboxes, as the kernel has it: a bridge, alone in a network namespace.

Only two netlink sockets hold that namespace. It has no address, no route and no process. Each
member has a veth pair to the bridge, and a filter on the bridge's end, out of the member's reach.

This process needs no privilege: it is outside the user namespaces that own the bridge and the
members, and its user made them, which gives it every capability in each.
"""

from __future__ import annotations

import errno
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import TYPE_CHECKING

from pinfold.kernel import netlink, nftables
from pinfold.network import netns
from pinfold.protocol import link
from pinfold.spec.errors import HostError, StateError, raise_if_exhausted

if TYPE_CHECKING:
    from pinfold.network.netns import Enter

MTU = 1500
_BRIDGE_INDEX = 1000  # Tunnel modules put devices of their own into each new namespace.
_CARRIER_SECONDS = 5
_IPV4, _ARP = b"\x08\x00", b"\x08\x06"
_ARP_FOR_IPV4 = b"\0\1" + _IPV4 + b"\6\4"


def hardware_address(address: IPv4Address) -> bytes:
    """It follows from the address, so the members' ARP caches stay right when that is reused."""
    return b"\x02\x70" + address.packed


def port_rules(own: IPv4Interface) -> list[bytes]:
    """A member may send only as itself, and only to the network.

    A receiver would otherwise accept packets for its addresses on other networks, and if the host's
    sysctls say so, which a new namespace inherits, forward them or pass them to its loopback.
    """
    has, mac = nftables.frame_has, hardware_address(own.ip)

    def within(offset: int, network: IPv4Network) -> bytes:
        return has(offset, network.network_address.packed, network.netmask.packed)

    # 0x45 is a header without options, such as a source route.
    packet = has(6, mac + _IPV4 + b"\x45") + has(26, own.ip.packed)
    targets = own.network, *map(IPv4Network, netns.GROUPS)
    arp = has(6, mac + _ARP + _ARP_FOR_IPV4) + has(22, mac + own.ip.packed)
    rules = [packet + within(30, target) for target in targets] + [arp + within(38, own.network)]
    return [rule + nftables.ACCEPT for rule in rules]


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise_if_exhausted(error)
        raise HostError(
            f"cannot {doing}: {error.strerror}. Networks need a kernel with veth, bridge and "
            "nftables; see `pinfold doctor`",
            "network_unavailable",
        ) from None


class Bridge:
    """Safe from any thread. `fds` are those of an earlier one, and become this one's."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._lock = threading.Lock()
        self._links, self._filters = (socket.socket(fileno=fd) for fd in fds)
        self._links.setblocking(True)  # Whatever default timeout the program has set.
        self._filters.setblocking(True)

    @classmethod
    def make(cls, enter: Enter) -> Bridge:
        """`enter` runs a function of `netns` in a new process."""
        with _explained("make a network"), ExitStack() as failing:
            self = cls(enter(netns.new_namespace)[1])
            failing.callback(self.close)
            netlink.add_bridge(self._links, "bridge", _BRIDGE_INDEX)
            failing.pop_all()
        return self

    @property
    def fds(self) -> list[int]:
        """Traffic flows for as long as any process holds one of these."""
        return [self._links.fileno(), self._filters.fileno()]

    def connect(self, inside: Inside, device: str, address: IPv4Interface) -> str:
        """Give a sandbox a device on the bridge. Returns the port's name, once packets pass."""
        port, mac = f"p{os.urandom(7).hex()}", hardware_address(address.ip)
        with _explained("join the network"), ExitStack() as failing:
            with self._lock:
                self._require_open()
                netlink.add_veth(
                    self._links, port, _BRIDGE_INDEX, device, mac, inside.namespace, MTU
                )
                failing.callback(self.disconnect, port, remove=True)
                nftables.filter_device(self._filters, port, port_rules(address))
                netlink.set_up(self._links, port, True)
            inside.configure(device, address)
            # The kernel notes a carrier in the background. A first ARP request that came too soon
            # would be repeated only after a second.
            deadline = time.monotonic() + _CARRIER_SECONDS
            while not (self._carries(port) and inside.carries(device)):
                if time.monotonic() > deadline:
                    raise OSError(errno.ENETDOWN, os.strerror(errno.ENETDOWN))
                time.sleep(0.0002)
            failing.pop_all()
        return port

    def _require_open(self) -> None:
        if self._links.fileno() < 0:
            raise StateError("the network is closed", "network_not_found")

    def _carries(self, port: str) -> bool:
        with self._lock:
            self._require_open()
            return netlink.link_state(self._links, port)[1]

    def disconnect(self, port: str, remove: bool) -> None:
        """Removing the devices takes far longer, and an ended sandbox's go by themselves."""
        with self._lock, _explained("leave the network"):
            if self._links.fileno() < 0:
                return
            try:
                netlink.set_up(self._links, port, False)  # Before its filter goes.
                if remove:
                    netlink.delete_link(self._links, port)
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
            with suppress(FileNotFoundError):
                nftables.unfilter_device(self._filters, port)

    def close(self) -> None:
        with self._lock:
            self._links.close()
            self._filters.close()


class Inside:
    """A brief hold on a sandbox's network namespace, by descriptors that `netns` gave."""

    def __init__(self, fds: Sequence[int]) -> None:
        self.namespace, links, *self._ping = fds
        self._links = socket.socket(fileno=links)
        self._links.setblocking(True)

    def configure(self, device: str, address: IPv4Interface) -> None:
        index, subnet = netlink.link_state(self._links, device)[0], address.network
        netlink.forgo_ipv6(self._links, device)
        netlink.add_subnet(
            self._links, index, address.ip.packed, subnet.prefixlen, subnet.broadcast_address.packed
        )
        with suppress(OSError):  # There is one only if the sandbox has a network stack of its own.
            netlink.link_state(self._links, link.DEVICE)
            netlink.forward_from(self._links, device)
        netlink.set_up(self._links, device, True)
        for group in map(IPv4Network, netns.GROUPS):
            netlink.add_route(self._links, index, group.network_address.packed, group.prefixlen)
        for fd in self._ping:
            # Written from here, the range is in the host's ids. The sandbox's are not adjacent.
            with open("/proc/self/gid_map") as file:
                rows = [[*map(int, line.split())] for line in file]
            low, high = min(rows, key=lambda row: row[1]), max(rows, key=lambda row: row[1])
            with suppress(OSError):
                os.pwrite(fd, b"%d %d" % (low[0], min(high[0] + high[2], 2**31) - 1), 0)

    def carries(self, device: str) -> bool:
        return netlink.link_state(self._links, device)[1]

    def close(self) -> None:
        self._links.close()
        for fd in (self.namespace, *self._ping):
            os.close(fd)


def trial() -> str:
    """What keeps a bridge from working, or nothing. It moves the process into new namespaces."""
    try:
        links, filters = (socket.socket(fileno=fd) for fd in netns.new_namespace()[1])
    except OSError as error:
        return f"cannot be tried ({error.strerror})"
    own, here = IPv4Interface("192.0.2.2/24"), os.open("/proc/self/ns/net", os.O_RDONLY)
    try:
        netlink.add_bridge(links, "bridge", _BRIDGE_INDEX)
        netlink.add_veth(links, "port", _BRIDGE_INDEX, "eth1", hardware_address(own.ip), here, MTU)
        nftables.filter_device(filters, "port", port_rules(own))
    except OSError as error:
        return f"no bridge with a filtered port ({error.strerror})"
    return ""
