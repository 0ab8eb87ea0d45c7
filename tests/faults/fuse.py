"""Holds a process at an exact step, so that a fault can land between any two of them.

A step is an audited call: an open, a rename, a fork, a lock, a message. The count is in shared
memory, and runs across the caller, its keeper and the keeper's children. This file is also run as
it is inside the keeper, so it imports nothing of the tests.
"""

import mmap
import sys
import time

STEPS = ("open", "os.", "socket.", "fcntl.", "marshal.dumps")
AT, COUNT, HELD = range(3)
NEVER = 2**62


def cells(path):
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 24)).cast("q")


def count_steps(path):
    shared = cells(path)

    def step(event, _):
        if shared[AT] and event.startswith(STEPS):
            shared[COUNT] += 1
            if 0 < shared[AT] <= shared[COUNT]:
                shared[AT], shared[HELD] = 0, 1
                while shared[HELD]:
                    time.sleep(0.001)

    sys.addaudithook(step)


def install(path):
    """In this process, and in every keeper and daemon that it starts."""
    from pinfold.backends.named import rpc
    from pinfold.host import keeper_client

    start = f"import runpy; runpy.run_path({__file__!r})['count_steps']({path!r}); "
    keeper_client._BOOT = start + keeper_client._BOOT
    inherit = f"import runpy; runpy.run_path({__file__!r})['install']({path!r}); main()"
    rpc._BOOT = rpc._BOOT.replace("main()", inherit)
    count_steps(path)
