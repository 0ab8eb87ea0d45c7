"""Runs MkDocs on a copy of the manual's pages and of the files that they link to."""

import os
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit

from tests.docs.pages import PAGES, TOP, inline
from tests.support import installed

# They are kept apart from the tests' environment, whose versions they need not share.
MKDOCS = ("mkdocs==1.6.1", "mkdocs-material==9.8.3", "markdown==3.11.5", "pymdown-extensions==14.1")


def mkdocs(*arguments):
    def install(folder):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-warn-conflicts",
            "--target",
            folder,
        ]
        subprocess.run([*pip, *MKDOCS], check=True, umask=0o022)

    packages = installed("mkdocs-1", install)
    env = os.environ | {"PYTHONPATH": str(packages), "NO_MKDOCS_2_WARNING": "1"}
    shutil.rmtree(source := TOP / "dist/site-source", ignore_errors=True)
    for page in PAGES:
        links = inline(page, "link_open", "image")
        urls = [urlsplit(link.attrs.get("href") or link.attrs["src"]) for link in links]
        linked = [(TOP / page).parent / unquote(url.path) for url in urls if not url.scheme]
        for path in filter(os.path.isfile, [TOP / page, *linked]):
            (copy := source / path.resolve().relative_to(TOP)).parent.mkdir(0o755, True, True)
            shutil.copyfile(path, copy)
    return subprocess.call([sys.executable, "-m", "mkdocs", *arguments], cwd=TOP, env=env)


if __name__ == "__main__":
    sys.exit(mkdocs(*sys.argv[1:]))
