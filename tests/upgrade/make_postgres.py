"""Make the fixture of a server whose records are in PostgreSQL. Run it as root, in a checkout of
the release, with that checkout's Python:  PYTHONPATH=. .venv/bin/python -P THIS_FILE N

It writes postgres-N.sql, postgres-N.tar.gz and postgres-N.json beside this file.
"""

import json
import marshal
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from pinfold.kernel.process import pidfd_open, pidfd_send_signal
from tests.rigs.postgres import _program, real_postgres
from tests.rigs.registry import real_registry
from tests.rigs.server import Server
from tests.upgrade import make
from tests.upgrade.archive import pack


def _end_keeper(home):
    """As a reboot does, this ends the sandboxes and tells the records nothing."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(str(home / "keeper.sock"))
        greeting = sock.recv(int.from_bytes(sock.recv(8), "little"), socket.MSG_WAITALL)
        keeper = pidfd_open(marshal.loads(greeting)[2])
        pidfd_send_signal(keeper, signal.SIGTERM)
        select.select([keeper], [], [])
    (home / "keeper.sock").unlink()


def main(number):
    stem = Path(__file__).with_name(f"postgres-{number}")
    assert not stem.with_suffix(".sql").exists(), "a released fixture is never made again"
    with tempfile.TemporaryDirectory(prefix="pinfold-fixture-") as temporary, real_postgres() as db:
        folder, url = Path(temporary), db.new_database()
        os.environ["PINFOLD_HOME"] = str(folder / "home")
        make.write_project(project := folder / "project")
        make.pinfold("trust", project)
        make.pinfold("volume", "create", "data", "--from", project)
        made = {"ids": make.ids().key, "project": str(project), "images": make._images(folder)}
        server = Server(folder, [], None, None, {"PINFOLD_DATABASE": url})
        (folder / "registry").mkdir()
        server.start()
        try:
            with real_registry(folder / "registry") as registry:
                made["server"] = make._records(server, registry)
        finally:
            server.kill(signal.SIGTERM)
            _end_keeper(folder / "home")
        pack(folder / "home", stem.with_suffix(".tar.gz"))
        options = ["--column-inserts", "--no-owner", "--no-privileges"]
        dump = subprocess.check_output([_program("pg_dump"), *options, url], text=True)
    # Without psql's own commands, and the settings that only some versions of the server have.
    stem.with_suffix(".sql").write_text(re.sub(r"(?m)^(--.*|\\.*|SET .*|)\n", "", dump))
    stem.with_suffix(".json").write_text(json.dumps(made, indent=1) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
