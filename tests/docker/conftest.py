import pytest

from tests.named.conftest import _no_daemon_is_left, user  # noqa: F401
from tests.rigs.named import remove_all


@pytest.fixture(autouse=True)
def _no_container_is_left():
    yield
    remove_all(daemons=False)
