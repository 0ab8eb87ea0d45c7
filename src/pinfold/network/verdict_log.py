"""The record of one sandbox's verdicts: bounded in memory, and whole in the audit file."""

from __future__ import annotations

import errno
import json
import os
import threading
from collections import deque
from typing import ClassVar

from pinfold.kernel.paths import AT_FDCWD, RESOLVE_NO_SYMLINKS, openat2
from pinfold.network.settings import GatewayLimits
from pinfold.spec.errors import FileError
from pinfold.spec.network import NetworkEvent, NetworkLog

_LINKED = "its path has a symbolic link, which a sandbox could have made. Give the real path."


class VerdictLog:
    latest: ClassVar[NetworkEvent | None] = None  # Of all the logs in this process.

    def __init__(self, limits: GatewayLimits, audit: str | os.PathLike[str] | None) -> None:
        self._limit, self._room = limits.log_events, limits.audit_bytes
        self._lock = threading.RLock()
        self._recent: deque[NetworkEvent] = deque()
        # The first of each kind outlives its turn, so a busy run still learns a whole allowlist.
        self._firsts: dict[object, NetworkEvent] = {}
        self._dropped = self.count = 0
        self._audit = None
        if audit is not None:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
            try:
                if (path := os.fspath(audit)) in ("/dev/stdout", "/dev/stderr"):
                    self._audit = os.open(path, flags, 0o600)
                else:  # It may lie in what is, or once was, a sandbox's workspace.
                    self._audit = openat2(AT_FDCWD, path, flags, RESOLVE_NO_SYMLINKS, 0o600)
            except OSError as error:
                why = _LINKED if error.errno == errno.ELOOP else error.strerror
                message = f"cannot open the audit file {audit}: {why}"
                raise FileError(message, "audit_unwritable") from None

    def write_audit(self, event: NetworkEvent) -> bool:
        """False if an audit was asked for and this event is not in it."""
        if self._audit is None:
            return True
        line = json.dumps(vars(event)).encode() + b"\n"
        self._room -= len(line)
        try:
            # One write, so that sandboxes which share the file never mix their lines.
            return self._room >= 0 and os.write(self._audit, line) == len(line)
        except OSError:
            return False

    def keep(self, event: NetworkEvent) -> None:
        with self._lock:
            self.count += 1
            self._recent.append(event)
            VerdictLog.latest = event
            if len(self._recent) > self._limit:
                old = self._recent.popleft()
                kind = (old.allowed, old.reason, old.host, old.port)
                if kind in self._firsts or len(self._firsts) >= self._limit:
                    self._dropped += 1
                else:
                    self._firsts[kind] = old

    def put_before(self, events: list[NetworkEvent], dropped: int) -> None:
        """Those of an earlier gateway of the same sandbox."""
        with self._lock:
            later = self.read()
            self._recent, self._firsts = deque(), {}
            self._dropped = self.count = dropped + later.dropped
            for event in (*events, *later):
                self.keep(event)

    def read(self) -> NetworkLog:
        with self._lock:
            log = NetworkLog([*self._firsts.values(), *self._recent])
            log.dropped = self._dropped
        return log

    def close(self) -> None:
        if self._audit is not None:
            os.close(self._audit)
            self._audit = None
