"""Keeping the time that a sandbox is frozen for a capture out of its timeouts.

execd is frozen with the rest, and on thawing would act on a timer before it read any message. So
the host has it stop the clock first, and freezes only once execd has said that it has.
"""

from __future__ import annotations

import os

from pinfold.kernel import process
from pinfold.protocol import Refusal
from pinfold.protocol.clock import Clock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.execd.link import Stream
    from pinfold.protocol.frames import Fields

_LONGEST_AWAKE = 15  # Seconds. Freezing is given up after 10.


class SharedClock(Clock):
    """A command with timeouts of its own, such as a notebook's bridge, reads it from a file."""

    _file = -1

    def fileno(self) -> int:
        if self._file < 0:
            self._file = process.memfd_create()
            os.set_inheritable(self._file, False)
            self.publish()
        return self._file

    def publish(self) -> None:
        if self._file >= 0:
            os.pwrite(self._file, b"%24.6f%24.6f" % self.state, 0)


def stop_clock(context: Context, stream: Stream, _: Fields) -> None:
    """Until the request ends, however it does. If the host never freezes us, that is soon."""
    clock, seconds = context.clock, iter(range(_LONGEST_AWAKE))

    def tick() -> None:  # A whole freeze counts as one.
        if next(seconds, None) is None:
            return stream.finish(Refusal("freeze_timeout", "the clock was stopped for too long"))
        return context.loop.later(1, tick)

    def start() -> None:
        context.loop.cancel(tick)
        clock.start()
        clock.publish()

    stream.on_close = start
    clock.stop()
    clock.publish()
    tick()
    stream.send({})
