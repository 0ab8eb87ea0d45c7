"""RUN --mount: reading its options, and giving a step's sandbox what they ask for."""

from __future__ import annotations

import csv
import hashlib
import os
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress

from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.unix_sockets import Acceptor, listen_inside, require_sockets, splice
from pinfold.build.dockerfile import Step, invalid, unsupported
from pinfold.build.scope import turn
from pinfold.build.settings import absolute
from pinfold.client.blocking import Sandbox
from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.rootfs import mount as kinds
from pinfold.rootfs.host_root import HOSTNAME
from pinfold.rootfs.plan import Container
from pinfold.spec.errors import ImageError, printable
from pinfold.spec.images import BuildRequest
from pinfold.spec.limits import parse_size
from pinfold.trees.remove import remove_tree

MAX_RUN_MOUNTS = 100
Options = dict[str, str]
_TRUTH, _ID = "true|false", "[0-9]{1,5}"
_OWNED = {"mode": "0?[0-7]{3}", "uid": _ID, "gid": _ID}
_OPTIONS = {
    "bind": {"target": ".+", "source": ".*", "from": ".+", "rw": _TRUTH},
    "cache": {"target": ".+", "id": ".*", "rw": _TRUTH, "sharing": "shared|locked|private"}
    | _OWNED,
    "tmpfs": {"target": ".+", "size": ".+"},
    "secret": {"target": ".+", "id": ".+", "env": r"[^=]+", "required": _TRUTH} | _OWNED,
    "ssh": {"id": ".+", "required": _TRUTH} | _OWNED,
}
_ALIASES = {"dst": "target", "destination": "target", "src": "source", "readwrite": "rw"}
_AGENT_CONNECTIONS = 64


def parse(step: Step, variables: Mapping[str, str] | None = None) -> list[Options]:
    """Without `variables`, values that have one are left as they are."""
    if len(lines := step.flags.get("mount", "").splitlines()) > MAX_RUN_MOUNTS:
        raise invalid(f"a RUN has at most {MAX_RUN_MOUNTS} mounts")
    try:
        return [_options(step, fields, variables) for fields in csv.reader(lines)]
    except csv.Error:
        raise invalid("an option of --mount is too long") from None


def _options(step: Step, fields: list[str], variables: Mapping[str, str] | None) -> Options:
    found = {}
    for field in fields:
        name, sign, value = field.partition("=")
        name, value = _ALIASES.get(name.lower(), name.lower()), value if sign else "true"
        if variables is not None and name != "from":
            value = step.expand(value, variables)
        if name in ("ro", "readonly"):
            name, value = "rw", {"true": "false", "false": "true"}.get(value, value)
        found[name] = value
    if (allowed := _OPTIONS.get(kind := found.pop("type", "bind"))) is None:
        raise unsupported(f"RUN --mount=type={printable(kind, 80)}")
    if kind == "secret" and "source" in found:
        found.setdefault("id", found.pop("source"))
    for name, value in found.items():
        later = variables is None and "$" in value
        if name not in allowed or not (later or re.fullmatch(allowed[name], value)):
            raise unsupported(f"{printable(f'{name}={value}', 80)} in a mount of type {kind}")
    if kind != "ssh" and not found.keys() & ({"target", "id"} if kind == "secret" else {"target"}):
        raise invalid(f"a mount of type {kind} needs a target")
    return found | {"type": kind}


def _caches() -> str:
    return f"{state_dir()}/build/mounts"


def clear_caches() -> None:
    """Each waits for the steps that have it mounted."""
    with suppress(FileNotFoundError):
        for name in os.listdir(_caches()):
            with turn(name):
                owner(remove_tree, f"{_caches()}/{name}")


class Mounts:
    """Those of one step. `folder` is for its secrets, and `held` keeps its caches and agents.

    `copies` has, for each bind in turn, the path of a copy of its source.
    """

    def __init__(
        self,
        wanted: list[Options],
        copies: list[str],
        workdir: str,
        request: BuildRequest,
        scope: str,
        folder: str,
        held: ExitStack,
    ) -> None:
        self._request, self._scope, self._folder, self._held = request, scope, folder, held
        self.env: dict[str, str] = {}
        self._mounts: list[kinds.Mount] = []
        self._caches: dict[str, bool] = {}  # Whether others may use each meanwhile.
        self._later: list[Callable[[Sandbox, LocalHandle], object]] = []
        sources = iter(copies)
        for options in wanted:
            target = absolute(workdir, options.get("target", ""))
            if "target" in options and target.split("/")[1] in ("", "proc", "sys", "dev"):
                raise invalid(f"nothing can be mounted at {printable(target)}")
            if options["type"] == "bind":
                kind = kinds.Writable if options.get("rw") == "true" else kinds.ReadOnly
                self._mounts.append(kind(next(sources), target))
            elif options["type"] == "tmpfs":
                size = parse_size("size", options.get("size", "0").lower())
                self._mounts.append(kinds.SharedMemory(size, target))
            else:
                getattr(self, f"_{options['type']}")(options, target)
        for name, shared in sorted(
            self._caches.items()
        ):  # In one order, so no two builds deadlock.
            held.enter_context(turn(name, shared))
            os.makedirs(f"{_caches()}/{name}", exist_ok=True)

    def _give(self, path: str, options: Options, mode: str) -> None:
        def give(box: Sandbox, _: LocalHandle) -> None:
            root = box.rootfs.as_user("0")
            root.chown(path, *(options.get(id, "0") for id in ("uid", "gid")))
            root.chmod(path, int(options.get("mode", mode), 8))

        self._later.append(give)

    def _cache(self, options: Options, target: str) -> None:
        facts = [self._scope, owner.key, options.get("id") or target, *map(options.get, _OWNED)]
        name = hashlib.sha256(ascii(facts).encode()).hexdigest()
        shared = options.get("sharing", "shared") == "shared"
        self._caches[name] = self._caches.get(name, True) and shared
        if options.get("rw") == "false":
            return self._mounts.append(kinds.ReadOnly(f"{_caches()}/{name}", target))
        self._mounts.append(kinds.Writable(f"{_caches()}/{name}", target))
        if not os.path.exists(f"{_caches()}/{name}"):
            self._give(target, options, "755")
        return None

    def _is_given(self, options: Options, id: str, given: Mapping[str, object], flag: str) -> bool:
        if id not in given and options.get("required") == "true":
            raise ImageError(f"the step needs {flag} {printable(id, 80)}", "build_failed")
        return id in given

    def _secret(self, options: Options, target: str) -> None:
        id = options.get("id") or os.path.basename(target)
        if not self._is_given(options, id, self._request.secrets, "--build-secret"):
            return
        if "env" in options:
            self.env[options["env"]] = os.fsdecode(self._request.secrets[id])
        if "target" in options or "env" not in options:
            target = target if "target" in options else f"/run/secrets/{os.path.basename(id)}"
            with open(path := f"{self._folder}/secret-{len(self._mounts)}", "xb") as file:
                file.write(self._request.secrets[id])
            self._mounts.append(kinds.Writable(path, target))
            self._give(target, options, "400")

    def _ssh(self, options: Options, _: str) -> None:
        id, path = options.get("id", "default"), f"/dev/shm/.ssh-agent.{len(self._later)}"
        if not self._is_given(options, id, self._request.ssh, "--ssh"):
            return

        def relay(sock: socket.socket) -> None:
            with socket.socket(socket.AF_UNIX) as agent:
                agent.connect(self._request.ssh[id])
                splice(sock, agent)

        def serve(_: Sandbox, handle: LocalHandle) -> None:
            require_sockets(handle.spec.runtime, "a mount of type ssh")
            listener, stream = listen_inside(handle.channel(), path)
            self._held.enter_context(stream)
            self._held.enter_context(closing(Acceptor(listener, relay, _AGENT_CONNECTIONS)))

        self.env.setdefault("SSH_AUTH_SOCK", path)
        self._later.append(serve)
        if options.keys() & _OWNED.keys():
            self._give(path, options, "600")

    @property
    def container(self) -> Container | None:
        """Its files keep their owners, and one mount may lie within another, as in a container."""
        return Container(HOSTNAME, "/", self._mounts) if self._mounts else None

    def finish(self, box: Sandbox, handle: LocalHandle) -> None:
        """Call it once the sandbox runs."""
        for work in self._later:
            work(box, handle)
