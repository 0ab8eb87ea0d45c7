"""A gigabyte of output, and a file of a gigabyte in and out, beside a pipe and `cp`."""

import os
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import LIMITS, figure, heading, interleaved, show, timed, verdict
from pinfold import Sandbox

SIZE = 1_000_000_000
FLOOD = ["dd", "if=/dev/zero", "bs=1000000", f"count={SIZE // 1_000_000}", "status=none"]
ROUNDS = 5


@contextmanager
def added_memory(pid):
    """Gives a function that tells how many megabytes the process has grown by, at its most."""

    def resident():
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    def watch():
        while not done.wait(0.02):
            samples.append(resident())

    samples, done = [resident()], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        done.set()
        watcher.join()


def require_all(size):
    if size != SIZE:
        raise RuntimeError(f"{size} bytes came, not {SIZE}")


def output(box):
    def through_a_pipe():
        with subprocess.Popen(FLOOD, stdout=subprocess.PIPE, bufsize=0) as flood:
            require_all(sum(map(len, iter(lambda: flood.stdout.read(1 << 16), b""))))

    contenders = {
        "box.start, read to the end": timed(
            lambda: require_all(sum(len(piece.data) for piece in box.start(FLOOD)))
        ),
        "a pipe, read by Python": timed(through_a_pipe),
    }
    ours, theirs = show("1 GB of output", interleaved(contenders, ROUNDS, warm_up=1)).values()
    verdict("speed beside a pipe", theirs / ours, at_least=0.5)


def files(box, folder):
    source, copy = folder / "source", folder / "copy"
    with open(source, "wb") as file:
        file.writelines([os.urandom(1_000_000)] * (SIZE // 1_000_000))

    def write():
        with open(source, "rb") as file:
            require_all(box.files.write("big", file).size)

    def read():
        with open(copy, "wb") as file:
            require_all(sum(map(file.write, box.files.stream("big"))))

    def cp(*then):
        subprocess.run(["cp", "--reflink=never", source, copy], check=True)
        if then:
            subprocess.run([*then, copy], check=True)

    def afresh(work, remove=lambda: None):
        def contender():
            remove()
            copy.unlink(missing_ok=True)
            os.sync()
            return timed(work)()

        return contender

    def read_cached():  # As `cp` finds its source.
        box.run("cat big >/dev/null")
        return afresh(read)()

    contenders = {
        "files.write, which ends with fsync": afresh(write, lambda: box.run("rm -f big")),
        "files.stream, to a file": read_cached,
        "cp": afresh(cp),
        "cp, then sync of the copy": afresh(lambda: cp("sync")),
    }
    samples = interleaved(contenders, ROUNDS, warm_up=1)
    inward, outward, plain, synced = show("A file of 1 GB", samples).values()
    verdict("speed in, beside cp", plain / inward, at_least=0.5)
    figure("speed in, beside cp and sync", synced / inward)
    verdict("speed out, beside cp", plain / outward, at_least=0.5)


def main():
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        Sandbox(**LIMITS) as box,
        added_memory(os.getpid()) as caller,
        added_memory(box._twin._handle.instance.machine.pid) as execd,
    ):
        output(box)
        files(box, Path(folder))
        heading("Memory added meanwhile, at its most")
        figure("the caller", caller(), " MB")
        figure("execd", execd(), " MB")
