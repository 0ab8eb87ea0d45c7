"""Building a Dockerfile's stages, a step at a time.

Each step that changes files becomes an image, which the store remembers under a key made of the
image before it, the config so far, and what the step runs or copies.
"""

from __future__ import annotations

import errno
import glob
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

from pinfold.backends.local import origin
from pinfold.build import copying, dockerfile, fetching, modes, mounts, running
from pinfold.build.context import read_context
from pinfold.build.dockerfile import Dockerfile, Step, at, invalid
from pinfold.build.scope import BuildScope, stored, turn
from pinfold.build.settings import StageConfig, absolute
from pinfold.build.stages import BuildPlan, declare
from pinfold.concurrency import cancellation
from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.images import limits, reference
from pinfold.images.model import Image, Lease
from pinfold.images.unpack import Source, unpack_layers
from pinfold.keeper import scratch
from pinfold.spec.checks import check_env
from pinfold.spec.errors import ImageError, PinfoldWarning, printable
from pinfold.spec.images import BuildRequest, ImageEvent, Listener, layer_progress
from pinfold.spec.sandbox import make_spec

_CACHE_FORMAT = 1
# Docker passes these to RUN without an ARG, and leaves them out of the cache's keys.
_PROXIES = re.compile(r"(HTTP|HTTPS|FTP|NO|ALL)_PROXY", re.IGNORECASE)


def build(
    request: BuildRequest, listener: Listener | None = None, site: BuildScope | None = None
) -> Image:
    for name in request.names:
        reference.parse_tag(name)
    make_spec(**request.sandbox)
    context = read_context(request)
    file = dockerfile.parse(context.dockerfile)
    for message in unused_arguments(request, file):
        warnings.warn(message, PinfoldWarning, stacklevel=2)
    request = request._replace(context=context.folder)
    return run(request, file, context.ignore, listener, site or BuildScope())


def unused_arguments(request: BuildRequest, file: Dockerfile) -> list[str]:
    """A warning for each."""
    plan = BuildPlan(file, check_env(request.arguments), request.target)
    unused = (n for n in request.arguments.keys() - plan.declared if not _PROXIES.fullmatch(n))
    return [f"the Dockerfile has no ARG {printable(name, 80)}" for name in sorted(unused)]


def run(
    request: BuildRequest,
    file: Dockerfile,
    ignore: str,
    listener: Listener | None,
    site: BuildScope,
) -> Image:
    """For a Dockerfile that has been read."""
    plan = BuildPlan(file, check_env(request.arguments), request.target)
    with ExitStack() as leases:
        return _Build(request, plan, ignore, leases, listener, site).run()


class _Work:
    """A stage in the making: its last image, and what has been set since."""

    def __init__(self, index: int, lease: Lease, arguments: Mapping[str, str]) -> None:
        self.index, self.lease = index, lease
        self.settings = StageConfig(lease.image.config.raw, arguments)
        self.history: list[dict[str, Any]] = []


class _Build:
    def __init__(
        self,
        request: BuildRequest,
        plan: BuildPlan,
        ignore: str,
        leases: ExitStack,
        listener: Listener | None,
        site: BuildScope,
    ) -> None:
        self._listener = listener
        self._site = site
        self._bases: dict[str, str] = {}
        self._request = request
        self._plan = plan
        self._ignore = ignore
        self._leases = leases
        self._store = origin.image_store(state_dir())
        self._built: dict[int, _Work] = {}
        self._count = 0
        proxies = {k: v for k, v in request.arguments.items() if _PROXIES.fullmatch(k)}
        self._options = {**request.sandbox, "env": proxies}

    def run(self) -> Image:
        for index in self._plan.order:
            self._stage(index)
        image = self._built[self._plan.order[-1]].lease.image
        for name in self._request.names:
            self._store.tag(image.id, name)
        return image

    def _tell(self, kind: str, text: str = "") -> None:
        if self._listener:
            done, total = self._count, self._plan.length
            self._listener(ImageEvent(kind=kind, text=text, layer="", done=done, total=total))

    def _announce(self, step: Step) -> None:
        cancellation.check()
        self._count += 1
        self._tell("step", printable(step.text, 200))

    def _stage(self, index: int) -> _Work:
        """A base image's trigger may need one that the plan did not."""
        if index in self._built:
            return self._built[index]
        self._announce((stage := self._plan.stages[index]).start)
        with at(stage.start.line):
            base = self._plan.source(stage.start, stage.start.args[0], index)
            inherited = self._stage(base).settings.arguments if isinstance(base, int) else {}
            self._built[index] = work = _Work(index, self._lease(base), inherited)
            triggers = work.settings.document["config"].pop("OnBuild", None) or []
            first = dockerfile.triggered(triggers, stage.start.line) if triggers else []
        self._plan.length += len(first)
        for step in (*first, *stage.steps):
            self._announce(step)
            with at(step.line):
                self._step(work, step)
        if stage is self._plan.stages[self._plan.order[-1]] and self._request.labels:
            work.settings.label(self._request.labels)
            work.history.append({"created_by": "LABEL", "empty_layer": True})
        if work.history:
            self._once(work, self._key(work), list)
        return work

    def _lease(self, source: int | str) -> Lease:
        if isinstance(source, int):
            source = self._stage(source).lease.image.id
        elif source == "scratch":
            with turn(key := _digest("scratch")):
                found = self._store.recall(key) or self._store.commit(None, [], {}, cache_key=key)
            source = found.id
        else:
            if source not in self._bases:
                resolve = self._site.resolve or stored
                self._bases[source] = resolve(source, self._request, layer_progress(self._listener))
            source = self._bases[source]
        return self._leases.enter_context(self._store.acquire(source))

    def _step(self, work: _Work, step: Step) -> None:
        settings = work.settings
        if "fresh" in step.flags:  # No Dockerfile can say so, but an E2B template can.
            self._request = self._request._replace(cache=False)
        if step.name == "ARG":
            declare(step, settings.arguments, settings.env, self._plan.given, self._plan.shared)
        elif step.name == "RUN":
            self._run(work, step)
        elif step.name in ("COPY", "ADD"):
            self._add(work, step)
        else:
            settings.apply(step)
            if step.name == "WORKDIR":
                folder = self._blank_copy(work, settings.workdir + "/")
                folder["user"] = settings.user
                self._copy(work, step, folder)
            else:
                work.history.append({"created_by": step.text, "empty_layer": True})

    def _run(self, work: _Work, step: Step) -> None:
        work.history.append({"created_by": step.text})
        image, settings, site = work.lease.image.id, work.settings, self._site
        wanted = mounts.parse(step, settings.variables)
        with scratch.temporary() as holder, ExitStack() as held:
            binds = [each for each in wanted if each["type"] == "bind"]
            bound = [
                self._bound(work, step, each, f"{holder}/bind-{n}") for n, each in enumerate(binds)
            ]

            def run() -> list[str]:
                say = (lambda line: self._tell("output", line)) if self._listener else None
                copies = [unpack() for _, unpack in bound]
                own = mounts.Mounts(
                    wanted, copies, settings.workdir, self._request, site.scope, holder, held
                )
                return running.run(step, image, settings, self._options, holder, say, site, own)

            key = self._key(
                work, step.heredocs, settings.arguments, *(digest for digest, _ in bound)
            )
            if self._once(work, key, run):
                self._tell("cached")

    def _bound(
        self, work: _Work, step: Step, options: mounts.Options, folder: str
    ) -> tuple[str, Callable[[], str]]:
        """A digest of a bind's source, and a function that gives the path of a copy of it."""
        copy = self._blank_copy(work, "/bound")
        os.mkdir(empty := f"{folder}.empty")
        copy["onto"], copy["patterns"] = [empty], [options.get("source") or "."]
        self._take_from(copy, work, step, options.get("from"))
        if not (digests := owner(copying.write_tar, copy, f"{folder}.tar")):
            raise invalid(
                f"nothing matches the mount's source {printable(copy['patterns'][0], 200)}"
            )
        return digests[1], lambda: f"{_unpack(copy, f'{folder}.tar', digests[0], folder)}/bound"

    def _take_from(self, copy: copying.Copy, work: _Work, step: Step, name: str | None) -> None:
        if name:
            copy["stack"] = self._lease(self._plan.source(step, name, work.index)).layers
            copy["ignore"] = None

    def _blank_copy(self, work: _Work, destination: str) -> copying.Copy:
        return copying.Copy(
            onto=work.lease.layers,
            stack=[self._request.context],
            ignore=self._ignore,
            patterns=[],
            documents=[],
            destination=destination,
            unpack=False,
            user=None,
            mode="",
            parents=False,
            excluded="",
            limit=limits.layer_bytes(),
        )

    def _copy_for(self, work: _Work, step: Step) -> copying.Copy:
        variables = work.settings.variables
        given = step.expand(step.args[-1], variables)
        slash = "/" if given.rpartition("/")[2] in ("", ".", "..") else ""
        copy = self._blank_copy(work, absolute(work.settings.workdir, given) + slash)
        for word in step.args[:-1]:
            if heredoc := step.heredoc(word):
                copy["documents"].append((heredoc.name, step.document(heredoc, variables)))
            else:
                copy["patterns"].append(step.expand(word, variables))
        copy["unpack"] = step.name == "ADD" and step.flags.get("unpack") != "false"
        copy["parents"] = step.flags.get("parents", "false") != "false"
        self._take_from(copy, work, step, step.flags.get("from"))
        copy["user"] = step.expand(step.flags.get("chown", ""), variables) or None
        excluded = step.flags.get("exclude", "").splitlines()
        copy["excluded"] = "\n".join(step.expand(each, variables) for each in excluded)
        if mode := step.expand(step.flags.get("chmod", ""), variables):
            modes.changed(mode, 0, False)
            copy["mode"] = mode
        return copy

    def _add(self, work: _Work, step: Step) -> None:
        copy = self._copy_for(work, step)
        urls = [
            each for each in copy["patterns"] if step.name == "ADD" and fetching.is_remote(each)
        ]
        checksum = step.expand(step.flags.get("checksum", ""), work.settings.variables)
        if checksum and len(copy["patterns"]) * len(urls) != 1:
            raise invalid("--checksum is for one source, which is a URL or a git repository")
        if urls and len(copy["patterns"]) > 1 and not copy["destination"].endswith("/"):
            raise invalid("with several sources, the destination must end with /")
        copy["patterns"] = [each for each in copy["patterns"] if each not in urls]
        if copy["patterns"] or copy["documents"]:
            self._copy(work, step, copy)
        for url in urls:
            with scratch.temporary() as holder:
                stack, path = fetching.fetch(step, url, checksum, self._options, holder, self._site)
                copy |= {"onto": work.lease.layers, "stack": stack, "ignore": None, "documents": []}
                copy |= {"patterns": [glob.escape(path)], "user": copy["user"] or "0"}
                copy["unpack"] = step.flags.get("unpack", "false") != "false"
                self._copy(work, step, copy)

    def _copy(self, work: _Work, step: Step, copy: copying.Copy) -> None:
        with scratch.temporary() as folder:
            tar, layer = f"{folder}/layer.tar", f"{folder}/layer"
            digests = owner(copying.write_tar, copy, tar)
            empty = {} if digests else {"empty_layer": True}
            work.history.append({"created_by": step.text, **empty})
            if digests is None:
                return
            key = self._key(work, digests[1])
            if self._once(work, key, lambda: [_unpack(copy, tar, digests[0], layer)]):
                self._tell("cached")

    def _key(self, work: _Work, *more: object) -> str:
        # With fewer ids, the same steps give files other owners.
        key = _digest(owner.ids, work.lease.image.id, work.settings.document, work.history, more)
        return _digest(self._site.scope, key) if self._site.scope else key

    def _once(self, work: _Work, key: str, make: Callable[[], list[str]]) -> bool:
        """Add the layers that `make` gives. True if the cache had them, or another build did."""
        with turn(key) if self._request.cache else nullcontext():
            found = self._store.recall(key) if self._request.cache else None
            base, document = work.lease.image.id, work.settings.document
            self._advance(
                work,
                found
                or self._store.commit(base, make(), document, None, work.history, cache_key=key),
            )
        return found is not None

    def _advance(self, work: _Work, image: Image) -> None:
        before, work.lease = work.lease, self._leases.enter_context(self._store.acquire(image.id))
        before.close()
        work.history = []


def _unpack(copy: copying.Copy, tar: str, digest: str, layer: str) -> str:
    try:
        source = Source(name="of this step", path=tar, diff_id=digest, objects=None, mode="none")
        owner(unpack_layers, copy["onto"], [(source, layer)], owner.ids, copy["limit"])
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        why = f"cannot write the layer: {error.strerror}"
        raise ImageError(why, "disk_full" if full else "image_io") from None
    return layer


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([_CACHE_FORMAT, *parts], sort_keys=True).encode()).hexdigest()
