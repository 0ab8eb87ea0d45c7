"""A template is settings, with a snapshot of a sandbox that started with them and became ready."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Mapping
from functools import partial

from pinfold.service.managed import entrypoint
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node import checks
from pinfold.service.records.database import persist
from pinfold.service.records.model import SandboxTemplate, TemplateRecord, new_id
from pinfold.service.records.states import Status
from pinfold.service.resources import snapshots
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.resources.sandboxes import Sandboxes
from pinfold.service.resources.snapshots import Snapshots
from pinfold.service.routing import Router, declinable
from pinfold.service.tasks import Tasks, explained
from pinfold.spec.errors import InvalidError, PinfoldError

_PROBE = r"(?s)cmd://([^\0]+)|tcp://(?:127\.0\.0\.1|localhost):([1-9][0-9]{0,4})"
_PROBE_SECONDS = 60
_BUILDS = "pinfold/builds"
_AGENT_PORT = "44772"  # Clients name execd's, which is ready when the sandbox is.


class TenantTemplates:
    def __init__(
        self,
        lifecycle: Lifecycle,
        sandboxes: Sandboxes,
        snapshots: Snapshots,
        router: Router,
        tasks: Tasks,
    ) -> None:
        self._life, self._sandboxes, self._snapshots = lifecycle, sandboxes, snapshots
        self._node, self._router, self._tasks = lifecycle.node, router, tasks
        self._rows = self._node.store.templates
        self._builds: dict[str, asyncio.Task[None]] = {}

    async def create(
        self,
        tenant: str,
        template: SandboxTemplate,
        *,
        probe: str | None = None,
        warmup: int | None = None,
        metadata: Mapping[str, str],
        remarks: Mapping[str, str],
    ) -> TemplateRecord:
        """`probe` has `warmup` seconds to pass. With no probe, the build waits for that long."""
        if probe is not None and not re.fullmatch(_PROBE, probe):
            raise InvalidError("a readiness probe is cmd://COMMAND or tcp://127.0.0.1:PORT")
        checks.check_metadata(metadata)
        record = TemplateRecord(
            id=f"tpl_{new_id()}",
            tenant=tenant,
            node=self._node.store.node,
            state="Building",
            template=template,
            probe=probe,
            warmup=warmup,
            metadata=dict(metadata),
            remarks=dict(remarks),
        )
        request = template.request().but(
            timeout=min(self._node.settings.max_timeout or 7200, 7200),
            metadata={_BUILDS: record.id},
        )
        await self._router.place(tenant, request, None)
        async with self._snapshots.counting:
            with declinable():
                await self._snapshots.require_room(tenant)
            managed = await self._sandboxes.begin(tenant, request)
            try:
                await self._rows.add(record, self._snapshots.guard(tenant))
            except PinfoldError:
                await self._life.end(managed, Status.TERMINATED, "user_delete", "refused")
                raise
        self._builds[record.id] = self._tasks.spawn(self._build(record, managed))
        return record

    async def _build(self, record: TemplateRecord, managed: ManagedSandbox) -> None:
        try:
            await self._sandboxes.reach_public(managed.id)
            await _until_ready(managed, record.probe, record.warmup)
            async with self._sandboxes.holding(record.tenant, managed.id, Status.RUNNING):
                taken = await managed.box.snapshot(snapshots.stored_name(record.id))
            outcome = {"state": "Succeeded", **await self._node.pack(taken)}
        except Exception as error:
            message = managed.record.message or str(explained(error))
            outcome = {"state": "Failed", "message": message}
        finally:
            await self._life.end(managed, Status.TERMINATED, "user_delete", "built")
        record = record.but(**outcome, changed=time.time())
        await persist(lambda: self._rows.update(record))
        del self._builds[record.id]

    async def delete(self, tenant: str, id: str) -> None:
        record = await self._rows.get(tenant, id)
        if record.state == "Building":
            await self._router.defer(record)
        if build := self._builds.pop(id, None):
            build.cancel()
            await asyncio.wait([build])
            record = await self._rows.get(tenant, id)
        await self._snapshots.remove(self._rows, record)

    async def recover(self) -> None:
        for record in await self._rows.unended(node=self._node.store.node, state="Building"):
            for managed in list(self._life.managed.values()):
                if managed.record.metadata.get(_BUILDS) == record.id:
                    await self._life.end(managed, Status.TERMINATED, "user_delete", "interrupted")
            await snapshots.discard(record.id, None)
            await self._rows.update(record.but(state="Failed", message=snapshots.INTERRUPTED))


async def _until_ready(managed: ManagedSandbox, probe: str | None, warmup: int | None) -> None:
    if not (match := re.fullmatch(_PROBE, probe or "")):
        return await asyncio.sleep(warmup or 0)
    attempt = partial(_try_probe, managed, match[1], match[2])
    return await entrypoint.until_ready("the readiness probe", warmup or _PROBE_SECONDS, attempt)


async def _try_probe(managed: ManagedSandbox, command: str | None, port: str) -> str:
    if command:
        return await entrypoint.try_command(managed, command)
    try:
        if port != _AGENT_PORT:
            (await managed.box.connect(int(port))).close()
    except (PinfoldError, OSError) as error:
        if isinstance(error, InvalidError) or not managed.handle.alive:
            raise
        return f"nothing listens on port {port}"
    return ""
