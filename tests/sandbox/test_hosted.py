"""A server's sandboxes outlive it. Each server here is a real process, and is really killed."""

import fcntl
import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import eventually

SERVER = """
import asyncio, os, signal
from pinfold import PinfoldError, Rule
from pinfold.backends.local import hosting
from tests.rigs.hosted import *

async def main():
{body}
    os.kill(os.getpid(), signal.SIGKILL)

hosting.begin()
asyncio.run(main())
"""
STOP = "from pinfold.backends.local import hosting; print(hosting.stop())"


@pytest.fixture
def state(tmp_path):
    yield tmp_path / "state"
    python(tmp_path / "state", STOP)


def python(state, code):
    env = os.environ | {"PINFOLD_HOME": str(state), "TOKEN": "canary-token-value"}
    return subprocess.run([sys.executable, "-uc", code], env=env, capture_output=True, text=True)


def serve(state, body):
    done = python(state, SERVER.format(body=textwrap.indent(textwrap.dedent(body), "    ")))
    assert done.returncode == -9, done.stderr
    return done.stdout.splitlines()


def sandboxes(state):
    return list(state.glob("run/*/*"))


def test_a_kept_sandbox_carries_on_under_the_next_server(state):
    serve(
        state,
        """
        box = await hosted(tools=False, disk="1g")
        keep(box, "one", b"note")
        await box.run("echo once >> count; echo said", id=1)
        reader = await box.start("read line; echo got $line", stdin=True, id=2)
        flood = await box.start("yes", id=3)
        unkept = await hosted(tools=False)
        """,
    )
    said = serve(
        state,
        """
        [(key, (box, note))] = recover().items()
        print(key, note, (await box.run("echo once >> count; echo said", id=1)).stdout.strip())
        print(await box.files.read("count"))
        reader = await box.attach(2)
        await reader.write("this\\n")
        print((await reader.wait()).stdout.strip(), [p.id for p in await box.processes()])
        """,
    )
    assert said == ["one b'note' said", "b'once\\n'", "got this [3]"]
    eventually(lambda: len(sandboxes(state)) == 1)
    assert python(state, STOP).stdout == "True\n"
    assert not list(state.glob("run/*"))


def test_pause_policy_and_secrets_survive_without_touching_the_disk(state):
    serve(
        state,
        """
        box = await hosted(allow=["a.test"], secrets=["TOKEN@a.test"])
        keep(box, "one")
        await box.patch_network_policy([Rule("allow", "b.test")])
        await box.pause()
        """,
    )
    files = [p for p in state.rglob("*") if p.is_file() and "runtime" not in p.parts]
    assert files
    assert not [path for path in files if b"canary-token-value" in path.read_bytes()]
    said = serve(
        state,
        """
        box, _ = recover()["one"]
        [credential] = handle_of(box).gateway.vault.credentials
        print(handle_of(box).state, *(await box.network_policy()).rules, credential.value)
        await box.resume()
        await box.run(["getent", "hosts", "denied.test"])
        print({(event.host, event.allowed) for event in await box.network_log()})
        await box.close()
        """,
    )
    assert said == [
        "paused allow b.test allow a.test canary-token-value",
        "{('denied.test', False)}",
    ]
    eventually(lambda: not list(state.glob("run/*")))


def test_a_manifest_that_is_damaged_or_too_new_costs_only_its_own_sandbox(state):
    serve(
        state,
        """
        from pinfold.backends.local import manifest
        encode = manifest.encode
        for key, old, new in (
            ("cut", b"}}", b""),
            ("newer", b'"format": 1', b'"format": 99'),
            ("imageless", b'"base": {"image": null', b'"base": {"image": "gone"'),
            ("sound", b"", b""),
        ):
            manifest.encode = lambda value: encode(value).replace(old, new)
            keep(await hosted(tools=False), key)
        """,
    )
    said = serve(
        state,
        """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            kept = recover()
        print(*kept, (await kept["sound"][0].run("true")).ok)
        print(*sorted(str(warning.message) for warning in caught), sep="\\n")
        """,
    )
    assert said[0] == "sound True"
    assert said[1] == "the sandbox cut cannot be taken over: its manifest is damaged"
    assert said[2].startswith("the sandbox imageless cannot be taken over: ")
    assert said[3].endswith("taken over: its manifest has format 99, and this Pinfold reads 1")
    eventually(lambda: len(sandboxes(state)) == 1)


def test_the_staged_copies_of_a_kept_sandbox_stay_locked_without_a_server(state):
    serve(state, "keep(await hosted(tools=False), 'one')")
    copies = [os.open(path, os.O_RDONLY) for path in state.glob("runtime/*") if path.is_dir()]
    assert len(copies) == 2  # Python, and /etc.
    for fd in copies:
        with pytest.raises(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    python(state, STOP)
    for fd in copies:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(fd)


def test_a_second_server_is_refused(state):
    said = serve(
        state,
        """
        try:
            hosting.begin()
        except PinfoldError as error:
            print(error.code)
        """,
    )
    assert said == ["server_running"]


def test_volumes_are_mounted_as_asked_and_never_over_the_kernels_folders(state, tmp_path):
    volume = tmp_path.resolve() / "volume"
    volume.mkdir()
    said = serve(
        state,
        f"""
        volume = {str(volume)!r}
        box = await hosted(binds=[(volume, "/rw", True), (volume, "/ro", False)])
        print((await box.run("touch /rw/a; touch /ro/b; ls", cwd="/ro")).stdout.split())
        try:
            await hosted(binds=[(volume, "/x/../dev/.pinfold", True)])
        except PinfoldError as error:
            print(error.code)
        """,
    )
    assert said == ["['a']", "bad_mount"]
    assert (volume / "a").stat().st_uid == os.geteuid()
