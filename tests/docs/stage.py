"""The machine that the docs' reader has: a project, a Python image, and a home."""

import importlib.metadata
import io
import json
import shutil
import tarfile
from contextlib import contextmanager
from pathlib import Path

from pinfold.backends.local.origin import image_store
from tests.docs.pages import TOP
from tests.rigs.registry import ScriptedRegistry

TEST = "def test_sum():\n    assert sum([1, 2]) == 3\n"
CELL = {"cell_type": "code", "source": "6 * 7", "id": "a", "metadata": {}, "outputs": []}
PROJECT = {
    "test_app.py": TEST,
    "train.py": "import glob; print('trained on', len(glob.glob('../../datasets/*')))",
    "fix-everything.sh": "#!/bin/sh\necho fixed >notes\n",
    "migrate.sh": "#!/bin/sh\necho migrated\n",
    "Makefile": "all lint test docs:\n\t@echo made $@\n",
    "Dockerfile": """FROM python:3.12-slim AS test
ARG VERSION=1
RUN echo $VERSION >/version
FROM test
COPY test_app.py /app/
""",
    "report.ipynb": json.dumps(
        {"nbformat": 4, "nbformat_minor": 5, "metadata": {}}
        | {"cells": [CELL | {"execution_count": None}]}
    ),
    "proj/README": "",
    "data/numbers.csv": "1\n",
}
# These are pure Python, so the image's interpreter can run the copies that the tests have.
PACKAGES = ("pip", "pytest", "pluggy", "iniconfig", "packaging", "pygments")
LAUNCHER = '#!/bin/sh\nexec python3 -m "${0##*/}" "$@"\n'


def write_project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if name.endswith(".sh") else 0o644)
    left_by_runs = shutil.ignore_patterns("recorded*", "audits", "baseline.json", "__pycache__")
    shutil.copytree(TOP / "examples", folder / "examples", ignore=left_by_runs)
    shutil.copytree(TOP / "deploy", folder / "deploy")
    (folder / "pytest.ini").write_text("[pytest]\nnorecursedirs = examples\n")
    with tarfile.open(folder / "rootfs.tar.gz", "w:gz") as tar:
        tar.add(folder / "data", "data")


def import_python_image(debian, state, scratch):
    """Debian with what python:3.12-slim has, and pytest. Gives its manifest's digest."""
    store = image_store(str(state))
    shutil.copyfile(debian, archive := scratch / "python.tar")
    with tarfile.open(archive, "a") as tar:

        def add(name, text):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))

        for package in map(importlib.metadata.distribution, PACKAGES):
            for file in package.files:
                if file.parts[0] != ".." and file.locate().exists():
                    tar.add(file.locate(), f"usr/lib/python3/dist-packages/{file}", filter=_roots)
        add("usr/local/bin/python", '#!/bin/sh\nexec python3 "$@"\n')
        add("usr/local/bin/pip", LAUNCHER)
        add("usr/local/bin/pytest", LAUNCHER)
        add("etc/pip.conf", "[global]\nbreak-system-packages = 1\ndisable-pip-version-check = 1\n")
        add("workspace/test_app.py", TEST)
    id = store.import_image(str(archive), "stand-in").id.removeprefix("sha256:")
    archive.unlink()
    return json.loads(Path(state, "images/images", id).read_text())["manifest"]


def _roots(entry):
    entry.uid = entry.gid = 0
    return entry


@contextmanager
def mirror(state, manifest):
    """A registry where every name is that image, served from the store's blobs. Gives its URL."""

    def answer(asked):
        digest = manifest if "/manifests/" in asked.path else asked.version
        blob = Path(state, "images/blobs", digest.removeprefix("sha256:"))
        return blob.is_file() and asked.answer(200, blob.read_bytes())

    with ScriptedRegistry() as registry:
        registry.intercept = answer
        yield f"http://{registry.host}"
