"""A process whose only state is in its memory, and finding a sandbox's processes on the host."""

import os
from pathlib import Path

from tests.support import eventually

# It needs only busybox. Each line that it is sent is added to the total, which it answers with.
COUNTER = """
mkfifo /tmp/in /tmp/out; total=0
while :; do read -r more </tmp/in && total=$((total + more)) && echo $total >/tmp/out; done
"""
ADD = "until [ -p /tmp/out ]; do sleep 0.02; done; echo {} >/tmp/in; cat /tmp/out"


def add(box, more):
    return int(box.run(ADD.format(more), timeout=30).stdout)


def counting(box, first):
    box.start(COUNTER).detach()
    assert add(box, first) == first
    return box


def processes_of(home):
    """Those of the host that belong to this state directory: keepers, daemons and sandboxes."""
    parents, found = {}, set()
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            parents[int(entry.name)] = int(
                (entry / "stat").read_text().rpartition(")")[2].split()[1]
            )
            if os.fsencode(home) in (entry / "cmdline").read_bytes():
                found.add(int(entry.name))
        except OSError:
            continue
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {os.getpid()}


def sentries(home):
    def is_sentry(pid):
        try:
            return Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox")
        except OSError:
            return False

    return [*filter(is_sentry, processes_of(home))]


def kill_everything(home):
    """As a power cut would."""
    for pid in processes_of(home):
        try:
            os.kill(pid, 9)
        except ProcessLookupError:
            pass
    eventually(lambda: not processes_of(home))
