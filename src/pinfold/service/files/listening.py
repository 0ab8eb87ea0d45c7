"""The ports on which a sandbox's own programs listen."""

from __future__ import annotations

import re
from contextlib import suppress

from pinfold.client.sandbox import AsyncSandbox
from pinfold.network import netns
from pinfold.protocol import link
from pinfold.spec.errors import FileError, StateError
from pinfold.spec.network import as_address

MAX_LISTED_PORTS = 200
_LONGEST_TABLE = 4 << 20  # Listeners come first in it.
_OURS = {netns.PROXY_PORT, netns.REDIRECT_PORT, netns.RESOLVER_PORT, link.RELAY_PORT}
# The addresses that a connection from outside arrives at: any, and loopback's first.
_LISTENER = re.compile(
    rb"^ *\d+: (?:0+|0100007F|0+01000000|0+FFFF00000100007F):([0-9A-F]{4}) \w+:\w+ 0A ",
    re.MULTILINE,
)


async def listening_ports(box: AsyncSandbox) -> list[int]:
    found = set()
    for table in ("tcp", "tcp6"):
        with suppress(FileError):
            text = await box.rootfs.read(f"/proc/net/{table}", length=_LONGEST_TABLE)
            found |= {int(port, 16) for port in _LISTENER.findall(text)}
    with suppress(StateError):  # It is on the host's network.
        policy = await box.network_policy()
        for rule in policy.trusted + policy.rules:  # The host's own ports answer inside too.
            if rule.action == "allow" and (at := as_address(rule.host)) and at.is_loopback:
                found.discard(rule.port or 0)
    return sorted(found - _OURS)[:MAX_LISTED_PORTS]
