"""The daemon's first steps. Its keeper starts while the rest is imported."""

from __future__ import annotations

import os
import sys

from pinfold.host.keeper_client import dismiss, keeper
from pinfold.kernel import process
from pinfold.spec.errors import PinfoldError

_LISTENER_FD = 3


def main() -> None:
    # A pipe of the caller's that stayed open here would keep its reader waiting.
    process.close_all_but([_LISTENER_FD])
    os.set_inheritable(_LISTENER_FD, False)
    os.chdir("/")
    process.prctl(process.PR_SET_NAME, b"pinfold-daemon")
    try:
        keeper()
    except PinfoldError:
        pass  # The first request that needs it tries again, and can say why.
    most = process.getrlimit(process.RLIMIT_NOFILE)[1]
    process.setrlimit(process.RLIMIT_NOFILE, most, most)
    from pinfold.backends.named import daemon

    daemon.run(_LISTENER_FD, sys.argv[1])
    dismiss()
    os._exit(0)
