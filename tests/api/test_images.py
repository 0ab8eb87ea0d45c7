"""A tenant's images on a server, through the library."""

import asyncio
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import ImageError, InvalidError, PinfoldError, PinfoldWarning, StateError, connect
from tests.api.sandboxes.test_egress import origin  # noqa: F401
from tests.cli.rig import write
from tests.rigs.images import busybox_rootfs
from tests.rigs.registry import PASSWORD, USER, real_registry
from tests.rigs.server import serving
from tests.support import eventually

CONFIG = """
allow_networks = ["127.0.0.1/32"]
[tenants.ann]
api_keys = ["ann"]
[tenants.bob]
api_keys = ["bob"]
[tenants.small]
api_keys = ["small"]
max_sandboxes = 1
max_images = 1
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with real_registry(tmp_path_factory.mktemp("registry")) as running:
        running.log_in(running.folder)
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, registry):
    how = {"images": {"base": busybox_rootfs()}, "env": {"DOCKER_CONFIG": str(registry.folder)}}
    with serving(tmp_path_factory.mktemp("images"), config=CONFIG, key="ann", **how) as running:
        yield running


@pytest.fixture
def tenant(server):
    made = []
    yield lambda name: made.append(connect(server.url, name)) or made[-1]
    for each in made:
        assert each.list() == []
        each.close()


@pytest.fixture
def context(tmp_path):
    return lambda text: write(tmp_path / "Dockerfile", f"FROM base\n{text}\n").parent


def test_a_build_is_its_tenants_alone(tenant, context, tmp_path):
    ann, bob, events = tenant("ann"), tenant("bob"), []
    write(tmp_path / "src/kept", "ann's\n")
    write(tmp_path / "src/private", "")
    write(tmp_path / ".dockerignore", "src/private\n")
    folder = context(
        "ARG N\nCOPY src /src\n"
        "RUN --mount=type=secret,id=s wc -c /run/secrets/s; echo $N >/n; "
        "cat /proc/sys/kernel/random/uuid >/id"
    )
    how = {"args": {"N": "1"}, "build_secrets": {"s": b"\xff23"}, "labels": {"a": "b"}}
    built = ann.images.build(folder, tags="app:1", progress=events.append, **how)
    assert (built.names, built.config["config"]["Labels"]) == (("app:1",), {"a": "b"})
    assert [e.text for e in events if e.kind == "output"] == ["3 /run/secrets/s"]
    assert ann.images.get("app:1") == built == ann.images.get(built.id[7:19])
    assert [each.names for each in ann.images.list()] == [("app:1",), ("base:latest",)]
    with ann.sandbox(image="app:1") as box:
        assert box.run("ls /src; cat /n /src/kept").stdout == "kept\n1\nann's\n"
        with pytest.raises(ImageError, match="in use"):
            ann.images.remove("app:1")
    assert ann.images.build(folder, **how).id == built.id

    assert [each.names for each in bob.images.list()] == [("base:latest",)]
    for ref in ("app:1", built.id):
        for call in (bob.images.get, bob.images.remove, lambda ref: bob.images.tag(ref, "mine")):
            with pytest.raises(PinfoldError) as caught:
                call(ref)
            assert caught.value.code in ("image_not_found", "image_name_invalid")
    theirs = bob.images.build(folder, tags="base", **how)  # It shares no cached step.
    assert theirs.id != built.id and ann.images.get("base").id != theirs.id
    assert bob.images.remove("base") == ["base:latest", theirs.id]
    with pytest.raises(InvalidError, match="only its operator"):
        bob.images.remove("base")
    assert ann.images.remove("app:1") == ["app:1", built.id]


def test_a_failed_build_shows_its_output_and_local_settings_are_refused(tenant, context):
    images = tenant("ann").images
    with pytest.raises(ImageError, match=r"line 2: .* exit code 3\n  why") as caught:
        images.build(context("RUN echo why; exit 3"))
    assert caught.value.code == "build_failed"
    for name, value in {"ssh": {"default": "/s"}, "audit": "/tmp/a", "allow_private": True}.items():
        with pytest.raises(InvalidError, match=f"does not take {name}"):
            images.build(context(""), **{name: value})
    with pytest.warns(PinfoldWarning, match="no ARG X"):
        images.remove(images.build(context("ENV A=1"), args={"X": "1"}).id)


def test_a_build_obeys_the_network_of_its_server(tenant, context, origin, monkeypatch):  # noqa: F811
    images, fetch = tenant("ann").images, f"RUN wget -qO- http://{origin.target}/"
    for how in ({}, {"network": "deny"}):
        with pytest.raises(ImageError, match="exit code 1"):
            images.build(context(fetch), **how)
    with pytest.raises(InvalidError, match="--allow-network"):
        images.build(context(fetch), allow=["127.0.0.2:80"])
    assert not origin.seen
    monkeypatch.setenv("TOKEN", "hidden-value")
    step = f'RUN echo $TOKEN; wget -qO- --header "X-Key: $TOKEN" http://{origin.target}/'
    how, events = {"allow": [origin.target], "secrets": [f"TOKEN@http://{origin.target}"]}, []
    images.remove(images.build(context(step), progress=events.append, **how).id)
    assert origin.seen[-1][1]["X-Key"] == "hidden-value" and "hidden-value" not in str(events)


def test_builds_and_images_count_against_quotas(tenant, context):
    small = tenant("small")
    with small.sandbox(), pytest.raises(StateError, match="max_sandboxes = 1"):
        small.images.build(context("ENV A=1"))
    for value in "12":
        small.images.build(context(f"ENV A={value}"), tags="one")
    with pytest.raises(StateError, match="max_images = 1"):
        small.images.tag("one", "two")


def test_a_build_ends_with_its_client_or_with_its_sandbox(tenant, context):
    ann, folder, begun = tenant("ann"), context("RUN echo begun; sleep 999"), threading.Event()

    def hear(event):
        if event.text == "begun":
            begun.set()

    async def cancelled():
        task = asyncio.create_task(ann.aio.images.build(folder, progress=hear))
        await asyncio.to_thread(begun.wait)
        task.cancel()

    asyncio.run(cancelled())
    eventually(lambda: not ann.list())
    begun.clear()
    with ThreadPoolExecutor() as threads:
        build = threads.submit(ann.images.build, folder, progress=hear)
        begun.wait()
        ann.kill(ann.list(metadata={"pinfold/helper": "build"})[0].id)
        assert "stopped" in str(build.exception())


def test_images_are_loaded_saved_pushed_and_pulled(tenant, server, registry, tmp_path):
    ann, bob, name = tenant("ann").images, tenant("bob").images, f"{registry.host}/app:1"
    write(tmp_path / "root/file", os.urandom(3 << 20).hex())
    (loaded,) = ann.load(tmp_path / "root", name)
    with pytest.raises(ImageError, match="refused access"):  # The server's own login is not lent.
        ann.push(name)
    digest = ann.push(name, login=(USER, PASSWORD))
    events = []
    assert bob.pull(name, login=(USER, PASSWORD), progress=events.append).id == loaded.id
    assert events[-1].text == "done" and digest.startswith("sha256:")
    ann.tag(name, other := f"{registry.host.replace('127.0.0.1', '127.0.0.2')}/app:1")
    with pytest.raises(InvalidError, match="--allow-network"):
        ann.push(other)

    ann.save(name, saved := io.BytesIO())
    for images in (ann, bob):
        images.remove(loaded.id)
    assert loaded.id[7:19] not in server.command("image", "ls").stdout
    saved.seek(0)
    assert [(each.id, each.names) for each in bob.load(saved)] == [(loaded.id, (name,))]
    bob.remove(name)
