import asyncio
import hashlib
import json
import os
from types import SimpleNamespace

import pytest

from pinfold import Change, ImageError, InvalidError, Sandbox
from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import ids
from pinfold.host.state import state_dir
from pinfold.images.manifest import Blob, compose, host_architecture
from tests.rigs.hosted import hosted
from tests.rigs.images import busybox_rootfs, debian_rootfs
from tests.rigs.registry import real_registry
from tests.sandbox.rig import refused
from tests.support import need


@pytest.fixture
def store():
    return image_store(state_dir())


@pytest.fixture
def many_ids():
    need(ids().count > 1, "there are no subordinate ids")


@pytest.fixture
def derive(store, busybox, tmp_path_factory):
    """Busybox with a config, and with a layer for each dict of files and (target,) links."""

    def derive(*layers, **config):
        folders = [tmp_path_factory.mktemp("layer") for _ in layers]
        for root, entries in zip(folders, layers, strict=True):
            root.chmod(0o755)
            for name, content in entries.items():
                (path := root / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(content) if isinstance(content, str) else path.symlink_to(*content)
        return store.commit(busybox, list(map(str, folders)), config).id

    return derive


def words(box, command, **options):
    result = box.run(command, **options)
    assert result.ok, result
    return result.stdout.split()


def test_the_config_decides_how_commands_run(derive, many_ids):
    image = derive(
        Env=["PATH=/bin", "A=image", "B=image"],
        User="app",
        WorkingDir="/made/here",
        Entrypoint=["sh", "-c"],
        Cmd=["echo $A $B $HOME $PWD $(id -un)"],
    )
    with Sandbox(image=image, env={"B": "ours"}) as box:
        assert words(box, None) == ["image", "ours", "/home/app", "/made/here", "app"]
        assert words(box, "touch x /dev/shm/x /tmp/x; hostname -i") == ["127.0.0.1"]
        assert not box.run("touch /etc/x").ok
        assert words(box, "touch /etc/x; id -u", user="root") == ["0"]
        assert box.rootfs.exists("/etc/x")


def test_an_image_needs_no_libc_and_root_is_not_the_hosts(busybox):
    with Sandbox(image=busybox) as box:
        assert box.changes() == []
        assert not box.rootfs.exists("/lib")
        box.rootfs.write("/etc/new", "x")
        box.run("echo >>/etc/hosts")
        assert box.changes() == [Change("/etc/hosts", "changed"), Change("/etc/new", "added")]
        for kind in ("uid", "gid"):
            with open(f"/proc/{box._twin._handle.instance.machine.pid}/{kind}_map") as extents:
                assert min(int(line.split()[1]) for line in extents) > 0


def test_a_user_is_found_through_links_between_layers(derive, many_ids):
    passwd = "real:x:77:78::/:/bin/sh\n"
    with Sandbox(image=derive({"etc/list": passwd}, {"etc/passwd": ("list",)}, User="real")) as box:
        assert words(box, "id -u; id -g") == ["77", "78"]


def test_an_image_may_have_over_a_hundred_layers(derive):
    with Sandbox(image=derive(*({f"n/{n}": "", "top": str(n)} for n in range(120)))) as box:
        assert words(box, "ls /n | wc -l; cat /top") == ["120", "119"]


@pytest.mark.parametrize("place", ["etc", "etc/hosts", "proc", "dev", "sys", "tmp", "workspace"])
def test_a_link_at_a_mount_point_touches_nothing_on_the_host(derive, tmp_path, place):
    for name in ("canary", "work"):
        (tmp_path / name).mkdir()
    image = derive({place: (tmp_path / "canary",)})
    try:
        with Sandbox(tmp_path / "work", image=image) as box:
            assert box.run(f"echo x >/{place}/x; echo x >/{place}; true").ok
    except InvalidError as error:
        # A link from /tmp to a folder in /tmp is a loop.
        assert (error.code, place in ("proc", "dev", "sys", "tmp")) == ("bad_mount", True)
    assert os.listdir(tmp_path / "canary") == []


@pytest.mark.parametrize(
    "place, target",
    [("data", "/dev/.pinfold/share"), ("data", "/workspace/made"), ("workspace", "/sys")],
)
def test_a_link_cannot_move_a_mount_into_or_around_another(derive, tmp_path, place, target):
    for name in ("work", "data"):
        (tmp_path / name).mkdir()
    image = derive({place: (target,)})
    volumes = [(str(tmp_path / "data"), "/data", True)]

    async def start():
        await (await hosted(workspace=tmp_path / "work", image=image, binds=volumes)).close()

    with refused("bad_mount", InvalidError, "the image links"):
        asyncio.run(start())
    assert os.listdir(tmp_path / "work") == []


@pytest.mark.parametrize("user", ["root", "app"])
def test_what_is_written_in_the_workspace_is_its_owners(busybox, tmp_path, user):
    if os.geteuid() == 0:
        os.chown(tmp_path, 4321, 4322)
    with Sandbox(tmp_path, image=busybox, user=user) as box:
        assert words(box, "mkdir d; touch d/f ~/own; pwd; id -un") == ["/workspace", user]
        box.files.write("g", "")
        if ids().count > 1:
            words(box, "touch h; chown 33:33 h", user="root")
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in tmp_path.rglob("*")}
    assert owners == {(tmp_path.stat().st_uid, tmp_path.stat().st_gid)}


def test_an_image_in_use_is_never_removed(derive, store):
    image = derive({"mark": "here"})
    with Sandbox(image=image) as box:
        with pytest.raises(ImageError) as caught:
            store.remove(image)
        assert caught.value.code == "image_in_use"
        store.prune()
        taken = box.snapshot()
    store.prune()
    with Sandbox(snapshot=taken) as box:
        taken.delete()
        store.prune()
        assert words(box, "cat /mark") == ["here"]
    assert image in store.prune().images


_ADMINISTER = """
set -e
useradd -m -u 1500 worker
mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin && cd /tmp
printf '%s: %s\\n' Package p Version 1 Architecture all Maintainer x Description x >p/DEBIAN/control
cp /bin/true p/usr/bin/p && chown 0:42 p/usr/bin/p && chmod 4755 p/usr/bin/p
dpkg-deb -Znone -b p p.deb >&2 && dpkg -i p.deb >&2
stat -c %a:%g /usr/bin/p
su - worker -c 'touch f; stat -c %U f'
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with real_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


def pushed(registry, rootfs, name):
    """Uncompressed, which spares the test most of its time."""
    data = rootfs.read_bytes()
    digest = lambda content: "sha256:" + hashlib.sha256(content).hexdigest()  # noqa: E731
    rootfs = {"type": "layers", "diff_ids": [digest(data)]}
    config = json.dumps({"os": "linux", "architecture": host_architecture(), "rootfs": rootfs})
    config = config.encode()
    manifest = compose(config, [Blob(digest(data), len(data))], [""])
    blobs = {digest(config): config, digest(data): data}
    return registry.upload(SimpleNamespace(manifest=manifest, blobs=blobs), name)


def test_busybox_is_pulled_with_a_login_when_it_is_missing(registry, tmp_path, monkeypatch):
    name = pushed(registry, busybox_rootfs(), "busybox:1")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with pytest.raises(ImageError) as caught:
        Sandbox(image=name)
    assert caught.value.code == "registry_auth"
    registry.log_in(tmp_path)
    with Sandbox(image=name) as box:
        assert words(box, "id -un") == ["root"]


def test_a_pulled_debian_is_administered_as_under_docker(registry, tmp_path, monkeypatch, many_ids):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    registry.log_in(tmp_path)
    name = pushed(registry, debian_rootfs(), "debian:1")
    with Sandbox(image=name) as box:
        assert words(box, _ADMINISTER) == ["4755:42", "worker"]
        with box.fork() as fork:
            assert words(fork, "stat -c %a:%g /usr/bin/p; id -u", user="worker") == [
                "4755:42",
                "1500",
            ]
