"""Making a new image from a stored one and the folders that overlayfs wrote on top of it."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from pinfold.images import limits, manifest
from pinfold.images.intake import Intake
from pinfold.images.manifest import ImagePlan, Layer
from pinfold.images.pack import pack_overlays
from pinfold.images.sweep import damaged_blob, oci_manifest
from pinfold.spec.errors import ImageError, InvalidError, printable

_SETTINGS = (
    "ArgsEscaped Cmd Entrypoint Env ExposedPorts Healthcheck Labels OnBuild Shell StopSignal "
    "StopTimeout User Volumes WorkingDir"
)


def commit_image(
    intake: Intake,
    base: ImagePlan | None,
    folders: Sequence[str],
    config: dict[str, Any],
    history: str | Sequence[dict[str, Any]],
) -> ImagePlan:
    layers = list(base.layers) if base else []
    manifest.check_layer_count(len(layers) + len(folders))
    inherited = manifest.decode(base.config, "the config") if base else {}
    document = _configure(inherited, config)
    document["created"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    earlier = manifest.objects(inherited, "history")
    document["history"] = [
        *_matched(earlier, len(layers), {}),
        *_steps(history, len(folders), document["created"]),
    ]
    jobs = [[os.path.abspath(folder), intake.scratch()] for folder in folders]
    diff_ids = intake.owner(pack_overlays, jobs, intake.limit) if jobs else []
    for (_, packed), diff_id in zip(jobs, diff_ids, strict=True):
        size = os.path.getsize(packed)
        layers.append(Layer(intake.adopt(packed), size, diff_id))
    return assemble(intake, document, layers)


def assemble(intake: Intake, document: dict[str, Any], layers: list[Layer]) -> ImagePlan:
    """The pinned plan of an image whose layers are in the store."""
    rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]}
    host = {"os": "linux", "architecture": manifest.host_architecture()}
    config = manifest.encode({**host, **document, "rootfs": rootfs})
    if len(config) > limits.MAX_CONFIG:
        raise ImageError(f"the config is larger than the limit of {limits.MAX_CONFIG:,} bytes")
    for layer in layers:
        if not intake.has(layer):
            raise damaged_blob(layer.digest)
    return intake.begin(ImagePlan(oci_manifest(intake.layout, config, layers), config, layers))


def _configure(inherited: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    if config.keys() & {"config", "rootfs", "architecture"}:
        document = dict(config)
    else:
        earlier = inherited.get("config") or {}
        if unknown := sorted(config.keys() - {*_SETTINGS.split(), *earlier}):
            raise InvalidError(f"an image has no setting '{printable(unknown[0])}'")
        run = {key: value for key, value in {**earlier, **config}.items() if value is not None}
        document = {**inherited, "config": run}
    manifest.check_run(document.get("config") or {})
    return document


def _steps(history: str | Sequence[dict[str, Any]], layers: int, now: str) -> list[dict[str, Any]]:
    given = [{"created_by": history}] if isinstance(history, str) else list(history) or [{}]
    return _matched([{"created": now, **entry} for entry in given], layers, {"created": now})


def _matched(
    entries: list[dict[str, Any]], layers: int, blank: dict[str, Any]
) -> list[dict[str, Any]]:
    """Docker refuses a history that does not have exactly one entry for each layer."""
    matched = []
    for entry in entries:
        if layers and not entry.get("empty_layer"):
            layers -= 1
            matched.append(entry)
        else:
            matched.append({**entry, "empty_layer": True})
    return matched + [blank] * layers
