"""Making images: from a Dockerfile, or from a container."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pinfold.api.docker import config as configs
from pinfold.api.docker import images, schema
from pinfold.api.docker.attachments import LOOK_AGAIN
from pinfold.api.docker.engine import Call, route
from pinfold.api.docker.http import ApiError, bad, parse_json
from pinfold.api.docker.schema import Json, require_one_of
from pinfold.api.docker.uploads import spooled
from pinfold.backends.local import origin
from pinfold.build import builder, dockerfile
from pinfold.build.scope import BuildScope
from pinfold.build.settings import StageConfig
from pinfold.build.uploads import unpack_context
from pinfold.concurrency import cancellation
from pinfold.images import reference
from pinfold.images.model import Progress
from pinfold.keeper import scratch
from pinfold.rootfs.mount import within
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import printable
from pinfold.spec.images import BuildRequest, ImageEvent

_BUILD = """
    t dockerfile q nocache pull rm forcerm buildargs labels target platform networkmode version
    memory memswap cachefrom session buildid
"""
_OF_AN_IMAGE = (
    "User Env Cmd Entrypoint WorkingDir StopSignal Labels ExposedPorts Volumes Healthcheck Shell"
)


def _document(call: Call, name: str, shape: object) -> Any:
    return schema.read(shape, parse_json(name, call.text(name) or "null"), name)


def _sandbox(call: Call) -> Json:
    """The settings of each RUN."""
    spec, mode = call.terms.spec, call.text("networkmode")
    require_one_of("networkmode", mode, "default", "bridge", "none", why=configs.OWN_NAMESPACES)
    own: Json = spec.limits._asdict() | {"runtime": spec.runtime}
    own["memory"] = min(filter(None, (own["memory"], call.number("memory"))), default=None)
    if spec.network and spec.network.policy and mode != "none":
        own |= {"network": spec.network.policy, "secrets": spec.vault or ()}
        own |= {"allow_private": spec.allow_private, "audit": spec.audit}
    return own


def _site(call: Call) -> BuildScope:
    engine = call.engine
    given = schema.read(
        {str: images.LOGIN}, images.from_header(call, "X-Registry-Config"), "X-Registry-Config"
    )
    logins = {
        reference.canonical_registry(host.split("//")[-1].split("/")[0]): each
        for host, each in given.items()
    }

    def resolve(name: str, request: BuildRequest, _: Progress | None) -> str:
        if reference.id_prefix(name):
            return engine.images.get(name).id
        if not request.pull:
            with suppress(ApiError):
                return engine.images.get(name).id
        login = logins.get(reference.parse(name).registry)
        report = None if call.flag("q") else images.progress(call, "Pull complete")
        return images.pull(call, name, (login and images.login_from(login)) or None, report).id

    extras = Extras(environ=call.terms.route.environ)
    if lender := engine.lender:
        return BuildScope(
            engine.owner, resolve, extras=extras._replace(nest=lender.nest), watch=lender.watch
        )
    if engine.owner:
        raise ApiError(409, "sandbox_stopped", "the sandbox is stopping")
    return BuildScope("", resolve, extras=extras)


@contextmanager
def _until_gone(call: Call) -> Iterator[None]:
    """This thread's work is called off when its client goes."""
    cancellation.this_thread.cancellation = work = cancellation.Cancellation()
    over = threading.Event()

    def watch() -> None:
        while not over.wait(LOOK_AGAIN):
            if call.is_gone:
                return work.cancel()
        return None

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        cancellation.this_thread.cancellation = None


def _dockerfile(context: str, name: str) -> str:
    name = name or "Dockerfile"
    name = (
        name.lower() if name == "Dockerfile" and not os.path.lexists(f"{context}/{name}") else name
    )
    path = os.path.realpath(f"{context}/{name}") if "\0" not in name else ""
    if not (within(path, context) and os.path.isfile(path)):
        raise bad(f"Cannot locate specified Dockerfile: {printable(name)}")
    return path


@route("POST /build", _BUILD)
def build(call: Call) -> None:
    engine, quiet = call.engine, call.flag("q")
    require_one_of(
        "version", call.text("version"), "1", why="set DOCKER_BUILDKIT=0 for the classic builder"
    )
    images.require_platform(call.text("platform"))
    configs.check_swap(call.number("memory"), call.number("memswap"))
    names = [str(reference.parse_tag(name)) for name in call.query.get("t", ())]
    arguments = _document(call, "buildargs", {str: schema.Maybe(str)})

    def listen(event: ImageEvent) -> None:
        step = f"Step {event.done}/{event.total} : {event.text}"
        lines = {"step": step, "cached": " ---> Using cache", "output": event.text}
        if not quiet and event.kind in lines:
            call.tell({"stream": lines[event.kind] + "\n"})

    request = BuildRequest(
        context="",
        arguments={name: value for name, value in arguments.items() if value is not None},
        target=call.text("target") or None,
        labels=_document(call, "labels", {str: str}),
        cache=not call.flag("nocache"),
        pull=call.flag("pull"),
        sandbox=_sandbox(call),
    )
    with scratch.temporary() as work, _until_gone(call):
        os.mkdir(context := f"{os.path.realpath(work)}/context")
        with spooled(call, work) as file:
            unpack_context(file, context)
        request = request._replace(
            context=context, file=_dockerfile(context, call.text("dockerfile"))
        )
        id = builder.build(request, listen, _site(call)).id
    for name in names or [""]:
        engine.images.add(id, name)
    call.tell({"aux": {"ID": id}})
    call.tell({"stream": f"{id}\n" if quiet else f"Successfully built {id[7:19]}\n"})
    for name in names:
        engine.events.add("image", "tag", id, {"name": name})
        if not quiet:
            call.tell({"stream": f"Successfully tagged {name}\n"})


def _change(config: Json, instructions: list[str]) -> None:
    stages = dockerfile.parse(os.fsencode("\n".join(["FROM scratch", *instructions]))).stages
    settings = StageConfig({"config": config}, {})
    for step in (*stages[0].steps, *(stage.start for stage in stages[1:])):
        if step.name in ("FROM", "RUN", "COPY", "ADD", "ARG", "ONBUILD"):
            raise bad(f"{step.name} is not a valid change")
        settings.apply(step)


@route("POST /commit", "container repo tag comment author pause changes")
def commit(call: Call) -> None:
    engine, container = call.engine, call.engine.find(call.text("container"))
    name = images.name_from(call) and str(reference.parse_tag(images.name_from(call)))
    given = schema.read(configs.CONFIG, call.json())
    configs.complete(given, container.config)
    config = {key: given[key] or None for key in _OF_AN_IMAGE.split()}
    _change(config, call.query.get("changes", []))
    step = {"created_by": " ".join(configs.command(container.config))}
    step |= {key: call.text(key) for key in ("comment", "author") if call.text(key)}
    with scratch.temporary() as work, engine.using(container.sandbox) as resident:
        with resident.files() as handle:
            record = handle.history().capture(work, durable=False)
        stack = origin.stack(record, engine.state, "root")
        id = engine.images.store.commit(
            container.definition["image"], stack, config, None, [step]
        ).id
    engine.images.add(id, name)
    engine.announce(container, "commit")
    call.answer(201, {"Id": id})
