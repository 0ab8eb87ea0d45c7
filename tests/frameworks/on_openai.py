"""OpenAI's Agents SDK, on a session of its own and with a scripted model."""

import io
import json
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

from pinfold.openai_agents import Client, Options
from tests.rigs.server import serving
from tests.support import eventually

MANIFEST = Manifest(entries={"given": File(content=b"hello")})


@pytest.mark.parametrize("image", [None, "base"])
async def test_a_session_is_resumed_from_its_stored_state(image, tmp_path):
    client, options = Client(), Options(image=image, exposed_ports=(8000,))
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with await client.create(
        manifest=MANIFEST, snapshot=snapshot, options=options
    ) as session:
        await session.write(Path("sub/made"), io.BytesIO(b"\xff"))
        assert (await session.exec("cat given; exit 3")).exit_code == 3
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("absent"))
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 99", timeout=0.1)
        await session.exec("python3 -m http.server >/dev/null 2>&1 &")
        await session.exec("until curl -s localhost:8000; do sleep .05; done")
        url = (await session.resolve_exposed_port(8000)).url_for("http")
        assert eventually(lambda: urllib.request.urlopen(f"{url}given").read()) == b"hello"
    assert not await session.running()
    stored = json.loads(json.dumps(client.serialize_session_state(session.state)))
    async with await client.resume(client.deserialize_session_state(stored)) as session:
        assert (await session.read(Path("sub/made"))).read() == b"\xff"


@pytest.fixture(params=["local", "server"])
def client(request, tmp_path, monkeypatch):
    if request.param == "local":
        yield Client()
        return
    with serving(tmp_path) as server:
        monkeypatch.setenv("PINFOLD_API_KEY", server.key)
        yield Client(server.url)


async def test_an_agent_runs_its_command_in_the_sandbox(client):
    call = function_call("exec_command", {"cmd": "cat given; hostname"}, call_id="1")
    model = ScriptedModel([[call], [assistant_message("done")]])
    agent = SandboxAgent(name="worker", model=model, default_manifest=MANIFEST)
    config = RunConfig(sandbox=SandboxRunConfig(client=client), tracing_disabled=True)
    result = await Runner.run(agent, "go", run_config=config)
    assert "hellopinfold" in str(result.to_input_list()) and result.final_output == "done"
