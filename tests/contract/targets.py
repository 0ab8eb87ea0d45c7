"""What the contract is run on: each backend and runtime, through the blocking API and asyncio's."""

import os
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

import pinfold
from tests.contract.awaited import Loop
from tests.rigs.images import busybox_rootfs
from tests.rigs.named import remove_all
from tests.rigs.server import serving
from tests.support import need_program

# The only reasons for which a test of the contract may be skipped.
LACKS = {
    "local": (),
    "named": (
        "networks",
        "networks",
    ),
    "remote": ("names", "host directories", "the host's network"),
    "gvisor": ("Ctrl-D and /dev/tty on a terminal", "GPUs"),
}
TARGETS = [name + style for name in LACKS for style in ("", "-async")]
BUSYBOX = "test-busybox"


def chosen(config):
    """By default, each API is run on one backend, which covers all the code that differs."""
    given = config.getoption("targets")
    if given is None:
        return ["gvisor"] if config.getoption("runtime") == "gvisor" else ["local-async", "remote"]
    names = TARGETS if given == "all" else given.split(",")
    if unknown := set(names) - set(TARGETS):
        raise pytest.UsageError(f"--targets takes all, or some of {TARGETS}, not {unknown}")
    return names


class Target:
    """`sandbox(**settings)` and `network()` give started ones, called as blocking ones are."""

    def __init__(self, name, sandbox, network):
        self.name, self.sandbox, self._network = name, sandbox, network

    def network(self, *arguments, **options):
        self.needs("networks")
        return self._network(*arguments, **options)

    def needs(self, capability):
        assert any(capability in lacked for lacked in LACKS.values()), capability
        if capability in LACKS[self.name]:
            pytest.skip(f"{self.name} lacks a capability: {capability}")


@contextmanager
def server_in(folder, host_paths):
    flags, images = ("--allow-network", "127.0.0.1/32"), {BUSYBOX: busybox_rootfs()}
    env = {"PINFOLD_RUNTIME": "namespaces"}
    with (
        serving(folder, *flags, "--allow-host-path", host_paths, images=images, env=env) as served,
        pinfold.connect(served.url, served.key) as server,
    ):
        yield server


@contextmanager
def opened(spelling, get_server):
    name, _, style = spelling.partition("-")
    if name == "remote":
        blocking, asynchronous, fixed = get_server().sandbox, get_server().aio.sandbox, {}
        networks = get_server().network, get_server().aio.network
    else:
        blocking, asynchronous = pinfold.Sandbox, pinfold.AsyncSandbox
        networks = pinfold.Network, pinfold.AsyncNetwork
        fixed = {"runtime": "gvisor" if name == "gvisor" else "namespaces"}
    if name == "gvisor":
        need_program("runsc")
    with ExitStack() as stack:
        if name == "named":
            stack.callback(remove_all)
            blocking, asynchronous = map(_each_named, (blocking, asynchronous))
        if not style:
            yield Target(name, lambda **settings: blocking(**fixed, **settings), networks[0])
            return
        loop = stack.enter_context(Loop())
        sandbox = partial(loop.call, asynchronous, **fixed)
        yield Target(name, sandbox, partial(loop.call, networks[1]))


def _each_named(kind):
    return lambda **settings: kind(**{"name": os.urandom(8).hex()} | settings)
