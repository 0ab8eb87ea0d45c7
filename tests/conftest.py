import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from pinfold import Sandbox
from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import owner
from pinfold.spec.runtimes import DEFAULT, RUNTIMES
from pinfold.trees.remove import remove_tree
from tests.cli.rig import User
from tests.gvisor.differences import DIFFERENCES
from tests.rigs.images import busybox_rootfs, debian_rootfs

settings.register_profile(
    "pinfold",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("pinfold")


def pytest_addoption(parser):
    parser.addoption(
        "--runtime", choices=RUNTIMES, default=DEFAULT, help="what sandboxes run on by default"
    )
    parser.addoption("--targets", help="what tests/contract runs on: all, or some by name")


def pytest_configure(config):
    os.environ["PINFOLD_RUNTIME"] = config.getoption("runtime")
    # nohup and a script's `&` ignore these, which the programs that tests signal would inherit.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(config, items):
    if config.getoption("runtime") == "gvisor":
        for item in items:
            name = item.nodeid.removeprefix("tests/")
            if reason := DIFFERENCES.get(name) or DIFFERENCES.get(name.partition("[")[0]):
                item.add_marker(pytest.mark.skip(f"under gVisor, {reason}"))


@pytest.fixture(scope="session", autouse=True)
def pinfold_home(tmp_path_factory):
    """No test touches the user's own state."""
    home = tmp_path_factory.mktemp("state")
    os.environ["PINFOLD_HOME"] = str(home)
    yield home
    for stored in ("images", "layers"):  # These belong to ids that pytest could not clear away.
        if (home / stored).exists():
            owner(remove_tree, str(home / stored))


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture
def box():
    with Sandbox() as sandbox:
        yield sandbox


def _imported(name, rootfs, state):
    image_store(os.path.realpath(state)).import_image(str(rootfs), name)
    return name


@pytest.fixture(scope="session")
def busybox(pinfold_home):
    """The name of an image with no libc and no Python."""
    return _imported("test-busybox", busybox_rootfs(), pinfold_home)


@pytest.fixture(scope="session")
def debian(pinfold_home):
    """The name of a Debian image with Python, git and curl."""
    return _imported("test-debian", debian_rootfs(), pinfold_home)
