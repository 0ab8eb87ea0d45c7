"""The user's tools: what PATH leads to outside the system folders, to be shown read-only.

A workspace can steer this, through its `.venv`, and a sandbox may have written that workspace.
So it can ask for a Python interpreter's own folder and nothing else. Other folders are shown only
for PATH's sake, when they look like an installation, and never when they hold the home.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from pinfold.rootfs.host_root import is_system
from pinfold.rootfs.mount import Mount, ReadOnly, System, follow_links, outermost, within
from pinfold.spec.errors import raise_if_exhausted

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_BIN_NAMES = ("bin", "sbin", "condabin", "shims")
_MARKERS = (
    "pyvenv.cfg",
    "conda-meta",
    "lib/node_modules",  # Node, from nvm, fnm or Volta, and npm's global prefix
    "include/node",
    "shims",  # pyenv, rbenv, asdf and mise
    "Cellar",  # Homebrew
    "lib/modules",  # a JDK
    "pkg/tool",  # Go
    "lib/ruby",
)
_PROJECT_ENVIRONMENTS = (".venv", "venv", "env", ".env")
# Passed on when they name something that the sandbox can see.
_PATH_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "RUSTUP_HOME", "JAVA_HOME")
_MAX_LINKS_IN_A_BIN = 200


class Tools:
    """`mounts` to make, and the variables, PATH among them, that find what they show."""

    def __init__(
        self,
        environ: Mapping[str, str],
        workspace: str | None,
        programs: Iterable[str],
        installations: Iterable[str] = (),
    ) -> None:
        self._environ = environ
        self._workspace = workspace
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._shown: list[str] = []
        self._links: list[Mount] = []
        self._seen: set[str] = set()
        entries = [entry for entry in environ.get("PATH", "").split(":") if entry.startswith("/")]
        path = [entry for entry in dict.fromkeys(entries) if self._add_bin(entry, on_path=True)]
        for program in programs:
            self._add_bin(os.path.dirname(program), on_path=False)
        if workspace:
            for name in _PROJECT_ENVIRONMENTS:
                if os.path.isfile(f"{workspace}/{name}/pyvenv.cfg"):
                    self._add_bin(f"{workspace}/{name}/bin", on_path=False)
        self.mounts = self._links + [ReadOnly(folder, folder) for folder in outermost(self._shown)]
        public = [path for path in installations if self._is_new(path)]
        self.mounts += [System(path, path) for path in public]
        self.env = {"PATH": ":".join(dict.fromkeys(path + SYSTEM_PATH.split(":")))}
        for name in (*_PATH_VARIABLES, "UV_PYTHON_INSTALL_DIR"):
            if environ.get(name, "").startswith("/") and self._is_visible(environ[name]):
                self.env[name] = environ[name]
        if "PYENV_VERSION" in environ:
            self.env["PYENV_VERSION"] = environ["PYENV_VERSION"]

    def _in_workspace(self, path: str) -> bool:
        return self._workspace is not None and within(path, self._workspace)

    def _is_visible(self, path: str) -> bool:
        real = os.path.realpath(path)
        shown = any(within(real, folder) for folder in self._shown)
        return shown or is_system(real) or self._in_workspace(real)

    def _is_new(self, folder: str) -> bool:
        return not self._is_visible(folder) and not within(self._home, folder)

    def _show(self, path: str) -> bool:
        real, links = follow_links(path)
        private = (self._home, f"{self._home}/.local/share", f"{self._home}/.config")
        if not os.path.exists(real) or any(within(folder, real) for folder in private):
            return False
        self._links += links
        if not is_system(real) and not self._in_workspace(real) and real not in self._shown:
            self._shown.append(real)
        return True

    def _add_bin(self, folder: str, on_path: bool, steered: bool = False) -> bool:
        """Show what the programs in `folder` need. False if they cannot be had."""
        real, links = follow_links(folder)
        prefix, name = os.path.split(real)
        if is_system(real):
            self._links += links
            return True
        inside = self._in_workspace(real)
        if name not in _BIN_NAMES or not os.path.isdir(real):
            return inside
        steered = steered or any(self._in_workspace(link.dest) for link in links)
        recognised = _is_python(prefix) if steered and not inside else _is_installation(prefix)
        steered = steered or inside
        if recognised and self._show(prefix):
            self._links += links
            if prefix not in self._seen:
                self._seen.add(prefix)
                self._add_base_python(prefix, steered)
            return True
        if on_path and not steered and self._show(folder):
            self._add_companions(real)
            return True
        return inside

    def _add_base_python(self, prefix: str, steered: bool) -> None:
        config = f"{prefix}/pyvenv.cfg"
        if not os.path.isfile(config):
            return
        try:
            with open(config, encoding="utf-8-sig", errors="replace") as file:
                rows = [line.partition("=") for line in file.read(65536).splitlines()]
        except OSError as error:
            raise_if_exhausted(error)
            return
        for home in [value.strip() for key, _, value in rows if key.strip().lower() == "home"]:
            if home.startswith("/") and "\0" not in home:
                self._add_bin(home, on_path=False, steered=steered)
        self._add_target(f"{prefix}/bin/python", lone_file=False, steered=steered)

    def _add_target(self, program: str, lone_file: bool, steered: bool = False) -> None:
        """Show what a link to a program points at, as pipx, uv and Homebrew make them."""
        real, links = follow_links(program)
        steered = steered or any(self._in_workspace(link.dest) for link in links)
        found = self._add_bin(os.path.dirname(real), on_path=False, steered=steered)
        if not found and lone_file and not steered and os.path.isfile(real):
            # A program from npm needs its package, and the packages beside it.
            above, modules, _ = real.partition("/node_modules/")
            found = os.access(real, os.X_OK) and self._show(above + modules)
        if found:
            self._links += links

    def _add_companions(self, folder: str) -> None:
        """What the programs of a plain `bin` folder keep elsewhere."""
        try:
            with os.scandir(folder) as scan:
                entries = {entry.name: entry.is_symlink() for entry in scan}
        except OSError as error:
            raise_if_exhausted(error)
            return
        for name in [name for name, is_link in entries.items() if is_link][:_MAX_LINKS_IN_A_BIN]:
            if "/" in os.readlink(f"{folder}/{name}"):
                self._add_target(f"{folder}/{name}", lone_file=True)
        if "rustup" in entries:
            self._show(self._environ.get("RUSTUP_HOME") or f"{self._home}/.rustup")
        if "uv" in entries:
            default = f"{self._home}/.local/share/uv/python"
            self._show(self._environ.get("UV_PYTHON_INSTALL_DIR") or default)
        if folder == f"{self._home}/.local/bin":
            for library in _python_libraries(f"{self._home}/.local"):  # pip install --user
                self._show(library)


def _is_installation(prefix: str) -> bool:
    if os.path.dirname(prefix) == "/opt" and os.stat(prefix).st_mode & 0o005 == 0o005:
        return True
    return any(os.path.exists(f"{prefix}/{marker}") for marker in _MARKERS) or _is_python(prefix)


def _is_python(prefix: str) -> bool:
    """Whether it holds a standard library, as a virtualenv does not."""
    return any(os.path.isfile(f"{folder}/os.py") for folder in _python_libraries(prefix))


def _python_libraries(prefix: str) -> list[str]:
    try:
        names = os.listdir(f"{prefix}/lib")
    except OSError as error:
        raise_if_exhausted(error)
        return []
    return [f"{prefix}/lib/{name}" for name in names if name.startswith(("python", "pypy"))]
