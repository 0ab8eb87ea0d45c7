"""Live forks under gVisor, by the memory in use: the pause, and the first answer of the copy."""

import os
import statistics
import time

from benchmarks.measure import LIMITS, figure, heading, verdict
from pinfold import Sandbox
from pinfold.host.state import state_dir
from tests.live.rig import sentries
from tests.rigs.named import remove_all
from tests.rigs.runsc import newer_runsc

SIZES, ROUNDS = (100, 200, 400), 7
# It is the sandbox's own witness: for each line, it prints the longest that it has stood still.
HOLDER = """
import os, select, sys, time
held, longest, last = os.urandom(int(sys.argv[1]) * 10**6), 0, time.monotonic()
while True:
    asked = select.select([0], [], [], 0.005)[0]
    longest, last = max(longest, time.monotonic() - last), time.monotonic()
    if asked:
        os.read(0, 9)
        os.write(1, b"%f\\n" % longest)
        longest = 0
"""


def ask(process):
    process.write("\n")
    return float(next(iter(process)).data.split()[-1])


def fork_times(box, holder, connected):
    if connected:
        box.run("getent hosts name.invalid")
    os.sync()
    ask(holder)
    started = time.perf_counter()
    with box.fork(live=True) as child:
        assert child.run(["true"]).ok
        answered = time.perf_counter() - started
    return ask(holder), answered


def measure(megabytes, connected=False):
    with Sandbox(runtime="gvisor", **LIMITS) as box:
        holder = box.start(["python3", "-S", "-c", HOLDER, str(megabytes)], stdin=True)
        times = [fork_times(box, holder, connected) for _ in range(ROUNDS)]
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


def main():
    os.environ.setdefault("PINFOLD_RUNSC", newer_runsc())
    found = {size: measure(size) for size in SIZES}
    for title, (paused, answered) in (
        *((f"{size} MB in use", times) for size, times in found.items()),
        (f"{SIZES[0]} MB in use, after network traffic", measure(SIZES[0], connected=True)),
    ):
        heading(f"A live fork with {title}")
        if title.startswith(str(SIZES[0])):
            verdict("The parent's pause", paused, at_most=400, unit=" ms")
            verdict("From the call to the copy's answer", answered, at_most=1000, unit=" ms")
        else:
            figure("The parent's pause", paused, " ms")
            figure("From the call to the copy's answer", answered, " ms")
    heading(f"Growth, for {SIZES[-1] // SIZES[0]} times the memory")
    for index, what in enumerate(("The pause", "The answer")):
        growth = found[SIZES[-1]][index] / found[SIZES[0]][index]
        verdict(what, growth, at_most=SIZES[-1] / SIZES[0])
    heading("Hibernation")
    Sandbox(name="rests", runtime="gvisor", **LIMITS).stop(keep_memory=True)
    verdict("Kernels of gVisor that are left", len(sentries(state_dir())), at_most=0, unit="")
    remove_all()
