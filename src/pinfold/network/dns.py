"""The sandbox's name server. No part of a query goes outside but an allowed name and its type."""

from __future__ import annotations

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rrset
from dns.rdatatype import RdataType

from pinfold.network.enforcer import Enforcer, Target
from pinfold.network.synthetic_addresses import SyntheticAddresses
from pinfold.spec.errors import InvalidError
from pinfold.spec.network import as_address, parse_host

TTL_SECONDS = 10
# HTTPS and SVCB records are left out: they would offer real addresses and hidden TLS names.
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


async def _records(
    enforcer: Enforcer, synthetic: SyntheticAddresses, text: str, kind: RdataType, ipv6: bool
) -> _Answer:
    try:
        name = parse_host(text)
    except InvalidError:
        return dns.rcode.NXDOMAIN, []
    if text.lower().rpartition(".")[2] == "localhost":
        return dns.rcode.NOERROR, ["127.0.0.1"] if kind == RdataType.A else []
    if as_address(name) or name.endswith((".in-addr.arpa", ".ip6.arpa")):
        return dns.rcode.NXDOMAIN, []
    target = Target(name, None, "dns")
    if not enforcer.record(target, enforcer.judge(target, None)):
        return dns.rcode.NXDOMAIN, []
    if kind in _FORWARDED:
        return await enforcer.look_up(lambda: _ask_outside(name, kind))
    if kind != RdataType.A and not (kind == RdataType.AAAA and ipv6):
        return dns.rcode.NOERROR, []
    # Behind a proxy, this machine may be unable to resolve a name that works.
    proxied = any(enforcer.proxies.choose(name, 0, plain_http=each) for each in (True, False))
    if not proxied and not (found := await enforcer.resolve(name)):
        return dns.rcode.SERVFAIL if found is None else dns.rcode.NXDOMAIN, []
    return dns.rcode.NOERROR, [str(synthetic.addresses(name)[kind == RdataType.AAAA])]


async def answer(
    enforcer: Enforcer, synthetic: SyntheticAddresses, packet: bytes, *, ipv6: bool, udp: bool
) -> bytes | None:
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
        code, records = await _records(enforcer, synthetic, text, kind, ipv6)
        reply.set_rcode(code)
        if records:
            reply.answer.append(dns.rrset.from_text_list(name, TTL_SECONDS, "IN", kind, records))
    return reply.to_wire(max_size=512 if udp else 65535, prefer_truncation=True)
