"""These run in the frameworks' own environments. See scripts/lanes/frameworks."""

import pytest

from pinfold import Images
from tests.docker.projects import with_clients
from tests.rigs.services import services_rootfs


@pytest.fixture(scope="session", autouse=True)
def base(pinfold_home):
    Images().load(services_rootfs(), "base")


@pytest.fixture
def user(user):
    return with_clients(user)
