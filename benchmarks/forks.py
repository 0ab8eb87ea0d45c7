"""Many forks of one capture, and forks of a large tree, beside `cp -a` and `find`."""

import os
import tempfile
import time

from benchmarks import peers
from benchmarks.core import create_and_run, run_true
from benchmarks.measure import IMAGE, LIMITS, import_image, interleaved, show, verdict
from pinfold import Sandbox

FORKS, FOLDERS, FILES_EACH = 100, 1000, 100


def many():
    def together():
        started = time.perf_counter()
        for fork in (forks := box.fork_many(FORKS)):
            run_true(fork)
        taken = time.perf_counter() - started
        for fork in forks:
            fork.close()
        return taken / FORKS

    with Sandbox(image=IMAGE, **LIMITS) as box:
        box.run("head -c 10000000 /dev/urandom > /changed")
        samples = interleaved({f"box.fork_many({FORKS}), for each": together}, 3, warm_up=1)
    cold = {"a cold create": create_and_run(image=IMAGE, **LIMITS)}
    samples |= interleaved(cold, 50, rest=0.02)
    each, create = show("Fork with 10 MB changed, and run one command", samples).values()
    verdict("each fork / a cold create", each / create, at_most=1.5)


def large(top):
    def fork(box):
        started = time.perf_counter()
        with box.fork():
            return time.perf_counter() - started

    def first():
        boxes.append(Sandbox(tree, image=IMAGE, track_changes=False, **LIMITS))
        os.sync()
        return fork(boxes[-1])

    def copy():
        os.sync()
        return peers.process("cp", "-a", tree, tempfile.mkdtemp(dir=top))()

    def later():
        boxes[-1].files.write("0/0", os.urandom(1000))
        return fork(boxes[-1])

    tree, boxes = f"{top}/tree", []
    for folder in range(FOLDERS):
        os.makedirs(f"{tree}/{folder}")
        for name in range(FILES_EACH):
            with open(f"{tree}/{folder}/{name}", "wb", buffering=0) as file:
                file.write(os.urandom(1000))
    # Nothing is deleted between turns: ext4 is slow to hand out an inode that was just freed.
    samples = interleaved({"box.fork()": first, "cp -a": copy}, 2, warm_up=0)
    ours, theirs = show(f"A first fork of {FOLDERS * FILES_EACH:,} files", samples).values()
    verdict("Pinfold / cp -a", ours / theirs, at_most=1.5)
    os.sync()
    find = peers.process("find", tree, "-size", "+1G")
    samples = interleaved({"box.fork()": later, "find, with stat": find}, 6, warm_up=1)
    ours, theirs = show("A later fork, with one file changed", samples).values()
    verdict("Pinfold / find", ours / theirs, at_most=2)
    for box in boxes:
        box.close()


def main():
    import_image()
    many()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        large(top)
