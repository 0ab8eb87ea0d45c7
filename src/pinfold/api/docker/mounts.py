"""Reading a container's binds, volumes and tmpfs mounts, in each of Docker's spellings."""

from __future__ import annotations

import os
import re

from pinfold.api.docker import records, schema
from pinfold.api.docker.http import bad
from pinfold.api.docker.schema import Json, refusal, require_one_of
from pinfold.protocol import STAGED_PATH
from pinfold.rootfs.container import WHOLE_VIEW
from pinfold.rootfs.mount import within
from pinfold.spec.errors import printable

MAX_MOUNTS = 200
USUAL_SOCKETS = ("/var/run/docker.sock", "/run/docker.sock")
SHAPE = {
    "Type": str,
    "Source": str,
    "Target": str,
    "ReadOnly": bool,
    "Consistency": str,
    "BindOptions": {"Propagation": str, "CreateMountpoint": bool, "ReadOnlyForceRecursive": bool},
    "VolumeOptions": {"NoCopy": bool, "Labels": {str: str}, "DriverConfig": {"Name": str}},
    "TmpfsOptions": {"SizeBytes": int, "Mode": int},
}
# These ask for nothing that a mount here does not have anyway.
_IDLE = ("rw", "z", "Z", "cached", "delegated", "consistent", "private", "rprivate", "")
_IDLE_TMPFS = ("rw", "nosuid", "nodev", "noatime", "relatime", "")
_SCALES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def _mount(kind: str, source: str, target: str, writable: bool = True, **more: object) -> Json:
    """A volume with no `source` is anonymous, and gets its name here."""
    place = "/" + os.path.normpath(target).lstrip("/")
    if not target.startswith("/") or place == "/":
        raise bad(f"invalid mount target {printable(target)}: it must be absolute, and not /")
    reserved = ("/proc", "/sys", STAGED_PATH, WHOLE_VIEW)
    if place == "/dev" or any(within(place, each) for each in reserved):
        raise refusal(f"a mount at {place}", "the sandbox needs its own there")
    if kind == "bind" and not source.startswith("/"):
        raise bad(f"invalid bind source {printable(source)}: it must be absolute")
    if kind == "volume":
        more = {"anonymous": not source, "fill": True, "labels": {}} | more
        source = records.check_name("volume", source or records.new_id())
    return {"type": kind, "source": source, "target": place, "rw": writable, **more}


def _from_bind(text: str) -> Json:
    if len(parts := text.split(":")) == 1:
        return _mount("volume", "", text)
    if len(parts) > 3 or not parts[0]:
        raise bad(f"invalid volume specification: {printable(text)}")
    options = "".join(parts[2:]).split(",")
    for option in options:
        require_one_of("HostConfig.Binds option", option, *_IDLE, "ro", "nocopy")
    if text.startswith("/"):
        return _mount("bind", parts[0], parts[1], "ro" not in options, create=True)
    return _mount("volume", parts[0], parts[1], "ro" not in options, fill="nocopy" not in options)


def _tmpfs(target: str, options: str) -> Json:
    found: Json = {"size": 0, "mode": 0o1777, "uid": 0, "gid": 0, "exec": False, "writable": True}
    for option in options.split(","):
        if size := re.fullmatch(r"size=([0-9]{1,15})([kmg]?)b?", option.lower()):
            found["size"] = int(size[1]) * _SCALES[size[2]]
        elif mode := re.fullmatch(r"mode=0?([0-7]{1,4})", option):
            found["mode"] = int(mode[1], 8)
        elif owner := re.fullmatch(r"([ug]id)=([0-9]{1,5})", option):
            found[owner[1]] = int(owner[2])
        elif option in ("exec", "noexec", "ro"):
            found |= {"writable": False} if option == "ro" else {"exec": option == "exec"}
        else:
            require_one_of("HostConfig.Tmpfs option", option, *_IDLE_TMPFS)
    return _mount("tmpfs", "", target, **found)


def _from_mount(given: Json) -> Json:
    bind, volume, tmpfs = (given[f"{kind}Options"] for kind in ("Bind", "Volume", "Tmpfs"))
    kind, where = given["Type"], (given["Source"], given["Target"], not given["ReadOnly"])
    require_one_of("Mounts.BindOptions.Propagation", bind["Propagation"], *_IDLE)
    require_one_of(
        "Mounts.VolumeOptions.DriverConfig.Name", volume["DriverConfig"]["Name"], "local"
    )
    for name in ("Bind", "Volume", "Tmpfs"):
        if name.lower() != kind and not schema.is_zero(given[f"{name}Options"]):
            raise bad(f"a mount of type {printable(kind, 20)} takes no {name}Options")
    if kind == "bind":
        return _mount(kind, *where, create=bind["CreateMountpoint"])
    if kind == "volume":
        return _mount(kind, *where, fill=not volume["NoCopy"], labels=volume["Labels"])
    if kind != "tmpfs":
        raise refusal(f"Mounts.Type={kind}")
    options = f"size={tmpfs['SizeBytes']},mode={tmpfs['Mode'] or 0o1777:o}"
    return _tmpfs(given["Target"], options + ",ro" * given["ReadOnly"])


def parse(config: Json, host: Json, inherited: list[Json]) -> list[Json]:
    """`inherited` are those of VolumesFrom."""
    own = [*map(_from_bind, host["Binds"]), *map(_from_mount, host["Mounts"])]
    own += [_tmpfs(*entry) for entry in host["Tmpfs"].items()]
    found: dict[str, Json] = {}
    for mount in own:
        if found.setdefault(mount["target"], mount) is not mount:
            raise bad(f"Duplicate mount point: {printable(mount['target'])}")
    declared = (_mount("volume", "", os.path.join("/", path)) for path in config["Volumes"])
    for mount in (*inherited, *declared):
        found.setdefault(mount["target"], mount)
    if len(found) > MAX_MOUNTS:
        raise bad(f"a container has at most {MAX_MOUNTS} mounts")
    return [*found.values()]
