"""The sandbox. `blocking.py` offers these same methods without asyncio.

What needs Linux is imported where it is used, since `pinfold.connect` extends this class anywhere.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pinfold.client.session import Session
from pinfold.concurrency.waiting import offload
from pinfold.spec.errors import InvalidError, StateError
from pinfold.spec.limits import Quantity
from pinfold.spec.sandbox import RuntimeName, Spec, StrPath, check_flag, make_spec, require_linux
from pinfold.spec.values import Change, Usage

if TYPE_CHECKING:
    import socket

    from pinfold.backends.local.network import Networking
    from pinfold.backends.local.origin import Record
    from pinfold.backends.local.review import AsyncReview
    from pinfold.backends.local.snapshots import Snapshot
    from pinfold.images.model import Progress
    from pinfold.network.gateway import Gateway
    from pinfold.rootfs.plan import Extras
    from pinfold.spec.network import NetworkLog, Policy, Rule
    from pinfold.spec.secrets import Vault


class AsyncSandbox(Session):
    """A sandbox for asyncio. It starts when it is awaited, or entered with `async with`.

    docs/library.md describes every setting.
    """

    def __init__(
        self,
        workspace: StrPath | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        ro: Iterable[StrPath] = (),
        rw: Iterable[StrPath] = (),
        alias: Mapping[str, StrPath] | None = None,
        home: StrPath | None = None,
        review: bool = False,
        track_changes: bool = True,
        tools: bool = True,
        userns: bool = False,
        filesystem: Literal["workspace", "host"] = "workspace",
        image: str | None = None,
        snapshot: Snapshot | str | None = None,
        user: str | int | None = None,
        memory: Quantity | None = None,
        cpus: Quantity | None = None,
        pids: Quantity | None = None,
        disk: Quantity | None = None,
        gpus: str | int | Sequence[int] | None = None,
        network: Literal["deny", "allowlist", "open", "host"] | Policy | None = None,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        trusted_urls: Iterable[str] = (),
        allow_private: bool = False,
        secrets: Sequence[str] | Vault = (),
        audit: StrPath | None = None,
        runtime: RuntimeName | None = None,
        volumes: Iterable[str | Sequence[StrPath]] = (),
    ) -> None:
        require_linux()
        settings = {name: value for name, value in locals().items() if name != "self"}
        self._snapshot = settings.pop("snapshot")
        self._adopt(make_spec(**settings))

    def _adopt(self, spec: Spec) -> None:
        self.id = os.urandom(10).hex()
        self._spec = spec
        self._programs: tuple[str, ...] = ()
        self._extras: Extras | None = None
        self._progress: Progress | None = None
        self._lock = threading.RLock()  # For starting, rolling back and closing.
        self._closed = False
        self._networking: Networking | None = None
        Session.__init__(self)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await offload(self._start, lambda _: self._close(), interrupted="stop")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _start(self) -> None:
        from pinfold.keeper import scratch

        self._current.require_ours()
        with self._lock:
            if self._closed:
                raise StateError("the sandbox is closed")
            if self._current.instance is None:
                record = None if self._snapshot is None else _record(self._snapshot)
                self._launch(record, scratch.new())

    def _launch(self, record: Record | None, folder: str) -> None:
        from pinfold.backends.local.instance import Instance
        from pinfold.keeper import scratch
        from pinfold.rootfs.plan import Extras

        extras = (self._extras or Extras())._replace(programs=self._programs)
        restarting = self._current.instance is not None
        try:
            if self._networking is None and (self._spec.network or self._spec.vault):
                self._networking = self._new_networking()
            if self._networking:
                extras = self._networking.add_to(extras)
            self._current.set(Instance(self._spec, record, extras, folder, self._progress))
            if self._networking:
                self._networking.attach(self._current.get())
        except BaseException:
            if restarting and self._current.instance:  # So that the rollback can be tried again.
                self._current.instance.close("the sandbox's rollback failed; try it again")
            else:
                self._close()
            scratch.discard(folder)
            raise
        if source := self._current.get().layout.source:
            # The program may change its folder before a rollback or a fork.
            self._spec = self._spec._replace(workspace=source)

    async def close(self) -> None:
        """End every process and remove every temporary file. Calling it again is fine."""
        if self._current.is_ours():
            await offload(self._close, interrupted="finish")

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            if self._networking:
                self._networking.close()
            if self._current.instance:
                self._current.instance.close()

    def _new_networking(self) -> Networking:
        from pinfold.backends.local.network import Networking

        return Networking(self._spec)

    def _sibling(self, spec: Spec) -> Self:
        """A sandbox of the same kind, not yet started."""
        other = object.__new__(type(self))
        other._adopt(spec)
        return other

    def _network(self) -> Networking:
        self._current.require_ours()
        with self._lock:
            if self._networking is None:
                instance = self._current.get()
                self._networking = self._new_networking()
                self._networking.attach(instance)
                if instance.connection.failure:
                    self._networking.close()
            return self._networking

    def _gateway(self) -> Gateway:
        with self._lock:
            return self._network().opened(self._current.get())

    async def connect(self, port: int) -> socket.socket:
        """A blocking socket, connected to that port of the sandbox's loopback."""
        return await offload(
            lambda: self._network().inbound.connect(port), lambda sock: sock.close()
        )

    async def publish(self, port: int, host_port: int | None = None) -> int:
        """Relay a port of the host's loopback to `port` inside, and give its number.

        It is the same number unless `host_port` says otherwise; 0 takes any that is free.
        """
        return await offload(lambda: self._network().inbound.publish(port, host_port))

    async def network_policy(self) -> Policy:
        return await offload(lambda: self._network().policy)

    async def patch_network_policy(
        self, rules: Iterable[Rule] = (), *, remove: Iterable[str] = ()
    ) -> Policy:
        """Put `rules` first, and drop those for the targets in `remove`.

        On return, connections that are no longer allowed have been closed.
        """
        from pinfold.spec.network import checked_rules, checked_targets

        rules, remove = checked_rules(rules), checked_targets(remove)
        return await offload(lambda: self._gateway().patch_policy(rules, remove=remove))

    async def replace_network_policy(self, policy: Policy) -> Policy:
        from pinfold.spec.network import Policy

        if not isinstance(policy, Policy):
            raise InvalidError("the policy must be a pinfold.Policy", "network_policy_invalid")
        return await offload(lambda: self._gateway().replace_policy(policy))

    async def network_log(self) -> NetworkLog:
        """Each verdict of the gateway so far. It can still be read after `close`."""
        return await offload(lambda: self._network().log())

    async def usage(self) -> Usage:
        """What the sandbox uses now."""
        from pinfold.backends.local.usage import measure

        return await measure(self._current.get())

    async def pause(self) -> None:
        """Freeze every process. Until `resume`, commands and file calls are refused."""
        await offload(self._current.get().pause, interrupted="finish")

    async def resume(self) -> None:
        await offload(self._current.get().resume, interrupted="finish")

    async def changes(self, since: Snapshot | str | None = None) -> list[Change]:
        """What was added, changed and removed, since the start or since a snapshot.

        Paths in the workspace are relative to it, and all others are absolute.
        """
        history = self._current.history()
        return await offload(
            lambda: history.changes(None if since is None else _record(since)), interrupted="stop"
        )

    async def review(self) -> AsyncReview:
        """End every process, and give the changes that `review=True` has held back."""
        from pinfold.backends.local.review import AsyncReview

        instance, history = self._current.get(), self._current.history()
        return await offload(lambda: AsyncReview(instance, history))

    async def snapshot(self, name: str | None = None) -> Snapshot:
        """Store the files, but not the processes, as they are at one moment."""
        from pinfold.backends.local.snapshots import take

        history, state = self._current.history(), self._current.get().state
        return await offload(
            lambda: take(history, state, name), lambda taken: taken.delete(), interrupted="stop"
        )

    async def fork(self, *, share_workspace: bool = False) -> Self:
        """A new sandbox with these settings and a copy of these files."""
        if check_flag("share_workspace", share_workspace) and self._spec.workspace is None:
            raise InvalidError("only a workspace that is a folder of the host can be shared")
        spec = self._spec._replace(
            image=None, workspace=self._spec.workspace if share_workspace else None
        )
        history = self._current.history()
        spec = self._networking.as_now(spec) if self._networking else spec

        child = self._sibling(spec)
        await offload(
            lambda: child._launch(*history.capture_apart()),
            lambda _: child._close(),
            interrupted="stop",
        )
        return child

    async def rollback(self, snapshot: Snapshot | str) -> None:
        """End every process and put the files back, those of a host workspace included."""
        self._current.require_ours()
        await offload(lambda: self._rollback(_record(snapshot)), interrupted="finish")

    def _rollback(self, record: Record) -> None:
        from pinfold.backends.local import origin
        from pinfold.keeper import scratch

        with self._lock, scratch.temporary() as holder:
            if self._closed:
                raise StateError("the sandbox is closed")
            old, history = self._current.get(), self._current.history()
            history.check_rollback(record)
            origin.pin(record, old.state, holder)
            if old.is_open:
                old.stop("the sandbox was rolled back")
            history.restore_workspace(record)  # If this fails, calling again finishes the work.
            old.close()
            self._spec = self._spec._replace(image=None)
            self._launch(record, scratch.new())


def _record(snapshot: object) -> Record:
    from pinfold.backends.local.snapshots import record_of

    return record_of(snapshot)
