"""What one tenant can take of a server. benchmarks/tenants.py has the times."""

import base64
import http.client
import json
import socket
from contextlib import ExitStack, closing

import httpx2
import pytest
from websockets.sync.client import connect

import pinfold
from tests.rigs.server import KEY_HEADER, serving
from tests.support import eventually

QUOTAS = """
tenants.free.api_keys = ["free"]
tenants.small = {api_keys = ["small"], max_buffered_output = "8Mi"}
tenants.slow = {api_keys = ["slow"], max_requests_per_second = 4}
"""
EXECD = "/v1/sandboxes/{id}/proxy/44772"
E2B = {"Publisher": "e2b"}
DAEMON = {"E2b-Sandbox-Id": "{id}"}
INTERPRETER = DAEMON | {"E2b-Sandbox-Port": "49999"}
# A route of each dialect, its headers, and its body around a list or a map.
BODIES = {
    "volumes": ("/v1/sandboxes", {}, lambda n: {"volumes": [{}] * n}),
    "hooks": ("/v1/sandboxes", {}, lambda n: {"lifecycle": {"periodic": [{}] * n}}),
    "fields": ("/v1/pools", {}, lambda n: dict.fromkeys(map(str, range(n)))),
    "moves": (f"{EXECD}/files/mv", {}, lambda n: [{}] * n),
    "modes": (f"{EXECD}/files/permissions", {}, lambda n: dict.fromkeys(map(str, range(n)))),
    "native": ("/v1/sandboxes/{id}/pinfold/git", {}, lambda n: {"args": [0] * n}),
    "e2b": ("/v2/sandboxes", E2B, lambda n: {"templateID": "base", "volumeMounts": [{}] * n}),
    "rpc": ("/filesystem.Filesystem/Stat", DAEMON, lambda n: dict.fromkeys(map(str, range(n)), 0)),
    "code": (
        "/execute",
        INTERPRETER,
        lambda n: {"code": "", "envVars": dict.fromkeys(map(str, range(n)))},
    ),
}


@pytest.fixture(scope="module")
def box(server):
    yield (id := server.create())
    server.http.delete(f"/v1/sandboxes/{id}")


@pytest.fixture(scope="module")
def quotas(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("fairness"), config=QUOTAS, key="free") as running:
        yield running


def ask(server, id, path, headers, key=None, method="POST", **body):
    headers = {name: value.format(id=id) for name, value in headers.items()}
    headers["X-API-Key" if headers else KEY_HEADER] = key or server.key
    headers.setdefault("Content-Type", "application/json")
    request = httpx2.Request(method, server.url + path.format(id=id), headers=headers, **body)
    return server.http.send(request)  # With none of that client's own headers.


@pytest.mark.parametrize("name", BODIES)
def test_a_long_list_or_map_is_refused_before_it_is_validated(server, box, name):
    path, headers, body = BODIES[name]
    short, long, huge = (ask(server, box, path, headers, json=body(n)) for n in (3, 20_000, 70_000))
    assert short.status_code == 400 and "at most" not in short.json()["message"]
    assert long.status_code == 400 and "not 20000" in long.json()["message"]
    assert huge.status_code == (400 if name == "rpc" else 413)
    assert "over 65536 values" in huge.json()["message"]


def test_only_the_first_bad_item_is_reported(server):
    message = server.post(volumes=[{}] * 50).json()["message"]
    assert "volumes.0." in message and "volumes.1." not in message


def test_values_are_counted_in_streams_and_in_utf_16_but_not_in_strings(server, box):
    text = '\\", [{' * 100_000 + "\\"
    run = f"/v1/sandboxes/{box}/pinfold/run"
    done = server.http.post(run, json={"command": "cat", "stdin": text})
    assert done.json()["stdout"] == text
    wide = json.dumps({"command": "\u2200", "env": [0] * 70_000}, ensure_ascii=False)
    assert ask(server, box, run, {}, content=wide.encode("utf-16")).status_code == 413
    message = json.dumps({"process": {"cmd": "true", "args": [0] * 70_000}}).encode()
    headers = DAEMON | {"Content-Type": "application/connect+json"}
    frame = b"\0" + len(message).to_bytes(4) + message
    answer = ask(server, box, "/process.Process/Start", headers, content=frame)
    assert b"over 65536 values" in answer.content


def test_websockets_refuse_too_many_values_and_go_on(server, box):
    base = EXECD.format(id=box)
    terminal = server.http.post(f"{base}/pty", json={"command": "cat"}).json()["session_id"]
    url, key = f"ws://{server.domain}{base}/pty/{terminal}/ws", {KEY_HEADER: server.key}
    with connect(url, additional_headers=key, proxy=None) as line:
        assert json.loads(line.recv())["type"] == "connected"
        for count, kind in ((70_000, "error"), (3, "pong")):
            line.send(json.dumps({"type": "ping", "more": [0] * count}))
            assert json.loads(line.recv())["type"] == kind
    with pinfold.connect(server.url, api_key=server.key) as remote:
        sandbox = remote.get(box)
        with pytest.raises(pinfold.InvalidError) as refusal:
            sandbox.run(["true", *"a" * 70_000])
        assert refusal.value.code == "too_large"
        assert sandbox.run(["true", *"a" * 20_000]).ok


def test_what_would_multiply_in_the_server_is_refused(server, box):
    base = EXECD.format(id=box)

    def search(pattern):
        return server.http.get(f"{base}/files/search", params={"path": ".", "pattern": pattern})

    assert search("{a,b}" * 7).status_code == 200
    assert "over 4096 characters" in search("{a,b}" * 7 + "?" * 900).json()["message"]
    for count, status in ((900, 200), (1100, 431)):
        with closing(http.client.HTTPConnection(server.domain)) as connection:
            connection.request("GET", "/health", headers={f"h{n}": "" for n in range(count)})
            assert connection.getresponse().status == status


def test_long_output_and_long_lines_arrive_whole(server, box):
    data = "é€".encode() * 100_000 + b"\xff\0" + b"0" * 70_001
    command = "yes é€ | tr -d '\\n' | head -c 500000; printf '\\377\\0%070001d' 0"
    done = server.http.post(f"/v1/sandboxes/{box}/pinfold/run", json={"command": command}).json()
    assert base64.b64decode(done["stdoutBase64"]) == data and "stderrBase64" not in done
    assert done["stdout"] == server.run(box, command) == data.decode(errors="replace")


def test_text_is_replaced_across_the_steps_of_a_large_file(server, box):
    server.run(box, "yes aab | tr -d '\\n' | head -c 300000 > /tmp/text")
    change = {"/tmp/text": {"old": "abaab", "new": "-"}}
    answer = server.http.post(f"{EXECD.format(id=box)}/files/replace?verbose=true", json=change)
    before = "aab" * 100_000
    assert answer.json()["/tmp/text"]["replacedCount"] == before.count("abaab")
    assert server.run(box, "cat /tmp/text") == before.replace("abaab", "-")


def run(server, id, command, key):
    return ask(server, id, "/v1/sandboxes/{id}/pinfold/run", {}, key, json={"command": command})


def test_results_lines_and_logs_stay_within_the_tenants_room(quotas):
    small, other, free = (quotas.create(key=key) for key in ("small", "small", "free"))
    flood = "head -c 12M /dev/zero | tr '\\0' a"
    whole, cut = run(quotas, free, flood, "free").json(), run(quotas, small, flood, "small").json()
    assert (len(whole["stdout"]), whole["truncated"]) == (12 << 20, False)
    assert 4 << 20 < len(cut["stdout"]) <= 8 << 20 and cut["truncated"]
    assert quotas.run(free, flood).count("\n") == 0
    assert "".join(lines := quotas.run(small, flood, "small").split("\n")) == whole["stdout"]
    assert len(lines) == 2

    def log_of(id):
        body = {"command": "head -c 3M /dev/zero", "background": True}
        started = ask(quotas, id, f"{EXECD}/command", {}, "small", json=body)
        name = json.loads(started.text.splitlines()[0])["text"]
        get = lambda path: ask(quotas, id, f"{EXECD}/command/{path}", {}, "small", "GET")  # noqa: E731
        eventually(lambda: not get(f"status/{name}").json()["running"])
        return lambda: len(get(f"{name}/logs").content)

    first, second = log_of(small), log_of(other)
    assert (first(), second()) == (1 << 20, 3 << 20)
    for id in (small, other):  # That gives their room back.
        ask(quotas, id, "/v1/sandboxes/{id}", {}, "small", "DELETE")
    last = quotas.create(key="small")
    assert not run(quotas, last, "head -c 6M /dev/zero", "small").json()["truncated"]


def test_unread_replies_fill_only_their_own_tenants_room(quotas):
    small, free = quotas.create(key="small"), quotas.create()
    body = b'{"command":"yes \'\'"}'
    request = (
        f"POST {EXECD.format(id=small)}/command HTTP/1.1\r\nHost: x\r\n{KEY_HEADER}: small\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body
    with ExitStack() as unread:

        def refused():
            if (answer := run(quotas, small, "true", "small")).status_code != 200:
                return answer
            unread.enter_context(socket.create_connection(("127.0.0.1", quotas.port))).send(request)
            return None

        answer = eventually(refused)
        assert (answer.status_code, answer.json()["code"]) == (429, "QUOTA_EXCEEDED")
        assert "max_buffered_output" in answer.json()["message"]
        assert run(quotas, free, "true", "free").status_code == 200
    eventually(lambda: run(quotas, small, "true", "small").status_code == 200)


def test_a_rate_limit_covers_every_dialect_and_only_its_tenant(quotas):
    id = quotas.create(key="slow")
    with quotas.client(None) as client, pinfold.connect(quotas.url, api_key="slow") as remote:
        sandbox = remote.get(id)
        found = ask(quotas, id, "/v1/sandboxes/{id}/endpoints/44772", {}, "slow", "GET").json()
        calls = [
            lambda: ask(quotas, id, "/v1/sandboxes", {}, "slow", "GET"),
            lambda: ask(quotas, "absent", f"{EXECD}/ping", {}, "slow", "GET"),
            lambda: client.get(f"{EXECD.format(id=id)}/ping", headers=found["headers"]),
            lambda: ask(quotas, id, "/v2/sandboxes", E2B, "slow", "GET"),
            lambda: ask(quotas, id, "/health", DAEMON, "slow", "GET"),
        ]
        for call in calls:
            answer = eventually(lambda call=call: (a := call()).status_code == 429 and a)
            assert "max_requests_per_second = 4" in answer.json()["message"]
            assert int(answer.headers["Retry-After"]) > 0
        assert {quotas.http.get("/v1/sandboxes").status_code for _ in range(20)} == {200}

        def attempt(work):
            try:
                return work()
            except pinfold.PinfoldError as error:
                assert error.code == "too_many_requests"
                return None

        eventually(lambda: attempt(lambda: sandbox.run("true")))
        eventually(lambda: attempt(lambda: sandbox.run("true")) is None)
