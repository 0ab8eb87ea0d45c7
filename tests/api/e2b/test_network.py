"""The ways into a sandbox and out of it. Every server here is on loopback."""

import json
import shlex

import pytest
from e2b import ALL_TRAFFIC, CommandExitException, Sandbox, SandboxException, Secret
from websockets.sync.client import connect

from pinfold.api.e2b.network import Outbound
from pinfold.network.verdict import judge_name
from tests.api.e2b.rig import plain
from tests.api.sandboxes.rig import SITE
from tests.api.sandboxes.test_egress import origin  # noqa: F401
from tests.support import eventually


def serve(server, sandbox):
    sandbox.commands.run(f"python3 -c {shlex.quote(SITE)}", background=True, timeout=0)
    with plain(server, {"Host": sandbox.get_host(8000), "X-API-Key": server.key}) as http:
        eventually(lambda: http.get("/").status_code == 200)


def test_a_port_has_a_host_name_under_which_the_api_does_not_answer(server, base):
    serve(server, base)
    host = base.get_host(8000)
    assert host == f"8000-{base.sandbox_id}.localhost:{server.port}"
    with plain(server, {"Host": host, "X-API-Key": server.key}) as http:
        for path in ("/v2/sandboxes?a=b", "/console", "/files?signature=x", "/health"):
            seen = http.get(path).json()
            assert (seen["path"], seen["headers"]["host"]) == (path, host)
            assert "x-api-key" not in seen["headers"]
        assert http.get("/", headers={"Host": base.get_host(8001)}).status_code == 502

    route = {"E2b-Sandbox-Id": base.sandbox_id, "E2b-Sandbox-Port": "8000"}
    with plain(server, route) as http:
        reply = http.get("/console")
        assert reply.json()["path"] == "/console"
        assert reply.headers["Content-Security-Policy"] == "sandbox"
        assert reply.headers["Cache-Control"] == "no-store"
        with connect(f"ws://{server.domain}/ws", additional_headers=route, proxy=None) as ws:
            assert json.loads(ws.recv())["path"] == "/ws"


def test_a_private_sandbox_s_ports_need_its_traffic_token(server, base):
    network = {"allow_public_traffic": False, "mask_request_host": "app.test:${PORT}"}
    naps = {"on_timeout": "pause", "auto_resume": True}
    with Sandbox.create(network=network, lifecycle=naps) as sandbox:
        assert sandbox.get_info().network == network
        serve(server, sandbox)
        sandbox.pause()
        with plain(server, {"Host": sandbox.get_host(8000)}) as http:

            def get(token):
                return http.get("/", headers={"E2B-Traffic-Access-Token": token})

            assert [get(t).status_code for t in ("", base.traffic_access_token)] == [403, 403]
            assert not sandbox.is_running()
            headers = get(sandbox.traffic_access_token).json()["headers"]
    assert headers["host"] == "app.test:8000" and "e2b-traffic-access-token" not in headers


def reaches(sandbox, site):
    code = f"import urllib.request; urllib.request.urlopen('http://{site.target}/')"
    before = len(site.seen)
    try:
        sandbox.commands.run(f'python3 -c "{code}"')
    except CommandExitException as error:
        assert "urllib.error" in error.stderr
    return len(site.seen) > before


def test_rules_are_enforced_shown_and_replaced(server, origin):  # noqa: F811
    with Sandbox.create(allow_internet_access=False) as sandbox:
        policy = server.http.get(f"/v1/sandboxes/{sandbox.sandbox_id}/networkpolicy").json()
        assert policy["mode"] == "deny_all" and not reaches(sandbox, origin)
        assert sandbox.get_info().allow_internet_access is False

        rules = {"allow_out": [origin.target], "deny_out": [ALL_TRAFFIC]}
        sandbox.update_network(rules)
        assert reaches(sandbox, origin)
        with pytest.raises(SandboxException, match="--allow-network"):
            sandbox.update_network({"allow_out": ["192.168.0.0/16"]})
        with pytest.raises(SandboxException, match="create it with"):
            sandbox.update_network({"rules": {"a.test": [{"transform": {"headers": {"A": "b"}}}]}})
        assert sandbox.get_info().network == rules | {"allow_public_traffic": True}
        sandbox.update_network({"allow_internet_access": False})
        assert not reaches(sandbox, origin)


def test_a_rule_adds_a_header_that_the_sandbox_and_the_api_never_show(server, origin):  # noqa: F811
    def network(value):
        rules = [{"transform": {"headers": {name: value}}} for name in ("x-token", "X-Token")]
        return {"allow_out": lambda given: [*given.rules], "rules": {origin.target: rules}}

    with Sandbox.create(network=network("the-first-secret")) as sandbox:
        assert reaches(sandbox, origin)
        assert origin.seen[-1][1].get_all("X-Token") == ["the-first-secret"]
        shown = str(sandbox.get_info()) + sandbox.commands.run("env").stdout + server.log()
        assert "X-Token" in shown and "the-first-secret" not in shown
        with pytest.raises(SandboxException, match="Give the value itself"):
            sandbox.update_network(network("Bearer ${e2b.identity.tokens.name}"))
        sandbox.update_network(network("the-second-secret"))
        assert reaches(sandbox, origin) and origin.seen[-1][1]["X-Token"] == "the-second-secret"
        sandbox.update_network({"allow_out": [origin.target]})
        assert reaches(sandbox, origin) and "X-Token" not in origin.seen[-1][1]


@pytest.mark.parametrize(
    ("settings", "internet", "allowed"),
    [
        ({"denyOut": ["a.test"]}, None, "bc"),
        ({"allowOut": ["a.test"]}, None, "abc"),
        ({"allowOut": ["a.test"], "denyOut": ["a.test", "b.test"]}, True, "ac"),
        ({"allowOut": ["a.test", "*.b.test"], "denyOut": [ALL_TRAFFIC]}, None, "a"),
        ({"allowOut": ["b.test"]}, False, "b"),
        ({"allowOut": [ALL_TRAFFIC], "denyOut": ["a.test"]}, None, "abc"),
        ({}, False, ""),
    ],
)
def test_what_is_allowed_wins_over_what_is_denied(settings, internet, allowed):
    policy = Outbound(**settings).egress(internet).policy()
    assert "".join(n for n in "abc" if judge_name(policy, f"{n}.test", 443).allowed) == allowed
    assert all(rule.addresses is None for rule in policy.rules)


def test_the_other_dialect_s_token_for_ports_does_not_reach_code_contexts(server):
    with Sandbox.create(network={"allow_public_traffic": False}) as sandbox:
        endpoint = server.http.get(f"/v1/sandboxes/{sandbox.sandbox_id}/endpoints/8000").json()
        tokens = endpoint["headers"]["OpenSandbox-Secure-Access"], sandbox.traffic_access_token
        with plain(server, {"Host": sandbox.get_host(49999)}) as http:
            got = [http.get("/contexts", headers={"E2B-Traffic-Access-Token": t}) for t in tokens]
    assert [reply.status_code for reply in got] == [401, 200]


def test_a_stored_secret_reaches_its_host_and_no_record(server, origin, unique):  # noqa: F811
    Secret.create(unique.upper(), "first")
    assert Secret.update(unique, f"hidden-{unique}").version == 2
    random = Secret.create(f"r-{unique}", "other", randomized_placeholder=True)

    def network(*secrets):
        headers = {"X-Key": " ".join(map(Secret.fill, secrets))}
        rules = {origin.target: [{"transform": {"headers": headers}}]}
        return {"allow_out": [origin.target], "rules": rules}

    with Sandbox.create(network=network(unique, random)) as sandbox:
        assert reaches(sandbox, origin) and origin.seen[-1][1]["X-Key"] == f"hidden-{unique} other"
    if hasattr(server, "home"):
        files = server.home.glob("server/records.db*")
        assert not any(b"hidden-" in file.read_bytes() for file in files)
    assert unique in [each.name for each in Secret.list().next_items()]
    assert Secret.destroy(unique)
    for name in (unique, random.name):
        with pytest.raises(SandboxException, match="there is no secret"):
            Sandbox.create(network=network(name))
