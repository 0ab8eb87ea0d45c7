"""The client's behaviour when a registry is slow, strict, broken or lying."""

import json
import logging
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest

from pinfold.images import endpoints
from pinfold.images.manifest import host_architecture
from tests.images.rig import Made, digest, fails, file
from tests.rigs.registry import ScriptedRegistry, basic
from tests.support import eventually, need, need_program

NOISE = random.Random(0).randbytes(300_000)
APP = Made([file("noise", NOISE)], [file("top", b"top")])
BIG, TOP = (layer["digest"] for layer in APP.layers)
PULL = """
import sys
from pinfold.images.store import ImageStore
from pinfold.host.keeper_client import owner
from pinfold.images import unpacking
unpacking.LEAST_FOR_STUBS = 0
print(ImageStore(sys.argv[1], owner).acquire(sys.argv[2]).image.id)
"""


def pulling(store, name):
    command = [sys.executable, "-c", PULL, store.root, name]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def require_token(server, accept, uses=1000):
    """`accept(request)` says whether the token service likes a login."""
    tokens = {}

    def intercept(request):
        if request.path.startswith("/token"):
            if not accept(request):
                return request.answer(401)
            tokens[f"Bearer t{len(tokens)}"] = uses
            return request.answer(200, {"access_token": f"t{len(tokens) - 1}"})
        if tokens.get(shown := request.headers["Authorization"]):
            tokens[shown] -= 1
            return False
        challenge = f'Bearer realm="http://{server.host}/token?own=1",service="svc"'
        return request.answer(401, headers={"WWW-Authenticate": challenge})

    server.intercept = intercept


def test_a_present_image_is_not_asked_for_again_and_a_pull_fetches_only_what_is_new(store, server):
    name = server.add(APP)
    store.acquire(name).close()
    server.requests.clear()
    store.acquire(name).close()
    assert server.requests == []
    newer = Made([file("noise", NOISE)], [file("top", b"newer")])
    assert store.pull(server.add(newer)).id == store.get(name).id == newer.id
    assert not server.asked_for(BIG)
    assert len(store.trees()) == 3


def test_progress_takes_each_layer_to_its_end(store, server):
    events = []
    store.pull(server.add(APP), lambda *event: events.append(event))
    size = APP.layers[0]["size"]
    stages = dict.fromkeys(stage for layer, stage, _, _ in events if layer == BIG)
    assert list(stages) == ["waiting", "downloading", "unpacking", "done"]
    assert (BIG, "downloading", size, size) in events


def test_layers_download_side_by_side(store, server):
    both = threading.Barrier(2, timeout=60)
    server.intercept = lambda request: request.version in (BIG, TOP) and both.wait() < 0
    store.pull(server.add(APP))
    assert not both.broken


def test_an_anonymous_token_is_scoped_and_renewed_when_it_lapses(store, server):
    require_token(server, lambda request: "Authorization" not in request.headers, uses=1)
    store.pull(server.add(Made([file("a")])))
    asked = [parse_qs(urlsplit(path).query) for path, _ in server.requests if "/token" in path]
    assert asked == [{"own": ["1"], "service": ["svc"], "scope": ["repository:team/app:pull"]}] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dockers_config_is_read_as_people_save_it(store, server, docker_folder, encoding):
    config = {"auths": {f"https://{server.host}/v1/": {"auth": basic("me", "p:w\n")}}}
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (docker_folder / "config.json").write_bytes(text.encode(encoding))
    require_token(server, lambda r: r.headers["Authorization"] == f"Basic {basic('me', 'p:w')}")
    assert store.pull(server.add(APP)).id == APP.id


@pytest.mark.parametrize("text", ['{"auths": hunter2}', '{"auths": {"HOST": {"auth": "hunter2"}}}'])
def test_a_broken_config_is_named_but_not_quoted(store, server, docker_folder, text):
    (docker_folder / "config.json").write_text(text.replace("HOST", server.host))
    require_token(server, lambda request: True)
    with fails("registry_config", "config.json") as caught:
        store.pull(server.add(APP))
    assert "hunter2" not in str(caught.value)


def test_a_helper_is_asked_and_its_identity_token_exchanged(
    store, server, docker_folder, monkeypatch
):
    answer = json.dumps({"Username": "<token>", "Secret": "refresh-me"})
    helper = docker_folder / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {server.host}' ] && echo '{answer}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{docker_folder}:{os.environ['PATH']}")
    config = {"credsStore": "absent", "credHelpers": {server.host: "test"}}
    (docker_folder / "config.json").write_text(json.dumps(config))
    require_token(server, lambda r: parse_qs(r.body).get(b"refresh_token") == [b"refresh-me"])
    assert store.pull(server.add(APP)).id == APP.id


def test_an_absent_helper_matters_only_when_a_login_is_needed(store, server, docker_folder):
    (docker_folder / "config.json").write_text('{"credsStore": "absent"}')
    require_token(server, lambda request: True)
    store.pull(name := server.add(APP))
    require_token(server, lambda request: False)
    with fails("registry_auth", "docker-credential-absent is not installed"):
        store.pull(name)


def test_a_redirect_elsewhere_gets_no_login_and_its_signature_no_log(store, server, caplog):
    caplog.set_level(logging.INFO)
    with ScriptedRegistry() as storage:
        storage.add(APP)

        def intercept(request):
            if "Authorization" not in request.headers:
                return request.answer(401, headers={"WWW-Authenticate": "Basic realm=r"})
            if "/blobs/" not in request.path:
                return False
            near = "/near" not in request.path
            to = f"/near{request.path}" if near else f"http://{storage.host}{request.path}?sig=XYZ"
            return request.answer(307, headers={"Location": to})

        server.intercept = intercept
        challenge = {"WWW-Authenticate": f'Bearer realm="http://{storage.host}/token"'}
        storage.intercept = lambda request: request.answer(401, headers=challenge)
        with fails("registry_auth"):
            store.pull(server.add(APP), login=("me", "pw"))
        storage.intercept = lambda request: False
        store.pull(server.add(APP), login=("me", "pw"))
    assert [headers["Authorization"] for _, headers in storage.requests] == [None] * 4
    assert "XYZ" not in caplog.text


@pytest.mark.parametrize(
    ("location", "code"),
    [("/again", "registry_error"), ("file:///etc/passwd", "registry_tls")],
)
def test_an_endless_or_odd_redirect_is_refused(store, server, location, code):
    server.intercept = lambda request: request.answer(302, headers={"Location": location})
    with fails(code):
        store.pull(server.add(APP))


def test_what_a_registry_says_is_shown_as_text_without_our_secret(store, server):
    def intercept(request):
        said = f"\x1b[2Jbad {request.headers['Authorization']}"
        return request.answer(401, {"errors": [{"message": said}]}, {"WWW-Authenticate": "Basic"})

    server.intercept = intercept
    with fails("registry_auth", r"(\x1b[2Jbad Basic …)"):
        store.pull(server.add(APP), login=("me", "pw"))


def test_passing_failures_are_retried(store, server):
    statuses = [429, 503, 500]
    server.intercept = lambda r: statuses and r.answer(statuses.pop(), b"", {"Retry-After": "0"})
    assert store.pull(server.add(APP)).id == APP.id


@pytest.mark.parametrize(
    ("wait", "asked"), [("0", 5), ("3600", 1), ("Fri, 1 Jan 2100 0:0:0 GMT", 1)]
)
def test_a_rate_limit_that_will_not_lift_soon_is_reported(store, server, wait, asked):
    server.intercept = lambda request: request.answer(429, b"", {"Retry-After": wait})
    with fails("registry_rate_limited", "try again"):
        store.pull(server.add(APP))
    assert len(server.requests) == asked


def test_a_download_resumes_for_as_long_as_it_gets_further(store, server):
    server.intercept = lambda request: request.version == BIG and request.serve(40_000)
    store.pull(server.add(APP))
    ranges = [headers["Range"] for headers in server.asked_for(BIG)]
    assert ranges == [None, *(f"bytes={n * 40_000}-" for n in range(1, 8))]


def test_a_server_that_cannot_resume_sends_it_all_again(store, server):
    cuts = [None, 1000]
    server.intercept = lambda r: r.version == BIG and r.answer(200, APP.blobs[BIG], {}, cuts.pop())
    assert store.contents(store.pull(server.add(APP)).id)["noise"] == digest(NOISE)[7:]


def test_a_bad_leftover_download_is_started_afresh(store, server):
    store.prune()
    (store.root / "partial" / BIG[7:]).write_bytes(b"rubbish")
    store.pull(server.add(APP))
    assert [headers["Range"] for headers in server.asked_for(BIG)] == ["bytes=7-", None]


@pytest.mark.parametrize(
    "spoil", [lambda b: b[:-1] + b"!", lambda b: b + bytes(1 << 20), lambda b: b[:-1]]
)
def test_a_layer_that_does_not_match_its_digest_is_refused(store, server, spoil):
    name = server.add(APP)
    server.content[BIG] = spoil(APP.blobs[BIG])
    with fails("layer_corrupt", BIG[7:19], name):
        store.pull(name)
    assert store.stored() == set()
    assert store.pull(server.add(APP)).id == APP.id


def test_a_layer_over_the_limit_is_not_even_fetched(store, server, monkeypatch):
    monkeypatch.setenv("PINFOLD_MAX_LAYER_BYTES", "100000")
    with fails("layer_too_large", BIG[7:19]):
        store.pull(server.add(APP))
    assert not server.asked_for(BIG)


def test_manifests_and_configs_are_verified(store, server):
    name, other = server.add(APP), Made([file("other")])
    pinned = f"{server.host}/team/app@{APP.descriptor['digest']}"
    store.pull(pinned)
    assert store.list()[0].names == [pinned]
    server.content[APP.descriptor["digest"]] = other.manifest
    with fails("digest_mismatch"):
        store.pull(pinned)
    server.content[APP.id] = other.blobs[other.id]
    with fails("digest_mismatch"):
        store.pull(name)
    stated = {"Docker-Content-Digest": APP.descriptor["digest"]}
    server.intercept = lambda request: request.answer(200, other.manifest, stated)
    with fails("digest_mismatch", "stated"):
        store.pull(name)


def test_an_index_gives_this_machines_image_unless_told_otherwise(store, server):
    arm6, arm7 = (Made([file(v)], architecture="arm") for v in ("v6", "v7"))
    ours = f"linux/{host_architecture()}"
    others = [(arm6, "unknown/unknown"), (arm6, "linux/arm/v6"), (arm7, "linux/arm/v7")]
    name = server.add(Made().index(*others, (arm6, ours.replace("linux", "windows")), (APP, ours)))
    assert store.pull(name).id == APP.id
    assert store.pull(name, platform="linux/arm").id == arm7.id
    with fails("image_platform", "linux/arm/v6", "not linux/riscv64"):
        store.pull(name, platform="linux/riscv64")
    with fails("image_platform", "built for linux/arm,"):
        store.pull(server.add(arm7))


def edited(change):
    made = Made([file("a")])
    change(made.document)
    return made.seal()


@pytest.mark.parametrize(
    ("image", "code", "phrase"),
    [
        (edited(lambda d: d.update(schemaVersion=1)), "image_unsupported", "schema 2"),
        (edited(lambda d: d["config"].update(mediaType="helm")), "image_unsupported", "helm"),
        (edited(lambda d: d["layers"][0].update(digest="sha256:../x")), "image_invalid", "../x"),
        (edited(lambda d: d["layers"][0].update(size=-1)), "image_invalid", "size"),
        (edited(lambda d: d.update(layers=[])), "image_invalid", "number of layers"),
        (edited(lambda d: d.update(layers=d["layers"] * 501)), "too_many_layers", "500"),
        (edited(lambda d: d.update(pad="x" * (5 << 20))), "image_invalid", "more than"),
        (Made(run={"Env": "A=b"}), "image_invalid", "Env"),
        (Made(run={"Cmd": ["\ud800"]}), "image_invalid", "Cmd"),
    ],
)
def test_an_unusable_manifest_is_refused_by_name(store, server, image, code, phrase):
    with fails(code, phrase):
        store.pull(server.add(image))


def test_a_mirror_goes_first_without_the_login_and_the_registry_makes_up_for_it(
    store, server, monkeypatch
):
    with ScriptedRegistry() as mirror:
        monkeypatch.setenv("PINFOLD_REGISTRY_MIRRORS", f"{server.host}=http://{mirror.host}/cache")
        mirror.add(APP)
        mirror.content[TOP] = bytes(len(APP.blobs[TOP]))
        store.pull(server.add(APP))
        assert [path for path, _ in server.requests] == [f"/v2/team/app/blobs/{TOP}"]
        assert mirror.requests[0][0].startswith("/v2/cache/team/app/manifests/latest?ns=")
        require_token(mirror, lambda request: False)
        store.pull(server.add(APP, "2"), login=("me", "pw"))
        assert [headers["Authorization"] for headers in mirror.asked_for("/token")] == [None]


def test_a_registry_that_is_down_is_reported(store):
    with ScriptedRegistry() as gone:
        name = gone.add(APP)
        gone.intercept = lambda request: request.connection.shutdown(2) or True
        with fails("registry_unreachable", gone.host):
            store.pull(name)


def test_tls_is_verified_and_never_given_up(store, server, tmp_path, docker_folder, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [need_program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    key.write_text(key.read_text() + certificate.read_text())
    # Loopback is let off TLS, so have it treated as any other address is.
    monkeypatch.setattr(endpoints, "is_loopback", lambda host: False)
    with ScriptedRegistry(key) as secure:
        with fails("registry_tls", "certs.d"):
            store.pull(name := secure.add(APP))
        (trusted := docker_folder / "certs.d" / secure.host).mkdir(parents=True)
        (trusted / "ca.crt").write_text(certificate.read_text(), "utf-8-sig", newline="\r\n")
        store.pull(name)
        require_token(server, lambda request: True)
        secure.intercept = server.intercept
        with fails("registry_tls", "not HTTPS"):
            store.pull(name, login=("me", "pw"))
    assert server.requests == []


def stall(server, store):
    """Hold the big layer's first download part way, until the returned event is set."""
    release = threading.Event()

    def intercept(request):
        if request.version == BIG and not release.is_set():
            request.serve(100_000)
            release.wait(60)
            return True
        return False

    server.intercept = intercept
    partial = store.root / "partial" / BIG[7:]
    top = store.root / "blobs" / TOP[7:]
    return release, lambda: top.exists() and partial.exists() and partial.stat().st_size == 100_000


def test_a_killed_pull_leaves_no_image_and_the_next_carries_on(store, server):
    release, stalled = stall(server, store)
    with pulling(store, name := server.add(APP)) as process:
        eventually(stalled)
        process.kill()
    release.set()
    assert store.list() == []
    assert store.contents(store.pull(name).id)["top"] == b"top"
    assert [headers["Range"] for headers in server.asked_for(BIG)] == [None, "bytes=100000-"]
    store.remove(name)
    assert store.stored() == set()


def test_a_prune_spares_a_pull_in_progress_and_does_not_wait_for_it(store, server):
    release, stalled = stall(server, store)
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(store.pull, server.add(APP))
        eventually(stalled)
        freed = store.prune(named=True).freed
        release.set()
        assert (freed, store.contents(pull.result().id)["top"]) == (0, b"top")


def test_concurrent_pulls_fetch_and_unpack_each_layer_once(store, server):
    names = [server.add(APP, tag) for tag in ("a", "a", "b")]
    sibling = server.add(Made([file("noise", NOISE)], [file("sibling")]), "c")
    processes = [pulling(store, name) for name in names]
    with ThreadPoolExecutor() as pool:
        list(pool.map(store.pull, [*names, sibling] * 2))
    assert [process.communicate()[0] for process in processes] == [f"{APP.id}\n"] * 3
    assert (len(server.asked_for(BIG)), len(store.trees())) == (1, 3)
    assert store.contents(sibling).keys() == {"noise", "sibling"}


FULL_DISK = """
import os, subprocess, sys
from pathlib import Path
from tests.images.rig import Bench, fails
disk, small, *large = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
store = Bench(Path(disk))
store.pull(small)
before = store.stored()
for name in large:
    with fails("disk_full", disk, "prune"):
        store.pull(name)
    assert store.stored() == before
subprocess.run(f"head -c 3M /dev/zero > {disk}/filler", shell=True)
with store.acquire(small) as lease:
    assert os.listdir(lease.layers[1]) == ["top"]
assert store.prune(named=True).freed and not store.stored()
"""


def test_a_full_disk_is_named_and_the_store_stays_usable(server, tmp_path):
    private = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    need(subprocess.run([*private, "true"]).returncode == 0, "no private mount namespace")
    downloading = server.add(Made([file("a", random.Random(1).randbytes(3 << 20))]), "download")
    unpacking = server.add(Made([file("a", bytes(3 << 20))]), "unpack")
    (disk := tmp_path / "disk").mkdir()
    command = [sys.executable, "-c", FULL_DISK, disk, server.add(APP), downloading, unpacking]
    environ = {"PYTHONPATH": os.pathsep.join(sys.path), "PINFOLD_HOME": str(tmp_path / "state")}
    done = subprocess.run([*private, *command], env=os.environ | environ, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
