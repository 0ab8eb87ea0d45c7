"""Reviewing changes that were held back, with a choice by file.

A review stays open from the moment it is shown, so what is applied is what was seen: its sandbox
cannot start meanwhile. One that the page has stopped asking for is closed.
"""

from __future__ import annotations

import json
import os
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from typing import Any

from fastapi import APIRouter, Request, Response

from pinfold.api.opensandbox import views
from pinfold.api.parsing import Strict
from pinfold.api.streaming import INERT
from pinfold.backends.local.pending import KeptPending, Pending
from pinfold.backends.local.review import is_git_data
from pinfold.backends.local.summary import Item, Summary
from pinfold.backends.named.backend import NamedBackend
from pinfold.host.state import state_dir
from pinfold.rootfs import reviews
from pinfold.rootfs.git.ignored import tracked
from pinfold.spec.errors import FileError, InvalidError, StateError, printable

router = APIRouter()

MAX_UNSEEN_SECONDS = 600


class Choice(Strict):
    chosen: list[int]  # Places in the review's list.


class _Review:
    def __init__(self, id: str) -> None:
        with ExitStack() as held:
            self.pending = self._find(id, held)
            self._bench = held.enter_context(tempfile.TemporaryDirectory(prefix="pinfold-"))
            modes, ignored = self.pending.survey(self._bench)
            known = tracked(self.pending.source) if ignored else set()
            changes, conflicts = self.pending.changes, self.pending.conflicts()
            self.summary = Summary(changes, modes, ignored, known, conflicts)
            self.close = held.pop_all().close
        self.token, self.seen = os.urandom(8).hex(), time.monotonic()

    @staticmethod
    def _find(id: str, held: ExitStack) -> Pending:
        if id not in reviews.ids(state := state_dir()):
            return held.enter_context(closing(NamedBackend().open(id))).review().pending
        kept = reviews.load(state, id)
        if not os.path.isdir(kept.source) or os.path.realpath(kept.source) != kept.source:
            raise InvalidError(f"{printable(kept.source)} is no longer a directory")
        return KeptPending(kept)

    def diff(self, place: int) -> bytes:
        paths = [path for path in self._items([place])[0].paths if not is_git_data(path)]
        self.pending.write_diff(paths, out := f"{self._bench}/diff")
        with open(out, "rb") as file:
            return file.read()

    def _items(self, places: list[int]) -> list[Item]:
        if not set(places) <= set(range(len(self.summary.items))):
            raise InvalidError("the review has no such file")
        return [self.summary.items[place] for place in sorted(set(places))]

    def apply(self, places: list[int]) -> list[str]:
        """A conflict that was shown is overwritten. One that has come up since stops it all."""
        summary, chosen = self.summary, self._items(places)
        paths, shown = summary.paths(chosen), summary.conflicts
        summary.conflicts = self.pending.conflicts()
        if new := (summary.conflicts - shown) & set(paths):
            message = f"nothing was applied: {printable(min(new))} has changed on the host just now"
            raise FileError(message, "conflict")
        left = self.pending.apply(paths, overwrite=True)
        taken = {item.name for item in chosen}
        if rest := summary.paths([i for i in summary.items if i.name not in taken], after=chosen):
            self.pending.keep(rest)
        else:
            self.pending.forget()
        return left


class OpenReviews:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._open: dict[str, _Review] = {}

    def begin(self, id: str) -> _Review:
        self.end(id)
        self._open[id] = _Review(id)
        return self._open[id]

    def get(self, id: str, token: str) -> _Review:
        if (found := self._open.get(id)) is None or found.token != token:
            raise StateError("this review has been closed; open it again", "review_not_found")
        found.seen = time.monotonic()
        return found

    def end(self, id: str) -> None:
        if found := self._open.pop(id, None):
            found.close()

    def end_unseen(self, seconds: float = MAX_UNSEEN_SECONDS) -> None:
        with self.lock:
            for id in [i for i, r in self._open.items() if time.monotonic() - r.seen >= seconds]:
                self.end(id)


def _open(request: Request) -> OpenReviews:
    found: OpenReviews = request.app.state.reviews
    return found


@router.get("/reviews")
def list_reviews() -> dict[str, Any]:
    kept = [reviews.load(state_dir(), id) for id in reviews.ids(state_dir())]
    items = [_row(each.id, None, each.source, each.created) for each in kept]
    for info in NamedBackend().list():
        if info.name and (settings := info.stored["settings"])["review"]:
            row = _row(info.id, info.name, settings["workspace"], info.stored["created"])
            items.append(row | {"runs": info.state in ("running", "paused")})
    return {"items": items}


def _row(id: str, name: str | None, workspace: str, created: float) -> dict[str, Any]:
    shown = {"workspace": views.text_of(workspace), "createdAt": views.moment(created)}
    return {"id": id, "name": name} | shown


@router.post("/reviews/{id}", status_code=201)
def begin(request: Request, id: str) -> dict[str, Any]:
    """It stops a sandbox that runs."""
    with _open(request).lock:
        return {"token": _open(request).begin(id).token}


@router.get("/reviews/{id}/{token}")
def describe(request: Request, id: str, token: str) -> Response:
    with _open(request).lock:
        summary = (review := _open(request).get(id, token)).summary
    items = [
        dict(zip(("kind", "name", "notes"), summary.describe(item), strict=True))
        | {"careful": summary.needs_care(item)}
        for item in summary.items
    ]
    # In ASCII, where the bytes of a name that is not UTF-8 survive.
    answer = json.dumps({"workspace": review.pending.source, "items": items})
    return Response(answer, media_type="application/json")


@router.get("/reviews/{id}/{token}/diff")
def diff(request: Request, id: str, token: str, place: int) -> Response:
    with _open(request).lock:
        text = _open(request).get(id, token).diff(place)
    return Response(text, headers=INERT, media_type="text/plain")


@router.post("/reviews/{id}/{token}/apply")
def apply(request: Request, id: str, token: str, body: Choice) -> dict[str, Any]:
    """What is not chosen stays for a later review."""
    with (opened := _open(request)).lock:
        left = opened.get(id, token).apply(body.chosen)
        opened.end(id)
    return {"left": [*map(printable, left)]}


@router.delete("/reviews/{id}/{token}", status_code=204)
def end(request: Request, id: str, token: str, discard: bool = False) -> None:
    with (opened := _open(request)).lock:
        review = opened.get(id, token)
        if discard:
            review.pending.forget()
        opened.end(id)
