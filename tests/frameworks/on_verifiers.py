"""verifiers' own E2B runtime, with no special option."""

import pytest
from verifiers.v1.runtimes.e2b import E2BConfig, E2BRuntime

from tests.api.e2b.rig import variables
from tests.rigs.server import serving
from tests.rigs.services import services_rootfs


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(tmp_path, images={"base-image": services_rootfs()}) as server:
        for name, value in variables(server).items():
            monkeypatch.setenv(name, value)
        yield server


async def test_its_e2b_runtime_builds_a_template_and_works(server):
    for _ in range(2):  # The second finds the template.
        runtime = E2BRuntime(E2BConfig(image="base-image", allow=[], creates_per_sec=None))
        await runtime.start()
        await runtime.write("in/data", b"\xff\n")
        assert await runtime.read("in/data") == b"\xff\n"
        assert (await runtime.run(["sh", "-c", "pwd; seq $N"], {"N": "2"})).stdout == "/app\n1\n2\n"
        assert (await runtime.run_program(["sh", "-c", "exit 3"], {})).exit_code == 3
        process = await runtime.open_process(["head", "-c2"], {})
        await process.write(b"ab")
        assert b"".join([piece async for piece in process.stdout]) == b"ab"
        await runtime.prepare_execution([])
        policy = server.http.get(f"/v1/sandboxes/{runtime.info.id}/networkpolicy").json()
        assert policy["mode"] == "deny_all"
        await runtime.teardown()
    listed = server.http.get("/v2/templates").json()
    assert [each["buildCount"] for each in listed] == [1]
