"""The pushing half of the OCI distribution spec."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import httpx2

from pinfold.concurrency import cancellation
from pinfold.images import manifest, reference
from pinfold.images.contents import Contents
from pinfold.images.credentials import Login
from pinfold.images.endpoints import Route, routed
from pinfold.images.intake import Intake
from pinfold.images.layout import StoreLayout, explained
from pinfold.images.model import Progress
from pinfold.images.registry import Repository
from pinfold.images.streams import chunks_of
from pinfold.images.sweep import oci_manifest
from pinfold.images.transport import origin
from pinfold.spec.errors import ImageError

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner

Body = Callable[[], bytes | Iterable[bytes]]  # Called anew for each attempt.


def push_image(
    root: str,
    owner: Owner,
    image_id: str,
    name: str,
    login: tuple[str, str] | None = None,
    progress: Progress | None = None,
    route: Route | None = None,
) -> str:
    """Send an image of the store at `root`, less what the registry has. Gives its digest there."""
    wanted, layout = reference.parse_tag(name), StoreLayout(root)
    with explained(f"push {wanted}", root), Intake(layout, owner, progress) as intake:
        if (plan := intake.keep(image_id)) is None:
            raise ImageError("the image has been removed", "image_not_found")
        layers, paths = Contents(intake).as_blobs(plan.layers)
        document = oci_manifest(layout, plan.config, layers, paths)
        with closing(
            _Target(wanted, Login("the caller", *login) if login else None, route)
        ) as target:
            for layer in layers:
                intake.report(layer, "waiting")
            for layer in dict.fromkeys(layers):
                sent = partial(intake.report, layer, "uploading")
                target.retrying(partial(target.put_blob, layer.digest, paths[layer.digest], sent))
                intake.report(layer, "done", layer.size)
            target.retrying(partial(target.put_blob, image_id, layout.blob(image_id), int))
            target.retrying(partial(target.put_manifest, document))
    return manifest.digest_of(document)


def delete_manifest(name: str) -> None:
    """`name` has a digest, after any tag. One that is already gone is no error."""
    tag = re.fullmatch(r".*:([^:/]+)@.*", name)
    with closing(_Target(reference.parse(name))) as target:
        target.delete_manifest(tag and tag[1])


def _chunks(path: str, sent: Callable[[int], object]) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for chunk in chunks_of(file):
            cancellation.check()
            yield chunk
            sent(file.tell())


class _Target(Repository):
    def __init__(
        self, wanted: reference.Reference, login: Login | None = None, route: Route | None = None
    ) -> None:
        super().__init__(routed(wanted.registry, route)[-1], wanted, login, threading.Event())
        self._base: httpx2.URL | None = None

    def _url(self, path: str) -> httpx2.URL:
        if self._base is None:
            self._base, response = self._reach("/v2/", {})
            response.close()
        return self._base.join(f"{self._name}/{path}")

    def _ask(
        self,
        method: str,
        url: httpx2.URL,
        good: tuple[int, ...],
        headers: Mapping[str, str] | None = None,
        body: Body = bytes,
    ) -> httpx2.Response:
        ours = origin(url) == origin(self._url(""))  # No other host gets the registry's login.
        for last in (False, True):
            sent = {"User-Agent": "pinfold", **(headers or {})}
            if ours and self._authorization:
                sent["Authorization"] = self._authorization
            response = self._transport.once(method, url, headers=sent, content=body())
            if response.status_code in good:
                response.close()
                return response
            if last or response.status_code != 401 or not ours:
                break
            response.close()
            self._authorization = self._answer(response)
        if response.status_code == 405:
            response.close()
            raise ImageError(f"{self.endpoint.host} does not allow {method}", "registry_refused")
        raise self._refusal(response, "")

    def put_blob(self, digest: str, path: str, sent: Callable[[int], object]) -> None:
        if self._ask("HEAD", self._url(f"blobs/{digest}"), (200, 302, 307, 404)).status_code != 404:
            return
        begun = self._ask("POST", self._url("blobs/uploads/"), (202,))
        url = self._transport.onward(begun.url, begun.headers.get("location", ""))
        size = str(os.path.getsize(path))
        headers = {"Content-Type": "application/octet-stream", "Content-Length": size}
        self._ask(
            "PUT",
            url.copy_add_param("digest", digest),
            (201,),
            headers,
            lambda: _chunks(path, sent),
        )

    def put_manifest(self, document: bytes) -> None:
        url = self._url(f"manifests/{self._wanted.version}")
        self._ask("PUT", url, (201,), {"Content-Type": manifest.MANIFEST}, lambda: document)

    def delete_manifest(self, tag: str | None) -> None:
        """Google's registry refuses while there is a tag. Most others cannot delete a tag."""
        url, gone = self._url(f"manifests/{self._wanted.version}"), (200, 202, 404)
        status = self._ask("DELETE", url, (*gone, 400)).status_code
        if status == 400 and tag:
            self._ask("DELETE", self._url(f"manifests/{tag}"), (*gone, 400))
            status = self._ask("DELETE", url, (*gone, 400)).status_code
        if status == 400:
            raise ImageError(f"{self.endpoint.host} will not delete it", "registry_refused")
