"""`--ssh-agent`: the user's agent, at a socket inside, for as long as one command runs."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from pinfold.backends.local.unix_sockets import Acceptor, listen_inside, require_sockets, splice
from pinfold.spec.errors import InvalidError

if TYPE_CHECKING:
    from pinfold.backends.local.channel import LocalChannel
    from pinfold.backends.named.channel import NamedChannel
    from pinfold.spec.runtimes import RuntimeName

MAX_AGENT_CONNECTIONS = 64


def own_agent() -> str:
    path = os.environ.get("SSH_AUTH_SOCK", "")
    if not os.path.exists(path):
        raise InvalidError("--ssh-agent needs a running ssh-agent, and SSH_AUTH_SOCK names none")
    return path


@contextmanager
def forwarding(
    channel: LocalChannel | NamedChannel, runtime: RuntimeName, agent: str
) -> Iterator[dict[str, str]]:
    """Gives the variable by which commands find it."""

    def serve(inner: socket.socket) -> None:
        with socket.socket(socket.AF_UNIX) as outer:
            outer.connect(agent)
            splice(inner, outer)

    require_sockets(runtime, "--ssh-agent")
    path = f"/dev/shm/.ssh-agent-{os.urandom(6).hex()}"  # No snapshot has that directory.
    listener, stream = listen_inside(channel, path)
    with stream, closing(Acceptor(listener, serve, MAX_AGENT_CONNECTIONS)):
        yield {"SSH_AUTH_SOCK": path}
