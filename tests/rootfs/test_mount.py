import os

from pinfold.rootfs.mount import (
    Empty,
    ReadOnly,
    Writable,
    covering,
    follow_links,
    in_order,
    rebase,
    within,
)


def test_a_shared_prefix_is_not_containment():
    assert [within(p, "/a/b") for p in ("/a/b", "/a/b/c", "/a/bc", "/a")] == [
        True,
        True,
        False,
        False,
    ]
    assert rebase("/a/b/c", "/", "/x") == "/x/a/b/c"


def test_parents_come_first_and_the_later_of_two_wins():
    given = [ReadOnly("/x", "/a/b"), Writable("/x", "/a-b"), Writable("/x", "/a"), Empty("/a/b")]
    ordered = in_order(given)
    assert ordered == [given[2], given[3], given[1]]
    assert covering(ordered, "/a/b/c") is given[3]


def test_links_are_followed_as_the_kernel_follows_them(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    for name, target in {"near": "a/b", "far": tmp_path / "near", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    real, links = follow_links(f"{tmp_path}/far/../c")
    assert real == f"{tmp_path}/a/c"
    assert [os.path.basename(link.dest) for link in links] == ["far", "near"]
    assert follow_links(f"{tmp_path}/loop")[1] == []
