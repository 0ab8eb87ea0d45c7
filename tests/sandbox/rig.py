"""What the tests of execd and of the library share."""

import contextlib
import itertools
import os
import re
import sys
from pathlib import Path

import pytest

import pinfold
from pinfold import PinfoldError, Sandbox
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames, ops

fresh_id = itertools.count(1000).__next__


@contextlib.contextmanager
def refused(code, kind=None, match=None):
    """Without `kind`, the class must be one that the manual gives for the code, if it has any."""
    with pytest.raises(kind or _documented(code) or PinfoldError, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value


def _documented(code):
    rows = (Path(__file__).parents[2] / "docs/reference/errors.md").read_text().splitlines()
    cells = [row.split("|") for row in rows if row.startswith("|")]
    found = " ".join(each[2] for each in cells if f"`{code}`" in each[1])
    return tuple(getattr(pinfold, name) for name in re.findall(r"\w+Error", found))


def output(box, command, **options):
    result = box.run(command, **options)
    assert result.ok, result.stderr or result
    return result.stdout


def python(box, code, **options):
    return output(box, [sys.executable, "-c", code], **options)


def read_until(pieces, text):
    seen = b""
    while text not in seen:
        seen += next(pieces).data
    return seen


def running(box):
    """The command lines of all that is alive inside, less execd and this query."""
    script = "for p in /proc/[0-9]*; do [ $p = /proc/1 -o $p = /proc/$$ ] || cat $p/cmdline; done"
    return box.run(script).stdout.replace("\0", " ")


def instance(box):
    return box._twin._handle.instance


def channel(box):
    return box._twin._handle.channel()


def raw(box, op, fields, action=0):
    """A request that the library would not make."""
    unchecked_op = ops.Op(op, ops.Empty, ops.Empty, action=False)
    return drive(instance(box).connection.open(unchecked_op(fields), action).result())


def packet(box, data):
    instance(box).connection.send([data])


def unchecked(box, body):
    """Send a request's body as one packet, whatever it holds, and give the result."""
    from pinfold.backends.channel import Stream

    connection = instance(box).connection
    number = 2**63 + fresh_id()
    stream = connection.streams[number] = Stream(connection, number, ops.Empty)
    packet(box, frames.header(frames.REQUEST, number) + body)
    return drive(stream.result())


def execd_kib(box, name="VmRSS"):
    if instance(box).spec.runtime == "gvisor":  # It keeps no high-water mark.
        status, name = output(box, ["cat", "/proc/1/status"]), "VmRSS"
    else:
        status = Path(f"/proc/{instance(box).machine.pid}/status").read_text()
    return int(status.partition(name + ":")[2].split()[0])


def execd_descriptors(box):
    """Only root may list them. Anyone may read their number, since Linux 6.2."""
    if instance(box).spec.runtime == "gvisor":
        return len(output(box, ["ls", "/proc/1/fd"]).split())
    folder = f"/proc/{instance(box).machine.pid}/fd"
    return os.stat(folder).st_size or len(os.listdir(folder))


@pytest.fixture(scope="module")
def shared():
    """One sandbox for a module's tests, which must not depend on what the others leave."""
    with Sandbox() as box:
        yield box


@pytest.fixture
def work(tmp_path):
    """A host folder to be a workspace, with a way out to a canary beside it."""
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside/canary").write_text("canary\n")
    (tmp_path / "work/lib").mkdir(parents=True)
    (tmp_path / "work/lib/poem").write_text("red\ngreen\nblue\n")
    (tmp_path / "work/exit").symlink_to("../beside")
    return tmp_path / "work"


@pytest.fixture
def here(work):
    """A sandbox on `work`. It may write the canary, so only execd's own checks protect that."""
    with Sandbox(work, rw=[work.parent / "beside"]) as box:
        yield box
