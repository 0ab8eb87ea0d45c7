"""The sandbox's name server. No part of a query goes outside but an allowed name and its type."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rrset
from dns.rdatatype import RdataType

from pinfold.network.enforcer import Enforcer, Target
from pinfold.spec.errors import InvalidError
from pinfold.spec.network import Address, as_address, parse_host

TTL_SECONDS = 10
PROXIED_LOOKUP_SECONDS = 2
# HTTPS and SVCB records are left out: they would offer other addresses and hidden TLS names.
_FORWARDED = (RdataType.SRV, RdataType.TXT, RdataType.MX, RdataType.NS, RdataType.CAA)

_Answer = tuple[dns.rcode.Rcode, list[str]]


def _ask_outside(name: str, kind: RdataType) -> _Answer:
    import dns.resolver  # It is slow to import, and few sandboxes need it.

    try:
        answer = dns.resolver.Resolver().resolve(name + ".", kind, raise_on_no_answer=False)
    except dns.resolver.NXDOMAIN:
        return dns.rcode.NXDOMAIN, []
    except (dns.exception.DNSException, OSError):
        return dns.rcode.SERVFAIL, []
    return dns.rcode.NOERROR, [record.to_text() for record in answer.rrset or ()]


def _of_kind(addresses: Iterable[Address], kind: RdataType) -> list[str]:
    version = {RdataType.A: 4, RdataType.AAAA: 6}.get(kind)
    return [str(address) for address in addresses if address.version == version]


def _reverse(enforcer: Enforcer, name: str, kind: RdataType) -> _Answer:
    """Only members of the sandbox's networks have a name."""
    address = as_address(".".join(reversed(name.split(".")[:-2])))
    network = enforcer.local.network_of(address) if address else None
    names = [*network.names(address)] if address and network else []
    names += [enforcer.local.hostname] * any(own == address for _, own in enforcer.local.joined)
    if not names:
        return dns.rcode.NXDOMAIN, []
    return dns.rcode.NOERROR, [f"{names[0]}."] if kind == RdataType.PTR else []


async def _records(enforcer: Enforcer, text: str, kind: RdataType, ipv6: bool) -> _Answer:
    try:
        name = parse_host(text)
    except InvalidError:
        return dns.rcode.NXDOMAIN, []
    if name.endswith(".in-addr.arpa"):
        return _reverse(enforcer, name, kind)
    if as_address(text) or name.endswith(".ip6.arpa"):
        return dns.rcode.NXDOMAIN, []
    if local := enforcer.local.addresses(name):
        return dns.rcode.NOERROR, _of_kind(local, kind)
    target = Target(name, None, "dns")
    if (approvals := enforcer.may_ask(target)) and approvals.may_approve(name):
        # Nothing is looked up. The question comes with the connection, which has a port.
        known = kind == RdataType.A or ipv6
        return dns.rcode.NOERROR, _of_kind(enforcer.synthetic.addresses(name) * known, kind)
    if not enforcer.record(target, enforcer.judge(target, None)):
        return dns.rcode.NXDOMAIN, []
    if kind in _FORWARDED:
        return await enforcer.look_up(lambda: _ask_outside(name, kind))
    if kind != RdataType.A and not (kind == RdataType.AAAA and ipv6):
        return dns.rcode.NOERROR, []
    return await _addresses(enforcer, name, kind, ipv6)


async def _addresses(enforcer: Enforcer, name: str, kind: RdataType, ipv6: bool) -> _Answer:
    """The real ones if all are public. Otherwise, or if they are of no use, a synthetic one."""
    # Behind a proxy, this machine may be unable to resolve a name that works, or slow to say so.
    proxied = any(enforcer.proxies.choose(name, 0, plain_http=each) for each in (True, False))
    found = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(PROXIED_LOOKUP_SECONDS if proxied else None):
            found = await enforcer.resolve(name)
    if not found and not proxied:
        return dns.rcode.SERVFAIL if found is None else dns.rcode.NXDOMAIN, []
    if not (found and enforcer.may_show(found) and (ipv6 or _of_kind(found, RdataType.A))):
        return dns.rcode.NOERROR, _of_kind(enforcer.synthetic.addresses(name), kind)
    enforcer.answers.add(name, found)
    if kind == (RdataType.A if _of_kind(found, RdataType.A) else RdataType.AAAA):
        enforcer.answers.expect(name)  # Once, though a client asks for both kinds.
    return dns.rcode.NOERROR, _of_kind(found, kind)


async def answer(enforcer: Enforcer, packet: bytes, *, ipv6: bool, udp: bool) -> bytes | None:
    """The reply to a query, or None for what is no query."""
    try:
        query = dns.message.from_wire(packet, question_only=True)
        reply = dns.message.make_response(query, recursion_available=True)
    except (dns.exception.DNSException, ValueError):
        return None
    if query.opcode() != dns.opcode.QUERY or [q.rdclass for q in query.question] != [
        dns.rdataclass.IN
    ]:
        reply.set_rcode(dns.rcode.REFUSED)
    else:
        name, kind = query.question[0].name, query.question[0].rdtype
        text = name.to_text(omit_final_dot=True)
        code, records = await _records(enforcer, text, kind, ipv6)
        reply.set_rcode(code)
        if records:
            # Members come and go, and asking again costs little.
            ttl = 0 if enforcer.local.joined else TTL_SECONDS
            reply.answer.append(dns.rrset.from_text_list(name, ttl, "IN", kind, records))
    return reply.to_wire(max_size=512 if udp else 65535, prefer_truncation=True)
