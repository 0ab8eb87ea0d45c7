"""Debian 13's runsc, which can save a sandbox's memory. Run as a program, it prints its path."""

import subprocess
from pathlib import Path

from tests.support import installed


def newer_runsc():
    def fetch(folder):
        subprocess.run([Path(__file__).with_name("fetch-newer"), folder, "runsc"], check=True)

    return str(installed("runsc-trixie", fetch) / "usr/bin/runsc")


if __name__ == "__main__":
    print(newer_runsc())
