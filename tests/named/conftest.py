import os

import pytest

from pinfold.backends.named import locations
from pinfold.backends.named.backend import NamedBackend
from tests.rigs.named import remove_all


@pytest.fixture(scope="module", autouse=True)
def _no_daemon_is_left():
    yield
    remove_all()


@pytest.fixture(autouse=True)
def _no_sandbox_is_left():
    yield
    backend = NamedBackend()
    for folder in locations.stored(backend.state):
        backend.open(locations.id_of(folder)).remove(force=True)


@pytest.fixture
def user(user, tmp_path_factory):
    """All have one home, and so one daemon, which saves each test a start."""
    (home := tmp_path_factory.getbasetemp() / "named-home").mkdir(exist_ok=True)
    user.env["HOME"] = str(home)
    return user


@pytest.fixture
def state():
    return os.path.realpath(os.environ["PINFOLD_HOME"])
