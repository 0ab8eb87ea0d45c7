"""A tenant's images on a server, as the library uses them. Everything here blocks."""

from __future__ import annotations

import base64
import builtins
import itertools
import json
import os
import tarfile
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any, BinaryIO

from pinfold.backends.remote import convert
from pinfold.backends.remote.transport import Transport, refusal
from pinfold.build import dockerfile
from pinfold.build.context import read_context
from pinfold.concurrency import cancellation
from pinfold.spec.errors import ImageError, InvalidError, PinfoldWarning, printable
from pinfold.spec.images import BuildRequest, ImageEvent, ImageInfo, Listener, Login
from pinfold.spec.network import Network, Policy
from pinfold.spec.runtimes import DEFAULT
from pinfold.spec.sandbox import make_spec
from pinfold.spec.settings import SERVER, having

_PATH = "/pinfold/images"


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code = "image_not_found" if isinstance(error, FileNotFoundError) else "image_io"
        raise ImageError(f"cannot {printable(doing)}: {error.strerror}", code) from None


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    while data := file.read(1 << 20):
        cancellation.check()
        yield data


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _info(row: dict[str, Any]) -> ImageInfo:
    about = {key: row[key] for key in ("id", "platform", "layers", "size", "config")}
    added = datetime.fromisoformat(row["addedAt"]).timestamp()
    return ImageInfo(**about, names=tuple(row["names"]), added=added)


class RemoteImages:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def _work(
        self, verb: str, asked: dict[str, Any], told: Listener | None, data: Iterable[bytes] = ()
    ) -> Any:
        """The request is a line of JSON and then `data`. Each line of the answer is JSON."""
        body = itertools.chain([json.dumps(asked).encode() + b"\n"], data)
        with self._transport.stream("POST", f"{_PATH}/{verb}", body) as reply:
            for line in reply.iter_lines():
                cancellation.check()  # The server sends a blank line each second.
                match json.loads(line or "null"):
                    case {"event": event} if told:
                        told(ImageEvent(**event | {"text": printable(event["text"], 2000)}))
                    case {"warning": text}:
                        warnings.warn(printable(text), PinfoldWarning, stacklevel=2)
                    case {"error": error, "status": status, "class": kind}:
                        raise refusal(status, json.dumps(error).encode(), kind, lines=True)
                    case {"result": result}:
                        return result
        raise self._transport.unreachable("its answer was cut short")

    def build(self, request: BuildRequest, listener: Listener | None) -> ImageInfo:
        local = request.sandbox.keys() - {row.name for row in having(SERVER)}
        for name in sorted(local | ({"ssh"} if request.ssh else set())):
            raise InvalidError(f"a build on a server does not take {name}")
        spec = make_spec(**request.sandbox, runtime=DEFAULT)
        if (network := spec.network or Network()).mode == "host":
            raise InvalidError("a server does not share its network", "network_mode_invalid")
        context = read_context(request)
        dockerfile.parse(context.dockerfile)  # Before the context is sent.
        asked = {
            "dockerfile": _text(context.dockerfile),
            "tags": request.names,
            "args": request.arguments,
            "target": request.target,
            "labels": request.labels,
            "cache": request.cache,
            "pull": request.pull,
            "logins": request.logins,
            "buildSecrets": {id: _text(value) for id, value in request.secrets.items()},
            "resourceLimits": convert.limits_json(spec.limits, None),
            "networkPolicy": convert.policy_json(network.policy or Policy()),
            "vault": spec.vault and convert.vault_json(spec.vault),
            "env": dict(spec.vault.variables) if spec.vault else {},
        }
        with tempfile.TemporaryFile() as tar:
            context.pack(tar)
            tar.seek(0)
            return _info(self._work("build", asked, listener, _chunks(tar)))

    def pull(
        self, name: str, platform: str | None, login: Login | None, listener: Listener | None
    ) -> ImageInfo:
        asked = {"name": name, "platform": platform, "login": login}
        return _info(self._work("pull", asked, listener))

    def push(self, name: str, login: Login | None, listener: Listener | None) -> str:
        return str(self._work("push", {"name": name, "login": login}, listener))

    def load(
        self,
        source: str | BinaryIO,
        name: str | None,
        select: str | None,
        platform: str | None,
        listener: Listener | None,
    ) -> builtins.list[ImageInfo]:
        with _explained("read the image"), ExitStack() as files:
            if not isinstance(source, str):
                file = source
            elif os.path.isdir(source):
                file = files.enter_context(tempfile.TemporaryFile())
                with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
                    tar.add(source, ".", filter=_ours_as_roots)
                file.seek(0)
            else:
                file = files.enter_context(open(source, "rb"))
            asked = {"name": name, "select": select, "platform": platform}
            return [*map(_info, self._work("load", asked, listener, _chunks(file)))]

    def save(self, ref: str, target: str | BinaryIO) -> None:
        with (
            self._transport.stream("GET", f"{_PATH}/archive", ref=ref) as reply,
            _explained("write the export"),
            ExitStack() as files,
        ):
            file = files.enter_context(open(target, "wb")) if isinstance(target, str) else target
            try:
                for data in reply.iter_bytes():
                    cancellation.check()
                    file.write(data)
            except BaseException:
                if isinstance(target, str) and os.path.isfile(target):
                    os.unlink(target)
                raise

    def tag(self, ref: str, name: str) -> None:
        self._transport.call("POST", f"{_PATH}/tag", {"ref": ref, "name": name})

    def get(self, ref: str) -> ImageInfo:
        return _info(self._transport.call("GET", f"{_PATH}/details", ref=ref)["items"][0])

    def list(self) -> builtins.list[ImageInfo]:
        return [*map(_info, self._transport.call("GET", f"{_PATH}/details")["items"])]

    def remove(self, ref: str, force: bool) -> builtins.list[str]:
        return [*self._transport.call("DELETE", _PATH, ref=ref, force=force)["removed"]]


def _ours_as_roots(info: tarfile.TarInfo) -> tarfile.TarInfo:
    """As a local import has it."""
    if hasattr(os, "getuid"):
        info.uid, info.gid = (
            info.uid * (info.uid != os.getuid()),
            info.gid * (info.gid != os.getgid()),
        )
    return info
