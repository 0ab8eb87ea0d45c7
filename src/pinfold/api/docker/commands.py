"""Running a command in a container, for an exec or a health check."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from pinfold.api.docker import times
from pinfold.api.docker.engine import Live
from pinfold.api.docker.schema import Json
from pinfold.backends.channel import Stream, expect
from pinfold.backends.local.channel import LocalChannel
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames, ops
from pinfold.spec.errors import PinfoldError

KILLED = 137
_SECOND = 10**9
_KEPT_OUTPUT, _KEPT_RESULTS = 4096, 5
_LEAST_INTERVAL = 0.02


class Command:
    """`pid` is the one inside, or 0 if the program could not be executed."""

    def __init__(self, channel: LocalChannel, fields: ops.Exec) -> None:
        action = channel.new_action()
        self.channel, self.id = channel, action.to_bytes(8)
        fields |= {"announce": True, "whole": True}
        self._stream: Stream[ops.Exit] = channel.open(ops.EXEC(fields), action)
        if (told := drive(self._stream.next())) is None:
            drive(self._stream.result())  # It says why.
        self.pid = expect(ops.Announcement, told)["pid"]
        self.exit_code, self.timed_out = KILLED, False

    def output(self) -> Iterator[tuple[int, bytes]]:
        """Once it is exhausted, `exit_code` is known."""
        try:
            while (item := drive(self._stream.next())) is not None:
                if isinstance(item, bytes) and item[1:]:
                    yield frames.STDERR if item[0] == frames.STDERR else frames.STDOUT, item[1:]
            result = drive(self._stream.result())
            self.exit_code, self.timed_out = result["exit_code"], result["cause"] == "timeout"
        except PinfoldError:
            pass  # The container has ended.
        finally:
            self._stream.cancel()


def _probe(channel: LocalChannel, argv: list[str], timeout: int) -> Json:
    started, said, code = time.time(), b"", -1
    try:
        command = Command(
            channel, {"argv": argv, "stdio": ["null", "pipe", "pipe"], "timeout": timeout}
        )
        for _, data in command.output():
            said += data[: _KEPT_OUTPUT - len(said)]
        if command.timed_out:
            said = f"Health check exceeded timeout ({timeout / _SECOND:g}s)".encode()
        else:
            code = command.exit_code
    except PinfoldError as error:
        said = os.fsencode(str(error))
    ended = {"Start": times.stamp(started), "End": times.stamp(time.time())}
    return ended | {"ExitCode": code, "Output": said.decode(errors="replace")}


def health_check(
    config: Json,
    live: Live,
    channel: LocalChannel,
    over: threading.Event,
    is_paused: Callable[[], bool],
    announce: Callable[[str], object],
) -> Callable[[], None] | None:
    """The work that keeps `live.health` up to date until `over`, if there is a check."""
    settings = config["Healthcheck"]
    kind, *words = settings["Test"] or ["NONE"] if settings else ["NONE"]
    if kind == "NONE":
        return None
    argv = words if kind == "CMD" else [*(config["Shell"] or ("/bin/sh", "-c")), *words]
    live.health = {"Status": "starting", "FailingStreak": 0, "Log": []}
    grace_ends = time.monotonic() + settings["StartPeriod"] / _SECOND

    def run(health: Json) -> None:
        while True:
            early = health["Status"] == "starting" and time.monotonic() < grace_ends
            interval = settings["Interval"] or 30 * _SECOND
            if early:
                interval = settings["StartInterval"] or min(interval, 5 * _SECOND)
            if over.wait(max(interval / _SECOND, _LEAST_INTERVAL)):
                return
            if is_paused():
                continue
            early &= time.monotonic() < grace_ends
            result = _probe(channel, argv, settings["Timeout"] or 30 * _SECOND)
            streak = health["FailingStreak"] + (not early) if result["ExitCode"] else 0
            status = "unhealthy" if streak >= (settings["Retries"] or 3) else health["Status"]
            status, former = status if result["ExitCode"] else "healthy", health["Status"]
            log = [*health["Log"], result][-_KEPT_RESULTS:]
            if over.is_set():
                return
            live.health = health = {"Status": status, "FailingStreak": streak, "Log": log}
            if status != former:
                announce(f"health_status: {status}")

    return partial(run, live.health)
