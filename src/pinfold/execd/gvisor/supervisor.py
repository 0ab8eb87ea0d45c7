"""runsc's parent, which runs outside gVisor and inside its confinement.

It is the setuid guard, as the chmod that counts is runsc's: see execd/setuid_guard.py for the rule
and the method. For gVisor's own network stack it makes the link, and runs the host's commands.
"""

from __future__ import annotations

import _socket
import errno
import os
import stat

from pinfold.execd import interception
from pinfold.execd.calls import Call
from pinfold.execd.loop import READ, Loop
from pinfold.kernel import netlink, paths, process
from pinfold.kernel.libc import NUMBERS
from pinfold.kernel.mounts import CLONE_NEWNET, MS_RDONLY, mount, setns, unshare
from pinfold.protocol import OWN_ADDRESS, link

CONTROL = "\0runsc"  # In the sandbox's network namespace, which gVisor's own stack is not in.
GUEST_NAMESPACE_FD = 9
FULL = "/tmp/full"  # A checkpoint that is written here fails at once.
_REFUSED = b"\x81\x85"  # The flags of a DNS answer.
_GUEST_MAC, _MTU = b"\x02\x70\xc6\x12\0\1", 1500


def _chmod(own: int | None, call: Call) -> bool:
    refused = OSError(errno.EPERM, "")
    if call.number != NUMBERS["fchmod"]:
        raise refused
    with paths.Fd(os.open(f"/proc/{call.pid}/fd/{call.signed(0)}", os.O_PATH)) as fd:
        info = os.fstat(fd)
        if not stat.S_ISDIR(info.st_mode) and info.st_dev != own:
            raise refused
        paths.chmod(fd, call.args[1])
    return True


def _make_link() -> None:
    """runsc takes over every device of a namespace, so it gets one of its own."""
    with paths.Fd(os.open("/proc/self/ns/net", os.O_RDONLY)) as own:
        unshare(CLONE_NEWNET)
        with paths.Fd(os.open("/proc/self/ns/net", os.O_RDONLY)) as guest:
            os.dup2(guest, GUEST_NAMESPACE_FD, inheritable=False)
        there = netlink.connect()
        # runsc takes a namespace that shows rmem_default for the host's, as newer kernels all do.
        mount("tmpfs", "/proc/sys/net/core", MS_RDONLY)
        setns(own, CLONE_NEWNET)
    here, packed = netlink.connect(), _socket.inet_aton
    netlink.add_veth(here, link.DEVICE, 0, "eth0", _GUEST_MAC, GUEST_NAMESPACE_FD, _MTU)
    netlink.forward_from(here, link.DEVICE)
    netlink.set_up(there, "lo", True)
    for side, name, address in (
        (here, link.DEVICE, link.GATEWAY_ADDRESS),
        (there, "eth0", OWN_ADDRESS),
    ):
        index = netlink.link_state(side, name)[0]
        netlink.forgo_ipv6(side, name)
        netlink.add_subnet(side, index, packed(address), link.PREFIX, packed(link.BROADCAST))
        netlink.set_up(side, name, True)
    netlink.add_gateway(there, packed(link.GATEWAY_ADDRESS))
    here.close()
    there.close()


def _refuse_queries(loop: Loop) -> None:
    """Until a gateway takes them. The kernel rations its own refusals, and resolvers would wait."""
    sock = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
    sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
    sock.bind(("", 53))

    def refuse(_: int) -> None:
        try:
            query, sender = sock.recvfrom(512)
            sock.sendto(query[:2] + _REFUSED + query[4:], sender)
        except OSError:
            pass

    loop.watch(sock.fileno(), READ, refuse)


def _take_command(loop: Loop, listener: _socket.socket, runsc: tuple[str, ...]) -> None:
    """A connection brings runsc's arguments, and gets what it printed, and then its exit code."""
    fd = listener._accept()[0]  # type: ignore[attr-defined]

    def start(_: int) -> None:
        loop.unwatch(fd)
        words = os.read(fd, 4096).decode().split()
        child = os.posix_spawn(
            runsc[0],
            [*runsc, *words],
            {},
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number in (0, 1, 2)],
        )
        pidfd = process.pidfd_open(child)
        loop.watch(pidfd, READ, lambda _: finish(child, pidfd))

    def finish(child: int, pidfd: int) -> None:
        loop.unwatch(pidfd)
        os.close(pidfd)
        for name in os.listdir(FULL):
            os.unlink(f"{FULL}/{name}")
        with paths.Fd(fd):
            try:
                os.write(fd, b"\0%d" % os.waitpid(child, 0)[1])
            except OSError:
                pass  # The host has stopped waiting.

    loop.watch(fd, READ, start)


def run(guard: str, stack: str, action: str, *runsc: str) -> None:
    """Run `runsc` with the words of `action`, and end with it.

    `guard` is "off", "on", or the path of an overlay that is the sandbox's alone.
    """
    loop = Loop()
    if stack == "own":
        _make_link()
        _refuse_queries(loop)
        os.mkdir(FULL)
        mount("tmpfs", FULL, 0, "size=4k")
        listener = _socket.socket(_socket.AF_UNIX)
        listener.bind(CONTROL)
        listener.listen(8)
        loop.watch(listener.fileno(), READ, lambda _: _take_command(loop, listener, runsc))
    if guard != "off":
        device = None if guard == "on" else os.stat(guard).st_dev
        interception.load(interception.read(["setuid_guard", *["no_xattrs"] * (stack == "own")]))
        interception.listen(loop, lambda call: _chmod(device, call))
    child = os.posix_spawn(runsc[0], [*runsc, *action.split()], {})
    os.umask(0o022)  # A checkpoint may be restored under other ids.
    loop.watch(process.pidfd_open(child), READ, lambda _: os._exit(0))
    loop.run()
