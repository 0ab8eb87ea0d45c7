"""The code-interpreter image, built from deploy/ on the Debian test image, and cached."""

import hashlib
import os
import shutil
import ssl
import subprocess
import sys
from functools import partial
from pathlib import Path

from tests.rigs.images import _cached, debian_rootfs
from tests.support import cache_folder

REPOSITORY = Path(__file__).parents[3]
DOCKERFILE = REPOSITORY / "deploy/code-interpreter/Dockerfile"
STAGES = {"code-interpreter": None, "e2b-default": "e2b"}


def interpreter_image(name="code-interpreter") -> Path:
    """An exported tar, whose name changes with anything that goes into it."""
    shared = REPOSITORY / "src/pinfold/share/notebook"
    inputs = [*DOCKERFILE.parent.glob("[Dir]*"), *shared.glob("[kp]*.py")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(inputs))).hexdigest()
    return _cached(f"{name}-{digest[:12]}.tar", partial(_build, name))


def _build(name, target):
    # A store that lasts, so that a change to the hook does not install every package again.
    home = target.parent / "code-interpreter-store"
    command = [sys.executable, "-m", "tests.sandbox.notebook.rig", name, str(target)]
    env = os.environ | {"PINFOLD_HOME": str(home), "PINFOLD_TEST_CACHE": str(cache_folder())}
    done = subprocess.run(command, env=env, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    for stale in target.parent.glob(f"{name}-*.tar"):
        stale.unlink()


def _main(name, target):
    from pinfold.backends.local.origin import image_store
    from pinfold.build import builder
    from pinfold.host.state import state_dir
    from pinfold.spec.images import BuildRequest

    store = image_store(state_dir())
    store.import_image(str(debian_rootfs()), "base")
    folder = f"{state_dir()}-trust"  # An argument, and so part of each step's cache key.
    os.makedirs(folder, 0o755, exist_ok=True)
    # The build reaches packages as this machine does, trusting what it trusts.
    trusted = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    arguments = {"BASE": "base"}
    if trusted:
        arguments["PIP_CERT"] = shutil.copy(trusted, folder)
    if index := os.environ.get("PIP_INDEX_URL"):
        arguments["PIP_INDEX_URL"] = index
    request = BuildRequest(
        str(REPOSITORY),
        [name],
        str(DOCKERFILE),
        arguments,
        target=STAGES[name],
        sandbox={"network": "host", "ro": [folder]},
    )
    builder.build(request, lambda event: print(event.text, file=sys.stderr))
    store.export(name, target)


if __name__ == "__main__":
    _main(*sys.argv[1:])
