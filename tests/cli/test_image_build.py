import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

from pinfold import Sandbox
from pinfold.backends.local.origin import ONE_ID, image_store
from pinfold.host.state import state_dir


def build(*arguments, text):
    command = [sys.executable, "-m", "pinfold", "image", "build", "-f", "-", *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def test_a_build_reaches_what_is_allowed_and_prints_only_the_id(busybox, tmp_path):
    (tmp_path / "file").write_text("served")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,)).start()
        try:
            place = f"127.0.0.1:{web.server_port}"
            text = f"FROM {busybox}\nARG NAME\nRUN wget -O /$NAME http://{place}/file"
            done = build("--allow", place, "--build-arg", "NAME=got", tmp_path, text=text)
        finally:
            web.shutdown()
    assert done.returncode == 0
    assert done.stderr in ("", f"pinfold: warning: {ONE_ID}\n")
    with Sandbox(image=done.stdout.strip()) as box:
        assert box.run("cat /got; env | grep -i proxy").stdout == "served"
    with image_store(state_dir()).acquire(done.stdout.strip()) as lease:
        assert os.listdir(lease.layers[-1]) == ["got"]  # And nothing of the gateway's, in /etc.


def test_a_failed_step_gives_its_line_and_its_last_output(busybox, tmp_path):
    text = f"FROM {busybox}\nRUN printf 'why\\033[2J'; exit 3"
    done = build("--network", "deny", tmp_path, text=text)
    assert (done.returncode, done.stdout) == (125, "")
    assert "Dockerfile line 2: " in done.stderr
    assert done.stderr.endswith("exit code 3\n  why\\x1b[2J\n")
