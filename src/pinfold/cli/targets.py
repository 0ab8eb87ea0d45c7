"""Which sandbox a command means: one of this machine's, or else one of a server's."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

import click

from pinfold.cli.listing import show_json
from pinfold.cli.messages import OWN_FAILURE, say
from pinfold.host.state import state_path
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable

if TYPE_CHECKING:
    from pinfold.backends.base import Handle
    from pinfold.backends.named.handle import NamedHandle
    from pinfold.backends.named.store import Info
    from pinfold.client.blocking import Sandbox
    from pinfold.client.server import Server

_ID_LENGTH = 20


class Targets:
    """With `--url`, only that server counts. $PINFOLD_URL yields only to a whole name or id."""

    def __init__(self, url: str | None, stack: ExitStack) -> None:
        self._url, self._stack = url, stack
        self._looks_here = sys.platform == "linux" and not url
        self.prefers_server = not self._looks_here or bool(os.environ.get("PINFOLD_URL"))
        own = os.path.exists(f"{state_path()}/server/url")
        self.has_server = self.prefers_server or own or bool(os.environ.get("PINFOLD_API_KEY"))

    @functools.cached_property
    def server(self) -> Server:
        from pinfold.client.server import connect

        return self._stack.enter_context(connect(self._url))

    def here(self) -> list[Info]:
        from pinfold.backends.named.backend import NamedBackend

        return NamedBackend().list()

    def local(self, ref: str) -> NamedHandle | None:
        """None if it can only be a server's."""
        if not self._looks_here:
            return None
        from pinfold.backends.named import locations
        from pinfold.backends.named.handle import NamedHandle

        found = locations.matching(state := state_path(), ref)
        whole = any(locations.id_of(f) == ref.lower() or locations.named(state, ref) for f in found)
        if not whole and self.has_server:
            if self.prefers_server or not found:
                return None
            if any(each.id.startswith(ref.lower()) for each in self.server.list()):
                raise _unclear("more than one sandbox's", ref)
        return NamedHandle(state, locations.find(state, ref))

    def remote_id(self, start: str) -> str:
        if len(start) >= _ID_LENGTH:
            return start
        listed = self.server.list()
        found = [each.id for each in listed if start and each.id.startswith(start.lower())]
        if len(found) != 1:
            raise _unclear("more than one sandbox's" if found else "no sandbox's", start)
        return found[0]

    def only_local(self, ref: str, what: str) -> NamedHandle:
        if (handle := self.local(ref)) is None:
            id = printable(self.remote_id(ref))
            raise InvalidError(f"{id} is a server's sandbox, and {what} is for this machine's")
        return handle

    @contextmanager
    def handle(self, ref: str) -> Iterator[Handle]:
        """One of this machine's is not entered, and so is not started."""
        if local := self.local(ref):
            with closing(local):
                yield local
            return
        from pinfold.client.blocking import twin_of
        from pinfold.client.sandbox import handle_of

        with self.server.get(self.remote_id(ref)) as box:
            yield handle_of(twin_of(box))

    @contextmanager
    def box(self, ref: str, files_only: bool = False) -> Iterator[Sandbox]:
        """A named sandbox that is stopped runs for the length of the block."""
        if (local := self.local(ref)) is None:
            with self.server.get(self.remote_id(ref)) as box:
                yield box
            return
        from pinfold.client.blocking import wrap_sandbox
        from pinfold.client.sandbox import sandbox_over

        with closing(local):
            local.start(files_only)
            yield wrap_sandbox(sandbox_over(local))


def _unclear(count: str, start: str) -> StateError:
    message = f"{count} id starts with '{printable(start)}'; `pinfold ps -a` lists them"
    return StateError(message, "sandbox_not_found")


def with_targets(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--url",
        metavar="URL",
        help="Look only on this server. The default is $PINFOLD_URL, or else your own `pinfold "
        "serve`. Its key is $PINFOLD_API_KEY, or else the one that your own server stored.",
    )
    @functools.wraps(command)
    def located(url: str | None, **options: Any) -> None:
        with ExitStack() as stack:
            command(Targets(url, stack), **options)

    return located


def for_each(refs: Iterable[str], act: Callable[[str], str], as_json: bool) -> None:
    """One that fails does not keep the rest. `act` gives the id to print."""
    done, asked = [], [*dict.fromkeys(refs)]
    for ref in asked:
        try:
            done.append(act(ref))
        except PinfoldError as error:
            say(str(error))
    if as_json:
        show_json(done)
    elif done:
        click.echo("\n".join(done))
    if len(done) < len(asked):
        sys.exit(OWN_FAILURE)
