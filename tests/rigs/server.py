"""A real `pinfold serve` on a free loopback port, with a state directory of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from tests.support import eventually

KEY_HEADER = "OPEN-SANDBOX-API-KEY"
IDLE = ["tail", "-f", "/dev/null"]

os.environ["OPENSANDBOX_DISABLE_METRICS"] = "1"


class Server:
    def __init__(self, folder, flags, config, key, env):
        self.folder = Path(os.path.realpath(folder))
        self.home = self.folder / "home"
        self.key = key
        self.port = 0
        self.process = None
        self.env = os.environ | {"PINFOLD_HOME": str(self.home)} | (env or {})
        self.flags = [*map(str, flags)]
        self.folder.mkdir(parents=True, exist_ok=True)
        if config is not None:
            (self.folder / "server.toml").write_text(config)
            self.flags += ["--config", str(self.folder / "server.toml")]

    def command(self, *arguments):
        """Run `pinfold` on the server's state directory."""
        command = [sys.executable, "-m", "pinfold", *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def start(self):
        """Start it, or start it again on the same port."""
        path = self.folder / "server.log"
        command = [sys.executable, "-m", "pinfold", "serve", "--port", str(self.port), *self.flags]
        with open(path, "ab") as log:
            seen = log.tell()
            self.process = subprocess.Popen(
                command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.pid = self.process.pid

        def address():
            assert self.process.poll() is None, self.log()
            return re.search(rb"serving on (\w+://(\S+:(\d+)))\n", path.read_bytes()[seen:])

        self.url, self.domain, port = (part.decode() for part in eventually(address).groups())
        self.port = int(port)
        self.key = self.key or (self.home / "server/api-key").read_text().strip()
        self.http = self.client(self.key)

    def client(self, key):
        headers = {KEY_HEADER: key} if key else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def kill(self, number=signal.SIGKILL):
        self.http.close()
        self.process.send_signal(number)
        return self.process.wait()

    def log(self):
        return (self.folder / "server.log").read_text()

    def post(self, key=None, headers=None, **body):
        """Ask for a sandbox, of the host's root unless the body says otherwise."""
        if isinstance(body.get("image"), str):
            body["image"] = {"uri": body["image"]}
        if "templateId" not in body and "poolRef" not in body.get("extensions", ()):
            root = {} if "snapshotId" in body else {"image": {"uri": "host"}, "entrypoint": IDLE}
            body = root | {"resourceLimits": {}} | body
        headers = {KEY_HEADER: key or self.key} | (headers or {})
        return self.http.post("/v1/sandboxes", json=body, headers=headers)

    def create(self, **body):
        answer = self.post(**body)
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def status(self, id):
        return self.http.get(f"/v1/sandboxes/{id}").json()["status"]

    def run(self, id, command, key=None, headers=None):
        """The lines that a command writes, joined."""
        answer = self.http.post(
            f"/v1/sandboxes/{id}/proxy/44772/command",
            json={"command": command},
            headers={KEY_HEADER: key or self.key} | (headers or {}),
        )
        assert answer.status_code == 200, answer.text
        events = [json.loads(line) for line in answer.text.splitlines() if line]
        return "\n".join(e["text"] for e in events if e["type"] in ("stdout", "stderr"))

    def sdk(self, **more):
        from opensandbox.config import ConnectionConfigSync

        return ConnectionConfigSync(**{"domain": self.domain, "api_key": self.key} | more)

    def sdk_async(self, **more):
        from opensandbox.config import ConnectionConfig

        return ConnectionConfig(**{"domain": self.domain, "api_key": self.key} | more)


_REMOVE = """
import os, sys
from pinfold.host.keeper_client import owner
from pinfold.trees.remove import remove_tree
for path in sys.argv[1:]:
    owner(remove_tree, path)
"""


@contextmanager
def serving(folder, *flags, config=None, images=None, key=None, env=None):
    """`key` is the one that the flags or the config give. Without it the server makes its own."""
    if "PINFOLD_TEST_SERVER" in os.environ:  # See tests/cluster/test_contract.py.
        pytest.skip("it needs a server of its own")
    server = Server(folder, flags, config, key, env)
    try:
        for name, rootfs in (images or {}).items():
            done = server.command("image", "import", rootfs, name)
            assert done.returncode == 0, done.stderr
        server.start()
        yield server
    finally:
        stopped = server.command("serve", "--stop")
        if server.process:
            server.process.kill()
            server.process.wait()
        # These belong to ids that pytest could not clear away.
        stored = [server.home / name for name in ("images", "layers", "volumes")]
        if os.geteuid() and (stored := [path for path in stored if path.exists()]):
            subprocess.run([sys.executable, "-c", _REMOVE, *stored], env=server.env)
    assert stopped.returncode == 0, stopped.stderr
