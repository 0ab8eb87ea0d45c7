"""The manual's Slurm job, with its store on a file system that is read-only and not local."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import need_program

REPO = Path(__file__).parents[2]


def test_the_job_runs_with_no_ids_no_cgroups_and_a_home_that_it_cannot_write(tmp_path):
    home, scratch = Path(os.environ["NETWORK_HOME"]), tmp_path / "scratch"
    (script,) = re.findall(
        r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", (REPO / "docs/guides/slurm.md").read_text(), re.S
    )
    script = script.replace("python:3.12-slim", "debian")
    scratch.mkdir()
    env = {"HOME": str(home), "TMPDIR": str(scratch), "SLURM_JOB_ID": "7"}
    env["PINFOLD_IMAGE_SHARING"] = os.environ["SHARING"]
    env["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    done = subprocess.run(
        [need_program("bash"), "-c", script], env=env, cwd=home, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "42\n"), done.stderr
    assert "users are emulated" in done.stderr and not os.listdir(scratch)
