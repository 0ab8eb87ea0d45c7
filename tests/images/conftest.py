import pytest

from pinfold.host.keeper_client import owner
from pinfold.images import registry as client
from pinfold.images import unpacking
from pinfold.trees.remove import remove_tree
from tests.images.rig import Bench
from tests.rigs.registry import ScriptedRegistry


@pytest.fixture(autouse=True)
def docker_folder(tmp_path, monkeypatch):
    """The user's own logins and mirrors play no part."""
    (path := tmp_path / "docker").mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(path))
    for name in ("REGISTRY_MIRRORS", "INSECURE_REGISTRIES", "MAX_LAYER_BYTES"):
        monkeypatch.delenv(f"PINFOLD_{name}", raising=False)
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(unpacking, "LEAST_FOR_STUBS", 0)  # The tests' layers are tiny.
    for name in ("IMAGE_STORES", "KEEP_BLOBS", "MAX_IMAGES_SIZE"):
        monkeypatch.delenv(f"PINFOLD_{name}", raising=False)
    return path


@pytest.fixture
def store(tmp_path):
    (path := tmp_path / "bench").mkdir()
    yield Bench(path)
    owner(remove_tree, str(path))  # pytest cannot delete the files of subordinate ids.


@pytest.fixture
def server():
    with ScriptedRegistry() as registry:
        yield registry
