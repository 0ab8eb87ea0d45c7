"""A sandbox on the host's root, beside subprocess, bubblewrap and npm's sandbox-runtime."""

import sys
import tempfile
import time
from contextlib import ExitStack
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
from pinfold.host.keeper_client import keeper

IDLE_SANDBOXES = 20


def run_true(box):
    if not box.run(["/bin/true"]).ok:
        raise RuntimeError("`true` failed in the sandbox")


def create_and_run(**settings):
    def contender():
        started = time.perf_counter()
        with Sandbox(**settings) as box:
            run_true(box)
            return time.perf_counter() - started

    return contender


def one_command():
    with Sandbox(**LIMITS) as box:
        contenders = {
            "box.run": timed(lambda: run_true(box)),
            "subprocess.run": peers.process("true"),
            "subprocess.run, capturing output": peers.process("true", capture_output=True),
        }
        medians = show("One command in a live sandbox", interleaved(contenders, 1000))
    ours, bare, capturing = medians.values()
    verdict("box.run / subprocess.run, capturing output", ours / capturing, at_most=1.25)
    figure("box.run / subprocess.run", ours / bare)


def creation(workspace):
    contenders = {"Sandbox()": create_and_run(**LIMITS), "bubblewrap": peers.bubblewrap(workspace)}
    samples = interleaved(contenders, 150, rest=0.02)
    ours, theirs = show("Create on the host's root, and run one command", samples).values()
    verdict("Pinfold / bubblewrap", ours / theirs, at_most=5)


def idle_memory():
    heading(f"PSS of {IDLE_SANDBOXES} idle sandboxes that have each run a command")
    with ExitStack() as stack:
        for _ in range(IDLE_SANDBOXES):
            run_true(stack.enter_context(Sandbox(**LIMITS)))
        each = sum(map(pss, family(keeper().pid))) / IDLE_SANDBOXES
    verdict("each, with its share of the keeper and the template", each, at_most=6, unit=" MB")


def command_line(workspace):
    pinfold = Path(sys.executable).with_name("pinfold")
    contenders = {
        "pinfold run -- true": peers.process(pinfold, "run", "--", "true", cwd=workspace),
        "sandbox-runtime": peers.sandbox_runtime(workspace),
        "python -c pass": peers.process(sys.executable, "-c", "pass"),
    }
    samples = interleaved(contenders, 40, rest=0.02)
    ours, theirs, python = show("One confined command, from a shell", samples).values()
    verdict("Pinfold / python -c pass", ours / python, at_most=4)
    figure("sandbox-runtime / Pinfold", theirs / ours)


def main():
    with tempfile.TemporaryDirectory() as workspace:
        one_command()
        creation(workspace)
        idle_memory()
        command_line(workspace)
