import os

import pytest

from pinfold import Snapshot
from tests.api.mcp.conftest import connect as connect
from tests.rigs.named import remove_all


@pytest.fixture(scope="module", autouse=True)
def _in_its_lane(request, pinfold_home):
    if request.config.getoption("runtime") != "gvisor" or "PINFOLD_RUNSC" not in os.environ:
        pytest.skip("this is part of `scripts/test live`")
    yield
    remove_all()
    for snapshot in Snapshot.all():
        snapshot.delete()


@pytest.fixture
def user(user):
    user.env["PINFOLD_RUNSC"] = os.environ["PINFOLD_RUNSC"]
    return user
