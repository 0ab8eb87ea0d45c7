import pytest

from tests.rigs.network import Rig
from tests.support import need_program


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    for program in ("bwrap", "nft", "curl"):
        need_program(program)
    with Rig(tmp_path_factory.mktemp("rig")) as started:
        yield started
