"""That the lane's stand-in for bubblewrap 0.6.1 is in place, and is as strict as that was."""

import json
import subprocess
import tempfile

import pytest

from pinfold.host.ids import find_program
from tests.cli.rig import User


@pytest.mark.parametrize("later", [["--size", "4096", "--tmpfs", "/tmp"], ["--disable-userns"]])
def test_a_later_option_is_refused_also_in_a_descriptor(later):
    options = ["--unshare-user", "--ro-bind", "/", "/", *later]
    with tempfile.TemporaryFile("w+") as file:
        print(*options, sep="\0", end="\0", file=file, flush=True)
        file.seek(0)
        for given in (options, ["--args", str(file.fileno())]):
            argv = [find_program("bwrap"), *given, "true"]
            done = subprocess.run(argv, pass_fds=[file.fileno()], capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (1, f"bwrap: Unknown option {later[0]}\n")


def test_doctor_accepts_it(tmp_path):
    findings = json.loads(User(tmp_path).pinfold("doctor", "--json").stdout)
    (finding,) = [finding for finding in findings if finding["name"] == "bubblewrap"]
    assert finding["status"] == "ok"
    assert "0.6.1" in finding["detail"]
