"""NVIDIA GPUs: what the host has, and the mounts that give some of them to a sandbox.

The driver's libraries must match its kernel module exactly, so they come from the host even in an
image. A GPU that was not chosen has no device node inside, and that is what keeps it out of reach.
This covers compute and video, not graphics, MIG or WSL.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pinfold.rootfs.host_root import text_of
from pinfold.rootfs.mount import Device, Mount, Symlink, System
from pinfold.spec.errors import HostError, raise_if_exhausted
from pinfold.spec.limits import Gpus

# NVIDIA's own images already search the first. On a host root, /usr is read-only.
IMAGE_PREFIX = "/usr/local/nvidia"
HOST_PREFIX = "/run/nvidia"

# Each library, and the endings by which it is loaded besides the driver's version.
_LIBRARIES = {
    "libcuda": (".so.1", ".so"),  # Triton links against the bare name.
    "libcudadebugger": (".so.1",),
    "libnvcuvid": (".so.1",),
    "libnvidia-allocator": (".so.1",),
    "libnvidia-cfg": (".so.1",),
    "libnvidia-compiler": (),
    "libnvidia-encode": (".so.1",),
    "libnvidia-gpucomp": (),
    "libnvidia-ml": (".so.1",),
    "libnvidia-nvvm": (".so.4",),
    "libnvidia-opencl": (".so.1",),
    "libnvidia-opticalflow": (".so.1",),
    "libnvidia-pkcs11": (),
    "libnvidia-pkcs11-openssl3": (),
    "libnvidia-ptxjitcompiler": (".so.1",),
}
_TOOLS = ("nvidia-smi", "nvidia-debugdump")
_MODULES = ("/sys/module/nvidia", "/sys/module/nvidia_uvm")
_USUAL_FOLDERS = (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", f"{IMAGE_PREFIX}/lib64")


class Gpu(NamedTuple):
    bus: str  # Its PCI address, such as 0000:3b:00.0.
    device: str


class Inventory(NamedTuple):
    """`devices` maps nodes to their modes; `libraries` and `tools` map names to real paths."""

    driver: str | None
    gpus: tuple[Gpu, ...]
    devices: Mapping[str, int]
    libraries: Mapping[str, str]
    tools: Mapping[str, str]
    sysfs: tuple[str, ...]


class GpuPlan(NamedTuple):
    """`env` holds whole values, to be laid over the environment that the plan was made for."""

    mounts: list[Mount]
    env: dict[str, str]


def plan_gpus(gpus: Gpus, host: Inventory, *, image: bool, env: Mapping[str, str]) -> GpuPlan:
    """What to add to a sandbox whose environment would otherwise be `env`."""
    if host.driver is None:
        raise HostError(
            "gpus= needs NVIDIA's driver, and it is not loaded. Install it and check that "
            "`nvidia-smi` works; in a container, start the container with `--gpus all`."
        )
    chosen = _choose(gpus, host)
    prefix = IMAGE_PREFIX if image else HOST_PREFIX
    mounts: list[Mount] = [Device(node, node) for node in _nodes(chosen, host, image)]
    mounts += _libraries(host, f"{prefix}/lib64")
    mounts += [System(path, f"{prefix}/bin/{name}") for name, path in host.tools.items()]
    # Without these the libraries take the modules for unloaded. /proc/driver is in every /proc.
    wanted = [*_MODULES, *(f"/sys/bus/pci/devices/{gpu.bus}" for gpu in chosen)]
    mounts += [System(path, path) for path in wanted if path in host.sysfs]
    return GpuPlan(
        mounts,
        {
            # First, so that an image's stubs or its copy of another driver cannot win.
            "LD_LIBRARY_PATH": _put_first(f"{prefix}/lib64", env.get("LD_LIBRARY_PATH", "")),
            "PATH": _put_first(f"{prefix}/bin", env.get("PATH", "/usr/local/bin:/usr/bin:/bin")),
            "CUDA_DEVICE_ORDER": env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
        },
    )


def _choose(gpus: Gpus, host: Inventory) -> list[Gpu]:
    # nvidia-smi numbers by PCI address, which need not be the order of the device nodes.
    present = sorted(gpu for gpu in host.gpus if gpu.device in host.devices)
    if not present:
        raise HostError("NVIDIA's driver shows no GPU in /dev. Run `nvidia-smi`, which makes them.")
    if gpus == "all":
        return present
    indices = range(gpus) if isinstance(gpus, int) else gpus
    if max(indices) >= len(present):
        asked = f"{gpus} GPUs were" if isinstance(gpus, int) else f"GPU {max(indices)} was"
        raise HostError(
            f"{asked} asked for, but this machine has {len(present)}, numbered from 0. "
            "`nvidia-smi -L` lists them."
        )
    return [present[index] for index in indices]


def _nodes(chosen: list[Gpu], host: Inventory, image: bool) -> list[str]:
    nodes = ["/dev/nvidiactl", "/dev/nvidia-uvm", *(gpu.device for gpu in chosen)]
    for node in nodes:
        # The libraries would make a missing node through a setuid helper, which cannot run inside.
        if node not in host.devices:
            raise HostError(f"{node} is missing. Run `nvidia-modprobe -u -c 0` on the host.")
        if image and host.devices[node] & 0o006 != 0o006:
            raise HostError(
                f"{node} is closed to other users, which an image's users are. "
                "Load the driver with NVreg_DeviceFileMode=0666, its default."
            )
    return nodes + [node for node in ("/dev/nvidia-uvm-tools",) if node in host.devices]


def _libraries(host: Inventory, folder: str) -> list[Mount]:
    if f"libcuda.so.{host.driver}" not in host.libraries:
        raise HostError(
            f"libcuda.so.{host.driver}, which the loaded NVIDIA driver needs, is not installed. "
            "Install the driver's compute libraries, or reboot if the driver was just upgraded."
        )
    mounts: list[Mount] = []
    for stem, endings in _LIBRARIES.items():
        name = f"{stem}.so.{host.driver}"
        if name in host.libraries:
            mounts.append(System(host.libraries[name], f"{folder}/{name}"))
            mounts += [Symlink(name, f"{folder}/{stem}{ending}") for ending in endings]
    return mounts


def _put_first(folder: str, search_path: str) -> str:
    # An empty entry would mean the working folder.
    return ":".join([folder, *(old for old in search_path.split(":") if old not in ("", folder))])


def take_inventory(root: Path = Path("/")) -> Inventory:
    """Look at the host, or at a tree laid out like one. This loads and runs nothing."""
    about = text_of(root / "proc/driver/nvidia/version")
    version = re.search(r"NVRM.*?\s(\d+(?:\.\d+)+)\s", about)
    if not version:
        return Inventory(None, (), {}, {}, {}, ())
    gpus = []
    for folder in sorted(root.glob("proc/driver/nvidia/gpus/*")):
        facts = text_of(folder / "information")
        minor = re.search(r"Device Minor:\s*(\d+)", facts)
        if minor and not re.search(r"GPU Excluded:\s*Yes", facts):
            gpus.append(Gpu(folder.name, f"/dev/nvidia{minor[1]}"))
    nodes = [node for node in root.glob("dev/nvidia*") if node.is_char_device()]
    search = [*os.get_exec_path(), "/usr/bin", f"{IMAGE_PREFIX}/bin"]
    path = ":".join(f"{root}{folder}" for folder in search if folder.startswith("/"))
    tools = {name: shutil.which(name, path=path) for name in _TOOLS}
    sysfs = [*_MODULES, *(f"/sys/bus/pci/devices/{gpu.bus}" for gpu in gpus)]
    return Inventory(
        driver=version[1],
        gpus=tuple(gpus),
        devices={f"/dev/{node.name}": stat.S_IMODE(node.stat().st_mode) for node in nodes},
        libraries=_find_libraries(root, version[1]),
        tools={name: os.path.realpath(found) for name, found in tools.items() if found},
        sysfs=tuple(path for path in sysfs if (root / path[1:]).is_dir()),
    )


def _find_libraries(root: Path, driver: str) -> dict[str, str]:
    # Every format of the loader's cache holds its paths as C strings.
    cached = re.findall(r"/[^\0]*/lib(?:cuda|nv)[^\0/]*", text_of(root / "etc/ld.so.cache"))
    # Debian's cached paths are links, through /etc/alternatives, to another folder.
    folders = [Path(os.path.realpath(f"{root}{path}")).parent for path in cached]
    folders += [root / folder[1:] for folder in _USUAL_FOLDERS]
    found: dict[str, str] = {}
    for folder in dict.fromkeys(folders):
        for library in folder.glob(f"lib*.so.{driver}"):
            if _is_64_bit(library):  # The 32-bit ones have the same names.
                found.setdefault(library.name, str(library.resolve()))
    return found


def _is_64_bit(library: Path) -> bool:
    try:
        with library.open("rb") as file:
            return file.read(5) == b"\x7fELF\x02"
    except OSError as error:
        raise_if_exhausted(error)
        return False
