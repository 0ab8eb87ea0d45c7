"""What only the gVisor runtime promises. The rest of its contract is the other tests'."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from pinfold import HostError, InvalidError, Pool, Sandbox, StateError
from pinfold.runtimes.gvisor import runsc as gvisor
from tests.cli.rig import User
from tests.gvisor.differences import DIFFERENCES
from tests.sandbox.rig import instance, output, read_until, refused
from tests.support import need, need_program


@pytest.fixture(scope="module")
def runsc():
    need_program("runsc")


@pytest.fixture
def slow(request, runsc):
    if request.config.getoption("runtime") != "gvisor":
        pytest.skip("this is part of `scripts/test gvisor`")


def is_gvisor(box):
    return output(box, ["cat", "/proc/version"]).split()[2] != os.uname().release


def limited(**settings):
    try:
        return Sandbox(runtime="gvisor", **settings)
    except HostError as error:
        need("cannot limit" not in str(error), str(error))
        raise


def test_commands_run_on_another_kernel_as_do_those_of_a_fork_and_after_a_rollback(
    runsc, monkeypatch
):
    monkeypatch.setenv("PINFOLD_RUNTIME", "bubblewrap")
    with Sandbox(runtime="gvisor") as box:
        assert is_gvisor(box)
        assert output(box, "touch kept; ls; stat -c %s kept") == "kept\n0\n"
        taken = box.snapshot()
        with box.fork() as fork:
            assert is_gvisor(fork)
        box.rollback(taken)
        assert is_gvisor(box)
    with Sandbox(snapshot=taken) as other:
        assert not is_gvisor(other)
        assert output(other, "ls") == "kept\n"
    taken.delete()


def test_a_snapshot_of_an_image_has_nothing_of_the_runtimes(slow, busybox):
    with Sandbox(runtime="gvisor", image=busybox) as box:
        output(box, "touch /etc/mine")
        assert [change.path for change in box.changes()] == ["/etc/mine"]
        taken = box.snapshot()
    with Sandbox(runtime="bubblewrap", snapshot=taken) as box:
        assert [box.rootfs.exists(f"/etc/{n}") for n in ("mine", "ld.so.preload")] == [True, False]
    taken.delete()


def test_a_fifo_of_the_hosts_is_listed_and_other_failures_have_their_codes(slow, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with Sandbox(tmp_path, runtime="gvisor") as box:
        files = box.files
        assert [(entry.name, entry.kind) for entry in files.list()] == [("fifo", "other")]
        output(box, "mkdir lib; touch poem; mkfifo own")
        files.move("poem", "lib/poem", overwrite=False)
        for code, call in (
            ("permission_denied", lambda: files.read("fifo")),
            ("not_a_file", lambda: files.read("own")),
            ("not_found", lambda: files.read("missing")),
            ("is_a_directory", lambda: files.write("lib", "x")),
            ("not_a_directory", lambda: files.write("lib/poem/x", "x")),
            ("not_empty", lambda: files.remove("lib")),
            ("already_exists", lambda: files.move("own", "lib/poem", overwrite=False)),
            ("read_only", lambda: box.rootfs.write("/x", "x")),
            ("cross_device", lambda: box.rootfs.move(tmp_path / "lib", "/var/tmp/lib")),
        ):
            with refused(code):
                call()


def test_a_pool_keeps_the_runtime(slow, monkeypatch):
    monkeypatch.setenv("PINFOLD_RUNTIME", "bubblewrap")
    with Pool(1, runtime="gvisor") as pool:
        for _ in range(2):
            with pool.acquire() as box:
                assert is_gvisor(box)


RESTARTED = """
import asyncio, os, sys
from tests.rigs.hosted import *

async def main():
    hosting.begin()
    if sys.argv[1] == "first":
        box = await hosted(runtime="gvisor")
        keep(box, "key")
        os._exit(0)
    box, _ = recover()["key"]
    for each in (await box.fork(), box):
        print((await each.run(["uname", "-r"])).stdout)
        await each.close()

asyncio.run(main())
"""


def test_a_sandbox_that_outlives_its_server_keeps_the_runtime(slow, tmp_path):
    env = os.environ | {"PINFOLD_HOME": str(tmp_path), "PINFOLD_RUNTIME": "bubblewrap"}
    subprocess.run([sys.executable, "-c", RESTARTED, "first"], env=env, check=True)
    said = subprocess.check_output([sys.executable, "-c", RESTARTED, "next"], env=env, text=True)
    assert [release != os.uname().release for release in said.split()] == [True, True]


def test_the_flag_the_config_file_and_the_variable_each_choose_it(slow, tmp_path):
    user, host = User(tmp_path), os.uname().release
    user.env["PINFOLD_RUNTIME"] = ""

    def release(*flags, **options):
        return user.run("uname -r", *flags, **options).stdout.strip()

    assert release() == host
    assert release("--runtime", "gvisor") != host
    assert release(env={"PINFOLD_RUNTIME": "gvisor"}) != host
    (user.project / "pinfold.toml").write_text('runtime = "gvisor"\n')
    assert release() != host
    (user.project / "pinfold.toml").write_text('runtime = "bubblewrap"\n')
    assert "widens" in user.run("true", status=125, env={"PINFOLD_RUNTIME": "gvisor"}).stderr


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"gpus": "all"}, "gpus"),
        ({"filesystem": "host", "workspace": "."}, 'filesystem="host"'),
        ({"runtime": "runc"}, "runtime must be"),
        ({"runtime": ""}, "runtime must be"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(settings, named):
    with pytest.raises(InvalidError, match=named):
        Sandbox(**{"runtime": "gvisor"} | settings)


def test_a_mount_that_gvisor_would_hide_is_refused(runsc, tmp_path):
    with refused("bad_mount", match="/dev/shm/x"):
        Sandbox(tmp_path, runtime="gvisor", alias={"/dev/shm/x": "."})


def test_a_misspelt_variable_is_not_taken_for_the_default(monkeypatch):
    monkeypatch.setenv("PINFOLD_RUNTIME", "gvsior")
    with pytest.raises(InvalidError, match="PINFOLD_RUNTIME"):
        Sandbox()


@pytest.mark.parametrize("version", [None, "runsc version release-20200127.0", "rubbish"])
def test_without_a_usable_runsc_nothing_starts_and_the_error_has_the_fix(
    monkeypatch, tmp_path, version
):
    (tmp_path / "runsc").write_text(f"#!/bin/sh\necho {version}\n")
    (tmp_path / "runsc").chmod(0o755)
    monkeypatch.setattr(gvisor, "find_program", lambda _: version and str(tmp_path / "runsc"))
    monkeypatch.setattr(gvisor, "_BY_HAND", str(tmp_path / "absent"))
    with refused("missing_program", HostError, "apt install runsc"):
        Sandbox(runtime="gvisor")


@pytest.mark.parametrize(
    ("packaged", "by_hand", "chosen"),
    [
        (20221219, 20260901, 20260901),
        (20240729, 20230101, 20240729),
        (20200127, 20240729, 20240729),
    ],
)
def test_the_newer_of_a_packaged_runsc_and_one_installed_by_hand_is_used(
    monkeypatch, tmp_path, packaged, by_hand, chosen
):
    for date in (packaged, by_hand):
        (tmp_path / str(date)).write_text(f"#!/bin/sh\necho runsc version release-{date}.0\n")
        (tmp_path / str(date)).chmod(0o755)
    monkeypatch.setattr(gvisor, "find_program", lambda _: f"{tmp_path}/{packaged}")
    monkeypatch.setattr(gvisor, "_BY_HAND", f"{tmp_path}/{by_hand}")
    assert gvisor.find()[:2] == (f"{tmp_path}/{chosen}", chosen)


def test_runsc_has_the_programs_that_are_installed_beside_it(slow, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.makedirs(f"{folder}/gvisor-bin/sidecar")
        monkeypatch.setenv("PINFOLD_RUNSC", shutil.copy(gvisor.find().path, f"{folder}/runsc"))
        with Sandbox(runtime="gvisor") as box:
            assert os.listdir(f"/proc/{instance(box).machine.pid}/root/gvisor-bin") == ["sidecar"]
            assert not box.run("ls /gvisor-bin").ok


def test_only_an_images_root_has_capabilities(slow, busybox):
    def held(box, **options):
        lines = output(box, ["grep", "^Cap[PB]", "/proc/self/status"], **options).split()
        return [int(word, 16) for word in lines[1::2]]

    with Sandbox(runtime="gvisor") as box:
        assert held(box) == [0, 0]
        assert "denied" in box.run("head -c0 </proc/1/mem").stderr
    with Sandbox(runtime="gvisor", image=busybox) as box:
        mask = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 27, 29, 31))
        assert (held(box), held(box, user="app")) == ([mask, mask], [0, mask])


def test_root_leaves_no_setuid_file_in_a_shared_folder(slow, busybox, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("the guard applies only when root runs Pinfold")
    for image in (None, busybox):
        with Sandbox(tmp_path, runtime="gvisor", image=image) as box:
            box.run("touch f; chmod 4755 f; chmod 2755 f; mkdir -p d; chmod 2755 d")
            with refused("permission_denied"):
                box.files.chmod("f", 0o4755)
            if image:
                assert output(box, "touch /own; chmod 4755 /own; stat -c %a /own") == "4755\n"
                box.run("ln -s $PWD/f /link; chmod 4755 /link; cp -p /own copy; mv /own moved")
        assert [path.name for path in tmp_path.iterdir() if path.stat().st_mode & 0o6000] == ["d"]


def test_a_command_over_the_memory_limit_is_ended_and_the_sandbox_lives(slow, busybox):
    with limited(image=busybox, memory="64Mi") as box:
        grower = 'BEGIN { s = "x"; while (length(s) < 50000000) s = s s; system("sleep 900") }'
        assert box.run(["awk", grower]).cause == "out_of_memory"
        assert output(box, "echo next") == "next\n"


def test_a_sudden_demand_far_past_it_ends_that_sandbox_and_says_why(slow, busybox):
    with limited(image=busybox, memory="64Mi") as box:
        try:
            said = box.run("dd if=/dev/zero of=/dev/null bs=1000M count=1").cause
        except StateError as error:
            said = str(error)
    assert "out of memory" in said.replace("_", " ")


def test_a_process_limit_applies_unasked(slow):
    with Sandbox(runtime="gvisor") as box:
        assert output(box, "ulimit -Hu") == "4097\n"


def test_a_terminal_has_a_size_line_editing_and_signals_for_its_foreground_job(slow, busybox):
    with Sandbox(runtime="gvisor", image=busybox) as box:
        script = "trap 'stty size' WINCH; read a; echo \"<$a>\"; while :; do sleep 0.1; done"
        reader = box.terminal(script)
        pieces = iter(reader)
        for keys in ("hellx", "\x7f", "o there\x17you\r"):
            reader.write(keys)
        read_until(pieces, b"<hello you>")
        reader.resize(120, 40)
        read_until(pieces, b"40 120")
        reader.write("\x03")
        assert reader.wait().exit_code == 130
        assert box.terminal(["no-such"]).wait().exit_code == 127
    with Sandbox(runtime="gvisor") as box:
        shell = box.terminal(["bash", "--norc"])
        pieces = iter(shell)
        shell.write("sleep 900 & sh -c 'echo $((6 * 7))up; exec sleep 901'\n")
        read_until(pieces, b"42up")
        shell.write("\x03echo got-$?-$(jobs -r | wc -l)\n")
        read_until(pieces, b"got-130-1")
        shell.write("PS1=$((8 * 8))ready\n")
        read_until(pieces, b"64ready")  # A Ctrl-D that is typed ahead can be lost. See the docs.
        shell.close_stdin()
        assert shell.wait(120).ok


def test_every_test_that_is_left_out_exists(request):
    for name in DIFFERENCES:
        file, _, test = name.partition("[")[0].partition("::")
        assert f"def {test}(" in (request.config.rootpath / "tests" / file).read_text()


def test_a_runsc_that_is_named_wrongly_is_not_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv("PINFOLD_RUNSC", str(tmp_path))
    with refused("missing_program", HostError, "PINFOLD_RUNSC"):
        Sandbox(runtime="gvisor")


def test_another_runtime_refuses_to_copy_memory_and_names_this_one():
    with Sandbox(runtime="namespaces") as box:
        for call in (box.fork, box.snapshot):
            with refused("live_unsupported", InvalidError, "gvisor"):
                call(live=True)
