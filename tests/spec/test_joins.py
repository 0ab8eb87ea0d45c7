import pytest

from pinfold import InvalidError
from pinfold.spec import joins
from pinfold.spec.joins import Join, parse_subnet
from pinfold.spec.sandbox import make_spec
from pinfold.spec.stored import settings_of, spec_from

ID = "0123456789abcdef0123"


def test_names_have_one_spelling_and_an_address_is_set_apart():
    spec = make_spec(join={ID: ["DB", "db.", "my_app-1.internal", "10.0.0.7"]})
    assert spec.join == (Join(ID, ("db", "my_app-1.internal"), "10.0.0.7"),)
    assert spec_from(**settings_of(spec)) == spec


@pytest.mark.parametrize(
    "join",
    [
        [ID],
        {"net": "db"},
        *({ID: bad} for bad in (None, b"db", {"db": 1}, [7], "", "a b", "é", "x" * 64, "127.1")),
        *({ID: bad} for bad in ("localhost", "a.localhost", "1.in-addr.arpa", "fd00::1")),
        {ID: ["10.0.0.2", "10.0.0.3"]},
        {ID: [f"n{number}" for number in range(joins.MAX_NAMES + 1)]},
        {f"{number:020x}": () for number in range(joins.MAX_NETWORKS + 1)},
    ],
)
def test_a_wrong_join_is_refused(join):
    with pytest.raises(InvalidError):
        make_spec(join=join)


def test_the_hosts_network_joins_no_other():
    assert make_spec(join={ID: ()}, network="open").join
    with pytest.raises(InvalidError, match="join"):
        make_spec(join={ID: ()}, network="host")


@pytest.mark.parametrize(
    "text", ["10.0.0.1/24", "10.0.0.0/30", "10.0.0.0/7", "127.0.0.0/24", "198.0.0.0/8", "fd00::/64"]
)
def test_a_wrong_subnet_is_refused(text):
    assert parse_subnet("172.20.0.0/255.255.0.0") == "172.20.0.0/16"
    with pytest.raises(InvalidError, match="subnet"):
        parse_subnet(text)
