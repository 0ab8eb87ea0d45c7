"""The cluster's decisions that need no I/O."""

from collections import Counter
from ipaddress import ip_address, ip_network

import pytest

from pinfold import InvalidError
from pinfold.network.enforcer import Enforcer, Target
from pinfold.network.settings import GatewayLimits
from pinfold.network.verdict import OperatorRanges
from pinfold.network.verdict_log import VerdictLog
from pinfold.service.cluster.discovery import NodeEndpoint, sightings
from pinfold.service.cluster.placement import HEAD_START, Candidate, Wish, choose, share
from pinfold.service.cluster.reports import Report, Stock
from pinfold.service.node.checks import check_policy
from pinfold.service.settings import load
from pinfold.spec.network import Policy, Rule
from pinfold.spec.secrets import Vault
from tests.sandbox.rig import refused


def node(name, used=0, most=100, warm=0, **more):
    pools = {"t/p": Stock(version=0, warm=warm, settled=True)}
    return Candidate(name, Report(used=used, most=most, pools=pools, **more))


@pytest.mark.parametrize(
    ("wish", "winner", "loser"),
    [
        (Wish(), node("a", 20, 1000), node("b", 10, 100)),
        (Wish(image="i"), node("a", HEAD_START - 1, images={"i"}), node("b")),
        (Wish(image="i"), node("a"), node("b", HEAD_START + 1, images={"i"})),
        (Wish(near="a"), node("a", 5), node("b")),
        (Wish(pool="t/p"), node("a", 90, warm=1), node("b")),
        (Wish(pool="t/p"), node("a", 99), node("b", 100, warm=1)),
        (Wish(gpus=1), node("a", 100, gpus=1), node("b")),
        (Wish(memory=9), node("a", 50, memory=9), node("b", memory=8)),
        (Wish(), node("a", 50), Candidate("b", Report(most=100), fresh=False)),
    ],
)
def test_the_node_that_suits_best_is_chosen(wish, winner, loser):
    assert choose([winner, loser], wish) is choose([loser, winner], wish) is winner


def test_a_burst_between_two_reports_is_spread():
    nodes = [node("a", warm=2), node("b"), node("c")]
    for _ in range(30):
        choose(nodes, Wish(pool="t/p")).sent["t/p"] += 1
    assert [each.sent.total() for each in nodes] == [10, 10, 10]


def test_nodes_shares_of_a_pool_add_up_and_small_pools_do_not_pile_up():
    for total in range(12):
        shares = [share(total, "p", name, "abcde") for name in "abcdef"]
        assert sum(shares) == total and shares[5] == 0 and max(shares) - min(shares[:5]) <= 1
    hosts = Counter(n for pool in range(60) for n in "abc" if share(1, str(pool), n, "abc"))
    assert min(hosts[name] for name in "abc") >= 10


def test_endpoint_slices_tell_ready_from_draining_from_silent():
    def pod(name, host, **conditions):
        return {"addresses": [host], "conditions": conditions, "targetRef": {"name": name}}

    ports = [{"name": "http", "port": 8080}, {"name": "peer", "port": 8443}]
    pods = [
        pod("up", "10.0.0.1", ready=True, serving=True, terminating=False),
        pod("going", "10.0.0.2", ready=False, serving=True, terminating=True),
        pod("cut", "10.0.0.3", ready=False, serving=False),
    ]
    items = [
        {"ports": ports, "endpoints": pods},
        {"ports": ports, "endpoints": [pod("up", "10.0.0.9", ready=False)]},
        {"ports": None, "endpoints": None},
    ]
    assert sightings({"items": items}) == {
        "up": NodeEndpoint("10.0.0.1", 8443, True, True),
        "going": NodeEndpoint("10.0.0.2", 8443, True, False),
        "cut": NodeEndpoint("10.0.0.3", 8443, False, False),
    }


@pytest.mark.parametrize(
    ("address", "allowed"),
    [
        ("10.96.0.1", False),
        ("fd00::1", False),
        ("10.1.2.3", True),
        ("203.0.113.9", False),
        ("64:ff9b::203.0.113.9", False),
        ("203.0.113.200", True),
    ],
)
def test_naming_a_host_does_not_open_the_operators_network(address, allowed):
    """Only verdicts: nothing is looked up or dialled."""
    policy, limits = Policy((Rule("allow", "db.svc.test"),), "deny"), GatewayLimits()
    enforcer = Enforcer(policy, Vault(), VerdictLog(limits, None), limits, {}, False)
    asked = Target("db.svc.test", 5432, "proxy"), ip_address(address)
    assert enforcer.judge(*asked).allowed
    enforcer.operator_ranges = OperatorRanges(
        (ip_network("10.1.0.0/16"),), (ip_network("203.0.113.0/25"),)
    )
    assert enforcer.judge(*asked).allowed is allowed


def test_a_rule_for_the_clusters_public_range_is_refused():
    policy = Policy((Rule("allow", "203.0.113.9"),), "deny")
    check_policy(load(None, {}), policy)
    with refused("network_target_forbidden", InvalidError, match="--allow-network"):
        check_policy(load(None, {"cluster_networks": ["203.0.113.0/25"]}), policy)


NODE = {"role": "node", "database": "postgresql://db/x", "api_keys": ["k"]}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"database": "mysql://u:hunter2@db/x"}, "postgresql://USER"),
        ({"database": "postgresql://u:a@hunter2@db/x"}, "percent-encoded"),
        ({"database": "postgresql://u:hunter2/x"}, "postgresql://USER"),
        ({"database": "hunter2"}, "postgresql://USER"),
        ({"role": "node", "api_keys": ["k"]}, "needs PostgreSQL"),
        ({"lost_after": 60}, "lost_after is for a cluster"),
        (NODE | {"api_keys": []}, "the same keys"),
        (NODE | {"role": "api"}, "--node-service or --node"),
        (NODE | {"nodes": ["a:b:c"]}, "HOST"),
        (NODE | {"snapshot_repository": "team/snapshots"}, "registry's host"),
        (NODE | {"snapshot_repository": "https://u:hunter2@r.test/x"}, "no scheme"),
    ],
)
def test_a_bad_setting_is_refused_without_repeating_a_password(given, said):
    with pytest.raises(InvalidError, match=said) as refused:
        load(None, given)
    assert "hunter2" not in str(refused.value)
