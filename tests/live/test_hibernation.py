"""Named sandboxes that stop with their memory, from the command line."""

import json
import socket
from contextlib import closing
from pathlib import Path

import pytest

from pinfold import Sandbox
from pinfold.backends.named.backend import NamedBackend
from tests.live.rig import ADD, COUNTER, add, counting, kill_everything, sentries
from tests.rigs.images import busybox_rootfs
from tests.support import eventually


@pytest.fixture
def dev(user, tmp_path):
    user.state = user.env["PINFOLD_HOME"] = str(tmp_path / "state")
    user.add = lambda name, more: int(
        user.pinfold("exec", name, "sh", "-c", ADD.format(more)).stdout
    )
    user.pinfold("image", "import", busybox_rootfs(), "busy")
    script = f"echo started; trap 'echo poked' USR1; echo $$ >/tmp/pid; {COUNTER}"
    flags = ["--name", "dev", "--image", "busy", "--no-workspace", "-d"]
    user.pinfold("run", *flags, "--", "sh", "-c", script)
    assert user.add("dev", 10) == 10
    yield user
    user.pinfold("rm", "--force", *user.pinfold("ps", "-aq").stdout.split())
    user.pinfold("image", "rm", "--force", "busy")
    kill_everything(user.state)


def hibernated(user, name):
    return json.loads(user.pinfold("inspect", name).stdout)["hibernated"]


def test_it_has_no_process_and_goes_on_after_everything_is_killed(dev):
    assert len(sentries(dev.state)) == 1
    dev.pinfold("stop", "--keep-memory", "dev")
    dev.pinfold("stop", "--keep-memory", "dev")
    assert sentries(dev.state) == [] and hibernated(dev, "dev")
    kill_everything(dev.state)
    (dev.project / "note").write_text("copied")
    dev.pinfold("cp", "note", "dev:/tmp/note")
    assert hibernated(dev, "dev")
    dev.pinfold("start", "dev")
    assert dev.add("dev", 1) == 11 and not hibernated(dev, "dev")
    dev.pinfold("exec", "dev", "sh", "-c", "grep copied /tmp/note && kill -USR1 $(cat /tmp/pid)")
    eventually(lambda: dev.pinfold("logs", "dev").stdout == "started\npoked\n")
    dev.pinfold("stop", "--timeout", "0", "dev")
    assert [*Path(dev.state, "layers").iterdir()] == []


def test_a_live_fork_a_live_snapshot_and_a_plain_stop(dev):
    dev.pinfold("fork", "--live", "dev", "copy")
    dev.pinfold("snapshot", "create", "--live", "dev", "ten")
    assert "(live)" in dev.pinfold("snapshot", "ls").stdout and hibernated(dev, "copy")
    dev.pinfold("start", "copy")
    assert (dev.add("dev", 1), dev.add("copy", 2)) == (11, 12)
    dev.pinfold("rollback", "dev", "ten")
    assert dev.add("dev", 3) == 13
    dev.pinfold("stop", "--timeout", "0", "dev")
    dev.pinfold("rollback", "dev", "ten")
    dev.pinfold("start", "dev")
    assert dev.add("dev", 4) == 14
    flags = ["--no-workspace", "--snapshot", "ten", "--", "sh", "-c", ADD.format(5)]
    assert dev.pinfold("run", *flags, env={"PINFOLD_RUNTIME": ""}).stdout == "15\n"
    dev.pinfold("stop", "--keep-memory", "copy")
    dev.pinfold("stop", "copy")
    assert not hibernated(dev, "copy")
    dev.pinfold("snapshot", "rm", "ten")


def test_a_start_that_fails_leaves_it_hibernated(dev, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    dev.pinfold("publish", "dev", f"{port}:80")
    dev.pinfold("stop", "--keep-memory", "dev")
    with socket.create_server(("127.0.0.1", port)):
        assert str(port) in dev.pinfold("start", "dev", status=None).stderr
    assert hibernated(dev, "dev")
    (record,) = Path(dev.state).glob("layers/*/fs/checkpoint.json")
    record.write_text((sound := record.read_text()).replace("20240729", "20240730"))
    assert "`pinfold stop dev` drops them" in dev.pinfold("start", "dev", status=None).stderr
    record.write_text(sound)
    dev.pinfold("start", "dev")
    assert dev.add("dev", 1) == 11


def test_a_review_leaves_it_hibernated(tmp_path):
    with Sandbox(tmp_path, name="held", review=True) as box:
        counting(box, 10).files.write("new", "")
        box.stop(keep_memory=True)
    with closing(NamedBackend().open("held")) as handle:
        assert handle.review().changes == [("new", "added")]
    with Sandbox.open("held") as box:
        assert add(box, 1) == 11
        box.remove()


def test_the_library_hibernates_a_notebook():
    with Sandbox(name="notes") as box:
        box.run_code("kept = [1]")
        box.stop(keep_memory=True)
    with Sandbox.open("notes") as box:
        assert box.run_code("kept + [2]").text == "[1, 2]"
        box.remove()
