"""A small internet with no route out, for tests and benchmarks.

Two network namespaces are joined by a veth pair. One is "the host", where the code under test
runs. The other holds the mock servers, so that they are not among the host's own addresses. An
ordinary user is root of a user namespace here, with their subordinate ids if they have any.

    @inside
    def test_something(rig): ...        # runs in a forked process on the rig's host

Every name under .test leads to the mocks, except those in SPECIAL_NAMES.

| Port      | Server                                                                    |
|-----------|---------------------------------------------------------------------------|
| 80, 8080  | HTTP: see `Site`                                                          |
| 443, 8443 | The same over TLS, with a certificate for CERTIFIED from `rig.ca`         |
| 7         | Echoes, and says "bye" after the client's half-close                      |
| 19        | Reads a decimal number and a newline, and sends that many bytes           |
| 22        | Says GREETING first, then echoes                                          |
| 53        | The resolver                                                              |
| 3128      | An HTTP proxy that demands PROXY_LOGIN, and alone can resolve hidden.test |
| 3129      | The same over TLS                                                         |

`start_http2` adds those of http2_servers.py.
"""

import base64
import datetime
import errno
import functools
import gzip
import hashlib
import io
import json
import os
import pwd
import runpy
import select
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import tempfile
import threading
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

from pinfold.kernel.libc import syscall

HOST, HOST6 = "203.0.113.1", "2001:db8::1"
MOCKS, MOCKS6 = "203.0.113.10", "2001:db8::10"
SPECIAL_NAMES = {
    "six.test": [MOCKS6],
    "dual.test": ["2001:db8::dead", MOCKS],
    "loopback.test": ["127.0.0.1"],
    "self.test": [HOST],
    "both.test": [MOCKS6, MOCKS],
    "private.test": ["192.0.2.5"],
    "mixed.test": [MOCKS, "192.0.2.5"],
    "missing.test": [],
    "hidden.test": [],
}
CERTIFIED = ["allowed.test", "*.allowed.test", "other.test", "six.test", "hidden.test", "both.test"]
SCRIPTED = {"NAMES": []}
TOKEN = "rig-token-5f1c9a7e3b20d846"
PROXY_LOGIN = "rig:proxy-password"
GREETING = b"SSH-2.0-rig\r\n"
APT_INDEX = b"Package: rigpackage\nVersion: 1.0\nArchitecture: all\nFilename: r.deb\nSize: 1\n"
WHEEL = "rigpackage-1.0-py3-none-any.whl"
# For each target, TLS first: what a plain, a compressed and a failing call say, and if a dialogue
# of messages that end as the secret starts went on.
GRPC_CLIENT = """
import grpc, json, os, queue, sys

def use(channel):
    token = [("authorization", "Bearer " + os.environ["TOKEN"])]
    reflect = channel.unary_unary("/rig.Rig/Reflect")
    reply, call = reflect.with_call(b"", metadata=token, timeout=30)
    yield reply[: len(reply) // 100 - 1].decode()
    yield dict(call.trailing_metadata())["seen-bin"].decode()
    yield (reply := reflect(b"gzip", metadata=token))[: len(reply) // 100 - 1].decode()
    try:
        reflect(b"fail", metadata=token)
    except grpc.RpcError as error:
        yield f"{error.code().name} {error.details()}"
    said, same = queue.Queue(), []
    heard = channel.stream_stream("/rig.Rig/Chat")(iter(said.get, None), metadata=token, timeout=30)
    for message in (b"rig-tok", b"", os.urandom(3_000_000), b"r"):
        said.put(message)
        same.append(next(heard) == message)
    said.put(None)
    yield all(same) and list(heard) == []

print(json.dumps([*use(grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials()))]))
for target in sys.argv[2:]:
    print(json.dumps([*use(grpc.insecure_channel(target))]))
"""

NEWNS, NEWUSER, NEWNET = 0x20000, 0x10000000, 0x40000000
PR_SET_PDEATHSIG = 1


class Rig:
    """Owns the namespaces and the servers. They end with `close`, or with this process."""

    def __init__(self, folder, script=None):
        """`script` serves more hosts: it has their NAMES, and serve(site, path, body)."""
        from tests.support import need, need_program

        for program in ("ip", "git", "mount"):
            need_program(program)
        self.folder = Path(folder)
        self.ca = self.folder / "ca.pem"
        self._holder = subprocess.Popen(
            [sys.executable, "-P", __file__, self.folder, *filter(None, [script])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={"PATH": "/usr/sbin:/sbin:" + os.environ["PATH"], "HOME": str(folder)},
        )
        need(self._holder.stdout.readline(), "network namespaces cannot be made")
        if os.geteuid() != 0:
            _map_ids(self._holder.pid)
        self._holder.stdin.write(b"\n")
        assert self._holder.stdout.readline(), "the rig did not start"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._holder.communicate()

    def join(self):
        """Move this single-threaded process onto the rig's host, and point clients at the mocks."""
        folder = os.getcwd()
        kinds = ["user"] * (os.geteuid() != 0) + ["net", "mnt"]
        for fd in [os.open(f"/proc/{self._holder.pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
            syscall("setns", fd, 0)
            os.close(fd)
        os.chdir(folder)
        for name in list(os.environ):
            if any(word in name.upper() for word in ("PROXY", "CERT", "_CA", "SSL", "PIP_")):
                del os.environ[name]
        os.environ["SSL_CERT_FILE"] = str(self.ca)

    def call(self, function, *args, **kwargs):
        """Call a function in a forked process on the rig's host. Its result must suit JSON."""
        (self.folder / "seen").write_text("")
        with tempfile.TemporaryFile("w+") as outcome:
            if (child := os.fork()) == 0:
                try:
                    self.join()
                    json.dump([True, function(*args, **kwargs)], outcome)
                except BaseException:
                    json.dump([False, traceback.format_exc()], outcome)
                finally:
                    outcome.flush()
                    os._exit(0)
            try:
                os.waitpid(child, 0)
            except BaseException:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
                raise
            outcome.seek(0)
            passed, result = json.load(outcome)
        if not passed:
            raise AssertionError(result)
        return result

    def start_http2(self):
        def ask():
            with socket.create_connection((MOCKS, 80)) as sock:
                sock.sendall(b"GET /start-http2 HTTP/1.0\r\n\r\n")
                assert b" 200 " in sock.recv(100)

        self.call(ask)

    def seen(self, server):
        """What "http", "dns", "tcp" or "proxy" has been asked since this `call` began."""
        records = map(json.loads, (self.folder / "seen").read_text().splitlines())
        return [record for kind, record in records if kind == server]


def inside(test):
    """Run a test that takes the `rig` fixture on the rig's host. Skip in a fixture, not in it."""

    @functools.wraps(test)
    def wrapper(**fixtures):
        fixtures["rig"].call(test, **fixtures)

    return wrapper


def hide_nftables():
    """For this process and its children, the kernel answers as one built without netfilter does."""
    import pyseccomp

    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.set_attr(pyseccomp.Attr.CTL_NNP, 0)
    netfilter = (
        pyseccomp.Arg(0, pyseccomp.EQ, socket.AF_NETLINK),
        pyseccomp.Arg(2, pyseccomp.EQ, 12),
    )
    rules.add_rule(pyseccomp.ERRNO(errno.EPROTONOSUPPORT), "socket", *netfilter)
    rules.load()


def _map_ids(pid):
    me = {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name}
    for kind, own in (("uid", os.geteuid()), ("gid", os.getegid())):
        table = Path(f"/etc/sub{kind}")
        rows = [line.split(":") for line in (table.read_text() if table.exists() else "").split()]
        spare = next((row[1:] for row in rows if row[0] in me), None)
        if spare and shutil.which(f"new{kind}map"):
            _run(f"new{kind}map {pid} 0 {own} 1 1 {spare[0]} {spare[1]}")
        else:
            if kind == "gid":
                Path(f"/proc/{pid}/setgroups").write_text("deny")
            Path(f"/proc/{pid}/{kind}_map").write_text(f"0 {own} 1")


def _run(script, **options):
    subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL, **options)


def _note(server, record):
    with open("seen", "a") as file:
        file.write(json.dumps([server, record]) + "\n")


def _copy(source, sink):
    while data := source.recv(1 << 16):
        sink.sendall(data)


def _send_zeros(write, size):
    block = memoryview(bytes(1 << 20))
    for at in range(0, size, len(block)):
        write(block[: size - at])


class Site(BaseHTTPRequestHandler):
    """Answers "hello from HOST", except on these paths.

    /reflect[/gzip|/bytewise] gives the request back as JSON; /bytes/N sends N bytes; /drop hangs
    up after answering; /events sends a second event only once /release is asked for; /socket is
    a WebSocket that echoes; /simple/ and /apt/ are package indexes; /repo.git demands TOKEN.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    released = threading.Event()

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def stream(self, chunks):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def events(self):
        self.released.clear()
        yield b"data: first\n\n"
        self.released.wait()
        yield b"data: second\n\n"

    def do_GET(self):
        body, path = self.read_body(), urlsplit(self.path).path
        record = {"method": self.command, "path": self.path, "headers": self.headers.items()}
        record |= {"body": body.decode("latin-1"), "port": self.server.server_address[1]}
        _note("http", record)
        reflection = json.dumps(record).encode()
        if self.headers["Host"] in SCRIPTED["NAMES"]:
            SCRIPTED["serve"](self, path, body)
        elif path == "/reflect":
            self.reply(reflection, X_Seen=self.headers.get("Authorization", "nothing"))
        elif path == "/reflect/gzip":
            self.reply(gzip.compress(reflection), Content_Encoding="gzip")
        elif path == "/reflect/bytewise":
            self.stream(bytes([byte]) for byte in reflection)
        elif path.startswith("/bytes/"):
            self.reply(b"", Content_Length=path[7:])
            _send_zeros(self.wfile.write, int(path[7:]))
        elif path == "/start-http2":
            self.reply(b"", 200 if _http2_servers() else 500)
        elif path.startswith("/apt/"):
            found = path.endswith("/Packages")
            self.reply(APT_INDEX if found else b"", 200 if found else 404)
        elif path == "/events":
            self.stream(self.events())
        elif path == "/socket":
            self.websocket()
        elif path.startswith("/simple/"):
            page = f'<a href="{WHEEL}">{WHEEL}</a>'.encode()
            self.reply(_wheel() if path.endswith(".whl") else page, Content_Type="text/html")
        elif path.startswith(("/repo.git/", "/public.git/")):
            self.git(path, body)
        else:
            if path == "/release":
                self.released.set()
            self.reply(f"hello from {self.headers['Host']}".encode())
            self.close_connection |= path == "/drop"

    do_POST = do_PUT = do_HEAD = do_TRACE = do_GET

    def websocket(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
        )
        while head := self.rfile.read(6):  # Frames of under 126 bytes.
            data = bytes(b ^ head[2 + i % 4] for i, b in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(data)]) + data)
        self.close_connection = True

    def git(self, path, body):
        kind, _, login = self.headers.get("Authorization", "").partition(" ")
        token = base64.b64decode(login).decode().partition(":")[2] if kind == "Basic" else login
        if path.startswith("/repo.git/") and token != TOKEN:
            self.reply(b"", 401, WWW_Authenticate='Basic realm="rig"')
            return
        env = os.environ | {
            "GIT_PROJECT_ROOT": os.getcwd(),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "rig" if token == TOKEN else "",  # Who has one may push.
            "PATH_INFO": path.replace("/public.git", "/repo.git"),
            "QUERY_STRING": urlsplit(self.path).query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        said = subprocess.run(["git", "http-backend"], env=env, input=body, capture_output=True)
        head, _, content = said.stdout.partition(b"\r\n\r\n")
        self.reply(content, **dict(line.split(": ", 1) for line in head.decode().splitlines()))


@functools.cache
def _http2_servers():
    script = Path(__file__).with_name("http2_servers.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    servers = subprocess.Popen([sys.executable, "-P", script], **pipes)  # It ends with its input.
    return servers.stdout.readline() and servers


def _wheel():
    info = "rigpackage-1.0.dist-info/"
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("rigpackage.py", "")
        archive.writestr(info + "METADATA", "Metadata-Version: 2.1\nName: rigpackage\nVersion: 1.0")
        archive.writestr(info + "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(info + "RECORD", "")
    return data.getvalue()


class Raw(socketserver.BaseRequestHandler):
    def handle(self):
        sock, port = self.request, self.server.server_address[1]
        if port == 19:
            _send_zeros(sock.sendall, int(sock.recv(100)))
            return
        _note("tcp", port)
        if port == 22:
            sock.sendall(GREETING)
        _copy(sock, sock)
        sock.sendall(b"bye")


class Proxy(socketserver.BaseRequestHandler):
    def handle(self):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += self.request.recv(1) or sys.exit()
        method, target, _ = head.decode().split(" ", 2)
        if base64.b64encode(PROXY_LOGIN.encode()) not in head:
            self.request.sendall(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
            return
        _note("proxy", f"{method} {target}")
        url = urlsplit("//" + target if method == "CONNECT" else target)
        with socket.create_connection((MOCKS, url.port or 80)) as far:
            if method == "CONNECT":
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                far.sendall(head)
            other = {far: self.request, self.request: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    daemon_threads = True
    request_queue_size = 1024
    tls = None

    def finish_request(self, request, address):
        try:
            if self.tls:
                request = self.tls.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, address)
        except OSError:
            pass  # Refused and revoked connections end abruptly.


def _resolve_forever(sock):
    import dns.message
    import dns.rcode
    import dns.rrset

    while True:
        packet, sender = sock.recvfrom(4096)
        reply = dns.message.make_response(query := dns.message.from_wire(packet), True)
        name, kind = query.question[0].name, query.question[0].rdtype.name
        _note("dns", text := name.to_text(omit_final_dot=True))
        addresses = SPECIAL_NAMES.get(text, [MOCKS] if text.endswith(".test") else [])
        records = [a for a in addresses if kind == ("AAAA" if ":" in a else "A")]
        if not addresses:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif records := records or ['"from the rig"'] * (kind == "TXT"):
            reply.answer.append(dns.rrset.from_text_list(name, 0, "IN", kind, records))
        sock.sendto(reply.to_wire(), sender)


def _certify():
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    day, pem, public = datetime.timedelta(1), serialization.Encoding.PEM, key.public_key()

    def issue(subject, *extensions):
        names = [x509.Name.from_rfc4514_string(text) for text in ("CN=rig CA", subject)]
        draft = x509.CertificateBuilder(*names, public, len(subject), now - day, now + day)
        for extension in extensions:
            draft = draft.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return draft.sign(key, hashes.SHA256()).public_bytes(pem)

    usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    identity = x509.SubjectKeyIdentifier.from_public_key(public)
    Path("ca.pem").write_bytes(issue("CN=rig CA", x509.BasicConstraints(True, 0), usage, identity))
    leaf = issue(
        "CN=rig server",
        x509.SubjectAlternativeName(map(x509.DNSName, CERTIFIED)),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(public),
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    Path("server.pem").write_bytes(leaf + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem")
    return context


def _serve_mocks(host_pid):
    syscall("unshare", NEWNET)
    syscall("prctl", PR_SET_PDEATHSIG, int(signal.SIGKILL))
    _run(f"ip link add rig type veth peer name rig netns {host_pid}")
    _bring_up(MOCKS, MOCKS6)
    context = _certify()
    _run(
        "git init -q -b main source; echo hello >source/README; git -C source add README\n"
        "git -C source -c user.name=rig -c user.email=rig@rig.test commit -qm First\n"
        "git clone -q --bare source repo.git"
    )
    handlers = dict.fromkeys((80, 8080, 443, 8443), Site) | dict.fromkeys((7, 19, 22), Raw)
    for port, handler in (handlers | {3128: Proxy, 3129: Proxy}).items():
        server = Server(("::", port), handler)
        server.tls = context if port in (443, 8443, 3129) else None
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind((MOCKS, 53))
    return resolver


def _bring_up(ipv4, ipv6):
    _run(
        f"ip link set lo up; ip address add {ipv4}/24 dev rig\n"
        f"ip address add {ipv6}/64 dev rig nodad; ip link set rig up"
    )


def _hold(folder):
    os.chdir(folder)
    syscall("unshare", NEWNET | NEWNS | (NEWUSER if os.geteuid() else 0))
    print(flush=True)
    sys.stdin.readline()
    Path("resolv.conf").write_text(f"nameserver {MOCKS}\n")
    Path("nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
    _run(
        "mount --make-rprivate /; for f in resolv nsswitch; do mount -B $f.conf /etc/$f.conf; done"
    )
    ready, tell = os.pipe()
    if (mocks := os.fork()) == 0:
        resolver = _serve_mocks(os.getppid())
        os.write(tell, b"+")
        _resolve_forever(resolver)
    os.close(tell)
    if os.read(ready, 1):
        _bring_up(HOST, HOST6)
        print(flush=True)
        sys.stdin.read()
    os.kill(mocks, signal.SIGKILL)
    os.waitpid(mocks, 0)


if __name__ == "__main__":
    for script in sys.argv[2:]:
        SCRIPTED |= runpy.run_path(script)
        SPECIAL_NAMES |= {name: [MOCKS] for name in SCRIPTED["NAMES"]}
        CERTIFIED += SCRIPTED["NAMES"]
    _hold(sys.argv[1])
