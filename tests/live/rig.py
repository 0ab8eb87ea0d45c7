"""A process whose only state is in its memory, and finding a sandbox's processes on the host."""

import os
from pathlib import Path

from tests.support import eventually

# It needs only busybox. Each line that it is sent is added to the total, which it answers with.
# It holds both pipes open throughout: gVisor can lose a writer that comes and goes during an open.
COUNTER = """
mkfifo /tmp/in /tmp/out; exec 8<>/tmp/in 9<>/tmp/out; : >/tmp/ready; total=0
while :; do read -r more <&8 && total=$((total + more)) && echo $total >&9; done
"""
ADD = "until [ -e /tmp/ready ]; do sleep 0.02; done; echo {} >/tmp/in; read n </tmp/out; echo $n"


def add(box, more):
    result = box.run(ADD.format(more), timeout=30)
    assert result.ok and result.stdout.strip(), result
    return int(result.stdout)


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
