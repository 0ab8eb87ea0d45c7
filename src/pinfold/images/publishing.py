"""Putting an image in a shared store, and taking one up from there."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pinfold.images import manifest, recipes, shared, sweep
from pinfold.images.contents import Contents
from pinfold.images.intake import Intake
from pinfold.images.layout import FORMAT, StoreLayout, file_name, listdir, read_bytes, read_record
from pinfold.images.manifest import ImagePlan, Layer
from pinfold.images.objects import damaged, make_folder
from pinfold.images.recipes import Recipe
from pinfold.kernel.paths import Fd, syncfs
from pinfold.spec.errors import InvalidError, printable

Apart = Callable[..., Any]  # Calls a job in a new process, as the caller.


def _create(root: str) -> StoreLayout:
    if not {*listdir(root)} <= {*shared.FOLDERS, "lost+found"}:
        raise InvalidError(f"{printable(root)} has other things in it; name a new directory")
    if not os.path.isdir(root):
        os.makedirs(root, exist_ok=True)
        os.chmod(root, os.stat(root).st_mode | 0o755)
    for name in shared.FOLDERS:
        make_folder(f"{root}/{name}", root)
    return StoreLayout(root)


def split_for_all(
    tar: str, diff_id: str, draft: str, root: str, limit: int
) -> tuple[None, list[int]]:
    recipes.split(tar, None, diff_id, draft, root, limit)
    return None, []


def publish(intake: Intake, image_id: str, name: str | None, root: str, apart: Apart) -> None:
    plan, record = intake.keep(image_id), read_record(intake.layout.image(image_id))
    assert plan and record, "the caller keeps the image from removal"
    there, contents = _create(root), Contents(intake)
    make_folder(work := f"{there.root}/work/{os.urandom(8).hex()}", there.root)

    def prepare(layer: Layer) -> str:
        make_folder(draft := f"{work}/{layer.diff_id[7:]}", there.root)
        apart(
            split_for_all,
            tar := contents.tar(layer),
            layer.diff_id,
            draft,
            there.root,
            intake.limit,
        )
        os.unlink(tar)
        return draft

    def write(path: str, data: bytes) -> None:
        with open(f"{work}/file", "wb") as file:
            file.write(data)
            os.fchmod(file.fileno(), 0o444)
            file.flush()
            os.fsync(file.fileno())
        os.rename(f"{work}/file", path)

    try:
        missing = {
            each.diff_id: each for each in plan.layers if not Recipe.at(there.recipe(each.diff_id))
        }
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            drafts = [*threads.map(prepare, missing.values())]
        with Fd(os.open(work, os.O_RDONLY)) as fd:
            syncfs(fd)
        for diff_id, draft in zip(missing, drafts, strict=True):
            try:
                os.rename(draft, there.recipe(diff_id))
            except OSError:
                if not Recipe.at(there.recipe(diff_id)):  # Otherwise another writer was first.
                    raise
        for document in (plan.config, plan.manifest):
            write(there.blob(manifest.digest_of(document)), document)
        write(there.image(image_id), json.dumps(record).encode())
        if name:
            pointer = {"format": FORMAT, "key": name, "image": image_id}
            write(f"{there.root}/names/{file_name(name)}", json.dumps(pointer).encode())
    finally:
        shutil.rmtree(work, ignore_errors=True)


def adopt(intake: Intake, found: shared.Found) -> None:
    """Give this store the image's record and recipes. Its contents stay where they are."""
    there, contents = found.layout, Contents(intake)
    config = read_bytes(there.blob(found.id))
    manifest.check_digest(config, found.id)
    blobs = [manifest.descriptor({"digest": d, "size": n}) for d, n, _ in found.record["layers"]]
    top = read_bytes(
        there.blob(manifest.descriptor({"digest": found.record["manifest"], "size": 0}).digest)
    )
    plan: ImagePlan = manifest.plan(top, config, blobs, found.record["platform"])
    intake.pin(sweep.parts_of(plan))
    for layer in plan.layers:
        with intake.layout.turn(f"recipe:{layer.diff_id}"):
            if not contents.has_objects(layer):
                if not (recipe := Recipe.at(there.recipe(layer.diff_id))):
                    raise damaged(there.recipe(layer.diff_id))
                draft = intake.scratch(folder=True)
                for part in ("headers", "names"):
                    shutil.copyfile(f"{recipe.folder}/{part}", f"{draft}/{part}")
                recipes.write_info(draft, there.root, recipe.size)
                intake.place(draft, intake.layout.recipe(layer.diff_id))
    intake.sync([intake.layout.recipe(layer.diff_id) for layer in plan.layers])
    intake.publish(plan, {"pulled": plan.id})
