"""Runs a command on a rig that has the scripted model, and no route out. AGENTS_RIG names it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rigs.network import Rig


def main(command):
    with tempfile.TemporaryDirectory(prefix="pinfold-agents-") as folder:
        os.chmod(folder, 0o755)
        with Rig(folder, Path(__file__).with_name("model.py")) as rig:
            flags = [command.pop(0)] if command[0] == "--no-subids" else []
            user = ["scripts/as-user", *flags] if os.geteuid() == 0 else []
            argv = [*user, "env", f"AGENTS_RIG={folder}", *command]
            return rig.call(lambda: subprocess.run(argv).returncode)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
