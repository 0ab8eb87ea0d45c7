"""Today's code reads every version of a running sandbox's manifest, and what goes with it."""

import json
from pathlib import Path

import pytest

from pinfold import Auth, Binding, Credential, Policy, Rule, StateError, Substitution, Vault
from pinfold.backends.local.manifest import decode, encode
from pinfold.spec.limits import Limits
from pinfold.spec.sandbox import make_spec
from pinfold.trees.index import Index
from tests.upgrade.make import HERE

FIRST = (HERE / "running-1/manifest.json").read_bytes()
FOLDERS = sorted(HERE.glob("running-*"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_each_value_arrives_in_its_place(folder):
    spec, layout, base, run, hosting = decode((folder / "manifest.json").read_bytes())
    assert (spec.env, spec.runtime) == ({"MODE": "fixture"}, "bubblewrap")
    assert spec.limits == Limits(memory=256 << 20, cpus=0.5, disk=1 << 30)
    assert spec.network.policy == Policy([Rule("deny", "10.0.0.0/8"), Rule("allow", "a.test")])
    assert spec.vault.credentials == (Credential("token", "not-a-real-token"),)
    [binding] = spec.vault.bindings
    assert (binding.auth, binding.paths) == (Auth.bearer("token"), ("/v1/*",))

    assert (layout.workspace, layout.source, layout.home) == ("/workspace", None, "/root")
    assert (layout.cwd, layout.env["MODE"]) == ("/workspace/", "fixture")
    assert (layout.account, layout.owner, layout.id_swap) == ((0, 0, [0], "/root"), (0, 0), (0, 0))
    assert (layout.image, layout.staged, layout.protected) == (True, True, [])
    assert layout.trees["root"]["layers"][0].endswith("/fs")
    assert layout.trees["root"]["review"] is None
    assert (base.image, base.user, base.layers, base.copies) == (spec.image, None, {}, {})

    assert (run.paused, run.machine, run.disk_baseline > 0) == (True, {}, True)
    assert "etc/hosts" in run.scaffold["root"]
    assert Index.load(str(folder / "root.index")).get("etc/hosts")
    assert [*map(list, hosting.binds)] == [[*layout.writable, "/mnt/data", True]]
    assert (hosting.home, hosting.intercept, hosting.vault_revision) == (None, True, 1)
    assert hosting.authority == b"a certificate and its key"
    assert json.loads(hosting.note)["notes"]["vault"]["Binding api"] == 1


def test_fields_of_one_type_do_not_change_places():
    document = json.loads(FIRST)
    document["layout"] |= {"owner": [1, 2], "id_swap": [3, 4], "staged": False}
    document["base"] |= {"layers": {"root": ["a"]}, "copies": {"/a": "/b"}}
    manifest = decode(json.dumps(document).encode())
    layout = manifest.layout
    assert (layout.owner, layout.id_swap, layout.staged) == ((1, 2), (3, 4), False)
    assert (manifest.base.layers, manifest.base.copies) == ({"root": ["a"]}, {"/a": "/b"})


SUBSTITUTION = Substitution("key", "placeholder", ("query", "body"))
VAULT = Vault(
    [Credential("key", "välue")],
    [Binding("b", ["*.a.test"], Auth.api_key("X-Key", "key"), [SUBSTITUTION], ports=[8443])],
    [("KEY", "placeholder")],
)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"network": "host", "workspace": "/caf\udce9", "filesystem": "host", "gpus": [0, 2]},
        {"network": "open", "deny": ["[::1]:80", "fd00::/8"], "audit": "/a", "secrets": Vault()},
        {"allow": ["a.test:8443"], "trusted_urls": ["http://b.test/"], "secrets": VAULT},
        {"ro": ["/a"], "rw": ["/b"], "alias": {"/c": "."}, "user": 7, "cpus": "1001m", "pids": 9},
    ],
)
def test_every_setting_comes_back_as_it_was(settings):
    manifest = decode(FIRST)._replace(spec=make_spec(**settings))
    manifest = manifest._replace(hosting=manifest.hosting._replace(note=bytes(range(256))))
    assert decode(encode(manifest)) == manifest


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/internals/state.md").read_text()
    document = json.loads(encode(decode(FIRST)))
    sections = [document[name] for name in document.keys() - {"format", "settings"}]
    assert [key for keys in (document, *sections) for key in keys if f"`{key}`" not in page] == []


def damaged():
    yield from (b"", b"[]", b"{}", b"\x80\x04", b'{"format": "not-a-real-token"}', FIRST[:-20])
    document = json.loads(FIRST)
    for name, section in document.items():
        for key in section if name != "format" else ():
            yield json.dumps(document | {name: section | {key: 1e-3}}).encode()
    yield json.dumps(document | {"settings": document["settings"] | {"new": 1}}).encode()


def test_damage_anywhere_is_refused_and_no_secret_is_quoted():
    for data in damaged():
        with pytest.raises(StateError) as caught:
            decode(data)
        assert (str(caught.value), caught.value.code) == ("its manifest is damaged", "sandbox_lost")
        assert caught.value.__context__ is None
