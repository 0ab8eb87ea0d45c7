"""What becomes of the settings that are given on re-entering."""

import pytest

from pinfold import InvalidError, Rule, Sandbox
from pinfold.backends.named import settings
from pinfold.backends.named.backend import NamedBackend
from pinfold.spec.sandbox import make_spec
from pinfold.spec.settings import ARGUMENTS
from tests.sandbox.rig import output, refused


def stored(**arguments):
    return settings.to_store(make_spec(**arguments))[0]


def merged(before, **given):
    return settings.merge("dev", before, given)[0]


def test_giving_the_same_again_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "value")
    given = {
        "workspace": tmp_path,
        "ro": ["/opt"],
        "rw": ["/srv"],
        "env": {"A": "1"},
        "alias": {"/a": "a"},
        "volumes": ["v:/v"],
        "memory": "1g",
        "cpus": "500m",
        "allow": ["a.test", "b.test:80"],
        "allow_subdomains": ["c.test"],
        "deny": ["x.c.test", "a.test"],
        "trusted_urls": ["https://t.test"],
        "secrets": ["KEY@b.test:80"],
    }
    before = stored(**given)
    assert merged(before, **given) == before == merged(before)


def test_lists_and_maps_are_added_to_and_other_values_replaced():
    before = stored(ro=["/a", "/b"], env={"A": "1", "B": "1"}, volumes=["v:/v"], memory="1g")
    after = merged(before, rw=["/b"], env={"B": "2"}, volumes=["w:/v:ro", "x:/x"], memory="2g")
    volumes = ["w:/v:ro", "x:/x"]
    assert after == stored(
        ro=["/a"], rw=["/b"], env={"A": "1", "B": "2"}, volumes=volumes, memory="2g"
    )


def test_a_new_allowance_does_not_pass_a_stored_denial_by():
    before = stored(allow=["a.test"], deny=["bad.b.test"])
    rules = merged(before, allow_subdomains=["b.test"], deny=["a.test"])["network"]["rules"]
    assert rules == ["deny a.test", "deny bad.b.test", "allow *.b.test"]
    assert merged(before, network="open")["network"]["default"] == "allow"
    assert merged(before, network="deny")["network"] is None
    with pytest.raises(InvalidError, match="host"):
        merged(stored(network="host"), allow=["a.test"])


FIXED = {
    "workspace": "/tmp",
    "image": "other",
    "user": "nobody",
    "review": True,
    "filesystem": "host",
    "runtime": "gvisor",
    "track_changes": False,
}


@pytest.mark.parametrize("name", settings.FIXED)
def test_what_its_files_depend_on_is_refused_by_name(name, tmp_path):
    with refused("setting_conflict", InvalidError, match=f"^{name} conflicts"):
        merged(stored(workspace=tmp_path, runtime="namespaces"), **{name: FIXED[name]})


def test_every_argument_is_stored():
    in_the_policy = {name for name, row in ARGUMENTS.items() if row.kind == "rules"}
    assert ARGUMENTS.keys() - stored().keys() == {"name", "snapshot"} | in_the_policy


def test_a_running_one_takes_what_can_change_live_and_refuses_the_rest(tmp_path):
    (tmp_path / "data").write_text("seen\n")
    with Sandbox(name="dev") as first:
        with refused("setting_conflict", InvalidError, match="^ro conflicts.*pinfold stop dev"):
            Sandbox(name="dev", ro=[tmp_path], env={"NOT": "applied"})
        Sandbox(name="dev", env={"A": "1"}, cwd="/usr", allow=["a.test"]).close()
        assert output(first, "echo $A $NOT $PWD") == "1 /usr\n"
        assert first.network_policy().rules == (Rule("allow", "a.test"),)
    Sandbox(name="dev", ro=[tmp_path]).close()
    with Sandbox(name="dev") as later:
        assert output(later, f"echo $A $PWD; cat {tmp_path}/data") == "1 /usr\nseen\n"
        assert later.network_policy().rules == (Rule("allow", "a.test"),)


def test_a_setting_with_which_it_cannot_start_is_not_stored():
    Sandbox(name="dev").close()
    with refused("bad_mount", InvalidError):
        Sandbox(name="dev", ro=["/no/such/path"])
    assert NamedBackend().open("dev").info().stored["settings"]["ro"] == []
