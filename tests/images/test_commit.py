import json
import subprocess

from pinfold.host.keeper_client import owner
from tests.images import inside
from tests.images.rig import fails, file, folder, rows
from tests.rigs.registry import skopeo
from tests.support import need_program

LOWER = [folder(".", 0o751), *(file(n, b"old") for n in ("gone", "redone/x", "edited", "sock"))]
SCRIPT = """
rm gone; rm -r redone; mkdir redone; echo new > redone/y; echo more >> edited
ln edited linked; ln -s /nowhere link; mkfifo pipe; mkdir -m 1777 'odd name é'
chown 5:6 edited 2>/dev/null || true; chmod 4711 edited; rm sock
"""


def test_a_commit_of_what_overlayfs_wrote_gives_the_same_tree_and_exports(store):
    base = store.put(LOWER, run={"User": "app"})
    scratch = store.scratch()
    expected = rows(store.within("test", inside.change, SCRIPT, scratch=scratch))
    image = store.commit(base.id, [f"{scratch}/upper"], {"Cmd": ["go"]}, "next", "RUN things")
    assert store.view("next") == expected
    assert (image.config.user, image.config.cmd) == ("app", ("go",))
    with store.acquire("next") as lease:
        assert owner(inside.same_file, *(f"{lease.layers[1]}/{n}" for n in ("edited", "linked")))

    store.remove("test")
    store.export("next", str(layout := store.scratch()), folder=True)
    history = json.loads(skopeo("inspect", "--config", f"oci:{layout}:latest"))["history"]
    assert [step.get("created_by") for step in history] == [None, "RUN things"]
    umoci = [need_program("umoci"), "raw", "unpack", "--rootless", "--image", layout]
    subprocess.run([*umoci, theirs := store.scratch()], check=True, capture_output=True)
    assert inside.listing(str(theirs)).keys() == expected.keys()


def test_a_socket_is_dropped_without_bringing_back_what_it_replaced(store):
    base = store.put(LOWER)
    (upper := store.scratch()).mkdir()
    owner(inside.leave_socket, str(upper), "sock")
    view = store.view(store.commit(base.id, [str(upper)], {}).id)
    assert "sock" not in view
    assert view["."][1:3] == (0, 0)


def test_a_step_may_change_only_the_config(store):
    base = store.put(LOWER, run={"User": "app", "Cmd": ["old"]})
    image = store.commit(base.id, [], {"User": None, "Env": ["A=1"]}, history="ENV A=1")
    store.hold("h", image.id)
    store.prune()
    assert image.config.raw["config"] == {"Cmd": ["old"], "Env": ["A=1"]}
    assert image.config.raw["history"][-1]["empty_layer"]
    with store.acquire(image.id) as ours, store.acquire(base.id) as theirs:
        assert ours.layers == theirs.layers
    whole = {**image.config.raw, "author": "me", "config": {"User": "b"}}
    assert store.commit(image.id, [], whole).config.raw["config"] == {"User": "b"}


def test_an_image_can_start_from_nothing(store):
    folders = [store.scratch() for _ in range(2)]
    for number, path in enumerate(folders):
        path.mkdir()
        (path / "f").write_text(str(number))
    assert store.contents(store.commit(None, list(map(str, folders)), {}).id) == {"f": b"1"}


def test_what_cannot_be_committed_is_refused_by_name(store):
    (upper := store.scratch()).mkdir()
    (upper / ".wh.x").touch()
    with fails("layer_unrepresentable", ".wh.x"):
        store.commit(None, [str(upper)], {})
    with fails("invalid_argument", "'env'"):
        store.commit(None, [], {"env": []})
    with fails("too_many_layers"):
        store.commit(None, [str(upper)] * 501, {})
    with fails("image_not_found"):
        store.commit("sha256:" + "0" * 64, [], {})
    assert store.stored() == set()
