"""A browser login: the agent's URL is opened on the host, and its callback led back inside."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import threading
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, unquote, urlsplit

from pinfold.cli.notices import notify
from pinfold.rootfs.mount import within
from pinfold.spec.errors import FileError, PinfoldError

if TYPE_CHECKING:
    from pinfold.client.blocking import Sandbox

MAX_LOGINS = 10
MAX_URL = 8192
MAX_CALLBACK_SECONDS = 600
_FOLDER = "/tmp/.pinfold-browser"
BROWSER = f"{_FOLDER}/open"
_SCRIPT = f"""#!/bin/sh
printf %s "$1" >{_FOLDER}/$$.new && mv {_FOLDER}/$$.new {_FOLDER}/$$.url
"""


def is_login(url: str, starts: list[str]) -> bool:
    plain = re.fullmatch(r"[\w.~:/?&=%+,;*@!$()-]+", url, re.ASCII)
    return bool(plain) and url.startswith(tuple(starts)) and ".." not in unquote(urlsplit(url).path)


def callback_port(url: str) -> int | None:
    for target in parse_qs(urlsplit(url).query).get("redirect_uri", ()):
        if found := re.match(r"http://(?:localhost|127\.0\.0\.1):(\d{4,5})(/|$)", target):
            return port if 1024 <= (port := int(found[1])) < 65536 else None
    return None


class Logins(ExitStack):
    """Until it is closed, it opens those of the sandbox's URLs that begin with one of `starts`."""

    def __init__(self, box: Sandbox, starts: list[str], writable: list[str]) -> None:
        super().__init__()
        self._box, self._starts, self._ports = box, starts, set[int]()
        entries = [entry for entry in os.environ.get("PATH", "").split(":") if entry[:1] == "/"]
        safe = (e for e in entries if not any(within(os.path.realpath(e), t) for t in writable))
        self._path = ":".join(safe)
        with suppress(FileError):
            box.rootfs.remove(BROWSER)
        box.rootfs.write(BROWSER, _SCRIPT, mode=0o755)
        self._watch = self.enter_context(box.rootfs.watch(_FOLDER))
        threading.Thread(target=self._serve, name="pinfold-logins", daemon=True).start()

    def _serve(self) -> None:
        left = MAX_LOGINS
        with suppress(PinfoldError):
            for change in self._watch:
                name = os.path.basename(change.path)
                if left and change.kind == "added" and name.endswith(".url"):
                    with suppress(FileError):  # Another `pinfold agent` has taken it.
                        url = self._box.rootfs.read(f"{_FOLDER}/{name}", length=MAX_URL + 1)
                        self._box.rootfs.remove(f"{_FOLDER}/{name}")
                        left -= 1
                        self._open(url.decode("latin-1"))

    def _open(self, url: str) -> None:
        if len(url) > MAX_URL or not is_login(url, self._starts):
            notify("the agent asked for a web page that is not its login, which was not opened")
            return
        if (port := callback_port(url)) and not self._forward(port):
            return
        env = {**os.environ, "PATH": self._path}
        choices = (os.environ.get("BROWSER", "").partition(":")[0], "xdg-open")
        if program := next(filter(None, (shutil.which(c, path=self._path) for c in choices)), None):
            quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            with suppress(OSError):
                browser = subprocess.Popen(
                    [program, url], cwd="/", env=env, start_new_session=True, **quiet
                )
                threading.Thread(target=browser.wait, daemon=True).start()
        what = f"a login at {urlsplit(url).hostname}" + f", which calls back to port {port}" * bool(
            port
        )
        notify(f"opening {what}" if program else f"there is no browser here to open {what}")

    def _forward(self, port: int) -> bool:
        from pinfold.network.port_forward import PortForward

        if port in self._ports:
            return True
        try:
            forward = PortForward(lambda: self._box.connect(port), "127.0.0.1", port)
        except PinfoldError:
            notify(f"the login calls back to port {port}, which is in use on the host")
            return False

        def end() -> None:
            timer.cancel()
            with suppress(KeyError):
                self._ports.remove(port)
                forward.close()

        self._ports.add(port)
        timer = threading.Timer(MAX_CALLBACK_SECONDS, end)
        timer.daemon = True
        timer.start()
        self.callback(end)
        return True
