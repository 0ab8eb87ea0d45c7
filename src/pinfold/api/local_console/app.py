"""The laptop's console as a process: on loopback, with a key that lasts as long as it does."""

from __future__ import annotations

import asyncio
import html
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

import uvicorn
from fastapi import FastAPI
from starlette.middleware import Middleware

from pinfold.api import errors
from pinfold.api.access import EXECD_PORT, admitted
from pinfold.api.console import routes as console
from pinfold.api.console.sockets import BrowserTokens
from pinfold.api.framework import new_app
from pinfold.api.local_console import machine, opened, reviews, sandboxes
from pinfold.api.local_console.guard import Guard
from pinfold.api.opensandbox import files, terminals
from pinfold.concurrency.waiting import offload
from pinfold.host.state import state_dir, write_whole
from pinfold.keeper import scratch
from pinfold.network.questions import ANYONE, Questions
from pinfold.spec.errors import HostError

_TIDY_SECONDS = 10


def create_app(host: str, key: str, questions: Questions) -> FastAPI:
    guards = [Middleware(BrowserTokens), Middleware(Guard, host, key)]
    app = new_app(None, errors.response, middleware=guards, openapi_url=None)
    app.state.opened, app.state.questions = {}, questions
    app.state.reviews = reviews.OpenReviews()
    app.dependency_overrides[admitted] = opened.running
    sandbox = "/v1/sandboxes/{sandbox_id}"
    for router in (files.router, terminals.router):
        app.include_router(router, prefix=f"{sandbox}/proxy/{EXECD_PORT}")
    app.include_router(sandboxes.router, prefix=sandbox)
    app.include_router(sandboxes.listing, prefix="/v1")
    for router in (machine.router, reviews.router):
        app.include_router(router, prefix="/v1/pinfold")
    app.include_router(console.router)
    return app


def serve(port: int, ready: Callable[[str, str], object]) -> None:
    """`ready` is given a link with the key, and a file that leads there, which is the user's alone.

    A browser is started on the file, since other users can read its arguments.
    """
    with ExitStack() as held:
        try:
            listener = held.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError as error:
            message = f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
            raise HostError(message, "port_unavailable") from None
        host, key = f"127.0.0.1:{listener.getsockname()[1]}", secrets.token_hex(24)
        link, page = (
            f"http://{host}/console#key={key}",
            f"{held.enter_context(scratch.temporary())}/open.html",
        )
        forward = f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">'
        write_whole(page, forward.encode(), 0o600, durable=False)
        questions = held.enter_context(closing(Questions(state_dir())))
        questions.attend(ANYONE)
        app = create_app(host, key, questions)
        held.callback(app.state.reviews.end_unseen, 0)
        ready(link, page)
        asyncio.run(_run(app, listener))


async def _run(app: FastAPI, listener: socket.socket) -> None:
    async def tidy() -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            await offload(app.state.reviews.end_unseen)

    tidying = asyncio.create_task(tidy())
    config = uvicorn.Config(
        app, log_level="error", access_log=False, lifespan="off", timeout_graceful_shutdown=1
    )
    try:
        await uvicorn.Server(config).serve([listener])
    finally:
        tidying.cancel()
