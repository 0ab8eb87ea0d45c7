"""Create, run and delete sandboxes, many at a time, and see that nothing grows."""

import argparse
import contextlib
import gc
import itertools
import os
import re
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pinfold import Sandbox
from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import keeper, owner
from pinfold.trees.remove import remove_tree
from tests.faults.census import Census, any_on_host, descendants, until
from tests.faults.ground import IMAGE
from tests.rigs.images import busybox_rootfs
from tests.rigs.server import IDLE, serving
from tests.support import eventually

# An allocator keeps some of what a busy moment took. Past that, this much a cycle is a leak.
_SLACK_KIB, _LEAK_KIB = 8192, 0.5
_POLICY = {"defaultAction": "deny", "egress": [{"action": "allow", "target": "a.test"}]}


@contextlib.contextmanager
def library(folder):
    """Cycles take turns: the host's root, an image, and an image with a network gateway."""
    image_store(str(folder / "home")).import_image(str(busybox_rootfs()), IMAGE)
    kinds = [{}, {"image": IMAGE}, {"image": IMAGE, "allow": ["a.test"]}]

    def cycle(number):
        with Sandbox(**kinds[number % 3]) as box:
            return box.run(f"echo {number} > file; cat file").stdout.strip()

    try:
        yield cycle, [os.getpid(), keeper().pid]
    finally:
        owner(remove_tree, str(folder / "home/images"))


@contextlib.contextmanager
def server(folder):
    kinds = [{}, {"image": IMAGE}, {"image": IMAGE, "networkPolicy": _POLICY}]
    # Records of ended sandboxes are kept on purpose, for a time.
    with serving(folder, images={IMAGE: busybox_rootfs()}, config="keep_ended = 0") as running:

        def cycle(number):
            id = running.create(entrypoint=IDLE, **kinds[number % 3])
            try:
                return running.run(id, f"echo {number} > file; cat file")
            finally:
                running.http.delete(f"/v1/sandboxes/{id}").raise_for_status()

        yield cycle, [running.pid, eventually(lambda: descendants(running.pid))[0].pid]


def _descriptors(pid):
    """Less the connections of the soak's own client, which are TCP."""
    tcp = {f"socket:[{row.split()[9]}]" for row in Path("/proc/net/tcp").read_text().splitlines()}
    count = 0
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += os.readlink(path) not in tcp
    return count


def measure(census, pids):
    gc.collect()
    until(lambda: not any_on_host(p for p in census.processes() if p.pid not in pids), "busy")
    resident = {*pids, *(each.pid for each in census.processes())}
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in resident]
    files = [p for p in census.home.rglob("*") if not p.name.startswith("records.db")]
    return {
        "processes": len(resident),
        "descriptors": sum(map(_descriptors, pids)),
        "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
        "cgroups": len(census.cgroups()),
        "files": len(files),
        "disk KiB": sum(path.lstat().st_blocks for path in files) // 2,
        "database KiB": sum(p.stat().st_size for p in census.home.glob("server/*.db")) // 1024,
        "memory KiB": sum(map(int, re.findall(r"RssAnon:\s*(\d+)", "".join(statuses)))),
    }


def soak(stage, folder, options):
    os.environ["PINFOLD_HOME"] = str(folder / "home")
    census, failures, telling = Census(folder / "home"), [], threading.Lock()

    def attempt(number):
        try:
            assert (said := cycle(number)) == str(number), said
        except Exception as error:
            with telling:
                failures.append(number)
                print(f"cycle {number}: {error!r}", file=sys.stderr)

    try:
        with stage(folder) as (cycle, pids), ThreadPoolExecutor(options.at_once) as pool:
            # The first cycles fill caches and start threads, so growth is counted from their end.
            warm = min(max(options.cycles // 10, 2 * options.at_once), options.cycles // 2)
            marks = [0, *(warm + (options.cycles - warm) * n // 3 for n in range(4))]
            samples = {}
            for first, last in itertools.pairwise(marks):
                list(pool.map(attempt, range(first, last)))
                samples[last] = measure(census, pids)
    finally:
        census.close()
    return report(stage.__name__, samples, len(failures))


def report(name, samples, lost):
    (start, first), *_, (end, last) = samples.items()
    slack = _SLACK_KIB + _LEAK_KIB * (end - start)
    allowed = {"memory KiB": slack, "database KiB": _SLACK_KIB}
    grown = [what for what in first if last[what] - first[what] > allowed.get(what, 0)]
    print(f"{name + ', after cycle':22}" + "".join(f"{cycles:>10,}" for cycles in samples))
    for what in first:
        print(f"  {what:20}" + "".join(f"{sample[what]:>10,}" for sample in samples.values()))
    print(f"{name}: {end:,} cycles run, {lost} lost, growth in {', '.join(grown) or 'nothing'}")
    return bool(lost or grown)


def main():
    stages = {"library": library, "server": server}
    parser = argparse.ArgumentParser(prog="scripts/test soak", description=__doc__)
    parser.add_argument("--cycles", type=int, default=10_000, help="for each part")
    parser.add_argument("--quick", action="store_const", const=96, dest="cycles", help="as CI does")
    parser.add_argument("--at-once", type=int, default=32)
    parser.add_argument("--parts", nargs="+", choices=stages, default=list(stages))
    options, failed = parser.parse_args(), False
    if options.cycles < 6 or options.at_once < 1:
        parser.error("a soak has at least 6 cycles, and at least 1 at once")
    for part in options.parts:
        with tempfile.TemporaryDirectory(prefix="pinfold-soak-") as folder:
            failed |= soak(stages[part], Path(folder), options)
    sys.exit(failed)


if __name__ == "__main__":
    main()
