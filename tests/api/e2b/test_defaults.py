"""What programs take for granted of E2B's own sandboxes."""

import pytest
from e2b import CommandExitException, Sandbox

from pinfold import connect
from tests.api.e2b.rig import daemon, plain
from tests.support import eventually


def test_the_usual_directories_variables_and_kernels(server, base):
    show = "echo $E2B_SANDBOX $E2B_SANDBOX_ID $E2B_TEMPLATE_ID"
    expected = f"true {base.sandbox_id} code-interpreter-v1"
    assert base.commands.run(f"touch /app/a /workspace/b && {show}").stdout.strip() == expected
    assert "".join(base.run_code(show, language="bash").logs.stdout).strip() == expected
    with daemon(server, base) as http:
        assert (
            http.get("/envs").json().items() >= {"FROM_CREATE": "1", "E2B_SANDBOX": "true"}.items()
        )
        assert http.get("/metrics").json()["mem_total"] == 2 << 30


def test_an_image_becomes_the_default_by_its_name(server):
    with connect(server.url, server.key) as client:
        client.images.tag("test-busybox", "e2b-default")
        try:
            with Sandbox.create() as sandbox:
                assert sandbox.commands.run("whoami", user="root").stdout == "root\n"
        finally:
            client.images.remove("e2b-default", force=True)


def test_a_page_of_any_origin_can_use_a_signed_url_with_a_range(server, base):
    base.files.write("ranged", "0123456789")
    page = {"Origin": "https://page.test"}
    with plain(server, page) as http:
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "range",
        }
        assert http.options(base.upload_url("new"), headers=asking).status_code == 200
        answer = http.get(base.download_url("ranged"), headers={"Range": "bytes=2-4"})
        assert (answer.status_code, answer.text) == (206, "234")
        assert answer.headers["Access-Control-Allow-Origin"] == "*"
        assert "Access-Control-Allow-Origin" not in http.get("/v2/sandboxes").headers


def test_a_command_that_has_just_ended_is_still_found(base):
    handle = base.commands.run("exit 5", background=True)
    eventually(lambda: handle.pid not in [each.pid for each in base.commands.list()])
    with pytest.raises(CommandExitException, match="code 5"):
        base.commands.connect(handle.pid).wait()


def test_metrics_are_taken_unasked_and_can_be_had_for_many(server, base):
    with plain(server, {"X-API-Key": server.key}) as http:
        found = http.get(f"/sandboxes/metrics?sandbox_ids={base.sandbox_id},gone").json()
    assert [*found["sandboxes"]] == [base.sandbox_id]
    counts = [len(base.get_metrics())]
    eventually(lambda: counts.append(len(base.get_metrics())) or counts[-1] > counts[-2] + 1)


def test_an_unknown_field_is_refused_unless_it_is_null(server):
    with plain(server, {"X-API-Key": server.key}) as http:
        assert http.post("/sandboxes", json={"templateID": "base", "new": 0}).status_code == 400
        made = http.post("/sandboxes", json={"templateID": "base", "new": None})
        assert http.delete(f"/sandboxes/{made.json()['sandboxID']}").status_code == 204
