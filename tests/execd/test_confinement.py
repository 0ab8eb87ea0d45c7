"""What every command loses, and what it keeps."""

import errno
import os
import sys

import pyseccomp
import pytest

from pinfold import Sandbox
from tests.sandbox.rig import output, python, read_until, refused, running
from tests.support import need_program

CALL = """
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
for call in {}:
    print(ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, call)) == -1 else 0)
"""
# The arguments are invalid, so a call that got past the filter would do nothing.
FILTERED = {
    "keyrings": (errno.EPERM, ["add_key", "keyctl", "request_key"]),
    "bpf": (errno.EPERM, ["bpf"]),
    "perf": (errno.EPERM, ["perf_event_open"]),
    "io_uring": (errno.ENOSYS, ["io_uring_setup", "io_uring_enter", "io_uring_register"]),
    "modules": (errno.EPERM, ["init_module", "finit_module", "delete_module"]),
    "mounts": (errno.EPERM, ["mount", "setns", "open_tree"]),
}
ORDINARY = """
import asyncio, multiprocessing, subprocess
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory

memory = shared_memory.SharedMemory(create=True, size=8)
child = multiprocessing.get_context("fork").Process(target=lambda: memory.buf.__setitem__(0, 7))
child.start()
child.join()
with multiprocessing.get_context("fork").Pool(2) as pool, ThreadPoolExecutor() as threads:
    print(memory.buf[0], *pool.map(abs, [-1]), *threads.map(abs, [-2]))
memory.unlink()

async def main():
    server = await asyncio.start_server(lambda _, out: out.write(b"3\\n"), "127.0.0.1")
    reader, _ = await asyncio.open_connection(*server.sockets[0].getsockname())
    print(int(await reader.readline()), await (await asyncio.create_subprocess_exec("true")).wait())

asyncio.run(main())
"""


def errors(box, *calls):
    number = pyseccomp.resolve_syscall
    numbered = [(number(pyseccomp.Arch.NATIVE, name), *args) for name, *args in calls]
    return [int(line) for line in python(box, CALL.format(numbered)).split()]


def status(box, **options):
    lines = output(box, ["cat", "/proc/self/status"], **options).splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


@pytest.mark.parametrize("family", FILTERED)
def test_a_risky_family_of_calls_is_refused(shared, family):
    expected, names = FILTERED[family]
    assert errors(shared, *[(name, -1, 0, 0, 0, 0) for name in names]) == [expected] * len(names)


def test_terminal_injection_is_refused_and_other_ioctls_are_not(shared):
    calls = [("ioctl", -1, request, 0) for request in (0x5412, 0x541C, 0x5412 | 1 << 32, 0x5401)]
    assert errors(shared, *calls) == [errno.EPERM] * 3 + [errno.EBADF]


def test_user_namespaces_are_made_only_when_asked_for(shared):
    unshare = [need_program("unshare"), "--user", "true"]
    assert "not permitted" in shared.run(unshare).stderr
    with Sandbox(userns=True) as box:
        output(box, unshare)


def test_threads_processes_shared_memory_and_asyncio_work(shared):
    assert python(shared, ORDINARY) == "7 1 2\n3 0\n"


def test_a_command_has_no_capability_and_can_gain_none(shared):
    found = status(shared)
    assert {int(found[name], 16) for name in ("CapEff", "CapPrm", "CapBnd", "CapAmb")} == {0}
    assert (found["NoNewPrivs"], found["Seccomp"]) == ("1", "2")


def test_an_images_root_has_dockers_capabilities_and_tracing_and_its_users_none(busybox):
    with Sandbox(image=busybox) as box:
        root, app = status(box), status(box, user="app")
    assert int(root["CapEff"], 16) == int(root["CapBnd"], 16) == 0xA80425FB | 1 << 19
    assert {int(each[name], 16) for each in (root, app) for name in ("CapInh", "CapAmb")} == {0}
    assert (int(app["CapPrm"], 16), app["Uid"].split()) == (0, ["1000"] * 4)


@pytest.fixture(params=["host", "image"])
def either(request):
    image = request.getfixturevalue("busybox") if request.param == "image" else None
    with Sandbox(image=image) as box:
        yield box


def test_execd_outlives_every_signal_from_inside(either):
    sleeper = either.start(["sleep", "900"])
    # The check makes sure that these signals stay in the sandbox.
    either.run(
        "grep -q pinfold-execd /proc/1/comm || exit; "
        "for n in 1 2 3 9 10 13 15 17 19; do kill -$n 1; done; kill -9 -1"
    )
    assert (sleeper.wait().signal, running(either)) == (9, "")


def test_execds_memory_and_descriptors_are_closed_to_commands(either):
    for command in ("cat /proc/1/environ", "head -c0 </proc/1/mem", "stat -L /proc/1/fd/3"):
        assert "denied" in either.run(command).stderr


def test_an_images_root_can_trace_any_process_but_execd(debian):
    seize, read, take = "ptrace", "process_vm_readv", "pidfd_getfd"
    numbers = [pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, n) for n in (seize, read, take)]
    code = f"""
import ctypes, os, sys
libc, pid, (seize, read, take) = ctypes.CDLL(None, use_errno=True), int(sys.argv[1]), {numbers}
span = (ctypes.c_long * 2)(8, 1)
for call in ((seize, 0x4206, pid, 0, 0), (read, pid, span, 1, span, 1, 0), (take, os.pidfd_open(pid), 0, 0)):
    print(libc.syscall(*(ctypes.c_long(a) if type(a) is int else a for a in call)) == -1 and ctypes.get_errno() == 1)
"""  # noqa: E501
    with Sandbox(image=debian) as box:
        other = box.start(["sleep", "900"], user="nobody")
        assert output(box, ["python3", "-c", code, str(other.pid)]).split() == ["False"] * 3
        assert output(box, ["python3", "-c", code, "1"]).split() == ["True"] * 3


def test_two_sandboxes_share_nothing_that_one_of_them_makes(shared):
    make = """
import ctypes, socket, time
abstract = socket.socket(socket.AF_UNIX)
abstract.bind("\\0canary")
abstract.listen()
port = socket.create_server(("127.0.0.1", 7357))
assert ctypes.CDLL(None).shmget(7357, 8, 0o1666) >= 0
for folder in ("/tmp", "/var/tmp", "/dev/shm", "."):
    open(folder + "/canary", "w").close()
print("made", flush=True)
time.sleep(900)
"""
    look = """
import ctypes, glob, os, socket
print(socket.socket(socket.AF_UNIX).connect_ex("\\0canary") == 0)
print(socket.socket().connect_ex(("127.0.0.1", 7357)) == 0)
print(ctypes.CDLL(None).shmget(7357, 0, 0) >= 0)
print(*(os.path.exists(f + "/canary") for f in ("/tmp", "/var/tmp", "/dev/shm", ".")))
print(any("time." + "sleep" in open(p).read() for p in glob.glob("/proc/[0-9]*/cmdline")))
"""
    with Sandbox() as box:
        read_until(iter(box.start([sys.executable, "-c", make])), b"made")
        assert python(box, look).split() == ["True"] * 8
        assert python(shared, look).split() == ["False"] * 8


@pytest.fixture
def guarded(work):
    if os.geteuid() != 0:
        pytest.skip("the guard applies only when root runs Pinfold")
    return work


SETTERS = """
import os
for setter in (
    lambda: os.chmod("lib/poem", 0o4755),
    lambda: os.chmod("lib/poem", 0o2755, dir_fd=os.open(".", os.O_RDONLY)),
    lambda: os.fchmod(os.open("lib/poem", os.O_RDONLY), 0o4755),
    lambda: os.open("new", os.O_CREAT, 0o4755),
    lambda: os.mknod("new", 0o102755),
):
    try:
        setter()
    except PermissionError:
        print("refused")
"""


def test_roots_sandbox_cannot_leave_a_setuid_file_in_a_shared_folder(guarded):
    with Sandbox(guarded) as box:
        assert python(box, SETTERS).split() == ["refused"] * 5
        with refused("permission_denied"):
            box.files.chmod("lib/poem", 0o4755)
        output(box, "chmod 2755 lib; chmod u+w lib; chmod 700 lib/poem")
        box.files.chmod(".", 0o2755)
    modes = [(guarded / path).stat().st_mode & 0o7777 for path in (".", "lib", "lib/poem")]
    assert modes == [0o2755, 0o2755, 0o700]


def test_under_the_guard_a_process_that_dropped_root_can_share_a_folder(guarded, debian):
    code = "import os; os.setgid(7); os.setuid(7); os.mkdir('/tmp/d'); os.chmod('/tmp/d', 0o2775)"
    with Sandbox(guarded, image=debian) as box:
        output(box, ["python3", "-c", code])
        assert box.rootfs.stat("/tmp/d").mode == 0o2775


def test_under_the_guard_an_images_own_files_can_still_be_setuid(guarded, busybox):
    with Sandbox(guarded, image=busybox) as box:
        assert output(box, "touch /own; chmod 4755 /own; stat -c %a /own") == "4755\n"
        assert "not permitted" in box.run("chmod 4755 /own", user="app").stderr
        assert "not permitted" in box.run("chmod 4755 lib/poem").stderr
        box.run("ln -s $PWD/lib/poem /link; chmod 4755 /link; cp -p /own copy; mv /own moved")
    assert [path.name for path in guarded.rglob("*") if path.lstat().st_mode & 0o6000] == []
