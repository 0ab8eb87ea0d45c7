"""Layers are judged by what a real overlay mount of them shows."""

import gzip
import io
import os
import stat
import subprocess
import tarfile

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.host.keeper_client import owner
from pinfold.images import limits
from pinfold.images.tar import Reader
from pinfold.images.unpack import unpack_layers
from pinfold.spec.errors import ImageError
from tests.images import inside
from tests.images.rig import MTIME, Made, entry, fails, file, folder, hardlink, symlink, tar


def own(number):
    return number if owner.ids > 1 else 0


def test_an_implicit_parent_keeps_the_attributes_that_a_lower_layer_gave_it(store):
    lower = [
        folder(".", 0o751, uid=7),
        folder("tmp", 0o1777, uid=5, gid=6, xattrs={"user.note": "kept"}),
    ]
    store.put(lower, [file("tmp/new/f")])
    view = store.view()
    assert view["."][:2] == (0o40751, own(7))
    assert view["tmp"] == (0o41777, own(5), own(6), MTIME, None, {"user.note": b"kept"})
    assert view["tmp/new"][:3] == (0o40755, 0, 0)


def test_an_implicit_parent_follows_a_lower_link_and_an_explicit_one_replaces_it(store):
    lower = [folder("usr/lib"), symlink("lib", "usr/lib"), symlink("opt", "/usr/lib")]
    store.put(lower, [file("lib/a", b"a"), folder("opt"), file("opt/b", b"b")])
    assert store.contents() == {
        "usr": None,
        "usr/lib": None,
        "usr/lib/a": b"a",
        "lib": "-> usr/lib",
        "opt": None,
        "opt/b": b"b",
    }


def test_a_link_that_points_outside_is_followed_inside_the_image(store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("safe")
    links = [symlink("abs", str(outside)), symlink("rel", "../" * 30 + str(outside)[1:])]
    last = [symlink("last", f"{outside}/kept"), file("last", b"c")]
    store.put([*links, file("abs/a", b"a"), *last], [file("rel/b", b"b"), file("abs/.wh.kept")])
    contents = store.contents()
    assert [contents[f"{outside}/{name}"[1:]] for name in "ab"] == [b"a", b"b"]
    assert contents["last"] == b"c"
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "safe"}


def test_a_hard_link_cannot_reach_a_host_file(store, tmp_path):
    (tmp_path / "secret").write_text("x")
    with fails("layer_corrupt", "which is not a file"):
        store.put([symlink("out", str(tmp_path)), hardlink("mine", "out/secret")])
    assert (tmp_path / "secret").stat().st_nlink == 1


def test_a_hard_link_to_a_lower_file_is_one_file_and_leaves_that_layer_alone(store):
    store.put(
        [file("d/old", b"x", 0o4750), symlink("s", "t")],
        [hardlink("new", "d/old"), hardlink("s2", "s")],
    )
    view = store.view()
    assert view["new"] == view["d/old"] == (0o104750, 0, 0, MTIME, b"x", {})
    assert view["s2"].content == "-> t"
    with store.acquire("test") as lease:
        low, top = lease.layers
        assert owner(inside.same_file, f"{top}/new", f"{top}/d/old")
        assert not owner(inside.same_file, f"{top}/new", f"{low}/d/old")


@pytest.mark.parametrize("first", [True, False])
def test_deletions_reach_only_lower_layers_wherever_they_stand(store, first):
    lower = [file(name, b"old") for name in ("a/x", "a/in/x", "b/x", "c", "d", "e/x", "kept")]
    marks = [file(name) for name in ("a/.wh..wh..opq", ".wh.b", ".wh.c", ".wh.d", ".wh.e")]
    marks += [file("new/.wh.nothing"), file("a/in/.wh.x"), file("absent/.wh..wh..opq")]
    new = [file("a/in/y", b"new"), file("b/y", b"new"), file("c", b"new"), folder("new")]
    store.put(lower, marks + new if first else new + marks)
    assert store.contents() == {
        **dict.fromkeys(["a", "a/in", "b", "new"]),
        **dict.fromkeys(["a/in/y", "b/y", "c"], b"new"),
        "kept": b"old",
    }


def test_an_opaque_root_hides_every_lower_entry(store):
    store.put([file("a"), file("d/x")], [file("d/y", b"y"), file(".wh..wh..opq")])
    assert store.contents() == {"d": None, "d/y": b"y"}


def test_a_later_entry_replaces_an_earlier_one_of_any_type(store):
    upper = [
        file("a/deep/x"),
        file("a", b"a"),
        file("b"),
        folder("b"),
        file("c"),
        symlink("c", "a"),
    ]
    store.put([file("b/lower")], upper)
    assert store.contents() == {"a": b"a", "b": None, "c": "-> a"}


def test_whiteouts_under_a_folder_that_became_a_link_delete_nothing_else(store):
    store.put([file("a/x"), file("b/x", b"b")], [symlink("a", "b"), file("a/.wh.x")])
    assert store.contents() == {"a": "-> b", "b": None, "b/x": b"b"}


def test_a_deleted_folder_lends_nothing_to_its_successor(store):
    store.put([folder("d", 0o700), file("d/x")], [file(".wh.d")], [file("d/y")])
    view = store.view()
    assert (view["d"].mode, set(view)) == (0o40755, {".", "d", "d/y"})


def test_overlay_attributes_in_a_layer_are_not_honoured(store):
    xattrs = {"user.overlay.opaque": "y", "trusted.overlay.opaque": "y", "user.mine": "1"}
    store.put([file("d/x")], [folder("d", xattrs=xattrs)])
    assert "d/x" in store.view()
    with store.acquire("test") as lease:
        assert owner(inside.listing, lease.layers[1])["d"][5] == {"user.mine": b"1"}


def test_file_capabilities_survive(store):
    net_raw = b"\1\0\0\2\0\x20" + bytes(14)
    store.put([file("ping", b"x", 0o755, xattrs={"security.capability": net_raw.decode()})])
    assert store.view()["ping"].xattrs == {"security.capability": net_raw}


def test_devices_are_left_out_but_still_replace(store):
    null = entry("dev/null", tarfile.CHRTYPE, 0o666, devmajor=1, devminor=3)
    store.put([file("dev/null")], [null, entry("pipe", tarfile.FIFOTYPE, 0o640)])
    view = store.view()
    assert set(view) == {".", "dev", "pipe"}
    assert view["pipe"].mode == stat.S_IFIFO | 0o640


def test_an_id_beyond_the_range_becomes_nobody_and_loses_setuid(store):
    store.put([file("f", mode=0o6755, uid=10**9, gid=70000)])
    assert store.view()["f"][:3] == (0o100755, own(65534), own(65534))


def test_the_same_layer_may_appear_twice(store):
    again = [file("f", b"1")]
    store.put(again, [file("f", b"2")], again)
    assert store.contents() == {"f": b"1"}


def test_an_image_with_no_layers_still_mounts(store):
    store.put()
    assert store.view()["."].mode == 0o40755


@pytest.mark.parametrize("style", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_long_and_undecodable_names_survive(store, style):
    name = "d" * 90 + "/" + "e" * 40 + "/caf\udce9 ☃\n"
    store.put(tar(file(name, b"x"), file("/abs/./y", b"y"), format=style))
    contents = store.contents()
    assert (contents[name], contents["abs/y"]) == (b"x", b"y")


def test_a_very_deep_tree_unpacks_and_is_removed(store):
    store.put([file("d/" * 1500 + "f")])
    store.remove("test")
    assert store.stored() == set()


@pytest.mark.parametrize("style", [["gnu"], ["pax"], ["pax", "--sparse-version=0.1"]])
def test_sparse_files_keep_their_content(store, tmp_path, style):
    (tree := tmp_path / "tree").mkdir()
    with open(tree / "holes", "wb") as output:
        for at in range(60):
            os.pwrite(output.fileno(), b"data%d" % at, at * 65536 + 9000)
        output.truncate(5 << 20)
    (tree / "next").write_text("n")
    layer = subprocess.check_output(["tar", "-cS", "--sort=name", "-C", tree, "-H", *style, "."])
    assert len(layer) < 1 << 20
    store.put(layer)
    assert store.contents() == {"holes": inside.listing(str(tree))["holes"][4], "next": b"n"}


def test_a_layer_in_several_frames_or_with_the_wrong_media_type_is_read(store):
    layer = tar(file("f", b"x"))
    skippable = b"\x50\x2a\x4d\x18\1\0\0\0!"
    frames = skippable + zstandard.compress(layer[:600]) + zstandard.compress(layer[600:])
    store.put(layer, layer[:513], packed=[frames, gzip.compress(layer[:513])], compression="")
    assert store.contents() == {"f": b"x"}


GOOD = tar(file("a", b"a" * 2000), file("b", b"b"))
BAD_LAYERS = {
    "dot-dot": (tar(file("a/../../x")), "layer_escapes", "'a/../../x' leaves"),
    "link out": (tar(hardlink("l", "../x")), "layer_escapes", "leaves"),
    "whiteout of ..": (tar(file(".wh...")), "layer_escapes", "names no entry"),
    "root a link": (tar(symlink(".", "/etc")), "layer_corrupt", "root a symlink"),
    "loop": (tar(symlink("l", "l"), file("l/x")), "layer_corrupt", "symbolic links"),
    "under a file": (tar(file("f"), file("f/\x1b[2J")), "layer_corrupt", r"'f/\x1b[2J'"),
    "long name": (tar(file("n" * 300)), "layer_corrupt", "too long"),
    "cut short": (GOOD[:1000], "layer_corrupt", "cut short"),
    "bad header": (GOOD[:2570] + b"!" + GOOD[2571:], "layer_corrupt", "header"),
    "blank header": (GOOD[:2560] + bytes(512) + GOOD[3072:], "layer_corrupt", "header"),
    "not a tar": (b"<html>" * 200, "layer_corrupt", "not a tar"),
    "huge header": (tar(file("n" * (5 << 20))), "layer_corrupt", "bytes of headers"),
    "bomb": (tar(file("zeros", bytes(9 << 20))), "layer_too_large", "PINFOLD_MAX_LAYER_BYTES"),
    "padding bomb": (GOOD + bytes(9 << 20), "layer_too_large", "8,388,608 bytes"),
}


@pytest.mark.parametrize("case", BAD_LAYERS)
def test_a_bad_layer_is_named_and_leaves_the_store_as_it_was(store, monkeypatch, case):
    layer, code, phrase = BAD_LAYERS[case]
    monkeypatch.setenv("PINFOLD_MAX_LAYER_BYTES", str(8 << 20))
    store.put([file("base", b"1")])
    before = store.stored()
    bad = Made([file("base", b"1")], [file("more")], layer)
    with fails(code, phrase, bad.layers[2]["digest"][7:19]):
        store.import_image(str(bad.layout(store.scratch())), "test")
    assert store.stored() == before
    assert store.contents() == {"base": b"1"}


@pytest.mark.parametrize(
    "packed", [gzip.compress(GOOD, mtime=0)[:-9], zstandard.compress(GOOD)[:-3], tar(file("other"))]
)
def test_a_layer_that_is_not_what_the_config_says_is_refused(store, packed):
    with fails("layer_corrupt"):
        store.put(GOOD, packed=[packed])
    assert store.stored() == set()


def test_claiming_the_diff_id_of_a_stored_layer_does_not_give_its_files(store):
    private = tar(file("secret", b"s"))
    store.put(private)
    with fails("layer_corrupt", "not what the image's config says"):
        store.put(private, packed=[tar(file("other"))], run={"User": "thief"}, name="thief")


def test_the_number_of_entries_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2)
    assert len(list(Reader(io.BytesIO(GOOD)))) == 2
    with fails("layer_too_large", "entries"):
        list(Reader(io.BytesIO(tar(file("a"), file("b"), file("c")))))


@pytest.mark.parametrize(
    "hog",
    [
        file("d/" * 1000 + ".wh.x"),
        folder("d", xattrs={f"user.{n}": "x" * 1000 for n in range(1000)}),
    ],
    ids=["depth", "attributes"],
)
def test_what_a_layer_leaves_in_memory_is_bounded(hog, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_REMEMBERED", 1_000_000)
    (tmp_path / "blob").write_bytes(tar(hog))
    source = {"name": "", "path": f"{tmp_path}/blob", "objects": None, "mode": "none"}
    with fails("layer_too_large", "to hold"):
        unpack_layers([], [(source, f"{tmp_path}/fs")], 1, 1 << 30)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 1535), st.binary(min_size=1, max_size=12)), max_size=4))
def test_the_tar_reader_fails_only_with_its_own_error(edits):
    data = bytearray(tar(file("f" * 120, b"x", xattrs={"user.a": "b"}, uid=10**8)))
    for at, patch in edits:
        data[at : at + len(patch)] = patch
    for start in (0, 1024):  # With good checksums, or few edits would get past them.
        data[start + 148 : start + 156] = b" " * 8
        data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    try:
        list(Reader(io.BytesIO(data)))
    except ImageError as error:
        assert error.code == "layer_corrupt"
