"""What this machine can do, and the narrowest fix for what it cannot."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from pinfold.host import apparmor
from pinfold.host.cgroups.discovery import diagnose
from pinfold.host.ids import Ids, find_program, free_range
from pinfold.spec.errors import HostError, printable
from pinfold.spec.ids import ID_COUNT

# Earlier releases had this attached to the system's bubblewrap. Where a distribution attaches its
# own as well, the kernel applies neither.
OLD_PROFILE = "/etc/apparmor.d/pinfold-bwrap"
_SET_UP = "Run `pinfold setup`."
_OLDEST_KERNEL, _OLDEST_BUBBLEWRAP = (5, 11), (0, 6)
_SWITCHES = {
    "user.max_user_namespaces": "15000",
    "kernel.unprivileged_userns_clone": "1",
}
_CONTAINER_FLAGS = {
    "namespaces": "--security-opt seccomp=unconfined --security-opt apparmor=unconfined",
    "proc": "--security-opt systempaths=unconfined",
}


class Finding(NamedTuple):
    """A failure stops every sandbox. A warning stops only the features that it names."""

    name: str
    status: Literal["ok", "warning", "failure"]
    detail: str
    fix: str = ""


class Facts(NamedTuple):
    """All that the verdicts rest on. A trial is a complaint, or empty if it worked."""

    kernel: str
    root: bool
    bwrap: str | None
    version: str
    namespace_trial: str
    proc_trial: str
    switches: dict[str, str]
    apparmor_restricts: bool
    container: str | None
    keeper_trial: str = ""  # Made only where AppArmor restricts user namespaces.
    capability_trial: str = ""  # Made only where AppArmor is on.
    old_profile: bool = False
    direct_trial: str = ""  # Of mounting with no bubblewrap. Made only where that is unusable.


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def _try(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            apparmor.under_profile([*argv]),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1, "", str(error))


def _complaint(*argv: str) -> str:
    done = _try(*argv)
    return printable(done.stderr.strip() or "it failed") if done.returncode else ""


def _trial(bwrap: str, *options: str, command: list[str] | None = None) -> str:
    namespaces = ["--unshare-all", "--unshare-user", "--ro-bind", "/", "/"]
    return _complaint(bwrap, *namespaces, *options, *(command or [bwrap, "--version"]))


def _capability_trial(bwrap: str) -> str:
    """Ubuntu's `bwrap-userns-restrict` lets bubblewrap work, and takes from what it starts."""
    if _text("/sys/module/apparmor/parameters/enabled") != "Y":
        return ""
    chroot = [find_program("chroot") or "chroot", "/", "/bin/sh", "-c", ":"]
    return _trial(bwrap, "--uid", "0", "--cap-add", "CAP_SYS_CHROOT", command=chroot)


def _apart(module: str, function: str) -> str:
    """A trial in a program of its own, started as the keeper is."""
    code = (
        "import sys; sys.path.append(sys.argv[1]); "
        f"from pinfold.{module} import {function}; sys.exit({function}() or 0)"
    )
    return _complaint(sys.executable, "-ISBc", code, str(Path(__file__).parents[2]))


def _container() -> str | None:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "Kubernetes"
    if os.path.exists("/.dockerenv"):
        return "Docker"
    if os.path.exists("/run/.containerenv"):
        return "Podman"
    return printable(os.environ.get("container") or _text("/run/systemd/container")) or None  # noqa: SIM112


def gather() -> Facts:
    bwrap = apparmor.find_bubblewrap()
    restricts = _text("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
    version = _try(bwrap, "--version").stdout.strip() if bwrap else ""
    direct = _apart("host.ids", "try_alone") if _numbers(version) < _OLDEST_BUBBLEWRAP else ""
    return Facts(
        kernel=os.uname().release,
        root=os.geteuid() == 0,
        bwrap=bwrap,
        version=version,
        namespace_trial=_trial(bwrap) if bwrap else direct,
        proc_trial=_trial(bwrap, "--proc", "/proc") if bwrap else "",
        switches={name: _text("/proc/sys/" + name.replace(".", "/")) for name in _SWITCHES},
        apparmor_restricts=restricts,
        container=_container(),
        keeper_trial=_apart("host.ids", "try_as_keeper") if restricts else "",
        capability_trial=_capability_trial(bwrap) if bwrap else "",
        old_profile=os.path.exists(OLD_PROFILE),
        direct_trial=direct,
    )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _kernel(facts: Facts) -> Finding:
    if _numbers(facts.kernel) < _OLDEST_KERNEL:
        return Finding("kernel", "failure", f"Linux {facts.kernel}", "Use Linux 5.11 or later.")
    return Finding("kernel", "ok", f"Linux {facts.kernel}")


def _bubblewrap(facts: Facts) -> Finding:
    detail = f"{printable(facts.version) or 'no known version'} at {facts.bwrap}"
    if facts.bwrap is None:
        detail, fix = "not found", "Run `pinfold setup`, or: sudo apt install bubblewrap"
    elif _numbers(facts.version) < _OLDEST_BUBBLEWRAP:
        fix = "Install bubblewrap 0.6 or later."
    else:
        return Finding("bubblewrap", "ok", detail)
    if facts.direct_trial:
        return Finding("bubblewrap", "failure", detail, fix)
    return Finding("bubblewrap", "warning", f"{detail}, so only the default runtime works", fix)


def _switched_off(facts: Facts) -> list[str]:
    return [name for name, value in facts.switches.items() if value == "0"]


def _namespaces(facts: Facts) -> Finding:
    name = "user namespaces"
    if off := _switched_off(facts):  # Root's too, as its sandboxes start under unused ids.
        settings = " ".join(f"{switch}={_SWITCHES[switch]}" for switch in off)
        fix = f"sudo sysctl -w {settings}, and put the same in /etc/sysctl.d/ to keep it."
        return Finding(name, "failure", f"switched off by {' and '.join(off)}", fix)
    if not facts.namespace_trial:
        return Finding(name, "ok", "available")
    if facts.container or (facts.apparmor_restricts and not facts.root):
        return Finding(name, "failure", facts.namespace_trial)  # The next findings have the fix.
    fix = (
        "Run Pinfold outside any chroot, seccomp filter or other sandbox; "
        "inside Pinfold, give --userns."
    )
    return Finding(name, "failure", facts.namespace_trial, fix)


def judge_apparmor(facts: Facts) -> Finding:
    restricts = facts.apparmor_restricts and not facts.root and not _switched_off(facts)
    if restricts and facts.namespace_trial and not facts.container:
        return Finding("AppArmor", "failure", "forbids unprivileged user namespaces", _SET_UP)
    if restricts and facts.keeper_trial:
        detail = (
            "keeps user namespaces from Python, which needs one for images, review, snapshots, "
            f"memory limits, and for two sandboxes to share a directory ({facts.keeper_trial})"
        )
    elif facts.capability_trial and not facts.namespace_trial:
        detail = (
            "takes every capability from what bubblewrap starts, and images and gVisor need "
            f"some ({facts.capability_trial})"
        )
    elif facts.old_profile:
        detail = f"{OLD_PROFILE} can switch off the distribution's own profile for bubblewrap"
    elif restricts:
        return Finding("AppArmor", "ok", "lets Pinfold make user namespaces")
    else:
        return Finding("AppArmor", "ok", "does not restrict your user namespaces")
    if facts.container:  # Profiles are the host's to load.
        return Finding("AppArmor", "warning", detail, "Make the container's profile unconfined.")
    return Finding("AppArmor", "warning", detail, _SET_UP)


def _in_container(facts: Facts) -> Finding:
    blocked = "namespaces" if facts.namespace_trial else "proc" if facts.proc_trial else None
    if blocked is None or (
        blocked == "namespaces" and (not facts.container or _switched_off(facts))
    ):
        return Finding(
            "container", "ok", f"inside {facts.container}" if facts.container else "none"
        )
    flags = _CONTAINER_FLAGS["proc"] if blocked == "proc" else " ".join(_CONTAINER_FLAGS.values())
    if facts.container == "Podman":
        flags = flags.replace("systempaths=unconfined", "unmask=ALL")
    fix = f"Start the container with {flags}."
    if facts.container == "Kubernetes":
        fix = (
            "Give the pod hostUsers: false, and its container procMount: Unmasked and Unconfined "
            "seccomp and AppArmor profiles; or make the container privileged."
        )
    what = (
        "hides parts of /proc, so a new one cannot be mounted"
        if blocked == "proc"
        else "forbids new namespaces"
    )
    return Finding("container", "failure", f"{facts.container or 'a container'} {what}", fix)


_ESSENTIAL: tuple[Callable[[Facts], Finding], ...] = (
    _kernel,
    _bubblewrap,
    _namespaces,
    judge_apparmor,
    _in_container,
)


def judge(facts: Facts) -> list[Finding]:
    return [check(facts) for check in _ESSENTIAL]


def _subordinate_ids() -> Finding:
    ids = Ids()
    if ids.count > 1:
        return Finding("subordinate ids", "ok", f"{ids.count} ids, from {ids.uids[-1][1]}")
    detail = "none, so an image's users are emulated, and not kept apart"
    if find_program("newuidmap") is None:
        fix = "Run `pinfold setup`, or: sudo apt install uidmap"
    elif first := free_range():
        free = f"{first}-{first + ID_COUNT - 1}"
        usermod = f'sudo usermod --add-subuids {free} --add-subgids {free} "$USER"'
        fix = f"Run `pinfold setup`, or: {usermod}"
    else:
        fix = "Give the container more ids."
    return Finding("subordinate ids", "warning", detail, fix)


def _cgroups() -> Finding:
    found = diagnose()
    if not found.missing:
        return Finding("cgroups", "ok", f"v{found.version}, with {', '.join(found.controllers)}")
    detail = f"no {', '.join(found.missing)}, so the limits that need them are refused"
    return Finding("cgroups", "warning", detail, " ".join(dict.fromkeys(found.missing.values())))


def _firewall() -> Finding:
    if not (complaint := _apart("kernel.nftables", "trial")):
        return Finding("nftables", "ok", "can redirect connections")
    detail = f"{complaint}, so an allowlist may serve only clients that obey proxy variables"
    lacking = complaint.startswith("cannot redirect")
    fix = "sudo modprobe -a nf_tables nft_chain_nat nft_redir" if lacking else ""
    return Finding("nftables", "warning", detail, fix)


def _networks() -> Finding:
    if not (complaint := _apart("network.bridge", "trial")):
        return Finding("networks", "ok", "sandboxes can be connected")
    fix = "" if "tried" in complaint else "sudo modprobe -a bridge veth nf_tables"
    return Finding("networks", "warning", f"{complaint}, so sandboxes cannot join networks", fix)


def _capacity() -> Finding:
    from pinfold.host.capacity import ceilings, per_process

    (most, wall), each = min(ceilings()), per_process()
    detail = f"room for about {most:,} idle sandboxes, bounded by {wall}"
    return Finding("capacity", "ok", detail + f"; {each:,} for one program, by `ulimit -Hn`")


def examine() -> list[Finding]:
    optional = _subordinate_ids, _cgroups, _capacity, _firewall, _networks
    return [*judge(gather()), *(check() for check in optional)]


def explain_failure(complaint: str, what: str = "the sandbox did not start") -> HostError:
    """The error for a launch that failed, in the words of `pinfold doctor`."""
    lines = [f"{what}: {complaint}"]
    for finding in judge(gather()):
        if finding.status == "failure" or (finding.status == "warning" and finding.fix):
            lines += [
                f"  {finding.name}: {finding.detail}",
                *[f"    {finding.fix}"] * bool(finding.fix),
            ]
    return HostError("\n".join(lines), "launch_failed")
