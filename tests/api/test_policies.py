"""OpenSandbox's policies for idleness, renewal and ports."""

from ipaddress import ip_address

import pytest
from opensandbox import SandboxSync

from pinfold import Policy, Rule
from pinfold.network.verdict import judge_address
from tests.support import eventually

IDLE = {"idleTimeoutSeconds": 1, "onIdle": "pause"}


@pytest.fixture
def create(server):
    made = []
    yield lambda **body: made.append(server.create(**body)) or made[-1]
    for id in made:
        server.http.delete(f"/v1/sandboxes/{id}")


def is_paused(server, id):
    return server.status(id)["state"] == "Paused"


def test_an_idle_sandbox_pauses_and_the_next_request_wakes_it(server, create):
    id, other = (
        create(lifecycle={"idlePolicy": IDLE | {"wakeOnAccess": w}}) for w in (True, False)
    )
    assert server.run(id, "sleep 2; echo not paused amid a request") == "not paused amid a request"
    eventually(lambda: is_paused(server, id) and is_paused(server, other))
    assert server.run(id, "echo awake") == "awake"
    assert server.http.get(f"/v1/sandboxes/{other}/proxy/44772/ping").status_code == 409


def test_a_probe_keeps_it_awake(server, create):
    site = "cd /tmp; echo '{\"active\": true}' >p; exec python3 -m http.server 8000"
    policy = IDLE | {"activeProbe": {"port": 8000, "path": "/p"}}
    id = create(lifecycle={"idlePolicy": policy}, entrypoint=["sh", "-c", site])
    eventually(
        lambda: server.http.get(f"/v1/sandboxes/{id}/diagnostics/logs").text.count("GET /p") > 1
    )
    assert not is_paused(server, id)
    server.run(id, "echo '{\"active\": false}' >/tmp/p")
    eventually(lambda: is_paused(server, id))


def test_a_request_renews_it_and_it_has_a_context(server, create):
    id = create(timeout=60, lifecycle={"renewalPolicy": {"extendSeconds": 3600}})
    before = server.http.get(f"/v1/sandboxes/{id}").json()["expiresAt"]
    sandbox = SandboxSync.connect(id, connection_config=server.sdk())
    assert server.http.get(f"/v1/sandboxes/{id}").json()["expiresAt"][:16] > before[:16]
    assert sandbox.get_diagnostic_context().state == "Running"
    sandbox.close()


def test_a_rule_may_name_ports(server, create):
    rules = [{"action": "allow", "ports": [443]}]
    rules += [{"action": "allow", "target": "203.0.113.0/24", "ports": [80, 81]}]
    id = create(networkPolicy={"egress": rules}, credentialProxy={"enabled": True})
    stored = server.http.get(f"/v1/sandboxes/{id}/networkpolicy").json()["policy"]["egress"]
    policy = Policy([Rule(**rule) for rule in stored])
    verdicts = {
        (host, port): judge_address(policy, host, port, ip_address(host)).allowed
        for host in ("203.0.113.9", "2001:db8::1", "10.0.0.1")
        for port in (443, 81, 22)
    }
    allowed = {("203.0.113.9", 443), ("203.0.113.9", 81), ("2001:db8::1", 443)}
    assert {place for place, verdict in verdicts.items() if verdict} == allowed
    vault = {"credentials": [], "bindings": []}
    assert server.http.post(f"/v1/sandboxes/{id}/credential-vault", json=vault).status_code == 201


@pytest.mark.parametrize(("session", "text"), [("task__x1__env", "1\n"), ("chat-7", "1")])
def test_harbors_sandboxes_give_exact_output(server, create, session, text):
    assert server.run(create(metadata={"session_id": session}), "echo 1") == text
