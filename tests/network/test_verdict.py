"""The verdict as a pure function. No address in this file is ever dialled."""

from ipaddress import IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.network.verdict import judge_address, judge_claim, judge_name
from pinfold.spec.network import Policy, Rule, patched


def within(*networks):
    return st.one_of([st.ip_addresses(network=network) for network in networks])


def policy(*lines, default="deny"):
    return Policy(tuple(Rule(*line.split()) for line in lines), default)


def allowed(rules, address, host="a.example", port=443, **options):
    return judge_address(rules, host, port, ip_address(address), **options).allowed


local = within("127.0.0.0/8", "169.254.0.0/16", "::1/128", "fe80::/10", "fd00:ec2::254/128")
private = within("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/16", "fc00::/8")
public = within("203.0.113.0/24", "2001:db8::/120", "8.0.0.0/8")
addresses = local | private | public
names = st.sampled_from(["example", "a.example", "b.a.example", "aexample", "a.example.org"])
ports = st.sampled_from([22, 80, 443])
actions = st.sampled_from(["allow", "deny"])
wide_targets = st.sampled_from(["0.0.0.0/0", "::/0", "*.example", "*.a.example:443", "0.0.0.0/1"])
vague_targets = (
    wide_targets
    | names
    | st.builds("{}:{}".format, names, ports)
    | st.sampled_from(["127.0.0.0/8", "169.254.0.0/16", "fe80::/10", "10.0.0.0/8", "8.0.0.0/8"])
)
targets = vague_targets | addresses.map(str)


def policies(targets=targets):
    return st.builds(Policy, st.lists(st.builds(Rule, actions, targets), max_size=6), actions)


@given(policies(vague_targets), names, ports, local, st.booleans())
def test_no_name_or_range_opens_a_local_address(rules, name, port, address, allow_private):
    for host in (name, str(address)):
        assert not allowed(rules, address, host, port, allow_private=allow_private)


@given(policies(vague_targets), names, addresses)
def test_no_name_or_range_opens_one_of_the_hosts_own_addresses(rules, name, address):
    assert not allowed(rules, address, name, own=True, allow_private=True)


@given(policies(wide_targets), names, private)
def test_no_wildcard_or_default_opens_a_private_address(rules, name, address):
    assert not allowed(rules, address, name)


@given(private)
def test_an_exact_name_a_private_range_or_the_operator_opens_a_private_address(address):
    assert allowed(policy("allow a.example"), address)
    assert allowed(
        policy(f"allow {ip_address(address.packed[:2] + bytes(len(address.packed) - 2))}/16"),
        address,
        str(address),
    )
    assert allowed(policy("allow *.example"), address, allow_private=True)


@given(policies(), addresses, ports, st.booleans())
def test_a_first_rule_that_gives_the_address_decides(rules, address, port, own):
    for action in ("allow", "deny"):
        first = patched(rules, [Rule(action, str(address))])
        assert allowed(first, address, str(address), port, own=own) == (action == "allow")


@given(policies(), names, ports, addresses)
def test_what_may_be_dialled_may_be_looked_up(rules, name, port, address):
    if allowed(rules, address, name, port):
        assert judge_name(rules, name, port).allowed
    on_some_port = any(judge_name(rules, name, each).allowed for each in (22, 80, 443, 1))
    assert judge_name(rules, name, None).allowed == on_some_port


@given(policies(), targets, st.integers(0, 6), names, ports, addresses)
def test_adding_a_denial_anywhere_never_allows_more(rules, target, at, name, port, address):
    more = Policy((*rules.rules[:at], Rule("deny", target), *rules.rules[at:]), rules.default)
    for host in (name, str(address)):
        assert allowed(more, address, host, port) <= allowed(rules, address, host, port)


@given(policies(), names, public)
def test_a_trusted_name_is_allowed_whatever_the_rules(rules, name, address):
    assert allowed(Policy(rules.rules, rules.default, (Rule("allow", name),)), address, name)


@given(within("127.0.0.0/8", "169.254.0.0/16", "10.0.0.0/8", "8.0.0.0/8"))
def test_an_ipv4_address_cannot_hide_inside_an_ipv6_one(address):
    rules = policy("deny 8.0.0.0/8", default="allow")
    forms = [f"::ffff:{address}", f"64:ff9b::{address}", f"::{address}"]
    for form in (*forms, IPv6Address(b"\x20\x02" + address.packed + bytes(10))):
        assert not allowed(rules, form)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "224.0.0.1", "ff02::1", "255.255.255.255"])
def test_an_address_that_is_no_destination_is_denied_even_by_name(address):
    assert not allowed(policy(f"allow {address}", default="allow"), address, address)


def test_a_wildcard_covers_any_depth_but_not_its_own_domain():
    rules = policy("deny bad.example", "allow *.example")
    hosts = ["a.example", "c.b.a.example", "example", "aexample", "bad.example", "a.example.org"]
    assert [h for h in hosts if judge_name(rules, h, 443).allowed] == hosts[:2]


def test_the_earlier_of_a_name_and_a_range_wins():
    assert allowed(policy("allow a.example", "deny 0.0.0.0/0"), "203.0.113.5")
    assert not allowed(policy("deny 0.0.0.0/0", "allow a.example"), "203.0.113.5")
    assert not allowed(policy("allow 0.0.0.0/0"), "203.0.113.5")


@given(policies(), names, names)
def test_a_connection_to_one_name_cannot_claim_another(rules, name, claimed):
    assert judge_claim(rules, name, 443, claimed).allowed == (name == claimed)
