"""RUN: one command in a sandbox of its own, and the layer that it leaves."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pinfold.backends.local import origin
from pinfold.backends.local.backend import LocalBackend
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.network import lacked_network
from pinfold.backends.local.snapshots import Unstored
from pinfold.build.dockerfile import Step
from pinfold.build.mounts import Mounts
from pinfold.build.scope import BuildScope
from pinfold.build.settings import StageConfig
from pinfold.client.blocking import Process, Sandbox, wrap_sandbox
from pinfold.client.sandbox import sandbox_over
from pinfold.concurrency.cancellation import Cancellable
from pinfold.concurrency.waiting import drive
from pinfold.host.state import state_dir
from pinfold.rootfs.plan import Container, Extras
from pinfold.spec.errors import ImageError, printable
from pinfold.spec.sandbox import Spec, make_spec
from pinfold.spec.settings import NETWORK, having

_SCRIPT = "/dev/shm/.heredoc"  # Not in the root, so not in the layer.
_TAIL = 30
_LONGEST_LINE = 2000


@contextmanager
def sandbox(
    spec: Spec, image: str | None, site: BuildScope, container: Container | None = None
) -> Iterator[tuple[Sandbox, LocalHandle]]:
    # With the root as the workspace, there is no /workspace unless the Dockerfile makes one.
    source = Unstored(origin.bare(image, workspace="/")) if image else None
    extras = (site.extras or Extras())._replace(container=container)
    handle = LocalBackend().create(spec, source, extras=extras)
    with wrap_sandbox(drive(sandbox_over(handle).__aenter__())) as box, site.watch(handle):
        yield box, handle


def finish(
    step: Step, process: Process, handle: LocalHandle, say: Callable[[str], None] | None
) -> None:
    """Wait for a step's command, and raise if it fails."""
    tail: deque[str] = deque(maxlen=_TAIL)

    def hear(line: str) -> None:
        tail.append(line)
        if say:
            say(line)

    # Closing waits, which whoever cancels must not.
    with Cancellable(lambda: threading.Thread(target=handle.close).start()):
        _relay(process, hear)
        result = process.wait()
    if not result.ok:
        cause = "" if result.cause == "exited" else f" ({result.cause})"
        message = f"{printable(step.text, 200)} ended with exit code {result.exit_code}{cause}"
        if lacked_network(handle.spec, handle.instance):
            own = step.flags.get("network") == "none"
            flag = "remove its --network=none" if own else "give --allow HOST or --network open"
            message += f"; it tried to use the network and has none, so {flag}"
        raise ImageError("\n  ".join([message, *tail]), "build_failed")


def run(
    step: Step,
    image: str,
    settings: StageConfig,
    options: Mapping[str, Any],
    holder: str,
    say: Callable[[str], None] | None,
    site: BuildScope,
    mounts: Mounts,
) -> list[str]:
    """Gives the new layer's folder, which lasts as long as `holder`."""
    if step.flags.get("network") == "none":
        online = [row.name for row in having(NETWORK)]
        options = {name: value for name, value in options.items() if name not in online}
    env = {**options.get("env", {}), **settings.variables}
    spec = make_spec(**{**options, "env": env, "user": settings.user})
    with sandbox(spec, image, site, mounts.container) as (box, handle):
        mounts.finish(box, handle)
        command = _command(step, settings, box)
        finish(step, box.start(command, cwd=settings.workdir, env=mounts.env), handle, say)
        record = handle.history().capture(holder, durable=False)
    return origin.stack(record, state_dir(), "root")


def _command(step: Step, settings: StageConfig, box: Sandbox) -> list[str]:
    if not step.heredocs:
        return settings.command(step.args, step.is_json)
    if not (script := step.heredoc(step.args[0])):
        documents = "".join(f"{heredoc.text}{heredoc.name}\n" for heredoc in step.heredocs)
        return settings.command([f"{step.args[0]}\n{documents}"], False)
    if not script.body.startswith("#!"):
        return settings.command([script.body], False)
    box.rootfs.write(_SCRIPT, script.body, mode=0o755)
    return [_SCRIPT]


def _relay(process: Process, say: Callable[[str], None]) -> None:
    def finish(line: bytes) -> None:
        last = line.rstrip(b"\r").rpartition(b"\r")[2]  # All that a terminal would be left with.
        say(printable(last.decode(errors="replace").expandtabs(), _LONGEST_LINE))

    partial = {"stdout": b"", "stderr": b""}
    for stream, data in process:
        *lines, rest = (partial[stream] + data).split(b"\n")
        partial[stream] = rest[-4 * _LONGEST_LINE :]
        for line in lines:
            finish(line)
    for rest in filter(None, partial.values()):
        finish(rest)
