import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold import InvalidError, Sandbox, StateError
from pinfold.host.keeper_client import ids
from pinfold.rootfs.sysfs import CPUS
from tests.sandbox.rig import instance, output, refused, running
from tests.support import eventually

# All that the kernel shows of how a process is confined, less the numbers that name things.
CONFINEMENT = r"""
cat  # Its input ends only when execd has done starting it, and has its own ids again.
for pid in 1 $$; do
  cd /proc/$pid
  grep -E '^(Uid|Gid|Groups|Umask|Cap[PEA]|NoNewPrivs|Seccomp|Cpus_allowed|SigIgn)' status
  grep -v locks limits
  cat setgroups cgroup
  cut -d' ' -f5,6 mountinfo | sort -u
done
cd /
grep SigBlk /proc/self/status  # Not the shell's, which blocks some around each fork.
cat /proc/self/oom_score_adj /proc/sys/kernel/hostname /proc/net/if_inet6
cut -d: -f1 /proc/net/dev | tr -d ' '; ls / /dev /proc/self/fd; env | grep -v OLDPWD | sort
ls /proc/1/fd/0/ /proc/1/root/ 2>&1
for f in mem environ syscall; do cat /proc/1/$f; echo $?; done
unshare -U true 2>&1; echo $?
"""
# All that an image has from the launcher, and not from bubblewrap, beside CAP_SYS_PTRACE.
ONLY_OURS = {"eth0", "mqueue", "/dev/mqueue rw,nosuid,nodev,noexec,relatime"}
ONLY_OURS |= {"/sys ro,nosuid,nodev,noexec,relatime"}
NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "uts")


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def template_of(box):
    above = parent(instance(box).machine.pid)
    return above if Path(f"/proc/{above}/comm").read_text() == "pinfold-forker\n" else None


@pytest.fixture
def forked(busybox):
    with Sandbox(image=busybox) as box:
        assert template_of(box)
        yield box


@pytest.mark.parametrize(
    "settings",
    [
        {"image": True},
        {"image": True, "user": "app", "workspace": True},
        {"image": True, "userns": True},
        {"image": True, "network": "host", "memory": "256Mi"},
        {},
        {"workspace": True, "userns": os.geteuid() != 0},
        {"review": True, "workspace": True},
        {"filesystem": "host", "workspace": True},
        {"memory": "256Mi", "cpus": 1, "pids": 64},
    ],
    ids=str,
)
def test_a_fork_is_confined_exactly_as_bubblewrap_confines(settings, busybox, tmp_path):
    subprocess.run(["git", "init", "-q", "--template=", tmp_path], check=True)
    given = {"image": busybox, "workspace": tmp_path}
    settings = {name: given.get(name, value) for name, value in settings.items()}
    seen = []
    for runtime in ("bubblewrap", "namespaces"):
        with Sandbox(**settings, runtime=runtime, no_new_privileges=True) as box:
            assert bool(template_of(box)) == (runtime == "namespaces")
            seen.append([*map(comparable, output(box, CONFINEMENT, stdin="").splitlines())])
            sets = output(box, "grep -E 'CapPrm|CapBnd' /proc/1/status").split()[1::2]
    # bubblewrap may leave the bounding set full. A fork does not.
    assert sets[0] == sets[1] or ("user" in settings and ids().count == 1)
    if "image" in settings and "network" not in settings:
        seen[0] = [line for line in seen[0] if not line.startswith(("/sys ", f"{CPUS} "))]
        assert {*seen[1]} >= ONLY_OURS
    if "image" in settings:
        seen[1] = [line for line in seen[1] if line not in ONLY_OURS or line in seen[0]]
    if "filesystem" in settings:  # Mounts that are there, but covered by another.
        covered = re.compile(r"/dev/(pts|shm) |/proc/\S+ .*noexec").match
        seen = [[line for line in lines if not covered(line)] for lines in seen]
        # bubblewrap restricts by path, and so misses those. The launcher restricts them all.
        missed = {line.split()[0] for line in seen[0] if re.fullmatch(r"/\S* r[ow],\w+time", line)}
        assert all("nosuid" in line for line in seen[1] if line.partition(" ")[0] in missed)
        seen = [[line for line in lines if line.partition(" ")[0] not in missed] for lines in seen]
    assert {"Seccomp:\t2", "NoNewPrivs:\t1"} <= {*seen[0]}
    assert seen[1] == seen[0]


def comparable(line):
    name, _, value = line.partition(":\t")
    if name in ("CapPrm", "CapEff"):
        return f"{name} {int(value, 16) & ~(1 << 19)}"
    return name if name.startswith("Cpus_allowed") else line  # Sandboxes take turns at the CPUs.


def test_a_fork_shares_no_namespace_with_its_template_or_another_fork(forked, busybox):
    def namespaces(pid):
        return {os.readlink(f"/proc/{pid}/ns/{name}") for name in NAMESPACES}

    with Sandbox(image=busybox) as other:
        ours = namespaces(instance(forked).machine.pid)
        for pid in (instance(other).machine.pid, template_of(forked), os.getpid()):
            assert not ours & namespaces(pid)


def test_a_fork_starts_alone_and_with_no_descriptor_of_the_templates(forked):
    assert running(forked) == ""
    held = {os.readlink(fd) for fd in Path(f"/proc/{instance(forked).machine.pid}/fd").iterdir()}
    templates = {os.readlink(fd) for fd in Path(f"/proc/{template_of(forked)}/fd").iterdir()}
    assert held & templates == {"/dev/null"}
    assert not [name for name in held if name.startswith(("mnt:", "pid:")) or "tasks" in name]


def test_a_fork_holds_nothing_of_an_earlier_sandbox(forked, busybox):
    canary = os.urandom(12).hex()
    with Sandbox(image=busybox, env={"CANARY": canary}) as earlier:
        assert canary.encode() in memory(instance(earlier).machine.pid)
    with Sandbox(image=busybox) as later:
        assert canary.encode() not in memory(instance(later).machine.pid)


def memory(pid):
    found = b""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if line.split()[1].startswith("rw"):
                start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
                found += os.pread(file.fileno(), end - start, start)
    return found


def test_a_command_cannot_write_to_the_program_that_it_was_forked_from():
    with Sandbox(memory="256Mi") as box:
        program = os.open(f"/proc/{instance(box).machine.pid}/exe", os.O_PATH)
        try:
            assert template_of(box)
            assert os.fstatvfs(program).f_flag & os.ST_RDONLY
        finally:
            os.close(program)
        assert output(box, [sys.executable, "-c", "print(1)"]) == "1\n"


def test_a_launch_that_fails_says_why_and_spares_the_template(forked, busybox):
    with refused("invalid_argument", InvalidError, "not a directory"):
        Sandbox(image=busybox, cwd="/absent")
    assert forked.run(["true"]).ok


def test_a_killed_template_takes_its_sandboxes_and_is_replaced(forked, busybox):
    os.kill(killed := template_of(forked), signal.SIGKILL)
    with refused("sandbox_lost", StateError):
        forked.run("sleep 600")

    def from_another():
        with Sandbox(image=busybox) as box:
            assert box.run(["true"]).ok
            return template_of(box) not in (None, killed)

    eventually(from_another)
