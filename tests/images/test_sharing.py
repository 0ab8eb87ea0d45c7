"""Each file's content is stored once, in every mode, and nothing inside can tell."""

import io
import json
import os
import random
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import PinfoldWarning
from pinfold.host.keeper_client import enter, owner
from pinfold.images import limits
from pinfold.images.push import push_image
from tests.images import inside
from tests.images.rig import Bench, Made, digest, fails, file, folder, hardlink, symlink, tar
from tests.images.test_real_registry import assert_same_tree, umocis_tree
from tests.rigs.registry import real_registry
from tests.support import eventually

DATA = [random.Random(n).randbytes(size) for n, size in enumerate((1, 5000, 200_000, 1_200_000))]


def use(store, monkeypatch, mode):
    monkeypatch.delenv("PINFOLD_IMAGE_SHARING", raising=False)
    store.sharing()
    offered = json.loads((store.root / "sharing").read_text())["modes"]
    if mode not in (*offered, "none", "links"):
        pytest.skip(f"this kernel and file system have no {mode}; `scripts/test stores` has")
    monkeypatch.setenv("PINFOLD_IMAGE_SHARING", mode)
    return mode


@pytest.fixture(params=["overlay", "reflink", "links", "none"])
def mode(request, store, monkeypatch):
    return use(store, monkeypatch, request.param)


def exported_layers(store, ref):
    store.export(ref, archive := io.BytesIO())
    archive.seek(0)
    with tarfile.open(fileobj=archive) as saved:
        (image,) = json.load(saved.extractfile("manifest.json"))
        return ["sha256:" + name.rpartition("/")[2] for name in (image["Config"], *image["Layers"])]


def random_layer(dice, tree):
    """`tree` has the kind of each path so far. Each path is touched at most once in a layer."""
    entries, touched = [], set()
    for _ in range(60):
        above = dice.choice([path for path, kind in tree.items() if kind == "folder"])
        path = f"{above}/{dice.choice('abcdef')}"
        if any(f"{each}/".startswith(f"{path}/") for each in touched):
            continue
        parents = [path.rsplit("/", n)[0] for n in range(path.count("/"), 0, -1)]
        entries += [folder(each) for each in parents if each not in touched]
        touched |= {*parents, path}
        kind = dice.choice(
            ["file"] * 4 + ["folder"] * 3 + ["opaque", "gone", "symlink", "hardlink"]
        )
        about = {"uid": dice.choice([0, 7]), "gid": dice.choice([0, 8]), "mtime": dice.randrange(9)}
        own = [each for each in sorted(touched - {path}) if tree.get(each) == "file"]
        if not (kind == "folder" and tree.get(path) == "folder"):
            for each in [each for each in tree if f"{each}/".startswith(f"{path}/")]:
                del tree[each]
        if kind == "gone":
            entries.append(file(f"{above}/.wh.{path[-1]}"))
        elif kind in ("folder", "opaque"):
            tree[path] = "folder"
            entries += [
                folder(path, 0o750, **about),
                *[file(f"{path}/.wh..wh..opq")] * (kind == "opaque"),
            ]
        elif kind == "symlink":
            tree[path] = kind
            entries.append(symlink(path, "../a", **about))
        else:
            tree[path] = "file"
            mode, data = dice.choice([0o644, 0o500, 0o4755]), dice.choice([b"", *DATA[:3]])
            entries.append(
                hardlink(path, own[0])
                if kind == "hardlink" and own
                else file(path, data, mode, **about)
            )
    return entries


@pytest.mark.parametrize("seed", range(3))
def test_random_images_equal_umocis_trees_also_after_compacting(store, mode, seed):
    dice, tree = random.Random(seed), {"top": "folder"}
    filler = [folder("."), *(file(str(n), DATA[0]) for n in range(101))]
    made = Made(filler, *(random_layer(dice, tree) for _ in range(5)))
    store.import_image(str(layout := made.layout(store.scratch())), "test")
    theirs = umocis_tree(store, f"{layout}:latest")
    assert_same_tree(store.view(), theirs)
    assert exported_layers(store, "test") == [made.id, *(each["digest"] for each in made.layers)]

    store.compact()
    assert len(os.listdir(store.root / "blobs")) == 2
    assert_same_tree(store.view(), theirs)
    store.export("test", str(again := store.scratch()), folder=True)
    assert_same_tree(umocis_tree(store, f"{again}:latest"), theirs)
    assert exported_layers(store, "test")[0] == made.id
    store.remove("test")
    assert store.stored() == set() and not [*store.root.glob("links/*/*/*")]


def test_equal_files_take_room_once_and_stay_apart(store, mode):
    for name in "ab":
        store.put(
            [file("low", DATA[3]), file(name)],
            [file("same", DATA[3]), file("other", DATA[3], 0o600, mtime=5)],
            name=name,
        )
    copies = {"overlay": 1, "reflink": 1, "links": 3, "none": 6}[mode]
    assert store.space().files // len(DATA[3]) == copies
    script = "echo >>same; stat -c %i low other | uniq | wc -l >inodes; stat -c %h other >links"
    changed = store.within("a", inside.change, script)
    assert changed["inodes"][4] == b"2\n" and (mode == "links" or changed["links"][4] == b"1\n")
    whole = digest(DATA[3])[7:]
    assert [changed[name][4] == whole for name in ("low", "same", "other")] == [True, False, True]
    assert store.contents("b")["same"] == whole


def test_compacting_moves_a_store_of_copies_over_but_for_what_is_in_use(store, monkeypatch):
    use(store, monkeypatch, "none")
    for name in "abc":
        store.put([file("same", DATA[3]), file(name)], name=name)
    use(store, monkeypatch, "overlay")
    with store.acquire("a") as lease:
        store.compact()
        assert owner(inside.listing, lease.layers[0])["same"][4] == digest(DATA[3])[7:]
        assert store.space().total // len(DATA[3]) == 2
    store.compact()
    assert store.space().total // len(DATA[3]) == 1
    use(store, monkeypatch, "none")  # As under an older kernel.
    assert store.contents("a")["same"] == digest(DATA[3])[7:]


def test_compacting_idle_images_drops_their_own_trees_until_the_next_start(store, monkeypatch):
    def trees():
        return len([*store.root.glob("trees/*+overlay/*/fs")])

    use(store, monkeypatch, "overlay")
    for name in "abcd":
        store.put([file("base", DATA[3])], [file(name, DATA[3]), file("more", DATA[3])], name=name)
    before = store.contents("c")
    store.hold("a snapshot", store.get("b").id)
    with store.acquire("a"):
        assert trees() == 5
        store.compact(idle=True)
        assert trees() == 3  # The base that all have, and those of the two that are needed.
    store.compact()
    assert trees() == 3
    assert store.contents("c") == before
    assert trees() == 4
    assert exported_layers(store, "d")[0] == store.get("d").id


def test_trees_past_their_share_go_unless_their_image_started_lately(store, monkeypatch):
    def put(name):
        folders = [folder(f"d{n}") for n in range(100)]
        store.put([file("base", DATA[3])], [*folders, file(name, DATA[3])], name=name)

    def unpacked():
        trees = store.root.glob("trees/*+overlay/*/fs/?")
        return "".join(sorted(path.name for path in trees))

    def age(name, seconds):
        digits = store.get(name).id[7:]
        for path in (*store.root.glob(f"ready/*/{digits}"), store.root / "images" / digits):
            os.utime(path, (then := path.stat().st_mtime - seconds, then))

    use(store, monkeypatch, "overlay")
    monkeypatch.setattr(limits, "SPARE_TREE_BYTES", 150 * 4096)  # One tree, and not two.
    for name in "abc":
        put(name)
        age(name, 10)
    assert unpacked() == "bc"
    store.acquire("b").close()
    for name in "de":
        put(name)
        age(name, 5)
    assert unpacked() == "bde"
    age("b", limits.WORKING_SET_SECONDS + 1)
    store.compact()
    assert unpacked() == "e"
    assert store.space().blobs < len(DATA[2])
    for name in "abcde":
        assert store.contents(name)[name] == digest(DATA[3])[7:]
    assert unpacked() == "abcde"


def test_with_no_blobs_kept_nothing_is_fetched_twice_and_a_push_keeps_the_id(
    store, server, mode, monkeypatch, docker_folder
):
    monkeypatch.setenv("PINFOLD_KEEP_BLOBS", "0")
    base = [file("base", DATA[2])]
    first, second = Made(base, [file("a", b"a")]), Made([file("under")], base)
    for tag, made in (("a", first), ("b", second)):
        store.pull(server.add(made, tag))
    assert len(server.asked_for(first.layers[0]["digest"])) == 1
    assert store.space().blobs < len(DATA[2])
    built = store.commit(second.id, [], {"User": "u"}, "built")
    with real_registry(docker_folder) as registry:
        registry.log_in(docker_folder)
        push_image(store.root, owner, built.id, name := f"{registry.host}/built")
        store.prune(named=True)
        assert store.pull(name).id == built.id
    assert store.contents(name).keys() == {"under", "base"}


def test_naming_a_private_layers_diff_id_does_not_get_it(store, server, mode):
    store.put(private := [file("secret", DATA[2])])
    store.compact()
    forged = Made(private, packed=[tar(file("mine"))], run={"User": "mine"})
    with fails("layer_corrupt"):
        store.pull(server.add(forged))


def test_a_torn_object_is_repaired_by_the_next_image_that_has_it(store, monkeypatch):
    use(store, monkeypatch, "overlay")
    store.put([file("small", DATA[1]), file("large", DATA[3])])
    before = store.contents()
    for path in store.root.glob("objects/*/*"):
        path.chmod(0o644)
        os.truncate(path, 1)
    store.put([file("a", DATA[1]), file("b", DATA[3])], name="next")
    assert store.contents() == before


def test_a_layer_is_split_while_it_downloads(store, server, monkeypatch):
    use(store, monkeypatch, "overlay")
    made, seen = Made([file("first", DATA[2]), file("more", DATA[3] * 4)], compression=""), []

    def intercept(request):
        if request.version == made.layers[0]["digest"] and not seen:
            request.serve(3 << 20)
            seen.append(eventually(lambda: [*store.root.glob("objects/*/*")]))
            return True
        return False

    server.intercept = intercept
    assert store.contents(store.pull(server.add(made)).id).keys() == {"first", "more"}
    assert len(seen[0]) == 1


def test_past_the_cap_the_least_recently_used_that_can_be_pulled_again_go(
    store, server, mode, monkeypatch
):
    def made(name):
        return Made([file(name, random.Random(name).randbytes(1 << 20))])

    names = {
        name: server.add(made(name), name)
        for name in ("held", "tagged", "busy", "used", "old", "new")
    }
    store.import_image(str(made("imported").layout(store.scratch())), "imported")
    for name in list(names.values())[:-1]:
        store.pull(name)
    store.hold("hold", store.get(names["held"]).id)
    store.tag(names["tagged"], "mine")
    with store.acquire(names["busy"]):
        store.acquire(names["used"]).close()
        monkeypatch.setenv("PINFOLD_MAX_IMAGES_SIZE", str(store.space().total + (1 << 20)))
        store.pull(names["new"])

        def present():
            return {name.rpartition(":")[2] for row in store.list() for name in row.names}

        assert present() == {"latest", "held", "tagged", "busy", "used", "new"}
        monkeypatch.setenv("PINFOLD_MAX_IMAGES_SIZE", "1Mi")
        with pytest.warns(PinfoldWarning, match="cannot be pulled again"):
            store.pull(names["old"])
        assert present() == {"latest", "held", "tagged", "busy", "old"} and len(store.list()) == 5
    monkeypatch.setenv("PINFOLD_MAX_IMAGES_SIZE", "lots")
    with fails("invalid_argument", "PINFOLD_MAX_IMAGES_SIZE"):
        store.pull(names["new"])


def test_a_shared_store_is_used_with_no_pull_and_never_written(store, mode, monkeypatch):
    shared = store.path / "shared"
    ids = [store.put([file("base", DATA[3], uid=7)], [file(n, DATA[2])], name=n).id for n in "ab"]
    with ThreadPoolExecutor() as writers:
        list(writers.map(lambda name: store.publish(name, str(shared), enter), "abab"))
    assert len([*shared.glob("objects/*/*")]) == 2 and not os.listdir(shared / "work")
    assert all(path.stat().st_mode & 0o004 for path in shared.rglob("*"))
    before = inside.listing(str(shared))

    (path := store.scratch()).mkdir()
    reader = Bench(path)
    monkeypatch.setenv("PINFOLD_IMAGE_STORES", f"{shared}:")
    assert sorted(row.names for row in reader.list()) == [["a:latest"], ["b:latest"]]
    assert reader.view("a") == store.view("a") and reader.get(ids[1][7:19]).id == ids[1]
    assert not os.listdir(reader.root / "objects")
    assert exported_layers(reader, "b")[0] == ids[1]
    with fails("image_in_use", "shared store"):
        reader.remove("a")
    reader.prune(named=True)
    assert all(name.endswith(".shared") for name in reader.stored())
    assert inside.listing(str(shared)) == before

    reader.tag("a", "mine")
    reader.view("mine")
    shutil.move(shared, store.scratch())
    with fails("invalid_argument", "not a store that you can read"):
        reader.get("b")
    with fails("invalid_argument", "other things"):
        store.publish("a", str(store.path), enter)
