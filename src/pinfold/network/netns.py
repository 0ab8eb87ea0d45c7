"""Work done inside a sandbox's network namespace.

These functions move the calling process into that namespace for good, so each
runs in a freshly forked process. They take the pidfd of a process in there and plain data, and
return `(plain data, descriptors)`. A socket stays in the namespace that it was made in, whoever
holds it afterwards.

The redirect is a convenience, not the barrier: no device in the namespace leads out.

A sandbox with a network stack of its own is *linked*: it lies beyond a device of this namespace,
which routes for it. See `protocol.link`.
"""

from __future__ import annotations

import _socket as socket  # `socket` would take longer to import than all of this takes.
import os

from pinfold.kernel import netlink, nftables
from pinfold.kernel.mounts import CLONE_NEWNET, CLONE_NEWUSER, join_owner, setns, unshare
from pinfold.kernel.pidfd import Pidfd
from pinfold.protocol import OWN_ADDRESS, link
from pinfold.spec.errors import HostError, StateError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    Enter = Callable[..., tuple[Any, list[int]]]
    Subnets = Sequence[str]

# Above the ephemeral range, and far from the ports that people's own servers use.
PROXY_PORT = 61080
REDIRECT_PORT = 61081
RESOLVER_PORT = 61053  # Queries are redirected here, so the sandbox can run a name server too.
DNS_PORT = 53
RELEASED = 0x70696E  # The mark of a SYN that was held back. See handshakes.py.
# With only loopback addresses, getaddrinfo's AI_ADDRCONFIG takes a family to be missing.
OWN_ADDRESSES = {socket.AF_INET: OWN_ADDRESS, socket.AF_INET6: "fd70:696e:666f::1"}
GROUPS = ("224.0.0.0/4", "255.255.255.255/32")  # Multicast and broadcast.

_REFUSED = "nftables refused the redirect ({}); see `pinfold doctor`"


def _join(pidfd: int) -> None:
    try:
        net = Pidfd(pidfd).open("ns/net")
    except ProcessLookupError:
        raise StateError("the sandbox has ended") from None
    if os.path.samestat(os.fstat(net), os.stat("/proc/self/ns/net")):
        raise StateError("the sandbox shares the host's network", "network_shared")
    # bubblewrap may nest a second user namespace, which has no rights over the network.
    join_owner(net)
    setns(net, CLONE_NEWNET)
    os.close(net)


def _bound(address: str, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    try:
        if kind == socket.SOCK_STREAM or address == link.GATEWAY_ADDRESS:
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


def _is_linked() -> bool:
    return any(name == link.DEVICE for _, name in socket.if_nameindex())


def _within(family: int, target: str) -> bytes:
    address, _, prefix = target.partition("/")
    return nftables.to_network(socket.inet_pton(family, address), int(prefix) if prefix else None)


def _rules(family: int, hold: bool, subnets: Subnets) -> list[bytes]:
    """`subnets` are the sandbox's addresses, with their prefixes, on its networks."""

    def spare(target: str) -> bytes:
        return _within(family, target) + nftables.RETURN

    ipv4 = family == socket.AF_INET
    udp, tcp = nftables.protocol(socket.IPPROTO_UDP), nftables.protocol(socket.IPPROTO_TCP)
    dns = nftables.to_port(DNS_PORT) + nftables.redirect(RESOLVER_PORT)
    return [
        *map(spare, [*subnets, *GROUPS] if subnets and ipv4 else []),
        udp + dns,
        tcp + dns,
        spare("127.0.0.0/8" if ipv4 else "::1"),
        spare(OWN_ADDRESSES[family]),
        *([tcp + nftables.hold(RELEASED)] if hold else []),
        tcp + nftables.redirect(REDIRECT_PORT),
        nftables.DROP,  # It fails the sender's call at once, so QUIC falls back without a wait.
    ]


def _load_linked(hold: bool, subnets: Subnets) -> bool:
    """As `_rules`, for packets that come over the link. Members' packets are passed on to it."""
    family, to = socket.AF_INET, nftables.translate
    own, gateway = map(socket.inet_aton, (OWN_ADDRESS, link.GATEWAY_ADDRESS))
    its = nftables.from_address(own)
    udp, tcp = nftables.protocol(socket.IPPROTO_UDP), nftables.protocol(socket.IPPROTO_TCP)
    dns = nftables.to_port(DNS_PORT) + to(gateway, RESOLVER_PORT)
    redirect = tcp + to(gateway, REDIRECT_PORT)
    rules = [
        *(_within(family, each.partition("/")[0]) + to(own) for each in subnets),
        *(_within(family, each) + nftables.RETURN for each in subnets),
        its + udp + dns,
        its + tcp + dns,
        its + _within(family, link.GATEWAY_ADDRESS) + nftables.RETURN,
        *([its + tcp + nftables.hold(RELEASED)] if hold else []),
        its + redirect,
        its + udp + to(gateway, REDIRECT_PORT),  # It is closed, and the sender is told so.
        nftables.DROP,
    ]
    first = nftables.load(family, [its + redirect])  # For a SYN that is released.
    nftables.replace(family, "link", rules, nftables.PREROUTING)
    nftables.replace(family, "members", [its + nftables.masquerade()], nftables.POSTROUTING)
    return first


def _holding(families: list[int]) -> list[tuple[str, socket.socket]]:
    """The sockets with which SYNs are held back. None, if this kernel cannot log packets."""
    try:
        made = [("log", nftables.open_log())]
        for family in families:
            made.append(("raw", socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)))
            made[-1][1].setsockopt(socket.SOL_SOCKET, socket.SO_MARK, RELEASED)
    except OSError:
        return []
    return made


def _load(family: int, hold: bool, subnets: Subnets) -> bool:
    try:
        if _is_linked():
            return _load_linked(hold, subnets)
        return nftables.load(family, _rules(family, hold, subnets))
    except OSError:
        if not hold:
            raise
        return _load(family, False, subnets)


def _redirect(wanted: list[int], hold: bool, subnets: Subnets) -> tuple[list[int], bool, str]:
    """The families that now reach the gateway, whether they did before, and why none, if so."""
    families, resumed, complaint = [], False, ""
    try:
        for family in wanted:
            resumed = not _load(family, hold, subnets)
            families.append(family)
    except OSError as error:  # A kernel can have NAT for IPv4 alone.
        complaint = _REFUSED.format(error.strerror)
    # A family with no redirect gets no route either, so its connections fail at once.
    for family in families:
        try:
            if not _is_linked():
                netlink.add_address(family, OWN_ADDRESSES[family])
            netlink.add_default_route(family)
        except OSError as error:
            raise HostError(
                f"cannot add a route in the sandbox: {error.strerror}", "network_unavailable"
            ) from None
    return families, resumed, "" if families else complaint


def prepare(
    pidfd: int, subnets: Subnets = (), joining: bool = False
) -> tuple[dict[str, object], list[int]]:
    """Set up the redirect and make the gateway's listeners, named in order by `roles`.

    It can be repeated once the earlier listeners are closed, as after a server's restart.
    If it is `joining`, the descriptors of `_handles` come last.
    """
    _join(pidfd)
    linked = _is_linked()
    wanted = [socket.AF_INET] + [socket.AF_INET6] * (not linked and _has_ipv6())
    addresses = [link.GATEWAY_ADDRESS] if linked else ["127.0.0.1", "::1"]
    made = _holding(wanted)
    holds = bool(made)
    families, resumed, problem = _redirect(wanted, holds, subnets)
    if joining and problem:
        raise HostError(f"cannot join a network: {problem}", "network_unavailable")
    made.append(("proxy", _bound(addresses[0], PROXY_PORT)))
    for address in addresses[: len(families) or 1]:
        port = RESOLVER_PORT if families else DNS_PORT
        made.append(("dns", _bound(address, port, socket.SOCK_DGRAM)))
        made.append(("dns-tcp", _bound(address, port)))
        if families:
            made.append(("redirect", _bound(address, REDIRECT_PORT)))
    facts = {"roles": [role for role, _ in made], "ipv6": len(families) == 2, "problem": problem}
    facts |= {"resumed": resumed, "held": families if holds else [], "linked": linked}
    return facts, [listener.detach() for _, listener in made] + (_handles() if joining else [])


def exempt(pidfd: int, subnets: Subnets, held: list[int], joining: bool) -> tuple[None, list[int]]:
    """From now on, these subnets are the ones that the redirect leaves alone."""
    _join(pidfd)
    try:
        _load(socket.AF_INET, socket.AF_INET in held, subnets)
    except OSError as error:
        raise HostError(_REFUSED.format(error.strerror), "network_unavailable") from None
    return None, _handles() if joining else []


def new_namespace() -> tuple[None, list[int]]:
    """The sockets that configure a new network namespace, and that alone keep it."""
    try:
        unshare(CLONE_NEWUSER | CLONE_NEWNET)
    except OSError:
        unshare(CLONE_NEWNET)  # Root may, where there are no user namespaces.
    try:
        with open("/proc/sys/net/ipv6/conf/default/disable_ipv6", "w") as file:
            file.write("1")
    except OSError:
        pass  # The bridge then sends a few solicitations, which nobody can answer.
    return None, [netlink.connect().detach(), nftables.connect().detach()]


def _handles() -> list[int]:
    """The namespace, a socket that configures it, and if it is writable, the sysctl for ping."""
    fds = [os.open("/proc/self/ns/net", os.O_RDONLY), netlink.connect().detach()]
    try:
        fds.append(os.open("/proc/sys/net/ipv4/ping_group_range", os.O_WRONLY))
        with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as file:
            file.write("0")
    except OSError:
        pass  # A container's /proc/sys is read-only.
    return fds


def listen(
    pidfd: int, endpoints: list[tuple[str, int]], mirrored: list[tuple[str, int]], held: list[int]
) -> tuple[None, list[int]]:
    """A listener on each of these loopback endpoints, or none at all.

    From now on, the SYNs that are held back on loopback are those to `mirrored`, in the families
    that are `held`. For a linked sandbox each is on a free port instead, which execd relays to.
    """
    _join(pidfd)
    if _is_linked():
        return None, [_bound(link.GATEWAY_ADDRESS, 0).detach() for _ in endpoints]
    made = [_bound(address, port) for address, port in endpoints]
    for family in held:
        rules = [
            nftables.protocol(socket.IPPROTO_TCP)
            + nftables.to_network(socket.inet_pton(family, address))
            + nftables.to_port(port)
            + nftables.hold(RELEASED)
            for address, port in mirrored
            if (":" in address) == (family == socket.AF_INET6)
        ]
        try:
            nftables.replace(family, "mirrors", rules)
        except OSError:
            pass  # As in `_load`, they are then accepted at once.
    return None, [listener.detach() for listener in made]


def sockets(pidfd: int, family: int, count: int) -> tuple[bool, list[int]]:
    """Whether it is linked, and unconnected sockets with which the host dials the sandbox."""
    _join(pidfd)
    linked = _is_linked()
    family = socket.AF_INET if linked and family == socket.AF_INET6 else family
    return linked, [socket.socket(family).detach() for _ in range(count)]


def was_wanted(pidfd: int) -> tuple[bool, list[int]]:
    """Whether a sandbox with no gateway has tried to get out, by the kernel's own counters.

    A packet had no route, or went to a closed UDP port, as a DNS query to 127.0.0.1 does.
    """
    _join(pidfd)
    with open("/proc/self/net/snmp") as file:
        rows = [line.split() for line in file]
    counts: dict[str, str] = {}
    for names, values in zip(rows[::2], rows[1::2], strict=True):
        counts |= {names[0] + name: value for name, value in zip(names, values, strict=True)}
    if os.path.exists("/proc/self/net/snmp6"):
        with open("/proc/self/net/snmp6") as file:
            counts |= dict(map(str.split, file))
    telling = ["Ip:OutNoRoutes", "Ip6OutNoRoutes", "Udp:NoPorts"]
    telling += ["Icmp:OutDestUnreachs", "Udp:InDatagrams"] * _is_linked()
    return any(counts.get(name, "0") != "0" for name in telling), []
