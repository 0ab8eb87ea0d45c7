"""The store's long operations, killed at each step and short of room. `scripts/test stores`."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest

from tests.images.rig import Bench, Made, file
from tests.images.test_sharing import DATA, exported_layers, use
from tests.support import eventually

IMAGES = {
    n: Made([file("base", DATA[3])], [file(n, DATA[2] + n.encode()), file(".wh.x")]) for n in "abc"
}
OPERATIONS = {
    "pull": "store.pull(name)",
    "compact": "store.compact(idle=True)",
    "trim": "limits.SPARE_TREE_BYTES = limits.SPARE_TREE_SHARE = 0; store.pull(name)",
    "publish": "store.publish('imported', f'{path}/shared', enter)",
    "evict": "os.environ['PINFOLD_MAX_IMAGES_SIZE'] = '1Mi'; store.pull(name)",
}
PROGRAM = """
import os, sys, warnings
from pathlib import Path
from pinfold.host.keeper_client import enter, keeper
from pinfold.images import limits, unpacking
from tests.images.rig import Bench
warnings.simplefilter("ignore")
path, name, left = sys.argv[1], sys.argv[2], int(sys.argv[3])
store, unpacking.LEAST_FOR_STUBS = Bench(Path(path)), 0
print(keeper().pid, flush=True)
def step(event, _):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir", "os.link") and (left := left - 1) == 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(step)
"""
STRIDE = int(os.environ.get("STORE_FAULT_STRIDE", "1"))


def prepared(path, server, monkeypatch, operation):
    store = Bench(path)
    use(store, monkeypatch, "none" if operation == "compact" else store.sharing())
    store.import_image(str(IMAGES["a"].layout(store.scratch())), "imported")
    store.pull(server.add(IMAGES["b"], "b"))
    monkeypatch.delenv("PINFOLD_IMAGE_SHARING")
    return store, server.add(IMAGES["c"], "c")


def attempt(store, name, operation, step=0):
    command = [sys.executable, "-c", PROGRAM + OPERATIONS[operation], store.path, name, str(step)]
    done = subprocess.run(command, capture_output=True, text=True)
    stat = f"/proc/{int(done.stdout)}/cmdline"
    eventually(lambda: not (os.path.exists(stat) and open(stat).read()))  # noqa: SIM115
    return done


def check(store, server, monkeypatch, operation):
    listed = {row.id for row in store.list()}
    assert listed >= {IMAGES[name].id for name in ("a" if operation == "evict" else "ab")}
    stores = [store]
    if (shared := store.path / "shared/names").exists():
        monkeypatch.setenv("PINFOLD_IMAGE_STORES", str(shared.parent))
        (other := store.scratch()).mkdir()
        stores.append(Bench(other))
    for each in stores:
        each.tidy()
        for name, made in IMAGES.items():
            if made.id in {row.id for row in each.list()}:
                assert each.contents(made.id).keys() == {"base", name}
                assert exported_layers(each, made.id)[0] == made.id
    monkeypatch.delenv("PINFOLD_IMAGE_STORES", raising=False)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_kill_at_any_step_loses_no_image(store, server, monkeypatch, operation):
    for step in itertools.count(1, STRIDE):
        (path := store.scratch()).mkdir()
        killed, name = prepared(path, server, monkeypatch, operation)
        if (done := attempt(killed, name, operation, step)).returncode == 0:
            break
        assert done.returncode == -9, done.stderr
        check(killed, server, monkeypatch, operation)
        assert (again := attempt(killed, name, operation)).returncode == 0, again.stderr
        check(killed, server, monkeypatch, operation)
    print(f"{operation}: {step} steps")
    assert step > 5


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_disk_that_fills_at_any_point_loses_no_image(tmp_path, server, monkeypatch, operation):
    """The lane gives this process a mount namespace of its own."""
    (disk := tmp_path / "disk").mkdir()
    outcomes = set()
    for room in (0, 8, 16, 32, 64, 200, 400, 800, 1400, 3000, 6000)[:: min(STRIDE, 5)]:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
        try:
            store, name = prepared(disk, server, monkeypatch, operation)
            with open(disk / "filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - room * 1024)
            done = attempt(store, name, operation)
            assert done.returncode == 0 or "is full" in done.stderr, done.stderr
            outcomes.add(done.returncode)
            (disk / "filler").unlink()
            check(store, server, monkeypatch, operation)
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)
    assert outcomes == {0, 1}
