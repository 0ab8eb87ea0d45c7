"""`--docker`: a sandbox's own engine. Its socket faces whatever runs in the sandbox."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from pinfold.api.docker import client_env, lifecycle, networking, networks, server
from pinfold.api.docker.attachments import ask
from pinfold.api.docker.engine import Container, Engine, SocketPolicy, engines
from pinfold.api.docker.http import ApiError
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.unix_sockets import Acceptor, listen_inside, require_sockets, splice
from pinfold.backends.named.extension import Extension
from pinfold.backends.named.resident import Resident
from pinfold.build.tunnels import Tunnels
from pinfold.images.endpoints import Route, is_loopback
from pinfold.network import netns
from pinfold.protocol import ops
from pinfold.rootfs.container import lend
from pinfold.rootfs.plan import Extras, Nest
from pinfold.spec.errors import FileError, HostError, InvalidError, PinfoldError, printable
from pinfold.spec.limits import Limits
from pinfold.spec.network import Network, Policy
from pinfold.spec.sandbox import Spec
from pinfold.spec.states import State

SOCKET = "/tmp/.pinfold-docker.sock"
MAX_OWN_PORTS = 1000
MAX_PORT_CONNECTIONS = 1024  # To all of them.
_ENV = client_env(SOCKET) | {"TESTCONTAINERS_RYUK_DISABLED": "true"}  # All ends with the sandbox.


class Inside(Extension[Resident]):
    """It is also its engine's `ParentSandbox`."""

    nest: Nest

    def __init__(self, resident: Resident, data: Any) -> None:
        super().__init__(resident, data)
        self._held = ExitStack()
        self._following = threading.Lock()
        self._steps: set[LocalHandle] = set()
        self._paused: set[str] = set()
        self._ports = threading.Semaphore(MAX_OWN_PORTS)
        self._connections = threading.Semaphore(MAX_PORT_CONNECTIONS)

    def prepare(self, spec: Spec, extras: Extras) -> tuple[Spec, Extras]:
        require_sockets(spec.runtime, "docker")
        if spec.limits.disk:
            raise InvalidError(
                "docker cannot go with disk, which would not count images and volumes"
            )
        if spec.filesystem == "host" or (spec.network and spec.network.mode == "host"):
            raise InvalidError("docker cannot go with the host's network, or its whole filesystem")
        self.nest = f"nest-{self.resident.id}-{os.urandom(4).hex()}", spec.limits[:3]
        self._environ = extras.environ
        network = (
            spec.network if spec.network and spec.network.policy else Network("allowlist", Policy())
        )
        return spec._replace(env=_ENV | spec.env, network=network), extras._replace(nest=self.nest)

    def started(self, handle: LocalHandle) -> None:
        self._held.close()  # After a rollback.
        resident, held, gateway = self.resident, self._held, handle.gateway
        assert gateway
        self._handle, self._gateway = handle, gateway
        self._engine = engine = Engine(resident.state, resident.using, resident.id)
        os.makedirs(engine.folder, 0o700, exist_ok=True)  # `store.remove` looks for it.
        self._tunnels = held.enter_context(closing(Tunnels(handle)))
        engine.lender, engines[resident.id] = self, engine
        held.callback(self._stop_all)
        gateway.on_policy = self._follow_policy
        handle.instance.on_uncovered = self._end_borrowers
        with suppress(FileError):  # The last run may have left anything there.
            ask(handle.channel(), ops.REMOVE({"path": SOCKET, "whole": True, "recursive": True}))
        listener, stream = listen_inside(handle.channel(), SOCKET)
        held.enter_context(stream)
        held.enter_context(closing(server.listen(listener, engine, self.terms)))
        lifecycle.recover(engine, self.terms())

    def stopping(self) -> None:
        self._held.close()

    def terms(self) -> SocketPolicy:
        """Its limits are the nest's, and so are shared."""
        gateway = self._gateway
        spec = self._handle.spec._replace(
            network=Network("allowlist", gateway.policy),
            vault=gateway.vault if gateway.vault.credentials else None,
            limits=Limits(),
        )
        authority = gateway.authority.certificate.decode() if gateway.authority else ""
        return SocketPolicy(spec, Route(self._environ, self._tunnels.to, authority), SOCKET)

    def lend(self, path: str, create: bool) -> int:
        if create:
            with suppress(FileError):  # It is there, or else the next step says what is wrong.
                ask(self._handle.channel(), ops.MKDIR({"path": path, "whole": True, "mode": None}))
        problem, fds = self._handle.instance.machine.enter(lend, path)
        if problem:
            raise InvalidError(f"cannot bind {printable(path)}: {problem}", "bad_mount")
        return fds[0]

    @contextmanager
    def watch(self, step: LocalHandle) -> Iterator[None]:
        with self._following:
            if self._engine.lender is not self:
                raise ApiError(409, "sandbox_stopped", "the sandbox is stopping")
            self._follow_in(step)
            self._steps.add(step)
        try:
            yield
        finally:
            self._steps.discard(step)

    def _follow_in(self, step: LocalHandle) -> None:
        try:
            if step.spec.network and step.spec.network.policy:
                step.replace_network_policy(self._gateway.policy)
        except PinfoldError:
            step.close()

    @contextmanager
    def publish(
        self, address: str, port: int, connect: Callable[[], socket.socket]
    ) -> Iterator[int]:
        def relay(sock: socket.socket) -> None:
            if self._connections.acquire(blocking=False):
                try:
                    with closing(connect()) as inner:
                        splice(sock, inner)
                finally:
                    self._connections.release()

        if not self._ports.acquire(blocking=False):
            message = f"a sandbox's containers publish at most {MAX_OWN_PORTS} ports"
            raise ApiError(403, "quota_exceeded", message)
        try:
            chosen = (listener := self._listen(address, port)).getsockname()[1]
            with closing(Acceptor(listener, relay, MAX_PORT_CONNECTIONS)):
                yield chosen
        finally:
            self._ports.release()

    def paused(self, is_paused: bool) -> None:
        def follow(resident: Resident, container: Container) -> None:
            if is_paused and container.info.state is State.RUNNING:
                resident.do_pause()
                self._paused.add(container.id)
            elif not is_paused and container.id in self._paused:
                self._paused.remove(container.id)
                resident.do_resume()

        self._each_container(follow)

    def _listen(self, address: str, port: int) -> socket.socket:
        if address not in ("0.0.0.0", "::") and not is_loopback(address):
            raise InvalidError(f"a sandbox publishes ports on its loopback, and not on {address}")
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        fd = self._handle.instance.machine.enter(netns.sockets, int(family), 1)[1][0]
        with ExitStack() as failing:
            listener = failing.enter_context(socket.socket(fileno=fd))
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port))
                listener.listen(socket.SOMAXCONN)
            except OSError as error:
                raise HostError(f"cannot listen on port {port}: {error.strerror}") from None
            failing.pop_all()
        return listener

    def _each_container(self, work: Callable[[Resident, Container], None]) -> None:
        """Wait for any that is starting, which may have read the terms before they changed."""
        for container in self._engine.containers():
            with (
                suppress(PinfoldError),
                self._engine.using(container.sandbox) as resident,
                resident.lock,
            ):
                work(resident, self._engine.loaded(resident))

    def _follow_policy(self) -> None:
        def follow(resident: Resident, container: Container) -> None:
            network = networking.egress(
                container.definition["endpoints"], self.terms().spec.network
            )
            try:
                if resident.is_running and network and network.policy:
                    resident.set_policy(network.policy)
            except PinfoldError:
                resident.do_kill()

        with self._following:
            self._each_container(follow)
            for step in [*self._steps]:
                self._follow_in(step)

    def _end_borrowers(self) -> None:
        """A hidden path was replaced, and only the sandbox's own view has been covered again."""

        def end(resident: Resident, container: Container) -> None:
            if any(mount["type"] == "bind" for mount in container.definition["mounts"]):
                resident.do_kill()

        self._each_container(end)

    def _stop_all(self) -> None:
        engine = self._engine
        with self._following:
            engine.lender = None
        for step in [*self._steps]:
            step.close()
        self._gateway.on_policy = None

        def end(resident: Resident, container: Container) -> None:
            engine.live(container.sandbox).is_restarting = False
            resident.do_kill()

        self._each_container(end)
        engines.pop(engine.owner, None)
        for network in networking.every(engine):
            networks.close(network)
