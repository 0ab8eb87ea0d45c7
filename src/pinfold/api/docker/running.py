"""One run of a container: what its sandbox gets besides its settings, and who hears of it."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

from pinfold.api.docker import commands, lifecycle, networking
from pinfold.api.docker import config as configs
from pinfold.api.docker.engine import Container, engines, users_engine
from pinfold.api.docker.mounts import USUAL_SOCKETS
from pinfold.api.docker.schema import Json
from pinfold.backends.local import networks
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.named.extension import Extension
from pinfold.backends.named.resident import Resident
from pinfold.kernel.mounts import MS_NOEXEC, MS_RDONLY
from pinfold.kernel.paths import Fd
from pinfold.rootfs import mount as kinds
from pinfold.rootfs import plan
from pinfold.rootfs.container import WHOLE_VIEW
from pinfold.spec.errors import HostError, InvalidError, StateError, printable
from pinfold.spec.sandbox import Spec
from pinfold.spec.states import State


class Running(Extension[Resident]):
    def __init__(self, resident: Resident, data: Any) -> None:
        super().__init__(resident, data)
        owner = data["owner"]
        engine = engines.get(owner) if owner else users_engine(resident.state, resident.using)
        if not engine:
            raise StateError(
                f"this container runs only while sandbox {owner} does", "sandbox_stopped"
            )
        self._engine, self._live = engine, engine.live(resident.id)
        self._held = ExitStack()
        self._over = threading.Event()
        self._has_started = self._was_asked = False

    @property
    def _container(self) -> Container:
        return self._engine.loaded(self.resident)

    def _mount(self, mount: Json, memory: int | None) -> list[kinds.Mount]:
        source, target, writable = mount["source"], mount["target"], mount["rw"]
        if mount["type"] == "tmpfs":
            flags = MS_NOEXEC * (not mount["exec"]) | MS_RDONLY * (not writable)
            size, owner = mount["size"] or (memory or 0) // 2, (mount["uid"], mount["gid"])
            return [kinds.SharedMemory(size, target, mount["mode"], owner, flags)]
        bind = kinds.Writable if writable else kinds.ReadOnly
        if mount["type"] == "volume":
            return [bind(f"{self._engine.volumes.folder}/{source}/_data", target)]
        if source in USUAL_SOCKETS and self._live.terms:
            source = self._live.terms.socket
        if self._engine.owner:
            return [self._lent(source, target, writable, mount["create"])]
        try:
            if mount["create"] and not os.path.lexists(source):
                os.makedirs(source)
            source, state = os.path.realpath(source, strict=True), self.resident.state
        except OSError as error:
            raise InvalidError(
                f"cannot bind {printable(source)}: {error.strerror}", "bad_mount"
            ) from None
        if kinds.within(source, state):
            raise InvalidError(f"{printable(source)} is Pinfold's own state", "bad_mount")
        hidden = (
            [kinds.Empty(kinds.rebase(state, source, target))]
            if kinds.within(state, source)
            else []
        )
        return [bind(source, target), *hidden]

    def _lent(self, path: str, target: str, writable: bool, create: bool = False) -> kinds.Lent:
        if not (lender := self._engine.lender):
            raise StateError("the container's own sandbox is stopping", "sandbox_stopped")
        tree = self._held.enter_context(Fd(lender.lend(path, create)))
        return kinds.Lent(f"/proc/{os.getpid()}/fd/{int(tree)}", target, writable)

    def _extras(self, spec: Spec, extras: plan.Extras, wanted: list[Json]) -> plan.Extras:
        container, lender = self._container, self._engine.lender
        config, host = container.config, container.host
        mounts: list[kinds.Mount] = [kinds.File("", "/.dockerenv")]
        if host["ShmSize"]:
            mounts.append(kinds.SharedMemory(host["ShmSize"], "/dev/shm"))
        mounts += [each for mount in wanted for each in self._mount(mount, spec.limits.memory)]
        if any(isinstance(mount, kinds.Lent) for mount in mounts):
            mounts.append(self._lent("/", WHOLE_VIEW, False))
        added, dropped = (configs.capabilities(host[key]) for key in ("CapAdd", "CapDrop"))
        usual = set(configs.USUAL_CAPABILITIES)
        own = plan.Container(
            hostname=config["Hostname"],
            workdir=os.path.normpath(config["WorkingDir"] or "/"),
            hosts=self._hosts,
            mounts=mounts,
            shares=any(m["type"] == "bind" and m["rw"] for m in self.data["mounts"]),
            sharer=configs.remote_user(config),
            capabilities=sorted(added.intersection(configs.MORE_CAPABILITIES)),
            plan={
                "fills": [mount["target"] for mount in wanted if mount.get("fill")],
                "read_only": host["ReadonlyRootfs"],
                "sysctls": configs.sysctls(host),
            },
            setup={
                "rlimits": configs.ulimits(host),
                "dropped": sorted((usual if "ALL" in dropped else usual & dropped) - added),
                "groups": host["GroupAdd"],
            },
            held=self._held,
        )
        return extras._replace(container=own, nest=lender.nest if lender else None)

    def _hosts(self) -> str:
        joined = [each["id"] for each in self.data["endpoints"] if each["subnet"]]
        known = networks.ids()
        self._live.addresses = {
            id: member.address
            for id in joined
            for member in (networks.find(id).members() if id in known else ())
            if member.sandbox == self.resident.id
        }
        return networking.hosts_file(self._engine, self._container, self._live.addresses)

    def for_files(self, spec: Spec, extras: plan.Extras) -> tuple[Spec, plan.Extras]:
        self.data = self.data | {"endpoints": []}
        lasting = [
            mount
            for mount in self.data["mounts"]
            if mount["type"] != "tmpfs" and mount["source"] not in USUAL_SOCKETS
        ]
        return spec, self._extras(spec, extras, lasting)

    def prepare(self, spec: Spec, extras: plan.Extras) -> tuple[Spec, plan.Extras]:
        container, terms = self._container, self._live.terms
        if self._engine.owner and not (terms and self._engine.lender):
            raise StateError("only its own sandbox can start this container", "sandbox_stopped")
        joins = [
            networking.join(self._engine, container, each)
            for each in self.data["endpoints"]
            if each["subnet"]
        ]
        vault = terms.spec.vault if terms and spec.network else None
        spec = spec._replace(join=tuple(joins), vault=vault)
        return spec, self._extras(spec, extras, self.data["mounts"])

    def _publish(self, handle: LocalHandle, port: int, address: str, at: int) -> int:
        if not (lender := self._engine.lender):
            return handle.publish(port, at, address)
        return self._held.enter_context(lender.publish(address, at, partial(handle.connect, port)))

    def started(self, handle: LocalHandle) -> None:
        container, live, ports = self._container, self._live, []
        if self._has_started:
            raise InvalidError("a container cannot be rolled back while it runs")
        for port, address, choices in configs.published(container.config, container.host):
            for at in choices:
                try:
                    ports.append((port, address, self._publish(handle, port, address, at)))
                    break
                except HostError as error:
                    if at == choices[-1]:
                        raise HostError(f"port is already allocated: {error}", error.code) from None
        if not self._engine.lender:
            self.ports = [(port, at, address) for port, address, at in ports]
        announce = partial(self._engine.announce, container)
        if check := commands.health_check(
            container.config, live, handle.channel(), self._over, self._is_paused, announce
        ):
            lifecycle.later(self._engine, container, check)
        with live.changed:
            self._has_started, live.ports = True, ports
            live.resident, live.is_restarting = self.resident, False
            live.changed.notify_all()

    def _is_paused(self) -> bool:
        return self.resident.status.get("state") == State.PAUSED

    def output(self, stream: int, data: bytes) -> None:
        with self._live.changed:
            readers = [*self._live.readers]
        for reader in readers:
            if self._over.is_set():
                reader.hurry()
            reader.put(stream, data)

    def stopping(self) -> None:
        self._was_asked = self.resident.is_stopping
        self._over.set()
        for reader in [*self._live.readers] if self._has_started else ():
            reader.hurry()

    def stopped(self) -> None:
        self._held.close()
        container, live = self._container, self._live
        live.ports, live.addresses = [], {}
        if not self._has_started:
            return
        code, cause = (container.info.status.get(key) for key in ("exit_code", "cause"))
        with live.changed:
            live.resident, live.exits = None, live.exits + 1
            live.exit_code = code if isinstance(code, int) else commands.KILLED
            live.health = live.health and live.health | {"Status": "unhealthy"}
            for reader in live.readers:
                reader.hurry(ended=True)
            live.readers = []
            if cause == "out_of_memory":
                self._engine.announce(container, "oom")
            self._engine.announce(container, "die", exitCode=str(live.exit_code))
            lifecycle.follow_policy(self._engine, container, self._was_asked)
            live.changed.notify_all()
