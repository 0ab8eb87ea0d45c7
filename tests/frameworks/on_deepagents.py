"""LangChain's standard suite for a sandbox, on this machine and on a server."""

import deepagents
import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from pinfold import Sandbox, connect
from pinfold.deepagents import Backend
from tests.rigs.server import serving

# From 0.7 on, Deep Agents' own base class gives absolute paths and overwrites, which the suite
# does not know yet. So the lane also runs it whole on 0.6.
OUTDATED = """glob glob_basic_pattern glob_with_directories glob_hidden_files_explicitly
    glob_with_character_class glob_with_question_mark write_existing_file_fails"""


@pytest.fixture(autouse=True)
def _expect_outdated(request):
    outdated = request.node.name.removeprefix("test_") in OUTDATED.split()
    if outdated and not deepagents.__version__.startswith("0.6."):
        request.applymarker(pytest.mark.xfail(strict=True, reason="it is for Deep Agents 0.6"))


class TestLocal(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox(image="base", user="nobody") as box:
            box.run("ln -s python3 /usr/bin/python", user=0)
            yield Backend(box)


class TestOnAServer(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, tmp_path_factory):
        with (
            serving(tmp_path_factory.mktemp("server")) as server,
            connect(server.url, server.key).sandbox() as box,
        ):
            yield Backend(box)
