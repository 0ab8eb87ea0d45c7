"""The kernels that are installed, and how to start each with the hook."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import sys
from contextlib import suppress
from glob import escape, glob
from typing import Any

HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "pinfold_hook.py")
SYSTEM_FOLDERS = ("/usr/local/share/jupyter/kernels", "/usr/share/jupyter/kernels")
LOAD_HOOK = (
    f"exec(compile(__import__('pathlib').Path({HOOK!r}).read_bytes(), {HOOK!r}, 'exec'),"
    " {'__name__': 'pinfold_hook'})"
)
# As `python -m`, but no file in the working folder can stand in for the kernel or its imports.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy;"
    " runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
_NATIVE = {
    "argv": ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"],
    "display_name": "Python 3",
    "language": "python",
}
_BASH = {
    "argv": ["python", "-m", "bash_kernel", "-f", "{connection_file}"],
    "display_name": "Bash",
    "language": "bash",
    "env": {"PS1": "$"},
}


def read(folders: Any) -> dict[str, dict[str, Any]]:
    """By name. The first folder that has a name wins, and a broken file is passed over."""
    found: dict[str, dict[str, Any]] = {}
    for folder in folders:
        for path in sorted(glob(f"{escape(folder)}/*/kernel.json")):
            with suppress(OSError, ValueError, LookupError, TypeError):
                with open(path, encoding="utf-8-sig") as file:
                    spec = json.load(file)
                if spec["argv"][0] and all(isinstance(word, str) for word in spec["argv"]):
                    place = os.path.dirname(path)
                    found.setdefault(os.path.basename(place).lower(), {**spec, "folder": place})
    return found


def installed() -> dict[str, dict[str, Any]]:
    from jupyter_core.paths import jupyter_path

    found = read(jupyter_path("kernels"))
    found.setdefault("python3", {**_NATIVE, "folder": ""})
    if importlib.util.find_spec("bash_kernel") and shutil.which("bash"):  # Its wheel has no spec.
        found.setdefault("bash", {**_BASH, "folder": ""})
    return found


def language_of(name: str, spec: dict[str, Any]) -> str:
    return str(spec.get("language") or name).lower()


def languages(specs: dict[str, dict[str, Any]]) -> list[str]:
    found = {language_of(name, spec) for name, spec in specs.items()}
    return sorted(found | ({"javascript"} if "typescript" in found else set()))


def choose(specs: dict[str, dict[str, Any]], wanted: str) -> str | None:
    """The name of the kernel for a language, or for a kernel's own name."""
    for name in (wanted, "python3" if wanted == "python" else ""):
        if name in specs:
            return name
    for language in (wanted, "typescript" if wanted == "javascript" else ""):
        for name, spec in specs.items():
            if language_of(name, spec) == language:
                return name
    return None


def command(spec: dict[str, Any]) -> list[str]:
    """Its `argv`, in which only the connection file is left to fill in."""
    argv = [
        word.replace("{resource_dir}", spec["folder"]).replace("{prefix}", sys.prefix)
        for word in spec["argv"]
    ]
    if argv[0] in ("python", "python3", "python{}.{}".format(*sys.version_info)):
        argv[0] = sys.executable  # As Jupyter has it.
    elif "/" not in argv[0]:
        path = f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}"
        argv[0] = shutil.which(argv[0], path=path) or argv[0]
    if os.path.basename(argv[0]).startswith("python") and "-m" in argv:
        at = argv.index("-m")
        if all(word.startswith("-") and word != "-c" for word in argv[1:at]):
            argv[at : at + 1] = ["-c", _RUN_MODULE]
    if "ipykernel_launcher" in argv or "ipykernel" in argv:
        # On the command line, it outranks every configuration file that a notebook could write.
        option = "--IPKernelApp.code_to_run="
        argv = [*(word for word in argv if not word.startswith(option)), option + LOAD_HOOK]
    return argv
