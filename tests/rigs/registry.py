"""Registries on loopback: Debian's real one, and a small one whose faults a test can script."""

import base64
import json
import re
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2

from tests.support import eventually, need_program

USER, PASSWORD = "reader", "s3cret:pass word"


class RealRegistry:
    def __init__(self, host, folder):
        self.host = host
        self.folder = folder

    def push(self, layout, name, *options):
        """Copy `layout`, which is FOLDER:TAG, to NAME:TAG here. Gives the name to pull."""
        auth = self.folder / "auth.json"
        auth.write_text(json.dumps({"auths": {self.host: {"auth": basic(USER, PASSWORD)}}}))
        skopeo(
            "copy",
            "--dest-tls-verify=false",
            f"--dest-authfile={auth}",
            *(options or ["--preserve-digests"]),
            f"oci:{layout}",
            f"docker://{self.host}/{name}",
        )
        return f"{self.host}/{name}"

    def upload(self, image, name):
        """As `push`, many times faster, for an image with `manifest` bytes and `blobs`."""
        repository, tag = name.split(":")
        base = f"http://{self.host}/v2/{repository}/"
        with httpx2.Client(
            base_url=base, auth=(USER, PASSWORD), trust_env=False, timeout=60
        ) as client:
            for digest, data in image.blobs.items():
                if client.head(f"blobs/{digest}").is_success:
                    continue
                location = client.post("blobs/uploads/").headers["Location"]
                client.put(f"{location}&digest={digest}", content=data).raise_for_status()
            kind = {"Content-Type": json.loads(image.manifest)["mediaType"]}
            client.put(f"manifests/{tag}", content=image.manifest, headers=kind).raise_for_status()
        return f"{self.host}/{name}"

    def log_in(self, docker_folder, password=PASSWORD):
        entry = {self.host: {"auth": basic(USER, password)}}
        Path(docker_folder, "config.json").write_text(json.dumps({"auths": entry}))


def basic(user, password):
    return base64.b64encode(f"{user}:{password}".encode()).decode()


def skopeo(*arguments):
    command = [need_program("skopeo"), "--insecure-policy", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def real_registry(folder):
    """docker-registry with basic auth, on a port of the kernel's choosing."""
    htpasswd = [need_program("htpasswd"), "-Bin", "-C4", USER]
    (folder / "htpasswd").write_bytes(subprocess.check_output(htpasswd, input=PASSWORD.encode()))
    config = {
        "version": "0.1",
        "log": {"accesslog": {"disabled": True}},
        "storage": {
            "filesystem": {"rootdirectory": str(folder / "data")},
            "delete": {"enabled": True},
        },
        "http": {"addr": "127.0.0.1:0", "secret": "test"},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    command = [need_program("docker-registry"), "serve", folder / "config.yml"]
    log = folder / "log"
    with (
        open(log, "w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as server,
    ):

        def address():
            assert server.poll() is None, log.read_text()
            return re.search(r"listening on (127\.0\.0\.1:\d+)\"", log.read_text())

        try:
            yield RealRegistry(eventually(address)[1], folder)
        finally:
            server.kill()


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        registry = self.server.registry
        registry.requests.append((self.path, self.headers))
        try:
            if not registry.intercept(self):
                self.serve()
        except ConnectionError:
            self.close_connection = True

    do_HEAD = do_POST = do_PUT = do_GET

    @property
    def version(self):
        return self.path.partition("?")[0].rpartition("/")[2]

    def serve(self, stop_after=None):
        """Answer as a registry would, or hang up after some bytes of that answer."""
        data = self.server.registry.content.get(self.version)
        if data is None:
            return self.answer(404, {"errors": [{"message": "manifest unknown"}]})
        if match := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            span = {"Content-Range": f"bytes {match[1]}-{len(data) - 1}/{len(data)}"}
            return self.answer(206, data[int(match[1]) :], span, stop_after)
        return self.answer(200, data, {}, stop_after)

    def answer(self, status, body=b"", headers=None, stop_after=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:stop_after])
        self.close_connection = stop_after is not None
        return True

    def handle(self):
        try:
            # A client tries HTTPS first, and its greeting need not hold the end of a line.
            if self.rfile.peek(1)[:1] != b"\x16":
                super().handle()
        except OSError:
            pass

    def log_message(self, *_):
        pass


class ScriptedRegistry:
    """Serves `content` by tag or digest. `intercept(request)` may answer first, and return true."""

    def __init__(self, certificate=None):
        self.content = {}
        self.requests = []
        self.intercept = lambda request: False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Request)
        self._server.registry = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.host = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, image, tag="latest"):
        """`image` has `manifest` bytes and `blobs` by digest. Gives the name to pull."""
        self.content |= {**image.blobs, tag: image.manifest}
        return f"{self.host}/team/app:{tag}"

    def asked_for(self, version):
        return [headers for path, headers in self.requests if version in path]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
