"""What `pinfold setup` has root do for the calling user, and what undoes it.

Each step is a few lines of shell, which the user is shown as they will run. Root runs none of
Pinfold's Python, which may lie in a folder that the user, or a sandbox, can write.
"""

from __future__ import annotations

import ctypes
import os
import pwd
import re
import subprocess
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from pinfold.host import apparmor, doctor, ids
from pinfold.host.cgroups import systemd
from pinfold.host.cgroups.discovery import diagnose
from pinfold.host.ids import find_program
from pinfold.spec.errors import HostError
from pinfold.spec.ids import ID_COUNT

_RECORDS = "/var/lib/pinfold-setup"  # For the changes that leave no file of ours.
_TABLES = "/etc/subuid /etc/subgid"
_FOR_ANOTHER = "With --print, you get a script for an administrator to run."
_APT = "apt-get -qq -o DPkg::Lock::Timeout=300"
# How each installs, and its names for bubblewrap, newuidmap, libseccomp and the user's D-Bus.
_MANAGERS = {
    "apt-get": (
        f"{_APT} update\nDEBIAN_FRONTEND=noninteractive {_APT} install -y --no-install-recommends",
        ("bubblewrap", "uidmap", "libseccomp2", "dbus-user-session"),
    ),
    "dnf": ("dnf install -y", ("bubblewrap", "shadow-utils", "libseccomp", "dbus")),
    "zypper": ("zypper -n install", ("bubblewrap", "shadow", "libseccomp2", "dbus-1")),
    "pacman": ("pacman -S --needed --noconfirm", ("bubblewrap", "shadow", "libseccomp", "dbus")),
}


class Step(NamedTuple):
    name: str
    purpose: str
    script: str


class Needs(NamedTuple):
    """What this machine lacks for one user, of the things that can be set up."""

    uid: int
    manager: str | None = None
    packages: tuple[bool, ...] = (False, False, False, False)  # As in _MANAGERS.
    first_id: int | None = None  # Of the subordinate ids to give.
    profile: bool = False
    old_profile: bool = False
    delegation: bool = False
    user_manager: bool = False


def _lacks_libseccomp() -> bool:
    try:
        ctypes.CDLL("libseccomp.so.2")
    except OSError:
        return True
    return False


def survey() -> Needs:
    uid, facts, found = os.geteuid(), doctor.gather(), diagnose()
    asks_systemd = uid != 0 and systemd.is_running() and "PINFOLD_CGROUP" not in os.environ
    delegation = asks_systemd and found.version == 2 and bool(found.missing)
    user_manager = delegation and systemd.obstacle() is not None
    restricted = facts.apparmor_restricts and uid != 0 and facts.bwrap is None
    profile = restricted or doctor.judge_apparmor(facts).status != "ok"
    return Needs(
        uid=uid,
        manager=next(filter(find_program, _MANAGERS), None),
        packages=(
            facts.bwrap is None,
            uid != 0 and find_program("newuidmap") is None,
            _lacks_libseccomp(),
            user_manager and not os.path.exists("/usr/lib/systemd/user/dbus.socket"),
        ),
        first_id=ids.free_range() if uid != 0 and not ids.has_range() else None,
        profile=profile and not facts.container,
        old_profile=facts.old_profile,
        delegation=delegation,
        user_manager=user_manager and not os.path.exists(f"/var/lib/systemd/linger/{_name(uid)}"),
    )


def _name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _profile(uid: int) -> str:
    return f"/etc/apparmor.d/pinfold-{uid}"


def _drop_in(uid: int) -> str:
    return f"/etc/systemd/system/user@{uid}.service.d/pinfold.conf"


def _record(uid: int, what: str) -> str:
    return f"{_RECORDS}/{uid}.{what}"


def _without_profile(path: str) -> str:
    return f"apparmor_parser -R {path} || true\nrm {path}\n"  # It may not be loaded.


def _packages(manager: str, lacking: tuple[bool, ...]) -> Step:
    install, names = _MANAGERS[manager]
    wanted = " ".join(name for name, lacks in zip(names, lacking, strict=True) if lacks)
    return Step("Packages", f"Install {wanted}.", f"{install} {wanted}\n")


def _subordinate_ids(uid: int, first: int) -> Step:
    # Not usermod, which refuses the accounts that come from LDAP.
    row = f"{uid}:{first}:{ID_COUNT}"
    script = f"""\
touch {_TABLES}
if grep :{first}: {_TABLES}; then exit 1; fi  # It has just been taken.
mkdir -p {_RECORDS}
echo {row} >{_record(uid, "ids")}
sed -i '$a\\' {_TABLES}
echo {row} | tee -a {_TABLES} >/dev/null
"""
    purpose = (
        "Give you a range of ids, so that an image can have users of its own. "
        "Snapshots that you took without one will no longer open."
    )
    return Step("Subordinate ids", purpose, script)


def _apparmor(uid: int, old_profile: bool) -> Step:
    folder = f"{apparmor.FOLDER}/{uid}"
    script = f"""\
mkdir -p {folder}
[ ! -e /usr/bin/bwrap ] || install -p -m 755 /usr/bin/bwrap {folder}/bwrap
printf '#!/bin/sh\\nexec "$@"\\n' >{folder}/python
chown {uid} {folder}/python
chmod 500 {folder}/python
cat >{_profile(uid)} <<'END'
abi <abi/4.0>,
profile pinfold-{uid} {folder}/python flags=(unconfined) {{
  userns,
}}
END
apparmor_parser -r {_profile(uid)}
"""
    purpose = (
        "Let Pinfold make user namespaces, through a script that only you can run. "
        "Any program of yours could use that script too."
    )
    if old_profile:
        purpose += " The profile that an earlier Pinfold attached to bubblewrap is removed."
        script += _without_profile(doctor.OLD_PROFILE)
    return Step("AppArmor", purpose, script)


def _delegation(uid: int, start_manager: bool) -> Step:
    script = f"""\
mkdir -p {os.path.dirname(_drop_in(uid))}
printf '[Service]\\nDelegate=cpu memory pids\\n' >{_drop_in(uid)}
systemctl daemon-reload
"""
    purpose = "Have systemd delegate the controllers for memory, CPU and process limits to you."
    if start_manager:
        purpose += " Your systemd manager will also run while you are logged out."
        script += f"mkdir -p {_RECORDS}\ntouch {_record(uid, 'linger')}\n"
        script += f"loginctl enable-linger {uid}\n"
    # A manager that is running looks for its controllers only when it starts.
    yours = f"XDG_RUNTIME_DIR=/run/user/{uid} runuser -u {quote(_name(uid))} -- systemctl --user"
    script += f"systemctl start user@{uid}.service\n"
    script += f"{yours} daemon-reexec\n{yours} start dbus.socket\n"
    return Step("Cgroups", purpose, script)


def steps(needs: Needs) -> list[Step]:
    found = []
    if needs.manager and any(needs.packages):
        found.append(_packages(needs.manager, needs.packages))
    if needs.first_id:
        found.append(_subordinate_ids(needs.uid, needs.first_id))
    if needs.profile:
        found.append(_apparmor(needs.uid, needs.old_profile))
    if needs.delegation:
        found.append(_delegation(needs.uid, needs.user_manager))
    return found


def undo_steps() -> list[Step]:
    """Packages stay, as other programs may have come to need them."""
    uid, found = os.geteuid(), []
    tidy = "rmdir --ignore-fail-on-non-empty"
    if os.path.exists(drop_in := _drop_in(uid)):
        script = f"rm {drop_in}\n{tidy} {os.path.dirname(drop_in)}\nsystemctl daemon-reload\n"
        if os.path.exists(record := _record(uid, "linger")):
            script += f"loginctl disable-linger {uid}\nrm {record}\n{tidy} {_RECORDS}\n"
        found.append(Step("Cgroups", "Delegate only what systemd did before.", script))
    if os.path.exists(folder := apparmor.folder()):
        script = _without_profile(_profile(uid)) if os.path.exists(_profile(uid)) else ""
        script += f"rm -r {folder}\n{tidy} {apparmor.FOLDER}\n"
        found.append(Step("AppArmor", "Remove Pinfold's profile and its programs.", script))
    record = _record(uid, "ids")
    if os.path.exists(record) and re.fullmatch(r"[\d:]+", row := Path(record).read_text().strip()):
        purpose = (
            "Take back your range of ids. Remove your images and snapshots first: "
            "afterwards only root can."
        )
        script = f"sed -i '/^{row}$/d' {_TABLES}\nrm {record}\n{tidy} {_RECORDS}\n"
        found.append(Step("Subordinate ids", purpose, script))
    return found


def script_of(chosen: list[Step]) -> str:
    """One script for root, which the first failure ends."""
    if not chosen:
        return "# There is nothing to do.\n"
    start = "set -e\numask 022\nPATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n"
    return start + "".join(f"\n# {step.purpose}\n{step.script}" for step in chosen)


def apply(chosen: list[Step]) -> None:
    argv = ["/bin/sh", "-c", script_of(chosen)]
    if os.geteuid() != 0:
        if (sudo := find_program("sudo")) is None:
            raise HostError(f"there is no sudo. {_FOR_ANOTHER}")
        argv = [sudo, "--", *argv]
    if status := subprocess.run(argv, stdin=subprocess.DEVNULL, cwd="/").returncode:
        raise HostError(
            f"the commands stopped with status {status}. Mend what they reported and run this "
            f"again. {_FOR_ANOTHER}"
        )
