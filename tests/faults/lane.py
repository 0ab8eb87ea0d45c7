"""Inject faults until each has landed in each kind of work so many times.

docs/internals/reliability.md.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.faults.descriptors import Exhausted
from tests.faults.ground import Ground, mount_small_disk
from tests.faults.library import Library
from tests.faults.served import Served
from tests.faults.steps import Stepped

PARTS = {
    "library": Library,
    "server": Served,
    "library-disk": Library,
    "server-disk": Served,
    "steps": Stepped,
    "descriptors": Exhausted,
}
_TRIES = 40  # For a moment at which there is something to hit.
_SLOW = ("server", "everything")  # Each costs a start of the server.
_LIVE = ("live", "hibernate")


def pairs(part, stage, options, rng):
    faults = ("disk",) if part.endswith("disk") else stage.faults
    for fault in faults:
        scenes = [name for name in stage.scenes if (fault, name) not in stage.impossible]
        if options.quick and part.startswith("server"):
            scenes = rng.sample(scenes, 1 if fault in _SLOW else 3)
        elif options.quick:  # These start gVisor several times.
            scenes = [name for name in scenes if name not in _LIVE or fault == "everything"]
        for name, _ in itertools.product(scenes, range(options.rounds)):
            if options.only in f"{fault}/{name}":
                yield fault, name


def strike_each(part, stage, options, landed):
    spans, rng = {}, stage.ground.rng
    for fault, name in list(pairs(part, stage, options, rng)):
        try:
            if name not in spans:
                spans[name] = stage.trial(name, None, None)[1]
            for _ in range(_TRIES):
                hit, took = stage.trial(name, fault, spans[name])
                if hit:
                    landed[fault] += 1
                    break
                spans[name] = spans[name]._replace(seconds=(spans[name].seconds + took.seconds) / 2)
        except Exception as error:
            error.add_note(f"in {fault}/{name}")
            raise
    missed = {fault for fault, _ in pairs(part, stage, options, rng)} - set(landed)
    assert not missed, f"these never landed: {missed}"


def inject(part, options):
    ground, landed, stage = Ground(Path(options.inside), options.seed), Counter(), None
    try:
        if part in ("steps", "descriptors"):
            PARTS[part](ground, options.quick).run(options.only, landed)
        else:
            strike_each(part, stage := PARTS[part](ground), options, landed)
        lost = 0
    except Exception:
        lost = 1
        traceback.print_exc()
        print(f"{part} failed, with --seed {options.seed}", file=sys.stderr)
    ground.disarm()
    ground.make_room()
    try:
        if stage:
            stage.close()
    finally:
        ground.census.close()
    counts = ", ".join(f"{fault} {count}" for fault, count in landed.items())
    print(f"{part}: {landed.total()} faults injected ({counts}), {lost} lost", flush=True)
    os._exit(lost)


def launch(part, options):
    with tempfile.TemporaryDirectory(prefix="pinfold-faults-") as folder:
        os.chmod(folder, 0o755)
        os.mkdir(disk := f"{folder}/disk")
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--parts", part]
        enter = (lambda: mount_small_disk(disk)) if part.endswith("disk") else None
        return subprocess.run([*command, "--inside", folder], preexec_fn=enter).returncode


def main():
    parser = argparse.ArgumentParser(prog="scripts/test faults", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="each fault once, as CI does")
    parser.add_argument("--rounds", type=int, default=10, help="for each fault in each work")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", default="", help="part of FAULT/WORK, such as keeper/pull")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.rounds = 1 if options.quick else options.rounds
    if options.inside:
        inject(options.parts[0], options)
    sys.exit(any([launch(part, options) for part in options.parts]))  # noqa: C419


if __name__ == "__main__":
    main()
