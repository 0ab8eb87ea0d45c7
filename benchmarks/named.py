"""Named sandboxes: stopping, starting and re-entering them, beside a plain `pinfold run`."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks import peers
from benchmarks.measure import (
    LIMITS,
    family,
    figure,
    heading,
    interleaved,
    pss,
    show,
    timed,
    verdict,
)
from pinfold import Sandbox
from pinfold.backends.local.origin import image_store
from pinfold.backends.named.backend import NamedBackend
from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.trees.remove import remove_tree
from tests.rigs.images import busybox_rootfs
from tests.rigs.named import end_daemons, holder_of, remove_all

PINFOLD = Path(sys.executable).with_name("pinfold")
SIZES = {"10 MB": 10, "5 GB": 5000}  # In files of 1 MB, beside ten empty ones for each.
FILL = """mkdir ~/data; cd ~/data; head -c 1000000 /dev/urandom >0
for n in $(seq $(($1 - 1))); do cat 0 >$n; mkdir d$n
  for m in $(seq 10); do : >d$n/$m; done; done"""


def stop_and_start(root, **settings):
    contenders = {}
    for size, count in SIZES.items():
        with Sandbox(name=(name := f"{count}"), **settings, **LIMITS) as box:
            if not (filled := box.run(["sh", "-ec", FILL, "sh", str(count)])).ok:
                raise RuntimeError(filled.stderr)
        for verb in ("start", "stop"):
            contenders[f"pinfold {verb}, with {size}"] = peers.process(
                PINFOLD, verb, name, stdout=-3
            )
    os.sync()
    medians = show(
        f"Stop and start a named sandbox on {root}", interleaved(contenders, 30, rest=0.05)
    )
    start, stop, large_start, large_stop = medians.values()
    verdict("start: 5 GB / 10 MB", large_start / start, at_most=1.1)
    verdict("stop: 5 GB / 10 MB", large_stop / stop, at_most=1.1)
    remove_all()


def re_entering(workspace):
    def run(*flags):
        return peers.process(PINFOLD, "run", *flags, "--", "true", cwd=workspace, stdout=-3)

    run("--name", "stopped")()
    stopped = run("--name", "stopped")

    def cold():
        end_daemons(state_dir())
        return stopped()

    plain = "pinfold run -- true"
    samples = interleaved({plain: run(), "re-enter one that is stopped": cold}, 60, rest=0.1)
    bare, ours = show("Re-enter, with no daemon running", samples).values()
    verdict("stopped / plain", ours / bare, at_most=1)
    run("--name", "running", "-d")()
    contenders = {plain: run(), "re-enter one that is stopped": stopped}
    contenders["re-enter one that runs"] = run("--name", "running")
    samples = interleaved(contenders, 60, rest=0.1)
    bare, ours, running = show("Re-enter, with the daemon running", samples).values()
    verdict("stopped / plain", ours / bare, at_most=1)
    verdict("running / plain", running / bare, at_most=1)
    remove_all()


def through_the_daemon():
    with Sandbox(name="dev", **LIMITS) as named, Sandbox(**LIMITS) as plain:
        boxes = {"with a name": named, "without": plain}
        contenders = {k: timed(lambda box=box: box.run(["/bin/true"])) for k, box in boxes.items()}
        ours, bare = show("One command in a live sandbox", interleaved(contenders, 500)).values()
        figure("with a name / without", ours / bare)
        daemon = holder_of(f"{NamedBackend().open('dev').folder}/socket")
        heading("PSS of one idle named sandbox")
        figure("with the daemon, its keeper and zygote", sum(map(pss, family(daemon))), " MB")
    remove_all()


def main():
    image_store(state_dir()).import_image(str(busybox_rootfs()), "busybox")
    try:
        with tempfile.TemporaryDirectory() as workspace:
            re_entering(workspace)
        through_the_daemon()
        stop_and_start("the host's root")
        stop_and_start("an image", image="busybox")
    finally:
        remove_all()
        owner(remove_tree, f"{state_dir()}/images")
