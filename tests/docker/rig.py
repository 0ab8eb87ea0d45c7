"""A small client of the Engine API, and sockets for it to call."""

import http.client
import io
import json
import os
import socket
import struct
import subprocess
import tarfile
import tempfile
from contextlib import closing, contextmanager
from urllib.parse import urlencode

from pinfold.api.docker.inside import SOCKET
from pinfold.backends.named import locations
from pinfold.host.state import state_dir
from tests.cli.rig import PINFOLD
from tests.rigs.images import busybox_rootfs


class Client:
    def __init__(self, path):
        self.path = path

    def connect(self):
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(100)
        sock.connect(self.path)
        return sock

    def __call__(self, request, body=None, status=None, headers=None, **query):
        """The answer's JSON, or else its bytes. Without `status`, it must be a success."""
        method, path = request.split()
        query = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in query.items()}
        with closing(http.client.HTTPConnection("docker")) as connection:
            connection.sock = self.connect()
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request(method, f"{path}?{urlencode(query)}", data, headers or {})
            answer = connection.getresponse()
            said = answer.read()
        assert answer.status == status if status else answer.status < 300, (answer.status, said)
        assert b"fault in Pinfold" not in said, said
        if said and answer.headers["Content-Type"] == "application/json":
            return json.loads(said.splitlines()[-1])
        return said

    def add_base(self, wanted):
        if wanted:
            self("POST /images/create", busybox_rootfs().read_bytes(), fromSrc="-", repo="base")
        return self

    def create(self, script="sleep 999", name="", status=None, config=(), **host):
        body = {"Image": "base", "Cmd": ["sh", "-c", script], "HostConfig": host, **dict(config)}
        made = self("POST /containers/create", body, status, name=name)
        return made["message" if status else "Id"]

    def start(self, *arguments, **options):
        self(f"POST /containers/{(id := self.create(*arguments, **options))}/start")
        return id

    def run(self, script, **options):
        """All that it wrote."""
        self(f"POST /containers/{(id := self.start(script, **options))}/wait")
        return unframed(self(f"GET /containers/{id}/logs", stdout=1, stderr=1))

    def exec(self, id, script):
        body = {"Cmd": ["sh", "-c", script], "AttachStdout": True, "AttachStderr": True}
        return unframed(self(f"POST /exec/{self(f'POST /containers/{id}/exec', body)['Id']}/start"))

    def state(self, id):
        return self(f"GET /containers/{id}/json")["State"]


def unframed(data):
    source = io.BytesIO(data)
    sizes = (struct.unpack(">4xI", head)[0] for head in iter(lambda: source.read(8), b""))
    return b"".join(map(source.read, sizes)).decode()


def tar_of(*members):
    """Each is a name and its content, or a name, a type and a link's target."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for name, *rest in members:
            info, content = tarfile.TarInfo(name), rest[0].encode() if len(rest) == 1 else b""
            info.size = len(content)
            if len(rest) == 2:
                info.type, info.linkname = rest
            tar.addfile(info, io.BytesIO(content))
    return packed.getvalue()


@contextmanager
def on_host(user, *flags, base=True, **options):
    with tempfile.TemporaryDirectory() as folder:
        argv = [*PINFOLD, "docker", "--socket", path := f"{folder}/sock", *map(str, flags)]
        with subprocess.Popen(argv, **user._options(options)) as process:
            try:
                assert "serving" in (said := process.stderr.readline()), said
                yield Client(path).add_base(base)
            finally:
                process.terminate()


@contextmanager
def in_sandbox(user, *flags, name="dev", base=True, **options):
    """It calls a named sandbox's socket, which is among that sandbox's stored files."""
    user.run("sleep 999", "--name", name, "--docker", "-d", *flags, **options)
    folder, file = os.path.split(f"{locations.named(state_dir(), name)}/files-1/root{SOCKET}")
    fd = os.open(folder, os.O_PATH)
    try:
        yield Client(f"/proc/self/fd/{fd}/{file}").add_base(base)
    finally:
        os.close(fd)
