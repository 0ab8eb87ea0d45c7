"""A bare bubblewrap sandbox behind a gateway, with nothing else of Pinfold in the way."""

import contextlib
import http.client
import json
import os
import pickle
import socket
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import dns.message

from pinfold.kernel.process import pidfd_open
from pinfold.network import netns
from pinfold.network.gateway import CA_BUNDLE, Gateway
from pinfold.spec.network import Network
from pinfold.spec.secrets import parse_secrets
from tests.rigs.network import TOKEN

PROXY = ("127.0.0.1", netns.PROXY_PORT)
NO_PROXY = "unset http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY; "


def enter(pid, function, *args):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        if (child := os.fork()) == 0:
            try:
                data, fds = function(pidfd_open(pid), *args)
                socket.send_fds(theirs, [pickle.dumps(data)], fds)
            except Exception as error:
                theirs.send(pickle.dumps(error))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        message, fds, _, _ = socket.recv_fds(ours, 1 << 16, 250)
    if isinstance(data := pickle.loads(message), Exception):
        raise data
    return data, fds


class Box:
    def __init__(self, env=None, files=None, uid=1000, nested=True):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.files = files or {}
        info, tell = os.pipe()
        argv = ["bwrap", "--unshare-all", "--unshare-user", "--die-with-parent", "--uid", str(uid)]
        argv += ["--cap-drop", "ALL", "--ro-bind", "/", "/", "--tmpfs", "/run"]
        # To mount a /dev of its own for a uid other than 0, bubblewrap nests two user namespaces.
        argv += ["--dev", "/dev"] if nested else ["--dev-bind", "/dev", "/dev"]
        argv += ["--bind", self.folder, self.folder, "--chdir", self.folder, "--info-fd", str(tell)]
        for number, (path, content) in enumerate(self.files.items()):
            (self.folder / str(number)).write_bytes(content)
            argv += ["--ro-bind", self.folder / str(number), os.path.realpath(path)]
        own = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "TMPDIR": str(self.folder)}
        self._process = subprocess.Popen(
            [*argv, "sh", "-c", "echo; while read _; do sh script >said 2>&1 <&-; echo $?; done"],
            env=own | {"PYTHON": sys.executable, "PIP_CONFIG_FILE": "/dev/null"} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[tell],
            bufsize=0,
        )
        os.close(tell)
        assert self._process.stdout.readline(), "bubblewrap did not start"
        self.pid = json.loads(os.read(info, 4096))["child-pid"]
        os.close(info)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._folder.cleanup()

    def enter(self, function, *args):
        return enter(self.pid, function, *args)

    def run(self, script):
        (self.folder / "script").write_text(script)
        self._process.stdin.write(b"\n")
        return int(self._process.stdout.readline()), (self.folder / "said").read_text()

    def output(self, script):
        status, said = self.run(script)
        assert status == 0, said
        return said

    def socket(self, family=socket.AF_INET):
        """A socket of the sandbox's, which gets what any program in there would get."""
        sock = socket.socket(fileno=self.enter(netns.sockets, family, 1)[1][0])
        sock.settimeout(30)
        return sock

    def listen(self, port, host="127.0.0.1"):
        sock = self.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        sock.bind((host, port))
        sock.listen()
        return sock

    def ask(self, name, kind="A"):
        with self.dial("127.0.0.1", 53) as sock:
            sock.sendall(dns.message.make_query(name, kind).to_wire(prepend_length=True))
            return dns.message.from_wire(sock.recv(4096)[2:])

    def dial(self, host, port):
        if host.endswith(".test"):
            host = self.ask(host).answer[0][0].address
        sock = self.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        sock.connect((host, port))
        return sock

    def tls(self, host, port=443, name=None):
        context = ssl.create_default_context(cadata=self.files[CA_BUNDLE].decode())
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context.wrap_socket(self.dial(host, port), server_hostname=name or host)


@contextlib.contextmanager
def sandbox(*allow, network=None, deny=(), subdomains=(), secrets=(), **options):
    policy = Network.parse(network, allow=allow, deny=deny, allow_subdomains=subdomains).policy
    vault = parse_secrets(secrets, {"TOKEN": TOKEN, "SECOND": "second-value"})
    with Gateway(policy, vault, **options) as gateway, Box(gateway.env, gateway.files) as box:
        gateway.attach(box.enter)
        box.gateway = gateway
        yield box


def respond(sock, request=b"", method="GET"):
    """Send bytes, and read one HTTP response, with its content in `body`."""
    sock.sendall(request)
    response = http.client.HTTPResponse(sock, method=method)
    response.begin()
    response.body = response.read()
    return response


def get(sock, target="/", host="allowed.test", extra=""):
    return respond(sock, f"GET {target} HTTP/1.1\r\nHost: {host}\r\n{extra}\r\n".encode())


def refusal(response):
    return response.status, json.loads(response.body)["error"]["code"]


def rest(sock):
    """All that arrives before the connection ends, in either way."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := sock.recv(1 << 16):
            data += more
    return data


def denials(box):
    return [(e.host, e.port, e.reason) for e in box.gateway.log() if not e.allowed]
