"""One contract for the public `Sandbox`, wherever it lives and whatever runs it.

A test here uses only public names, and never asks which target it has. `--targets` chooses them.
"""

import pytest

from tests.contract import targets


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        names = targets.chosen(metafunc.config)
        metafunc.parametrize("target", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def contract_server(tmp_path_factory):
    with targets.server_in(
        tmp_path_factory.mktemp("contract"), tmp_path_factory.getbasetemp()
    ) as server:
        yield server


@pytest.fixture(scope="session")
def target(request):
    with targets.opened(request.param, lambda: request.getfixturevalue("contract_server")) as found:
        yield found


@pytest.fixture
def box(target):
    with target.sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def shared(target):
    """One sandbox for a module's tests, which must not depend on what the others leave."""
    with target.sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def poem(box):
    """A sandbox with the file lib/poem, and a link `exit` to a canary outside its workspace."""
    box.files.write("lib/poem", "red\ngreen\nblue\n")
    assert box.run("mkdir /var/tmp/beside; ln -s /var/tmp/beside exit; echo >exit/canary").ok
    return box
