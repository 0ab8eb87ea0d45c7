"""The server's log: one JSON object a line, on standard error."""

from __future__ import annotations

import json
import logging
import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

from pinfold.api.middleware import request_id

_BACKLOG = 10_000
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message", "websocket"}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        extra = vars(record) | {"request_id": request_id.get()}
        line |= {k: v for k, v in extra.items() if k not in _STANDARD and v not in (None, "")}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Lossy(QueueHandler):
    """A stalled reader of the log costs lines, and never stops the server."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


@contextmanager
def to_stderr(level: str) -> Iterator[None]:
    lines: queue.Queue[logging.LogRecord] = queue.Queue(_BACKLOG)
    handler, writer = _Lossy(lines), QueueListener(lines, logging.StreamHandler())
    handler.setFormatter(_Json())
    logging.getLogger().addHandler(handler)
    # Only ours: other libraries log URLs and statements below the level of a warning.
    logging.getLogger("pinfold").setLevel(level.upper())
    logging.captureWarnings(True)
    writer.start()
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(queue.Full):
            writer.stop()
