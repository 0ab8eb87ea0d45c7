"""The routes for templates."""

from __future__ import annotations

from fastapi import APIRouter, Response

from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.opensandbox import convert, schema, views
from pinfold.api.opensandbox.convert import Page, PageSize
from pinfold.api.parsing import wanted_metadata
from pinfold.service.records.model import SandboxTemplate, TemplateRecord
from pinfold.service.records.store import Query

router = APIRouter(tags=["Templates"])

_NOT_PUBLISHED = "It is stored on this server as a snapshot. Nothing was sent to `publish`."


def _view(record: TemplateRecord) -> schema.FsbTemplate:
    asked = schema.CreateFsbTemplateRequest.model_validate_json(record.remarks["request"])
    message = _NOT_PUBLISHED if record.state == "Succeeded" else record.message or None
    return schema.FsbTemplate(
        **dict(asked),
        template_id=record.id,
        status=schema.FsbTemplateStatus(phase=record.state, message=message),
        created_at=views.moment(record.created),
        updated_at=views.moment(record.changed),
    )


@router.post("/templates", status_code=201, response_model=schema.FsbTemplate)
async def create_template(
    service: ServiceOf, tenant: TenantOf, body: schema.CreateFsbTemplateRequest
) -> Response:
    limits, gpus = convert.resources(body.resource_limits)
    entrypoint = tuple(body.entrypoint or ()) or None
    readiness = body.readiness or schema.FsbTemplateReadiness()
    record = await service.templates.create(
        tenant,
        SandboxTemplate(
            image=body.image, entrypoint=entrypoint, env=body.env or {}, limits=limits, gpus=gpus
        ),
        probe=readiness.probe,
        warmup=readiness.warmup_seconds,
        metadata=body.metadata or {},
        remarks={"request": body.model_dump_json()},
    )
    return views.answer(_view(record), 201)


@router.get("/templates", response_model=schema.ListFsbTemplatesResponse)
async def list_templates(
    service: ServiceOf,
    tenant: TenantOf,
    metadata: str | None = None,
    page: Page = 1,
    size: PageSize = 20,
) -> Response:
    query = Query((), wanted_metadata(metadata), None, page, size)
    records, total = await service.store.templates.page(tenant, query)
    items, pages = list(map(_view, records)), views.pagination(query, total)
    return views.answer(schema.ListFsbTemplatesResponse(items=items, pagination=pages))


@router.get("/templates/{template_id}", response_model=schema.FsbTemplate)
async def get_template(service: ServiceOf, tenant: TenantOf, template_id: str) -> Response:
    return views.answer(_view(await service.store.templates.get(tenant, template_id)))


@router.delete("/templates/{template_id}", status_code=204)
async def delete_template(service: ServiceOf, tenant: TenantOf, template_id: str) -> None:
    await service.templates.delete(tenant, template_id)
