import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.sandboxes.clients import cli_packages, client_environment, javascript_packages
from tests.support import need_program


@pytest.mark.parametrize("way", ["direct", "proxied"])
def test_the_javascript_sdk_works_unchanged(server, tmp_path, way):
    (tmp_path / "node_modules").symlink_to(javascript_packages())
    script = shutil.copy(Path(__file__).with_name("tour.mjs"), tmp_path)
    command, env = [need_program("node"), script, way], client_environment(server, tmp_path)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == "toured\n", done.stderr


def test_the_opensandbox_command_line_works_unchanged(server, tmp_path):
    packages = cli_packages()
    env = client_environment(server, tmp_path) | {"PYTHONPATH": str(packages)}

    def osb(*words, status=0):
        command = [sys.executable, "-S", packages / "bin/osb", *words]
        done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def ask(*words):
        return json.loads(osb(*words, "-o", "json"))

    id = ask("sandbox", "create", "--image", "test-busybox", "--metadata", "by=osb")["id"]
    assert id in osb("sandbox", "list", "--metadata", "by=osb", "-o", "json")
    (tmp_path / "up").write_text("from the cli\n")
    osb("file", "upload", id, "up", "/data/up")
    ran = osb("command", "run", id, "-o", "raw", "--", "sh", "-c", "cat /data/up; exit 3", status=1)
    assert "from the cli" in ran
    ask("egress", "patch", id, "--rule", "deny=a.test")
    osb("sandbox", "pause", id)
    osb("sandbox", "resume", id)
    osb("file", "download", id, "/data/up", "down")
    assert (tmp_path / "down").read_text() == "from the cli\n"
    assert "a.test" in server.http.get(f"/v1/sandboxes/{id}/networkpolicy").text
    osb("sandbox", "kill", id)
    assert server.http.get(f"/v1/sandboxes/{id}").status_code == 404
