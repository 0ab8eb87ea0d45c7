"""A Unix socket inside, whose connections the host accepts."""

from __future__ import annotations

import _socket
import os

from pinfold.execd.files import Naming
from pinfold.kernel.libc import words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.execd.link import Responder
    from pinfold.protocol import ops


def listen(context: Context, stream: Responder[ops.Empty], fields: ops.OfPath) -> None:
    """It is made here: one of the host's would belong to the host's network namespace."""
    path = fields["path"]
    listener, host = _socket.socket(_socket.AF_UNIX), _socket.socket(fileno=os.dup(stream.fds[0]))
    try:
        with Naming(path):
            listener.bind(path)
            os.chmod(path, 0o666)
            listener.listen(128)
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, words(4, listener.fileno()))
            host.sendmsg([b"+"], [rights], _socket.MSG_DONTWAIT)
    finally:
        listener.close()
        host.close()

    def remove() -> None:
        try:
            os.unlink(path)
        except OSError:
            pass

    stream.on_close = remove
    stream.send({})
