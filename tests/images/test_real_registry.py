"""Against docker-registry, skopeo and umoci."""

import json
import os
import stat
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.host.keeper_client import owner
from pinfold.trees.remove import remove_tree
from tests.images import inside
from tests.images.rig import Made, entry, fails, file, folder, hardlink, rows, symlink
from tests.rigs.images import busybox_rootfs, debian_rootfs
from tests.rigs.registry import PASSWORD, USER, real_registry, skopeo
from tests.support import need_program

CHANGES = [
    [
        folder("srv", 0o2775, uid=33, gid=34),
        file("srv/tool", b"#!/bin/sh\n", 0o4755, uid=33, xattrs={"user.origin": "test"}),
        hardlink("srv/alias", "srv/tool"),
        symlink("srv/link", "/etc/passwd", uid=33),
        entry("srv/pipe", tarfile.FIFOTYPE, 0o600),
        folder("srv/old"),
        file("srv/old/gone", b"gone"),
        folder("srv/emptied"),
        file("srv/emptied/gone", b"gone"),
        symlink("via", "srv"),
    ],
    [
        file("etc/.wh.group"),
        file("srv/old", b"now a file"),
        folder("srv/emptied", 0o711, gid=9),
        file("srv/emptied/new", b"new"),
        file("srv/emptied/.wh..wh..opq"),
        file("via/through", b"a link"),
        hardlink("srv/passwd", "etc/passwd"),
    ],
]


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with real_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(autouse=True)
def logged_in(registry, docker_folder):
    registry.log_in(docker_folder)


def umocis_tree(store, layout):
    root, target = os.geteuid() == 0, store.scratch()
    command = [need_program("umoci"), "raw", "unpack", *([] if root else ["--rootless"])]
    subprocess.run([*command, "--image", layout, target], check=True, capture_output=True)
    tree = rows(inside.listing(str(target)) if root else owner(inside.listing, str(target)))
    owner(remove_tree, str(target))
    return tree


def assert_same_tree(ours, theirs):
    """Devices are not unpacked, and an ordinary user's umoci cannot set owners."""

    def comparable(view):
        for path, row in view.items():
            row.xattrs.pop("user.rootlesscontainers", None)
            row = row if os.geteuid() == 0 and owner.ids > 1 else row._replace(uid=0, gid=0)
            if owner.ids == 1:  # Another user's setuid program must not become root's.
                row = row._replace(mode=row.mode & ~0o6000)
            if not (path.startswith("dev/") and not stat.S_ISDIR(row.mode)):
                yield path, row

    assert len(theirs) > 100
    assert dict(comparable(ours)) == dict(comparable(theirs))


def test_busybox_with_changes_equals_umocis_tree_and_runs(store, registry):
    made = Made(busybox_rootfs().read_bytes(), *CHANGES)
    layout = f"{made.layout(store.scratch())}:latest"
    name = registry.push(layout, "tools/busybox:1")
    assert store.pull(name).id == made.id
    assert_same_tree(store.view(name), umocis_tree(store, layout))
    ids = "33 34" if owner.ids > 1 else "0 0"
    assert store.within(name, inside.run, ["/bin/stat", "-c", "%u %g", "/srv"]) == f"{ids}\n"


def test_debian_equals_umocis_tree_and_runs(store, registry):
    made = Made(debian_rootfs().read_bytes(), compression="")
    layout = f"{made.layout(store.scratch())}:latest"
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(umocis_tree, store, layout)
        store.acquire(name := registry.upload(made, "debian:slim")).close()
        assert_same_tree(store.view(name), theirs.result())
    assert store.within(name, inside.run, ["/usr/bin/python3", "-c", "print(6 * 7)"]) == "42\n"


def test_a_missing_or_wrong_login_is_explained(store, registry, docker_folder):
    name = registry.push(f"{Made([file('a')]).layout(store.scratch())}:latest", "private:1")
    registry.log_in(docker_folder, "hunter2")
    with fails("registry_auth", "config.json is wrong") as caught:
        store.pull(name)
    assert "hunter2" not in str(caught.value)
    (docker_folder / "config.json").unlink()
    with fails("registry_auth", f"docker login {registry.host}"):
        store.pull(name)
    pulled = store.pull(name, login=(USER, PASSWORD))
    assert {row.id: row.names for row in store.list()}[pulled.id] == [name]
    with fails("image_not_found", "manifest unknown"):
        store.pull(f"{registry.host}/private:2", login=(USER, PASSWORD))


def test_an_image_of_130_layers_pulls_and_mounts(store, registry):
    made = Made(*([file(f"n/{n}", b"%d" % n), file(f"n/.wh.{n - 2}")] for n in range(130)))
    name = registry.upload(made, "tall:1")
    with store.acquire(name) as lease:
        assert len(lease.layers) == 130
    assert store.contents(name) == {"n": None, "n/128": b"128", "n/129": b"129"}


@pytest.mark.parametrize(
    "options",
    [
        ["--format=v2s2"],
        ["--dest-compress", "--dest-compress-format=zstd"],
    ],
)
def test_other_formats_pull_and_skopeo_accepts_their_export(store, registry, options):
    unique = options[-1].encode()
    made = Made([file("a", unique)], compression="", run={"Cmd": ["go"]})
    name = registry.push(f"{made.layout(store.scratch())}:latest", f"f:{len(unique)}", *options)
    assert store.pull(name).config.cmd == ("go",)
    assert store.contents(name) == {"a": unique}
    store.export(name, str(archive := store.scratch()))
    skopeo("copy", f"oci-archive:{archive}", f"oci:{store.scratch()}:copy")


def test_an_export_keeps_the_digest_and_is_read_as_oci_and_as_docker(store, registry):
    made = Made(busybox_rootfs().read_bytes(), *CHANGES, CHANGES[0])
    name = registry.push(f"{made.layout(store.scratch())}:latest", "again:2")
    store.pull(name)
    store.export(name, str(archive := store.scratch()))
    store.export(name, str(layout := store.scratch()), folder=True)
    digest = json.loads(skopeo("inspect", f"oci-archive:{archive}"))["Digest"]
    assert digest == made.descriptor["digest"]
    skopeo("copy", f"docker-archive:{archive}:{name}", f"oci:{store.scratch()}:copy")
    assert_same_tree(store.view(name), umocis_tree(store, f"{layout}:2"))
