"""Running sandboxes pass from one release to the next. Each release is a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pinfold
from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import owner
from pinfold.trees.remove import remove_tree
from tests.rigs.images import busybox_rootfs
from tests.sandbox.test_hosted import SERVER, STOP
from tests.support import eventually

# A package that jobs and cleaning up import late, a class, and a key of the plan.
RENAMES = {
    r"pinfold\.trees\b": "pinfold.forest",
    r"\bLayout\b": "Places",
    r"\bsingle_uid_map\b": "lone",
}
NEXT_RELEASE = {r'(?m)^__version__ = ".*"': '__version__ = "99"'}


class Machine:
    """A state directory, and a place where Pinfold is installed."""

    def __init__(self, folder):
        self.state, self.package = folder / "state", folder / "site/pinfold"
        self.env = os.environ | {"PINFOLD_HOME": str(self.state), "TOKEN": "canary-token-value"}
        self.env["PYTHONPATH"] = str(self.package.parent)

    def install(self, changes=()):
        shutil.rmtree(self.package, ignore_errors=True)
        shutil.copytree(Path(pinfold.__file__).parent, self.package)
        for old, new in dict(changes).items():
            paths = [
                path for path in self.package.rglob("*.py") if re.search(old, path.read_text())
            ]
            assert paths, old
            for path in paths:
                path.write_text(re.sub(old, new, path.read_text()))
        if "pinfold.forest" in dict(changes).values():
            (self.package / "trees").rename(self.package / "forest")

    def python(self, code):
        command = [sys.executable, "-uc", code]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def serve(self, body, refused=False):
        done = self.python(SERVER.format(body=textwrap.indent(textwrap.dedent(body), "    ")))
        assert done.returncode == (1 if refused else -9), done.stderr
        return done.stderr if refused else done.stdout.splitlines()

    def keepers(self):
        return os.listdir(self.state / "run")


@pytest.fixture
def machine(tmp_path):
    yield (made := Machine(tmp_path))
    del made.env["PYTHONPATH"]
    made.python(STOP)
    owner(remove_tree, str(made.state / "images"))


def test_sandboxes_outlive_an_upgrade_that_renames_modules_classes_and_the_plans_keys(
    machine, tmp_path
):
    (shared := tmp_path / "shared").mkdir()
    machine.install()
    said = machine.serve(
        f"""
        from {image_store.__module__} import image_store
        image_store(os.environ["PINFOLD_HOME"]).import_image({str(busybox_rootfs())!r}, "tiny")
        box = await hosted(
            image="tiny", disk="1g", allow=["a.test"], secrets=["TOKEN@a.test"],
            binds=[({str(shared)!r}, "/shared", True)],
        )
        keep(box, "image", b"note")
        await box.run("echo before >file")
        await box.start("read line; echo got $line", stdin=True, id=2)
        paused = await hosted()
        await paused.run("touch made")
        keep(paused, "paused")
        await paused.pause()
        await box.usage()

        # In the middle of an upgrade there are no files at all, and the keeper still does jobs.
        import shutil
        shutil.rmtree({str(machine.package)!r})
        print((await box.usage()).disk_bytes > 0)
        """
    )
    assert said == ["True"]
    [old] = machine.keepers()

    machine.install(RENAMES | NEXT_RELEASE)
    said = machine.serve(
        """
        import pinfold
        kept = recover()
        (box, note), (paused, _) = kept["image"], kept["paused"]
        [secret] = handle_of(box).gateway.vault.credentials
        print(pinfold.__version__, note, handle_of(paused).state, secret.value)
        await (reader := await box.attach(2)).write("this\\n")
        print((await reader.wait()).stdout.strip())
        await box.run(["nslookup", "denied.test"])
        print({(event.host, event.allowed) for event in await box.network_log()})
        fork = await box.fork()
        keep(fork, "fork")
        print(await fork.files.read("file"), (await fork.run("touch /shared/new")).ok)
        await box.close()
        await paused.resume()
        print(*[f"{change.kind} {change.path}" for change in await paused.changes()])
        """
    )
    assert said == [
        "99 b'note' paused canary-token-value",
        "got this",
        "{('denied.test', False)}",
        "b'before\\n' True",
        "added made",
    ]
    assert (shared / "new").exists()
    assert len(machine.keepers()) == 2
    eventually(lambda: len(os.listdir(machine.state / "run" / old)) == 1)

    # A restart finds the sandboxes of both. A rollback moves the last from the one that is retired.
    said = machine.serve(
        """
        kept = recover()
        box, _ = kept["paused"]
        await box.rollback(await box.snapshot())
        print(*sorted(kept), (await box.run("ls")).stdout.strip())
        """
    )
    assert said == ["fork paused made"]
    eventually(lambda: old not in machine.keepers())
    assert len(machine.keepers()) == 1


def test_another_protocol_is_refused_harmlessly_and_stopping_ends_every_keeper(machine):
    def rewrite(module, old, new):
        path = machine.package / module
        path.write_text(re.sub(old, new, before := path.read_text()))
        return lambda: path.write_text(before)

    machine.install()
    machine.serve("keep(await hosted(), 'old')")
    for module in ("protocol/__init__.py", "host/wire.py"):
        undo = rewrite(module, r"(?m)^VERSION = \d+", "VERSION = 99")
        said = machine.serve("pass", refused=True)
        assert re.search(r"HostError: .*\(protocol [\d.]+,.*this is .*99.*serve --stop", said)
        undo()
    said = machine.serve(
        """
        box, _ = recover()["old"]
        keep(await box.fork(), "new")
        print((await box.run("true")).ok)
        """
    )
    assert (said, len(machine.keepers())) == (["True"], 2)
    assert machine.python(STOP).stdout == "True\n"
    assert not [*machine.state.glob("run/*"), *machine.state.glob("keepers/*")]


FIRST_RELEASE = """
import marshal, os, socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind("keeper.sock")
listener.listen()
print(flush=True)
while server := listener.accept()[0]:
    greeting = marshal.dumps(("0.1.0", os.path.abspath("run/0123456789ab"), os.getpid()))
    server.sendall(len(greeting).to_bytes(8, "little") + greeting)
    server.recv(1)
"""


def test_the_keeper_of_the_first_release_is_refused_by_name_and_can_be_stopped(machine):
    machine.state.mkdir()
    command = [sys.executable, "-c", FIRST_RELEASE]
    with subprocess.Popen(command, cwd=machine.state, stdout=subprocess.PIPE) as keeper:
        try:
            keeper.stdout.readline()
            catch = "try: hosting.begin()\nexcept Exception as error: print(error.code, error)"
            said = machine.python(f"from pinfold.backends.local import hosting\n{catch}").stdout
            assert re.match("keeper_outdated .* by Pinfold 0.1.0, and .*serve --stop", said)
            assert machine.python(STOP).stdout == "True\n"
            assert keeper.wait(60) == -15
        finally:
            keeper.kill()
