"""As many live sandboxes as the machine holds, up to 10,000, while 4 GiB stay free."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.core import create_and_run, run_true
from benchmarks.measure import IMAGE, LIMITS, heading, import_image, interleaved, show, verdict
from pinfold import Sandbox
from pinfold.host import capacity
from pinfold.host.cgroups import files

FEW, MANY, STEP = 10, 10_000, 100
KEPT_FREE = 4 << 30

held = []  # In each holder. One process has descriptors for only so many.


def available():
    return files.number("/proc/meminfo", "MemAvailable:") * 1024


def add(count):
    def new(_):
        run_true(box := Sandbox(image=IMAGE, **LIMITS))
        return box

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ThreadPoolExecutor(4) as threads:
        held.extend(threads.map(new, range(count)))


def creates(among):
    """The kernel's work of deleting a sandbox grows with their number, and holds up the next."""

    def kept():
        started = time.perf_counter()
        run_true(stack.enter_context(Sandbox(image=IMAGE, **LIMITS)))
        return time.perf_counter() - started

    deleted = {f"among {among:,}, just after a delete": create_and_run(image=IMAGE, **LIMITS)}
    with ExitStack() as stack:
        samples = interleaved({f"among {among:,}": kept}, 30, rest=0.05)
        return samples | interleaved(deleted, 60, rest=0.05)


def answer():
    for box in held:
        run_true(box)
    return len(held)


def close():
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Sandbox.close, held))


def main():
    def new_holder():
        holder = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        stack.callback(lambda: holder.submit(close).result())
        return holder

    import_image()
    share = (capacity.per_process() - 2 * STEP) // STEP * STEP
    with ExitStack() as stack:
        holders = [new_holder()]
        holders[0].submit(add, FEW).result()
        samples = holders[0].submit(creates, FEW).result()
        live, before, wall = FEW, available(), None
        while live < MANY and not wall:
            if live // share == len(holders):
                holders.append(new_holder())
            holders[-1].submit(add, more := STEP - live % STEP).result()
            live += more
            wall = next((name for most, name in capacity.ceilings() if most < 2 * STEP), None)
            if available() - 2 * STEP * (before - available()) / live < KEPT_FREE:
                wall = "the available memory, less 4 GiB"
        time.sleep(5)  # For the kernel to finish with what the starts left behind.
        each = (before - available()) / (live - FEW)
        samples |= holders[0].submit(creates, live).result()
        title = "Create from an image, and run one command, among others"
        few, few_after, many, many_after = show(title, samples).values()
        verdict(f"beside its time among {FEW}", many / few, at_most=1.5)
        verdict("the same, just after a delete", many_after / few_after, at_most=1.5)
        heading(f"Live sandboxes, in {len(holders)} programs" + f", up to {wall}" * bool(wall))
        answers = [holder.submit(answer) for holder in holders]
        answered = sum(each.result() for each in answers)
        verdict("answered", answered, at_least=MANY, unit=" sandboxes")
        verdict("the fall in MemAvailable, for each", each / 1e6, at_most=1.5, unit=" MB")
