import os

import pytest

from pinfold import HostError, Sandbox
from pinfold.host.state import state_dir
from tests.sandbox.rig import refused


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def test_a_new_state_directory_is_private_and_has_a_format(home):
    assert state_dir() == os.path.realpath(home)
    assert home.stat().st_mode & 0o777 == 0o700
    assert (home / "format").read_text() == "1\n"


def test_a_newer_format_is_refused_and_left_alone(home):
    home.mkdir()
    (home / "format").write_text("2\n")
    with pytest.raises(HostError, match="has format 2") as caught:
        Sandbox()
    assert caught.value.code == "state_unusable"
    assert os.listdir(home) == ["format"]


def test_a_folder_that_is_in_use_for_other_things_keeps_its_mode_and_its_files(home):
    (home / "run/mine/inner").mkdir(parents=True)
    home.chmod(0o755)
    with Sandbox() as box:
        assert box.run(["true"]).ok
    assert home.stat().st_mode & 0o777 == 0o755
    assert (home / "run/mine/inner").is_dir()
    assert (home / "images").stat().st_mode & 0o777 == 0o700


def test_a_state_directory_that_cannot_be_made_names_the_variable(home):
    home.write_text("a file")
    with refused("state_unusable", HostError, match="Set PINFOLD_HOME"):
        Sandbox()


def test_a_long_path_with_odd_characters_and_a_closed_umask_works(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_HOME", str(tmp_path / ("a b,c:d é" * 20)))
    before = os.umask(0o077)
    try:
        with Sandbox() as box, box.fork() as fork:
            assert fork.run("umask").stdout == "0077\n"
    finally:
        os.umask(before)
