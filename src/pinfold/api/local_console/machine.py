"""What concerns the whole machine: hosts that wait for approval, networks, and the disk."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request

from pinfold.api.docker.engine import EXTENSION
from pinfold.api.docker.records import Records
from pinfold.api.local_console.sandboxes import view
from pinfold.api.opensandbox import views
from pinfold.api.parsing import Strict
from pinfold.backends.local.space import disk_use
from pinfold.backends.named.backend import NamedBackend
from pinfold.backends.named.store import Info
from pinfold.host.state import state_dir
from pinfold.network.questions import Answer, Questions
from pinfold.spec.errors import StateError

router = APIRouter()


class Decision(Strict):
    answer: Answer


def _questions(request: Request) -> Questions:
    found: Questions = request.app.state.questions
    return found


@router.get("/approvals")
def approvals(request: Request) -> dict[str, Any]:
    questions = _questions(request)
    waiting = [each._asdict() | {"time": views.moment(each.time)} for each in questions.waiting()]
    return {"waiting": waiting, "always": questions.always()}


@router.post("/approvals/{id}", status_code=204)
def answer(request: Request, id: str, body: Decision) -> None:
    questions = _questions(request)
    if not (found := [each for each in questions.waiting() if each.id == id]):
        raise StateError("that has been answered, or its sandbox has ended", "question_not_found")
    questions.answer(found[0], body.answer)


@router.delete("/approvals", status_code=204)
def forget(request: Request, target: str) -> None:
    if target in (questions := _questions(request)).always():
        questions.forget(target)


def _joined(info: Info) -> list[str]:
    return [
        each["id"] for each in info.stored["extensions"].get(EXTENSION, {}).get("endpoints", ())
    ]


def _reach(network: Any) -> str:
    if not isinstance(network, dict):
        return "The host's network" if network == "host" else "Nothing"
    allowed = [rule[6:] for rule in network["trusted"] + network["rules"] if rule[:6] == "allow "]
    return "The internet" if network["default"] == "allow" else ", ".join(allowed) or "Nothing"


@router.get("/networks")
def networks() -> dict[str, Any]:
    """Those between containers, and for each sandbox that runs, its ways out and in."""
    running = [each for each in NamedBackend().list() if each.state in ("running", "paused")]
    shared = [
        {key: network[key] for key in ("name", "subnet", "internal")}
        | {"members": [view(each) for each in running if network["id"] in _joined(each)]}
        for network in Records(f"{state_dir()}/docker", "network", 0).all()
    ]
    own = [
        view(each)
        | {"reaches": _reach(each.stored["settings"].get("network"))}
        | {"ports": each.status.get("ports", [])}
        for each in running
    ]
    return {"networks": shared, "sandboxes": own}


@router.get("/disk")
def disk() -> dict[str, Any]:
    return disk_use(state_dir())._asdict()
