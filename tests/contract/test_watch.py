import itertools

import pytest

from pinfold import FileError
from tests.contract.rig import refused
from tests.sandbox.rig import output


def until(watch, path):
    return list(itertools.takewhile(lambda change: change.path != path, watch))


def test_a_watch_reports_changes_by_name_until_it_is_closed(poem):
    with poem.files.watch("lib") as watch:
        assert watch.get(timeout=0) is None
        poem.files.write("lib/new", "x")
        output(poem, "echo >>lib/poem; rm lib/new; touch unwatched lib/end")
        assert until(watch, "end") == [("new", "added"), ("poem", "changed"), ("new", "removed")]
    watch.close()
    assert watch.get() is None


def test_a_recursive_watch_follows_folders_that_are_made_and_moved(box):
    with box.files.watch(recursive=True) as watch:
        output(box, "mkdir -p a/b/c; touch a/b/c/first")
        until(watch, "a/b/c/first")
        output(box, "mv a z; touch z/b/c/second")
        assert ("a", "removed") in until(watch, "z/b/c/second")


def test_a_watched_file_is_followed_when_it_is_replaced(poem):
    with poem.files.watch("lib/poem") as watch:
        poem.files.write("lib/other", "x")
        poem.files.write("lib/poem", "x")
        output(poem, "rm lib/poem")
        assert [watch.get(), watch.get()] == [("poem", "added"), ("poem", "removed")]


@pytest.mark.parametrize("command", ["rm -r lib", "mv lib elsewhere"])
def test_a_watch_ends_when_its_folder_is_gone(poem, command):
    watch = poem.files.watch("lib")
    output(poem, command)
    assert set(watch) <= {("poem", "removed")}


def test_a_missing_path_cannot_be_watched(shared):
    with refused("not_found", FileError):
        shared.files.watch("missing")
