import pytest

from tests.rootfs.git.rig import Checkout
from tests.support import cache_folder


@pytest.fixture
def repo(user, monkeypatch):
    monkeypatch.setenv("PINFOLD_TEST_CACHE", str(cache_folder()))
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return Checkout(user)


@pytest.fixture(params=["host", "image"])
def root(request):
    """The settings for each kind of root file system."""
    return {"image": request.getfixturevalue("debian")} if request.param == "image" else {}
