"""Pinfold answers each probe as Docker's engine did, or the manual says why not."""

import json
import os
import re
from pathlib import Path

import pytest

from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import ids
from pinfold.host.state import state_dir
from tests.differential.engines import rootfs, under_pinfold
from tests.differential.probes import SETS

MANUAL = Path(__file__).parents[2] / "docs/reference/containers.md"
DOCKERS = json.loads(Path(os.environ["PINFOLD_TEST_DOCKERS_ANSWERS"]).read_text())
# Where Pinfold goes beyond Docker, being different is not enough.
BEYOND = {"rename": "[0]", "redis-stop": "Could not\n[0]", "trace": "/usr/bin/sleep\n[0]"}
# Docker's own answers must show that these worked, or two failures would agree.
WORKING = """
    sudo@app setuid@nobody file-capability@nobody crontab@app high-ids ping ping@nobody tcpdump
    low-port@nobody cgroup-memory syslog cron sshd nginx nginx-logs redis postgresql
    postgresql@postgres tmux chromium java-heap java-limits node-heap
"""


def explained():
    """The probes in the last column of the manual's table, less those that do not apply here."""
    names = set()
    for row in MANUAL.read_text().splitlines():
        applies = ids().count == 1 or not row.startswith("| Without subordinate ids")
        if row.count("|") == 6 and applies:
            names |= {*re.findall(r"`([^`]+)`", row.split("|")[-2])}
    return names


@pytest.fixture(scope="module")
def image():
    return image_store(state_dir()).import_image(str(rootfs(DOCKERS)), "probed").id


@pytest.mark.filterwarnings("ignore:you have no subordinate ids")
@pytest.mark.parametrize("name", DOCKERS)
def test_each_difference_from_docker_is_in_the_manual(name, image):
    theirs, ours = DOCKERS[name], under_pinfold(image, SETS[name])
    assert [p for p in WORKING.split() if not theirs.get(p, "[0]").endswith("[0]")] == []
    differing = {
        probe: (theirs[probe], ours[probe]) for probe in ours if ours[probe] != theirs[probe]
    }
    assert {probe: differing[probe] for probe in differing.keys() - explained()} == {}
    assert (explained() & ours.keys()) - differing.keys() == set(), "these no longer differ"
    assert ours | {probe: BEYOND[probe] for probe in BEYOND.keys() & ours} == ours


def test_the_manual_names_only_probes_that_exist():
    assert explained() <= {probe for probes in SETS.values() for probe in probes}
