"""Pulling an image: layers download side by side, and unpack in order as they arrive."""

from __future__ import annotations

import hashlib
import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeVar

from pinfold.concurrency.cancellation import Cancellable
from pinfold.images import limits, manifest
from pinfold.images.credentials import Login
from pinfold.images.endpoints import Route, routed
from pinfold.images.intake import Intake
from pinfold.images.layout import hex_of, unlink
from pinfold.images.manifest import Blob, ImagePlan, Layer
from pinfold.images.reference import Reference
from pinfold.images.registry import Repository
from pinfold.images.transport import TransientError
from pinfold.spec.errors import ImageError

T = TypeVar("T")

PARALLEL = 4


def pull_image(
    intake: Intake,
    wanted: Reference,
    platform: str | None,
    login: tuple[str, str] | None,
    route: Route | None = None,
    hold: str | None = None,
) -> str:
    platform, intake.shown = manifest.wanted_platform(platform), set() if hold else None
    given = Login("the caller", *login) if login else None
    stop = threading.Event()
    try:
        with ExitStack() as stack:
            stack.enter_context(Cancellable(stop.set))
            sources = []
            for endpoint in routed(wanted.registry, route):
                # A login is for the registry that the caller named, never for its mirrors.
                source = Repository(endpoint, wanted, None if endpoint.mirror else given, stop)
                sources.append(stack.enter_context(closing(source)))
            at, plan = _first(sources, lambda source: _resolve(source, wanted, platform), stop)
            plan = intake.begin(plan)
            downloads = _Downloads(intake, sources[at:], plan.layers, stop)
            stack.callback(downloads.close)
            intake.unpack(plan.layers, downloads.wait)
    except ImageError as error:
        raise ImageError(f"cannot pull {wanted}: {error}", error.code) from None
    return intake.publish(
        plan, {"holds": hold} if hold else {"pulled": wanted.full, "names": wanted.full}
    )


def _first(
    sources: list[Repository], get: Callable[[Repository], T], stop: threading.Event
) -> tuple[int, T]:
    """What the first source that can gives, and which it was. The last one's failure counts."""
    passed_over = ""
    for at, source in enumerate(sources[:-1]):
        try:
            return at, get(source)
        except ImageError as error:
            if stop.is_set():
                raise
            passed_over += f"; before that, the mirror {source.endpoint.host} failed: {error}"
    try:
        return len(sources) - 1, get(sources[-1])
    except ImageError as error:
        raise ImageError(f"{error}{passed_over}", error.code) from None


def _resolve(source: Repository, wanted: Reference, platform: str) -> ImagePlan:
    def read(kind: str, blob: Blob) -> bytes:
        limit = limits.MAX_MANIFEST if kind == "manifests" else limits.MAX_CONFIG
        return source.document(kind, blob.digest, limit)

    top = source.document("manifests", wanted.version, limits.MAX_MANIFEST)
    if wanted.digest:
        manifest.check_digest(top, wanted.digest)
    return manifest.resolve(top, platform, read)


class _Downloads:
    def __init__(
        self, intake: Intake, sources: list[Repository], layers: list[Layer], stop: threading.Event
    ) -> None:
        self._intake = intake
        self._sources = sources
        self._stop = stop
        missing = {layer.digest: layer for layer in layers if not intake.has(layer)}
        self._queue = deque(missing.values())
        self._pending = set(missing)
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        # Daemons, so that Ctrl-C need not wait for a stalled connection to time out.
        self._threads = [
            threading.Thread(target=self._work, name="pinfold-pull", daemon=True)
            for _ in range(min(PARALLEL, len(missing)))
        ]
        for thread in self._threads:
            thread.start()

    def wait(self, layer: Layer) -> None:
        with self._changed:
            while not (self._error or layer.digest not in self._pending or self._stop.is_set()):
                self._changed.wait(0.1)
            if self._stop.is_set():
                raise ImageError("the pull was called off", "registry_unreachable")
            if self._error:
                raise self._error

    def close(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + 1
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._queue or self._error or self._stop.is_set():
                    return
                layer = self._queue.popleft()
            failure = None
            try:
                self._fetch(layer)
            except BaseException as error:
                failure = error
            with self._changed:
                self._error = self._error or failure
                self._pending.remove(layer.digest)
                self._changed.notify_all()

    def _fetch(self, layer: Layer) -> None:
        layout = self._intake.layout
        with layout.turn(f"download:{layer.digest}"):
            if self._intake.has(layer) or self._stop.is_set():
                return
            path = f"{layout.root}/partial/{hex_of(layer.digest)}"
            try:
                with open(path, "a+b") as file:
                    partial = _Partial(self._intake, layer, file, self._stop)
                    _first(self._sources, partial.complete, self._stop)
                self._intake.adopt(path, layer.digest)
            finally:
                if os.path.exists(path) and not os.path.getsize(path):
                    unlink(path)


class _Partial:
    """One layer on its way in, perhaps continued from what an earlier process left."""

    def __init__(
        self, intake: Intake, layer: Layer, file: io.BufferedRandom, stop: threading.Event
    ) -> None:
        self._intake = intake
        self._layer = layer
        self._file = file
        self._stop = stop
        self._name = f"layer {hex_of(layer.digest)[:12]}"
        file.seek(0)
        self._hash = hashlib.file_digest(file, "sha256")
        self._size = file.tell()

    def complete(self, source: Repository) -> None:
        # What was here already may be the bad part, so it earns one more try, from the start.
        for _ in range(2 if self._size else 1):
            source.retrying(lambda: self._receive(source), lambda: self._size)
            if self._matches():
                return
            self._restart()
        message = f"{self._name} from {source.endpoint.host} does not match its digest"
        raise ImageError(message, "layer_corrupt")

    def _matches(self) -> bool:
        expected = (self._layer.size, hex_of(self._layer.digest))
        return (self._size, self._hash.hexdigest()) == expected

    def _restart(self) -> None:
        self._file.truncate(0)
        self._hash, self._size = hashlib.sha256(), 0

    def _receive(self, source: Repository) -> None:
        if self._size >= self._layer.size:
            return
        for offset, chunk in source.blob(self._layer.digest, self._size):
            if self._stop.is_set():
                raise ImageError("the pull was called off", "registry_unreachable")
            if offset != self._size:
                self._restart()
            self._size += len(chunk)
            if self._size > self._layer.size:
                return
            self._file.write(chunk)
            self._file.flush()
            self._hash.update(chunk)
            self._intake.report(self._layer, "downloading", self._size)
        if self._size < self._layer.size:
            raise TransientError(f"{self._name} is shorter than its manifest says", "layer_corrupt")
