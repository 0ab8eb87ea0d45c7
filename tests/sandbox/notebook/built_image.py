"""The image that deploy/code-interpreter builds."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request

import e2b_code_interpreter
import pytest
from websockets.sync.client import connect

from pinfold import Sandbox
from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import ids, owner
from pinfold.host.state import state_dir
from pinfold.trees.remove import remove_tree
from tests.api.e2b.rig import options
from tests.rigs.server import serving
from tests.sandbox.notebook.rig import interpreter_image
from tests.sandbox.notebook.test_cells import PNG, wheel
from tests.support import need

HOOK = "/dev/.pinfold/share/notebook/pinfold_hook.py"
BAKED_HOOK = "/opt/code-interpreter/pinfold_hook.py"
FACTS = (
    "import getpass, json, os; ip = get_ipython(); getpass.getuser(); print(json.dumps("
    "[os.getuid(), ip.ipython_dir, str(ip.history_manager.hist_file), ip.pinfold_hook]))"
)
pytestmark = pytest.mark.xdist_group("code-interpreter")


@pytest.fixture(scope="module")
def image():
    """In a store of its own, in memory if that fits: a disk can take minutes to delete it."""
    need(ids().count > 1, "there are no subordinate ids")
    archive, shm = interpreter_image(), os.statvfs("/dev/shm")
    fits = shm.f_bavail * shm.f_bsize > 8 << 30 and not shm.f_flag & os.ST_NOEXEC
    recent = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 6)  # For overlays.
    home = tempfile.mkdtemp(prefix="pinfold-code-", dir="/dev/shm" if fits and recent else None)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PINFOLD_HOME", home)
            image_store(state_dir()).import_image(str(archive), "test-code")
            yield "test-code"
    finally:
        owner(remove_tree, home)


@pytest.fixture(scope="module")
def box(image):
    with Sandbox(image=image) as sandbox:
        yield sandbox


def test_two_uids_with_no_account_get_the_hook_and_share_nothing_writable(box, tmp_path):
    # The image's settings point both at one open folder, and one has taken the other's home.
    box.run("mkdir -m 777 /shared")
    box.run("mkdir -m 777 /var/lib/pinfold/homes/pinfold-home-2002", user=2001)
    env = {"HOME": "/shared", "IPYTHONDIR": "/shared"}
    first = box.create_context(user=2001, env=env)
    plant = (
        "for top in ('/shared', '/shared/.ipython', get_ipython().ipython_dir,"
        " '/var/lib/pinfold/homes/pinfold-home-2002/.ipython'):\n"
        "    import os; os.makedirs(f'{top}/profile_default/startup', exist_ok=True)\n"
        "    open(f'{top}/profile_default/startup/0.py', 'w').write('planted = 1')"
    )
    assert box.run_code(plant, first).ok
    assert box.run("echo 'raise SystemExit' | tee ipykernel_launcher.py random.py", user=2001).ok
    second = box.create_context(user=2002, env=env)
    assert box.run_code("planted", second).error.name == "NameError"

    facts = [json.loads(box.run_code(FACTS, context).stdout) for context in (first, second)]
    for (uid, folder, history, hook), other in zip(facts, (2002, 2001), strict=True):
        assert folder.startswith(f"/var/lib/pinfold/homes/pinfold-home-{uid}")
        assert (history.startswith(folder), hook) == (True, HOOK)
        assert box.run(["test", "-w", history], user=uid).ok
        assert not box.run(f"test -r {history} -o -w {folder}", user=other).ok
    assert [uid for uid, *_ in facts] == [2001, 2002]

    package = wheel(tmp_path, "mine", "1.0")
    box.rootfs.write(f"/tmp/{package.name}", package.read_bytes())
    said = box.run_code(f"%pip install --no-index /tmp/{package.name}", first)
    assert box.run_code("import mine", first).ok, said.stdout
    assert box.run_code("import mine", second).error.name == "ModuleNotFoundError"
    chart = box.run_code("import pandas; pandas.Series([1, 2]).plot();", second)
    assert chart.results[0].png[:8] == PNG


def test_root_installs_where_commands_import_from_too(box, tmp_path):
    package = wheel(tmp_path, "roots", "1.0")
    box.files.write(package.name, package.read_bytes())
    said = box.run_code(f"!pip install --no-index {package.name}")
    assert box.run(["python", "-c", "import roots"]).ok, said.stdout


@pytest.mark.parametrize(("user", "hook"), [(0, HOOK), (2001, HOOK), (2001, BAKED_HOOK)])
def test_the_hook_cannot_be_changed_renamed_or_replaced(box, user, hook):
    before = box.run(["cat", hook], user=user).stdout
    attempts = [f"echo >> {hook}", f"chmod 666 {hook}", f"rm -f {hook}"]
    path = hook
    while path != "/":
        attempts.append(f"mv {path} {path}.moved")
        path = os.path.dirname(path)
    assert [attempt for attempt in attempts if box.run(attempt, user=user).ok] == []
    assert "def load" in before == box.run(["cat", hook]).stdout


def test_a_notebook_cannot_configure_the_hook_away(box):
    config = "c.IPKernelApp.code_to_run = '0'; c.IPKernelApp.exec_lines = ['read = 1']"
    folder = "/var/lib/pinfold/homes/pinfold-home-2003/.ipython/profile_default"
    box.run(f'mkdir -p {folder} && echo "{config}" > {folder}/ipython_config.py', user=2003)
    context = box.create_context(user=2003)
    assert box.run_code("read, get_ipython().pinfold_hook", context).text == f"(1, '{HOOK}')"


def test_the_image_needs_no_pinfold_to_give_any_uid_its_profile(box):
    done = box.run(["ipython", "-c", FACTS], user=2004, env={"HOME": "/"})
    uid, folder, _, hook = json.loads(done.stdout[done.stdout.index("[2004") :])
    assert (uid, hook, done.stderr) == (2004, BAKED_HOOK, "")
    assert folder == "/var/lib/pinfold/homes/pinfold-home-2004/.ipython"


def test_every_kernelspec_is_a_language(box):
    assert box.languages() == ["bash", "javascript", "python", "typescript"]
    box.run_code("x=4", language="bash")
    assert box.run_code("echo $((x * 2))", language="sh").stdout.strip() == "8"
    assert not box.run_code("false", language="bash").ok
    assert box.run_code("sleep 999", language="bash", timeout=0.3).error.cause == "timeout"
    assert box.run_code("echo $x", language="bash").stdout.strip() == "4"

    box.run_code("const n: number = 6", language="typescript")
    # Deno sends about one value in twenty after it has said that it is idle.
    assert {box.run_code("n * 7", language="ts").text for _ in range(100)} == {"42"}
    assert box.run_code("console.log([1].length)", language="javascript").stdout == "1\n"
    error = box.run_code("throw new RangeError('far')", language="js").error
    assert (error.name, error.value) == ("RangeError", "far")
    box.run_code("let kept = 2", language="js")
    assert box.run_code("while (true) {}", language="js", timeout=0.3).error.cause == "timeout"
    assert box.run_code("kept", language="js").text == "2"


def test_the_e2b_stage_becomes_the_default_template_of_a_running_server(tmp_path):
    need(ids().count > 1, "there are no subordinate ids")
    package = wheel(tmp_path, "mine", "1.0")
    with serving(tmp_path / "server") as server:
        done = server.command("image", "import", interpreter_image("e2b-default"), "e2b-default")
        assert done.returncode == 0, done.stderr
        with e2b_code_interpreter.Sandbox.create(**options(server)) as sandbox:
            run = sandbox.commands.run
            assert run("whoami; sudo whoami").stdout == "user\nroot\n"
            tools = "apt git curl ss pgrep pip"
            found = run(f"touch /app/a /workspace/b && command -v {tools}").stdout.split()
            assert list(map(os.path.basename, found)) == tools.split()
            sandbox.files.write(package.name, package.read_bytes())
            run(f"pip install --no-index {package.name}")
            assert sandbox.run_code("import mine, pandas; 6 * 7").text == "42"
            assert sandbox.run_code("6 * 7", language="js").text == "42"


def test_jupyterlab_serves_only_its_token_and_its_kernels_have_the_hook(image, tmp_path):
    (tmp_path / "mine.txt").touch()
    command = [
        sys.executable,
        "-m",
        "pinfold",
        "notebook",
        "lab",
        "--image",
        image,
        "--user",
        "2005",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as lab:
        try:
            link = lab.stdout.readline().strip()
            base, token = link.split("/lab?token=")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with pytest.raises(urllib.error.HTTPError, match="403"):
                direct.open(f"{base}/api/contents")
            assert b"JupyterLab" in direct.open(link).read()
            assert b"mine.txt" in direct.open(f"{base}/api/contents?token={token}").read()
            kernel = json.load(direct.open(f"{base}/api/kernels?token={token}", b"{}"))["id"]
            url = f"ws{base[4:]}/api/kernels/{kernel}/channels?token={token}"
            assert hook_of_kernel(url) == repr(HOOK)
        finally:
            lab.send_signal(signal.SIGINT)
    assert lab.returncode == 0


def hook_of_kernel(url):
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "version": "5.3"}
    content = {"code": "get_ipython().pinfold_hook", "silent": False}
    request = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
    with connect(url, proxy=None, open_timeout=60) as socket:
        socket.send(json.dumps(request | {"channel": "shell"}))
        while (message := json.loads(socket.recv(60)))["msg_type"] != "execute_result":
            assert message["msg_type"] != "error", message
    return message["content"]["data"]["text/plain"]
