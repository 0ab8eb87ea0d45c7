"""The commands that the daemon itself runs in a sandbox, with their output in its log."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from pinfold.backends.base import ENTRYPOINT
from pinfold.backends.channel import Stream, expect
from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.named import log
from pinfold.backends.named.store import Entrypoint
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames, ops
from pinfold.spec.errors import PinfoldError

_SIGKILL, _SIGTERM = 9, 15
_BESIDE = 0x41  # The top byte of the ids of all but the entrypoint.
_MOST_REJOINED = 4096  # As many as execd runs at once.
_BURST = 1 << 20  # Past this much output a command waits a little, or it could hold the daemon up.


class Detached:
    """`exited` is called, on any thread, once the entrypoint has ended and its output is stored."""

    def __init__(
        self,
        channel: LocalChannel,
        folder: str,
        exited: Callable[[], object],
        readers: Sequence[Callable[[int, bytes], object]] = (),
        log_bytes: int | None = None,
    ) -> None:
        self._channel, self._exited, self._readers = channel, exited, readers
        self._log = log.Writer(folder, log.MAX_LOG_FILE if log_bytes is None else log_bytes // 2)
        self.pid = 0  # The entrypoint's, inside. It stays 0 if that could not be executed.
        self._followers: list[threading.Thread] = []
        self._over, self._finished = threading.Event(), threading.Event()
        self.entrypoint: Entrypoint | None = None
        self.ending: dict[str, Any] = {}

    def run(self, what: Entrypoint, fields: ops.Exec, is_entrypoint: bool) -> None:
        """`fields` has what the command starts from."""
        fields |= {"argv": what["command"], "keep": True, "announce": True}
        fields["stdio"] = ["pipe" if what.get("stdin") else "null", "pipe", "pipe"]
        if cwd := what.get("cwd"):
            fields |= {"cwd": cwd, "whole": True}
        if what.get("terminal"):
            fields |= {"stdio": ["terminal"] * 3, "terminal": {"cols": 80, "rows": 24}}
        id = ENTRYPOINT if is_entrypoint else _BESIDE << 56 | int.from_bytes(os.urandom(7))
        self._take(self._channel.open(ops.EXEC(fields), id), what if is_entrypoint else None)

    def rejoin(self, entrypoint: Entrypoint | None) -> None:
        """Follow those that were running when the sandbox's memory was saved."""
        listing = self._channel.open(ops.PROCESSES({}))
        for told in [*islice(iter(lambda: drive(listing.next()), None), _MOST_REJOINED)]:
            id = int.from_bytes(process := expect(ops.Announcement, told)["id"])
            if id == ENTRYPOINT or id >> 56 == _BESIDE:
                stream = self._channel.open(ops.ATTACH({"process": process, "start": -1}))
                self._take(stream, entrypoint if id == ENTRYPOINT else None)
        listing.cancel()

    def _take(self, stream: Stream[ops.Exit], what: Entrypoint | None) -> None:
        """`what` is given for the entrypoint."""
        is_entrypoint = what is not None
        if (told := drive(stream.next())) is None:
            drive(stream.result())  # It says why.
        if is_entrypoint:
            self.entrypoint, self.pid = what, expect(ops.Announcement, told)["pid"]
        follower = threading.Thread(target=self._follow, args=(stream, is_entrypoint), daemon=True)
        follower.start()  # First, as `finish` could not join one that had failed to start.
        self._followers = [*filter(threading.Thread.is_alive, self._followers), follower]

    def _follow(self, stream: Stream[ops.Exit], is_entrypoint: bool) -> None:
        ending, unpaced = {"exit_code": 128 + _SIGKILL, "cause": "signalled"}, 0
        with suppress(PinfoldError), stream:
            while (item := drive(stream.next())) is not None:
                if (
                    isinstance(item, bytes)
                    and item[1:]
                    and item[0] in (frames.STDOUT, frames.STDERR)
                ):
                    self._log.write(item[0], item[1:])
                    for reader in self._readers if is_entrypoint else ():
                        reader(item[0], item[1:])
                if (unpaced := unpaced + len(item) + 1024) > _BURST:
                    unpaced = 0
                    time.sleep(0.01)
            result = drive(stream.result())
            ending = {"exit_code": result["exit_code"], "cause": result["cause"][:40]}
        if is_entrypoint:
            self.ending = ending
            self._over.set()
            while True:
                with suppress(RuntimeError):  # There is no thread to be had just now.
                    self._exited()
                    return
                if self._finished.wait(0.1):
                    return

    def ask_to_end(self, seconds: float) -> None:
        """An entrypoint with which the sandbox ends gets its own signal, before all the others."""
        if self.entrypoint and self.entrypoint.get("ends"):
            number = self.entrypoint.get("stop_signal", _SIGTERM)
            signal: ops.Signal = {
                "process": ENTRYPOINT.to_bytes(8),
                "signal": number,
                "group": False,
            }
            with suppress(PinfoldError):
                self._channel.tell(ops.SIGNAL(signal))
                self._over.wait(seconds)

    def finish(self) -> dict[str, Any]:
        """Call it once the processes are gone. Gives how the entrypoint ended."""
        self._finished.set()
        for follower in self._followers:
            follower.join()
        return self.ending
