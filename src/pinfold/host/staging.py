"""Builds the folder that `staged_python` describes. It runs once, so it may import freely."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import json
import marshal
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pinfold.host import seccomp, statx_shim
from pinfold.kernel import atfork
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import HostError

_UNUSED_FOR = 7 * 86400
_STAND_INS = {
    "pinfold": "",  # The real one names the library's exports, none of which is here.
    "encodings.aliases": "aliases = {}",  # Only UTF-8 is staged.
    "__future__": "annotations = None",
}
_PROBE = """
import sys
sys.path.append(sys.argv[1])
for name in sys.argv[2:]:
    __import__(name)
found = {n: getattr(m, "__file__", None) for n, m in sys.modules.items() if n != "__main__"}
import json
print(json.dumps([found, open("/proc/self/maps").read()]))
"""


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Where to make a folder that becomes `path` once it is whole."""
    path.parent.mkdir(0o700, exist_ok=True)
    # The lock keeps `pinfold gc` from the unfinished copy.
    with atfork.FileLock(str(path.parent), fcntl.LOCK_SH):
        _prune(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="new-") as work:
            yield (staged := Path(work, "runtime"))
            try:
                staged.rename(path)
            except OSError:
                if not path.is_dir():  # Otherwise another process got there first.
                    raise


def stage(
    path: str, package: str, sources: list[str], shared: list[str], sudo: Callable[[str], str]
) -> None:
    """`sources` and `shared` are relative to `package`. `sudo` writes a script for a copy."""
    try:
        with new_folder(Path(path)) as staged:
            _fill(staged, package, sources, shared)
            (staged / "sudo").write_text(sudo(str(staged)))
            for entry in [staged, *staged.rglob("*")]:
                entry.chmod(0o755)  # The sandbox's ids are not ours, and the umask may be 077.
                with Fd(os.open(entry, os.O_RDONLY)) as fd:
                    os.fsync(fd)
    except (OSError, subprocess.SubprocessError) as error:
        detail = os.fsdecode(getattr(error, "stderr", None) or b"") or error
        raise HostError(
            f"cannot stage execd's Python in {Path(path).parent}: {detail}", "state_unusable"
        ) from None


def _prune(parent: Path) -> None:
    for old in parent.iterdir():
        with contextlib.suppress(OSError):
            ours = re.fullmatch(r"[0-9a-f]{16}|(new|old)-\w+", old.name)
            if ours and old.stat().st_mtime < time.time() - _UNUSED_FOR:
                with atfork.FileLock(str(old), fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(old.rename(parent / f"old-{os.urandom(6).hex()}"))


def _fill(staged: Path, package: str, sources: list[str], shared: list[str]) -> None:
    for folder in ("bin", "lib", "py"):
        (staged / folder).mkdir(parents=True)
    (staged / "seccomp").write_bytes(seccomp.compile_filter(userns=False))
    (staged / "seccomp-userns").write_bytes(seccomp.compile_filter(userns=True))
    for parts in seccomp.INTERCEPTIONS:
        (staged / "-".join(["seccomp", *parts])).write_bytes(seccomp.compile_interception(parts))
    (staged / "statx.so").write_bytes(statx_shim.build())
    for name in shared:
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(f"{package}/{name}", staged / name)
    names = [f"pinfold.{name[:-3].replace('/', '.')}" for name in sources]
    modules, maps = _probe(package, [name.removesuffix(".__init__") for name in names])
    at_start = _probe(package, ["pinfold.execd.main"])[0]
    bundle = {}
    python = os.path.realpath(sys.executable)
    shutil.copyfile(python, staged / "bin/python")
    binaries = [python]
    for name, file in modules.items():
        if not file or not os.path.exists(file):
            continue
        if file.endswith(".so"):
            shutil.copyfile(file, staged / "py" / os.path.basename(file))
            binaries.append(file)
        elif name != "os.path":
            place = name.replace(".", "/") + ("/__init__" if file.endswith("__init__.py") else "")
            source = _STAND_INS[name] if name in _STAND_INS else Path(file).read_text("utf-8")
            code = _compile(source, f"{place}.py")
            if name in at_start and name.startswith(("pinfold", "__future__")):
                bundle[name] = (place.endswith("/__init__"), code)
            else:
                _write_pyc(staged / "py" / f"{place}.pyc", code)
    boot = Path(__file__).with_name("boot.py").read_text("utf-8") + f"\nboot({bundle!r})\n"
    _write_pyc(staged / "py/main.pyc", _compile(boot, "boot.py"))
    if loader := re.search(r"/\S*/ld-(linux|musl|2\.)\S*", maps):
        _copy_libraries(loader[0], binaries, staged)


def _probe(package: str, names: list[str]) -> tuple[dict[str, str | None], str]:
    """The modules that these import, and what the interpreter has mapped."""
    argv = [sys.executable, "-ISB", "-X", "utf8", "-c", _PROBE, os.path.dirname(package)]
    (done := atfork.run([*argv, *names])).check_returncode()
    modules, maps = json.loads(done.stdout)
    return modules, maps


def _compile(source: str, name: str) -> bytes:
    return marshal.dumps(compile(source, name, "exec", dont_inherit=True, optimize=2))


def _write_pyc(target: Path, code: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(importlib.util.MAGIC_NUMBER + bytes(12) + code)


def _copy_libraries(loader: str, binaries: list[str], staged: Path) -> None:
    for binary in binaries:
        # An extension's symbols are unresolved on their own, which musl reports as a failure.
        listing = os.fsdecode(atfork.run([loader, "--list", binary]).stdout)
        for name, file in re.findall(r"^\s*(?:(\S+) => )?(/.*) \(0x", listing, re.MULTILINE):
            if not os.path.samefile(file, loader):
                shutil.copyfile(file, staged / "lib" / os.path.basename(name or file))
    # The loader would otherwise run whatever an image lists in that file, inside execd.
    content = Path(loader).read_bytes().replace(b"/etc/ld.so.preload\0", b"/dev/null/no.loads\0")
    (staged / "lib/ld.so").write_bytes(content)
    if "musl" in loader:
        (staged / "musl").touch()
