"""From a spec to everything that the keeper and execd need in order to start a sandbox."""

from __future__ import annotations

import itertools
import math
import os
import sys
import time

from pinfold.host import staged_python
from pinfold.host.ids import Ids
from pinfold.protocol import STAGED_PATH, ops
from pinfold.rootfs import host_config, host_config_cache, host_root, installs, sysfs
from pinfold.rootfs.host_root import HOSTNAME
from pinfold.rootfs.mount import (
    Bind,
    Cgroups,
    Dev,
    Empty,
    File,
    Lent,
    Mount,
    Proc,
    ReadOnly,
    SharedMemory,
    Subtree,
    Symlink,
    Sys,
    System,
    Tmpfs,
    Writable,
    covering,
    in_order,
    in_root_tree,
    outermost,
    within,
)
from pinfold.rootfs.plan import Extras, Layout, Origin, Plan, Tree, Trust
from pinfold.rootfs.scaffold import nearest, open_source
from pinfold.rootfs.shares import WORKSPACE, Shares, real_workspace
from pinfold.rootfs.tools import SYSTEM_PATH, Tools
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.limits import Gpus
from pinfold.spec.runtimes import can
from pinfold.spec.sandbox import Spec

_HOSTS = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
# Docker's. In a user namespace, MKNOD and AUDIT_WRITE allow nothing, but programs look for them.
IMAGE_CAPABILITIES = """
    CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE NET_RAW SYS_CHROOT
    MKNOD AUDIT_WRITE
"""
_APT_SETTINGS, _SUDO = "/etc/apt/apt.conf.d", "/usr/local/bin/sudo"
_turns = itertools.count(os.getpid())


class Planner:
    """`plan` is for the keeper, `setup` for execd, and `layout` for the caller."""

    def __init__(
        self,
        spec: Spec,
        origin: Origin,
        extras: Extras,
        ids: Ids,
        state: str,
        scratch: str,
        idmapped: bool,
    ) -> None:
        self._container = container = extras.container
        if container:
            origin = origin._replace(workdir=container.workdir, workspace=container.workdir)
        self._hostname = container.hostname if container else HOSTNAME
        self._spec, self._origin, self._ids, self._idmapped = spec, origin, ids, idmapped
        self._user = host_root.account() if can(spec.runtime, "any_account") else ("root", 0, 0)
        self._image = origin.account is not None
        self._state, self._storage = state, extras.storage or scratch
        self._single_uid_map = not self._image or ids.count == 1
        self.source = real_workspace(spec.workspace) if spec.workspace else None
        self.home = origin.home or extras.home or host_root.home_path()
        self.account = origin.account or (*self._user[1:], [], self.home)
        # Who owns the sandbox's own files, in the namespace that the launcher works in.
        self.owner = (0, 0) if self._single_uid_map else self.account[:2]
        self.trees = {"root": Tree(layers=list(origin.root), review=None, owner=(0, 0))}
        self._folders: list[tuple[str, int, tuple[int, int]]] = []
        place = self._place_workspace(extras)
        self.workspace = place.dest
        self._cwd = os.path.join(self.workspace, spec.cwd or origin.workdir or "")
        steers = self.source or (self.workspace if "workspace" in self.trees else None)
        on_host = (ids.uids[0][1] + self.owner[0], ids.gids[0][1] + self.owner[1])
        self._shares = Shares(spec, steers, place, state, scratch, on_host if idmapped else None)
        self.notices = self._shares.notices
        self.env = {"PATH": SYSTEM_PATH, "HOME": self._shares.home or self.account[3]}
        self._shares.mounts += [self._volume(*bind) for bind in extras.binds]
        shared = [m for m in self._shares.mounts if not in_root_tree(m)]
        self._etc: str | None = None
        if spec.filesystem == "host":
            mounts = self._whole_host(extras)
        else:
            mounts = self._image_root() if self._image else self._host_root(extras, steers, shared)
        self._python = staged_python.folder(self._state)
        self._cpus = _choose_cpus(spec.limits.cpus)
        mounts += self._kernel_mounts(extras) + self._network_files(extras)
        self.env |= {**origin.env, **spec.env}
        if extras.env:
            self.env |= extras.env(self.env)
        if extras.trust:
            mounts += self._trust(extras.trust, mounts + self._shares.mounts)
        if spec.gpus:
            mounts += self._gpus(spec.gpus)
        if container:
            mounts += [File(container.hosts(), "/etc/hosts")] if container.hosts else []
            mounts += container.mounts
        mounts += self._shares.mounts
        if self._etc:
            mounts = host_config.with_etc(mounts, self._etc)
        self.mounts = _without_hidden_links(in_order(mounts))
        self.plan = self._plan(scratch, extras)
        self.setup = self._setup()
        self.layout = Layout(
            workspace=self.workspace,
            source=self.source,
            home=self.home,
            cwd=self._cwd,
            env=self.env,
            account=self.account,
            owner=self.owner,
            id_swap=origin.id_swap,
            image=self._image,
            staged=self.plan["staged"],
            trees=self.trees,
            writable=self.host_folders(),
            protected=self._shares.protected,
            guarded=self._shares.guarded,
        )

    def _place_workspace(self, extras: Extras) -> Mount:
        spec, origin = self._spec, self._origin
        if self.source:
            dest = WORKSPACE if self._image else self.source
            if not spec.review:
                return Writable(self.source, dest)
            self.trees["workspace"] = Tree(layers=[], review=self.source, owner=self.owner)
            return Subtree("workspace", "", dest)
        if origin.workspace_layers and origin.workspace:
            layers = list(origin.workspace_layers)
            self.trees["workspace"] = Tree(layers=layers, review=None, owner=self.owner)
            return Subtree("workspace", "", origin.workspace)
        if spec.filesystem == "host":
            raise InvalidError('filesystem="host" needs a workspace')
        # Relative paths should mean the same to commands as to the file methods.
        dest = origin.workspace or origin.workdir or extras.home or WORKSPACE
        self._folders.append((dest, 0o755, self.owner))
        return Subtree("root", dest[1:], dest)

    def _volume(self, source: str, dest: str, writable: bool) -> Mount:
        place = "/" + os.path.normpath(dest).lstrip("/")
        if not dest.startswith("/") or place.split("/")[1] in ("", "proc", "sys", "dev"):
            raise InvalidError(f"nothing can be mounted at {printable(dest)}", "bad_mount")
        if within(self._state, source):
            raise InvalidError(f"{printable(source)} holds Pinfold's own state", "bad_mount")
        return (Writable if writable else ReadOnly)(source, place)

    def _image_root(self) -> list[Mount]:
        self.env["HOSTNAME"] = self._hostname
        self._folders.append(("/tmp", 0o1777, (0, 0)))
        if self._origin.workdir:
            self._folders.append((self._origin.workdir, 0o755, self.owner))
        # A temporary workspace is a folder like any other there.
        shares = self._shares.mounts
        shares[:] = [m for m in shares if not in_root_tree(m) or m.dest != self.workspace]
        own = [Subtree("root", "", "/"), File(self._hostname + "\n", "/etc/hostname")]
        own += [File("", "/.dockerenv"), Symlink("/proc/mounts", "/etc/mtab")]
        own += self._for_one_id() if self._single_uid_map else []
        return own + self._shares.git_mounts(self._origin.root)

    def _for_one_id(self) -> list[Mount]:
        """What makes emulated users pass for real ones. See `execd.emulation`."""

        def has(path: str) -> bool:
            return any(os.path.lexists(layer + path) for layer in self._origin.root)

        mounts: list[Mount] = []
        if has(_APT_SETTINGS):  # apt checks that it really became its own user.
            mounts.append(File('APT::Sandbox::User "root";\n', f"{_APT_SETTINGS}/00pinfold"))
        if has("/usr/bin/sudo") and not (has(_SUDO) or self._spec.no_new_privileges):
            mounts.append(Symlink(f"{STAGED_PATH}/sudo", _SUDO))
        return mounts

    def _host_root(self, extras: Extras, workspace: str | None, shared: list[Mount]) -> list[Mount]:
        self.env["LANG"] = "C.UTF-8"
        if self.account[0] == 0:  # GNU tar would try to restore owners, and fail.
            self.env["TAR_OPTIONS"] = "--no-same-owner"
        mounts: list[Mount] = []
        own_folders = {"/tmp": 0o1777, "/var/tmp": 0o1777, self.home: 0o700}
        if extras.hosted:  # Clients of other services take these for granted.
            own_folders |= {path: 0o755 for path in (WORKSPACE, "/app") if path != self.workspace}
        for path, mode in own_folders.items():
            if path == self.home == self.workspace and not self.source:
                continue
            mounts.append(Subtree("root", path[1:], path))
            self._folders.append((path, mode, (0, 0)))
        config = host_config_cache.current(self._state)
        if self._spec.tools or extras.hosted:
            # A server shows only its own Python, which has the notebook's kernel.
            own_python = {"PATH": os.path.dirname(sys.executable)}
            environ = extras.environ if self._spec.tools else own_python
            installed = [] if extras.hosted else config.installations
            tools = Tools(environ, workspace, [sys.executable, *extras.programs], installed)
            self.env |= tools.env
            mounts += [m for m in tools.mounts if not within(self._state, m.dest)]
        if extras.storage or installs.had_one(self._origin.root):
            self.env |= installs.variables(self.env, workspace)
            self._folders.append((installs.PREFIX, 0o755, (0, 0)))
            mounts += installs.mounts(mounts, self.home)
        folders = [m for m in shared if not isinstance(m, Symlink)]
        self._etc = None if covering(folders, "/etc") else config.folder
        mounts = [m for m in mounts if covering(folders, m.dest) is None]
        mounts += self._shares.git_mounts()
        own = host_root.system_mounts(config.data)
        own += host_root.account_files(self.env["HOME"], *self._user)
        return mounts + [m for m in own if covering(folders, m.dest) is None]

    def _whole_host(self, extras: Extras) -> list[Mount]:
        self.env |= {"PATH": extras.environ.get("PATH", SYSTEM_PATH), "LANG": "C.UTF-8"}
        # The sockets in /run lead to resolvers, session buses and Docker, and so to the network.
        return [
            Writable("/", "/"),
            Empty(self._state),
            *([] if extras.host_network else [Tmpfs(0o755, "/run")]),
        ]

    def _kernel_mounts(self, extras: Extras) -> list[Mount]:
        memory = self._spec.limits.memory
        mounts = [
            Proc("/proc"),
            Dev("/dev"),
            # Killing a process frees nothing here, so it must not be able to take all the memory.
            SharedMemory(memory // 2, "/dev/shm") if memory else Tmpfs(0o1777, "/dev/shm"),
            ReadOnly(self._python, STAGED_PATH),
        ]
        if self._ids.real_root and not self._idmapped:
            # uid 0 needs no capability to write these, and core_pattern names a program to run.
            names = ("sys", "fs", "acpi", "scsi", "asound", "driver", "bus", "irq", "sysrq-trigger")
            paths = [f"/proc/{name}" for name in names]
            mounts += [System(path, path) for path in paths if os.path.exists(path)]
        if self._cpus:
            mounts.append(File(_cpu_info(self._cpus), "/proc/cpuinfo"))
        return mounts + (self._sysfs(extras) if os.path.isdir(sysfs.CPUS) else [])

    def _sysfs(self, extras: Extras) -> list[Mount]:
        mounts: list[Mount] = []
        if self._image:
            if extras.host_network:  # Only its owner may mount a network namespace's sysfs.
                mounts += [Empty("/sys"), *(System(path, path) for path in sysfs.DEVICES)]
            else:
                mounts.append(Sys("/sys"))
            mounts += [Empty(path) for path in sysfs.MASKED if os.path.isdir(path)]
        elif self._spec.filesystem != "host":
            mounts.append(System(sysfs.CPUS, sysfs.CPUS))
        if self._image or any(self._spec.limits):
            mounts.append(Cgroups("/sys/fs/cgroup"))
        if self._cpus:
            mounts.append(File(",".join(map(str, self._cpus)) + "\n", f"{sysfs.CPUS}/online"))
        return mounts

    def _network_files(self, extras: Extras) -> list[Mount]:
        files = {path: os.fsdecode(content) for path, content in extras.files.items()}
        hosts = _HOSTS + ("" if extras.joined else f"127.0.0.1\t{HOSTNAME}\n")
        if self._spec.filesystem == "host":
            # Nothing may be made on the host to mount on.
            files = {os.path.realpath(path): content for path, content in files.items()}
            files = {p: text for p, text in files.items() if within(p, "/run") or os.path.exists(p)}
        elif extras.host_network:
            files = {path: host_root.text_of(path) for path in ("/etc/hosts", "/etc/resolv.conf")}
            files["/etc/hosts"] += "\n" + hosts
        else:
            resolver = {"/etc/resolv.conf": "nameserver 127.0.0.1\n"} if self._image else {}
            files = {"/etc/hosts": hosts} | resolver | files
        return [File(content, path) for path, content in files.items()]

    def _trust(self, trust: Trust, mounts: list[Mount]) -> list[Mount]:
        from pinfold.rootfs.preview import Preview
        from pinfold.rootfs.trust import TrustPlan
        from pinfold.trees.stack import Forest

        etc = [ReadOnly(self._etc, "/etc")] if self._etc else []
        with Forest() as forest:
            preview = Preview(etc + mounts, self.trees, self._image, forest)
            found = TrustPlan(trust, preview, self.env, self._cwd, self._image)
        self.env |= found.variables
        self.notices += found.notices
        return found.mounts

    def _gpus(self, wanted: Gpus) -> list[Mount]:
        from pinfold.rootfs import gpus

        found = gpus.plan_gpus(wanted, gpus.take_inventory(), image=self._image, env=self.env)
        self.env |= found.env
        return found.mounts

    def host_folders(self) -> list[str]:
        """The user's own paths that the sandbox can write, less those within another."""
        return sorted(outermost({m.source for m in self.mounts if isinstance(m, Writable)}))

    def _owners(self) -> dict[str, tuple[int, int]]:
        tops = self.host_folders() + [t["review"] for t in self.trees.values() if t["review"]]
        lone = [m.source for m in self.mounts if isinstance(m, ReadOnly)]
        paths = tops + [path for path in lone if not any(within(path, top) for top in tops)]
        stats = {path: _status(path) for path in sorted(paths, key=len, reverse=True)}
        return {path: (info.st_uid, info.st_gid) for path, info in stats.items()}

    def _plan(self, scratch: str, extras: Extras) -> Plan:
        spec, owners = self._spec, self._owners()
        container, lent = self._container, [m for m in self.mounts if isinstance(m, Lent)]
        exposed = bool(self.host_folders()) or any(mount.writable for mount in lent)
        self._guard = self._ids.real_root and exposed
        capabilities = IMAGE_CAPABILITIES.split() + ([] if self._guard else ["SETFCAP"])
        capabilities += container.capabilities if container else ()
        privileged = self._image and (not self._single_uid_map or self.account[0] == 0)
        overlays = any(tree["layers"] or tree["review"] for tree in self.trees.values())
        ids = ["one_id" if self._single_uid_map else "high_ids"] * self._image
        if ids == ["one_id"] and not spec.userns:
            ids.append("no_userns")
        # A volume keeps its owners, for the next sandbox that uses it.
        keeps_owners = (self._single_uid_map and not extras.nest) or extras.hosted or container
        theirs = [p for p in self.host_folders() if not within(p, f"{self._state}/volumes")]
        reclaim = [] if keeps_owners else [(path, *owners[path]) for path in theirs]
        return Plan(
            name=os.path.basename(scratch),
            scratch=scratch,
            storage=self._storage,
            python=self._python,
            etc=self._etc,
            userns=spec.userns,
            guard=self._guard,
            setuid=self._image and not spec.no_new_privileges,
            intercepts=["setuid_guard"] * self._guard + ["renames"] * overlays + ids,
            hostname=self._hostname,
            host_network=extras.host_network,
            hosted=extras.hosted,
            image=self._image,
            user=self.account[:2],
            single_uid_map=self._single_uid_map,
            staged=self._idmapped or overlays or bool(spec.limits.memory),
            idmapped=self._idmapped,
            id_swap=self._origin.id_swap,
            owners=owners,
            capabilities=[f"CAP_{name}" for name in capabilities] if self._image else [],
            privileged=privileged,
            mounts=[mount.row() for mount in self.mounts],
            trees=self.trees,
            folders=self._folders,
            limits=(spec.limits.memory, spec.limits.cpus, spec.limits.pids),
            cpus=self._cpus,
            undo={**self._shares.undo, "reclaim": reclaim, "since": time.time_ns() - 2 * 10**9},
            container=container.plan if container else None,
            nest=extras.nest,
            checkpoint=self._origin.checkpoint,
        )

    def _setup(self) -> ops.Setup:
        spec = self._spec
        # A launcher may bind by path, which another sandbox on the same folder could change.
        bound = [(m.dest, _status(m.source)) for m in self.mounts if isinstance(m, Bind)]
        return {
            "image": self._image,
            "workspace": self.workspace,
            "cwd": self._cwd,
            "env": self.env,
            "home_declared": "HOME" in spec.env or "HOME" in self._origin.env or bool(spec.home),
            "account": self.account,
            "switches_users": not self._single_uid_map,
            "intercepts": self.plan["intercepts"],
            "shared": [mount.dest for mount in self.mounts if isinstance(mount, Writable)],
            "largest_file": spec.limits.disk,
            "expected": [(dest, f"{info.st_dev}:{info.st_ino}") for dest, info in bound],
            "counters": [],  # The machine knows them.
            "container": self._container.setup if self._container else None,
        }


def _status(source: str) -> os.stat_result:
    with open_source(source) as fd:
        return os.fstat(fd)


def _without_hidden_links(mounts: list[Mount]) -> list[Mount]:
    """Drop the links that a bound folder brings along, or that would redirect another mount."""
    real = {m.dest: m for m in mounts if not isinstance(m, Symlink)}
    above = {dest[:at] for dest in real for at, char in enumerate(dest) if char == "/"}

    def needed(link: Mount) -> bool:
        under = nearest(real, link.dest)
        free = under is None or in_root_tree(under)
        return free and link.dest not in above

    return [m for m in mounts if not isinstance(m, Symlink) or needed(m)]


def _choose_cpus(limit: float | None) -> list[int]:
    """As many CPUs as the limit is worth, so that nproc agrees. Sandboxes take turns at them."""
    allowed = sorted(os.sched_getaffinity(0))
    if limit is None or math.ceil(limit) >= len(allowed):
        return []
    return sorted(allowed[next(_turns) % len(allowed)] for _ in range(math.ceil(limit)))


def _cpu_info(cpus: list[int]) -> str:
    with open("/proc/cpuinfo", errors="surrogateescape") as file:
        blocks = file.read().split("\n\n")
    wanted = {f"processor:{cpu}" for cpu in cpus}
    return "".join(b + "\n\n" for b in blocks if "".join(b.partition("\n")[0].split()) in wanted)
