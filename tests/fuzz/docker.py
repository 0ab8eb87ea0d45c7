"""What a sandbox can send to its Docker socket."""

import json
import os
import socket
import tarfile
import tempfile
from contextlib import suppress

import h11

from pinfold.api.docker import config, mounts, times
from pinfold.api.docker.filters import Filters, found_in
from pinfold.api.docker.http import ApiError, Exchange, new_connection
from pinfold.api.docker.uploads import spooled
from pinfold.build.uploads import unpack_context
from pinfold.spec.errors import PinfoldError
from tests.docker.rig import tar_of

CREATE = {
    "Image": "base",
    "Cmd": ["true"],
    "Env": ["A=1", "B"],
    "StopSignal": "SIGRTMIN+3",
    "Volumes": {"/anonymous": {}},
    "ExposedPorts": {"80/tcp": {}},
    "Healthcheck": {"Test": ["CMD", "true"], "Interval": 1000000},
    "Labels": {"devcontainer.metadata": '[{"remoteUser": "dev"}]'},
    "HostConfig": {
        "Binds": ["/a:/b:ro", "data:/c:nocopy"],
        "Mounts": [
            {"Type": "tmpfs", "Target": "/t", "TmpfsOptions": {"SizeBytes": 9, "Mode": 448}}
        ],
        "Tmpfs": {"/u": "size=1m,uid=5,exec"},
        "PortBindings": {"80/tcp": [{"HostIp": "::1", "HostPort": "8000-8010"}]},
        "PublishAllPorts": True,
        "Ulimits": [{"Name": "nofile", "Soft": 5, "Hard": 9}],
        "ExtraHosts": ["db:10.0.0.1"],
        "LogConfig": {"Config": {"max-size": "1m", "max-file": "2"}},
        "Sysctls": {"net.core.somaxconn": "5"},
    },
}


def _exchange(data):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data[:100_000])
    return ours, Exchange(ours, new_connection())


def docker_creates(data):
    """It is refused with a reason, or else nothing that it gives is out of bounds."""
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return
    with suppress(PinfoldError):
        own, host, _ = config.parse(body)
        config.complete(own, {"Env": ["PATH=/bin"]})
        config.remote_user(own)
        for port, _, choices in config.published(own, host):
            assert 0 < port < 65536 and 0 <= choices[0] <= choices[-1] < 65536
        for mount in mounts.parse(own, host, []):
            assert mount["target"] == os.path.normpath(mount["target"]) != "/"
            assert mount["type"] != "volume" or (
                mount["source"][0].isalnum() and "/" not in mount["source"]
            )


def docker_requests(data):
    sock, exchange = _exchange(data)
    with sock, suppress(ApiError, h11.RemoteProtocolError, BrokenPipeError):
        if exchange.receive():
            exchange.number("t")
            assert times.moment(exchange.text("since")) < float("inf")
            filters = Filters(exchange, "name label until dangling")
            filters.truth("dangling")
            filters.match({"a": "b"}, name=found_in("a" * 200))
            exchange.json()


def docker_contexts(data):
    """Nothing appears beside the context."""
    sock, exchange = _exchange(
        b"PUT / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    with sock, tempfile.TemporaryDirectory() as top:
        os.makedirs(context := f"{top}/a/context")
        exchange.receive()
        with (
            suppress(PinfoldError, h11.RemoteProtocolError),
            spooled(exchange, top) as file,
        ):
            unpack_context(file, context)
        assert os.listdir(top) == ["a"] and os.listdir(f"{top}/a") == ["context"]


_FILTERS = '{"name":["^/?a.*b$|c"],"label":{"a=b":true},"until":["1h5m"],"dangling":["1"]}'
docker_creates.seeds = lambda: [json.dumps(CREATE).encode()]
docker_requests.seeds = lambda: [
    f"POST /v1.44/x?t=-1&since=2026-01-01T00:00:00Z&filters={_FILTERS} HTTP/1.1\r\nHost: d\r\n"
    "Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n".encode()
]
docker_contexts.seeds = lambda: [
    tar_of(
        ("d/f", "x"), ("h", tarfile.LNKTYPE, "d/f"), ("up", tarfile.SYMTYPE, ".."), ("up/f", "x")
    )
]
