"""What the benchmarks share: taking turns, and printing and keeping what was found."""

import math
import os
import platform
import statistics
import time
from pathlib import Path

# Every sandbox is measured with these, and with seccomp, which cannot be turned off.
LIMITS = {"memory": 2 << 30, "cpus": os.cpu_count(), "pids": 512}
IMAGE = "pinfold-benchmark"

found = []  # One entry for each call of `show` or `heading`, with the verdicts that followed it.


def import_image():
    from pinfold import Images
    from tests.rigs.images import debian_rootfs

    Images().load(debian_rootfs(), IMAGE)


def timed(work):
    """Make a contender of a function whose whole duration counts."""

    def contender():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return contender


def interleaved(contenders, rounds, warm_up=3, at_a_time=1, rest=0):
    """Run each in turn, so that all meet the same machine. Each gives its own seconds.

    `rest` is a pause before each turn, for the work that a contender leaves going on.
    """
    samples = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, contender in contenders.items():
            time.sleep(rest)
            samples[name] += [contender() for _ in range(at_a_time)]
    return {name: taken[warm_up * at_a_time :] for name, taken in samples.items()}


def heading(title):
    print(f"\n{title}", flush=True)
    found.append({"title": title, "timings": {}, "figures": {}, "verdicts": []})


def show(title, samples):
    """Print each contender's median and 99th percentile, and give the medians."""
    heading(title)
    for name, taken in samples.items():
        p50, p99 = statistics.median(taken), sorted(taken)[math.ceil(0.99 * len(taken)) - 1]
        found[-1]["timings"][name] = {"p50_ms": p50 * 1000, "p99_ms": p99 * 1000, "n": len(taken)}
        print(f"  {name:52} p50 {p50 * 1000:9.2f} ms   p99 {p99 * 1000:9.2f} ms   n={len(taken)}")
    return {name: statistics.median(taken) for name, taken in samples.items()}


def figure(what, value, unit="x"):
    found[-1]["figures"][what] = {"value": value, "unit": unit.strip()}
    print(f"  {what}: {value:.2f}{unit}", flush=True)


def verdict(what, value, *, at_most=None, at_least=None, unit="x"):
    met = value <= at_most if at_least is None else value >= at_least
    target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    entry = {"what": what, "value": value, "unit": unit.strip(), "target": target, "met": met}
    found[-1]["verdicts"].append(entry)
    outcome = "met" if met else "MISSED"
    print(f"  -> {what}: {value:.2f}{unit} (target: {target}{unit}; {outcome})", flush=True)


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if "model name" in line), "unknown CPU")
    who = "root" if os.geteuid() == 0 else "an ordinary user"
    system = f"Linux {platform.release()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} x {cpu}, {system}, as {who}"


def describe_machine():
    print(machine())


def pss(pid):
    """Megabytes, with each shared page divided among the processes that map it."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def family(pid):
    """A process and all that descend from it."""
    children = [
        int(child)
        for listing in Path(f"/proc/{pid}/task").glob("*/children")
        for child in listing.read_text().split()
    ]
    return [pid, *(member for child in children for member in family(child))]
