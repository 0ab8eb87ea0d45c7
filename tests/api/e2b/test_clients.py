"""E2B's other clients: the asyncio one, the JavaScript one, and a whole program."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import PtySize, SandboxQuery
from e2b_code_interpreter import AsyncSandbox

from tests.api.e2b.rig import environment
from tests.api.sandboxes.clients import _installed
from tests.support import need, need_program

JAVASCRIPT = {"2.62.1": "2.9.1", "2.52.0": "2.8.0"}  # The SDK, and its code interpreter.


async def _tour(unique):
    async with await AsyncSandbox.create(metadata={"by": unique}) as sandbox:
        (listed,) = await AsyncSandbox.list(SandboxQuery(metadata={"by": unique})).next_items()
        assert (listed.sandbox_id, listed.name) == (sandbox.sandbox_id, "code-interpreter-v1")
        done = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(20)))
        assert [each.stdout for each in done] == [f"{n}\n" for n in range(20)]

        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir(".", events.put_nowait)
        await sandbox.files.write("note", "seen")
        seen = [await events.get() for _ in range(2)]
        assert [(e.name, e.type.value) for e in seen] == [("note", "create"), ("note", "write")]
        await watch.stop()

        shown = []
        terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), shown.append)
        await sandbox.pty.send_stdin(terminal.pid, b"tr a-z A-Z < note; exit\n")
        await terminal.wait()
        assert b"SEEN" in b"".join(shown)

        code = "import os; os.environ['N']"
        cells = await asyncio.gather(*(sandbox.run_code(code, envs={"N": n}) for n in "abc"))
        assert [cell.text for cell in cells] == [*"abc"]
        await sandbox.pause()
        joined = await AsyncSandbox.connect(sandbox.sandbox_id)
        assert (await joined.run_code("os.getcwd()")).text == "/home/user"
    assert not await sandbox.is_running()


def test_the_asyncio_sdk_works_unchanged(unique):
    asyncio.run(_tour(unique))


@pytest.mark.parametrize("sdk", JAVASCRIPT)
def test_the_javascript_sdk_works_unchanged(server, tmp_path, sdk):
    version = subprocess.check_output([need_program("node"), "--version"], text=True)
    need([*map(int, version[1:].split(".")[:2])] >= [20, 19], "E2B's SDK needs Node.js 20.19")
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    packages = f"e2b@{sdk}", f"@e2b/code-interpreter@{JAVASCRIPT[sdk]}"
    npm = [need_program("npm"), "install", *flags, *packages, "--prefix"]
    (tmp_path / "node_modules").symlink_to(_installed(f"e2b-js-{sdk}", npm) / "node_modules")
    command = [need_program("node"), shutil.copy(Path(__file__).with_name("tour.mjs"), tmp_path)]
    env = environment(server, tmp_path)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == "toured\n", done.stderr


def test_the_example_needs_only_variables(server, tmp_path):
    command = [sys.executable, Path(__file__).parents[3] / "examples/move_e2b.py"]
    env = environment(server, tmp_path)
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "5 sales.csv",
        "total: 565",
        "bar chart: {'Jan': 120.0, 'Feb': 135.0, 'Mar': 160.0, 'Apr': 150.0}",
        "after a pause: 565",
    ], done.stderr
    assert (tmp_path / "sales.png").read_bytes().startswith(b"\x89PNG")
