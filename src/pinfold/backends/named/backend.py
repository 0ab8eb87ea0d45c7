"""The backend of named sandboxes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

from pinfold.backends.base import NO_JOIN, Backend
from pinfold.backends.named import locations
from pinfold.backends.named.handle import NamedHandle
from pinfold.host.state import state_dir
from pinfold.spec.checks import check_name, check_text
from pinfold.spec.errors import InvalidError, suppress_code

if TYPE_CHECKING:
    from pinfold.backends.named.store import Definition, Info
    from pinfold.spec.sandbox import Spec


class NamedBackend(Backend):
    """`create` and `enter` do nothing until the handle's `store` or `start`."""

    def __init__(self) -> None:
        self.state = state_dir()

    def create(
        self,
        spec: Spec,
        snapshot: object = None,
        *,
        name: str | None = None,
        id: str | None = None,
        **definition: Unpack[Definition],
    ) -> NamedHandle:
        """A new one, or "name_taken". An `id` has up to 64 hex digits, and is the default name."""
        chosen, secrets = id or os.urandom(10).hex(), {}

        def prepare(handle: NamedHandle) -> dict[str, Any]:
            if not handle.created:
                secrets.update(self._store(handle, name or chosen, spec, snapshot, definition))
            return {"secrets": secrets, "environ": {**os.environ, **_passed(spec, definition)}}

        handle = NamedHandle(self.state, prepare=prepare)
        handle.id = chosen
        return handle

    def _store(
        self, handle: NamedHandle, name: str, spec: Spec, snapshot: object, definition: Definition
    ) -> dict[str, str]:
        from pinfold.backends.named.creating import create

        id = handle.id
        secrets = create(self.state, id, name, spec, snapshot, definition, handle.progress)
        handle.folder, handle.name, handle.created = locations.folder(self.state, id), name, True
        return secrets

    def enter(
        self,
        name: str,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        **definition: Unpack[Definition],
    ) -> NamedHandle:
        """The one of that name, with the arguments in `given` applied to it, or else a new one.

        `defaults` are more arguments for a new one, and are left out of one that exists.
        """

        def prepare(handle: NamedHandle) -> dict[str, Any]:
            while not (folder := locations.named(self.state, name)):
                from pinfold.spec.sandbox import make_spec

                arguments = {**(defaults or {}), **given}
                spec, snapshot = make_spec(**arguments), arguments.get("snapshot")
                handle.id = os.urandom(10).hex()
                with suppress_code("name_taken"):
                    return {"secrets": self._store(handle, name, spec, snapshot, definition)}
            handle.folder, handle.id = folder, locations.id_of(folder)
            if not (given or any(definition.values())):
                return {}
            from pinfold.backends.named.creating import changed

            return changed(folder, given, definition)

        check_name(name)
        if given.get("join"):
            raise InvalidError(NO_JOIN)
        return NamedHandle(self.state, prepare=prepare)

    def create_network(self, subnet: str | None) -> NoReturn:
        raise InvalidError(NO_JOIN)

    def open(self, id: str) -> NamedHandle:
        """By its name, its id, or the start of that."""
        return NamedHandle(
            self.state, locations.find(self.state, check_text("a sandbox's name", id))
        )

    def fork(
        self,
        source: NamedHandle,
        name: str,
        share_workspace: bool = False,
        live: bool = False,
    ) -> NamedHandle:
        """A new one with a copy of its files, and its definition but for its published ports."""
        from pinfold.backends.named.forking import fork_stored

        stored = source.info().stored
        kept = {key: stored[key] for key in ("labels", "passed", "programs", "extensions")}
        more: Any = kept | {"entrypoint": stored["entrypoint"] if source.info().name else None}
        folder = fork_stored(source.ask, self.state, name, share_workspace, live, more)
        return NamedHandle(self.state, folder)

    def list(self) -> list[Info]:
        """Those that are stopped too, and each plain `pinfold run`."""
        from pinfold.backends.named.listing import every

        return every(self.state)


def _passed(spec: Spec, definition: Definition) -> dict[str, str]:
    return {name: spec.env[name] for name in definition.get("passed", ()) if name in spec.env}
