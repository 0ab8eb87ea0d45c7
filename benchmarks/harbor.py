"""The same 50 small Harbor trials, with the oracle, on Docker's engine and on Pinfold."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.docker_engine import docker_engine
from benchmarks.measure import figure, heading, verdict
from pinfold import Images
from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.trees.remove import remove_tree
from tests.frameworks.tasks import TASKS, rewards, write_task
from tests.rigs.docker_clients import docker_cli
from tests.rigs.harnesses import python_with
from tests.rigs.images import debian_rootfs

TRIALS, AT_ONCE = 50, 4


def job(folder, environment, **env):
    harbor = ["unshare", "--net", python_with("harbor").with_name("harbor"), "run", "-a", "oracle"]
    flags = ["-e", environment, "-p", "task", "-k", str(TRIALS), "-n", str(AT_ONCE), "-qy"]
    env |= {"HOME": str(folder), "PATH": f"{docker_cli()}/bin:/usr/sbin:/usr/bin:/bin"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HARBOR_TELEMETRY": "0"}
    jobs, started = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
    subprocess.run([*harbor, *flags, "-o", jobs], cwd=folder, env=env, stdout=subprocess.DEVNULL)
    taken = time.perf_counter() - started
    if (found := rewards(jobs)) != [1] * TRIALS:
        raise RuntimeError(f"on {environment}, the rewards were {found[:1]}")
    return taken


def main():
    with ExitStack() as held:
        held.callback(owner, remove_tree, f"{state_dir()}/images")
        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        docker = held.enter_context(docker_engine(bridge=True, iptables=True))
        write_task(folder / "task", TASKS["dockerfile"])
        (plugins := folder / ".docker/cli-plugins").mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(docker_cli() / "bin/docker-compose")
        docker.import_image(debian_rootfs(), "base")
        Images().load(debian_rootfs(), "base")
        os.sync()
        heading(f"{TRIALS} Harbor trials of a Dockerfile task, {AT_ONCE} at a time")
        ours = job(folder, "pinfold.harbor:Environment", PINFOLD_HOME=state_dir())
        figure("Pinfold", ours, " s")
        theirs = job(folder, "docker", DOCKER_HOST=f"unix://{docker.socket_path}")
        figure("Docker", theirs, " s")
        verdict("Docker / Pinfold", theirs / ours, at_least=5)
