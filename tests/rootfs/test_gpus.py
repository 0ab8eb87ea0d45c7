"""The plan as a pure function, and the inventory on a tree laid out like a host. No GPU is used."""

import pytest

from pinfold.rootfs.gpus import Gpu, Inventory, plan_gpus, take_inventory
from pinfold.spec.errors import HostError
from tests.sandbox.rig import refused

DRIVER = "550.54.15"
NODES = ("nvidiactl", "nvidia-uvm", "nvidia-modeset", "nvidia0", "nvidia1", "nvidia2")
HOST = Inventory(
    driver=DRIVER,
    gpus=(
        Gpu("0000:af:00.0", "/dev/nvidia0"),
        Gpu("0000:3b:00.0", "/dev/nvidia2"),
        Gpu("0000:5e:00.0", "/dev/nvidia1"),
    ),
    devices={f"/dev/{name}": 0o666 for name in NODES},
    libraries={
        f"{stem}.so.{DRIVER}": f"/usr/lib64/{stem}.so.{DRIVER}"
        for stem in ("libcuda", "libnvidia-nvvm", "libGLX_nvidia")
    },
    tools={"nvidia-smi": "/usr/bin/nvidia-smi"},
    sysfs=(
        "/sys/module/nvidia",
        "/sys/bus/pci/devices/0000:3b:00.0",
        "/sys/bus/pci/devices/0000:af:00.0",
    ),
)


def plan(gpus="all", image=True, env=None, **changes):
    return plan_gpus(gpus, HOST._replace(**changes), image=image, env=env or {})


def under(made, folder):
    def described(mount):
        return type(mount).__name__.lower(), getattr(mount, "source", None) or mount.target

    return {m.dest[len(folder) :]: described(m) for m in made.mounts if folder in m.dest}


def devices_without(node):
    return {path: mode for path, mode in HOST.devices.items() if path != node}


@pytest.mark.parametrize(
    ("gpus", "minors"), [("all", "012"), (1, "2"), (2, "12"), (3, "012"), ((0, 2), "02")]
)
def test_only_the_chosen_gpus_are_bound_numbered_by_pci_address(gpus, minors):
    names = ["nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in minors)]
    assert under(plan(gpus), "/dev/") == {name: ("device", f"/dev/{name}") for name in names}


def test_a_gpu_that_our_container_was_not_given_has_no_number():
    assert "nvidia1" in under(plan((0,), devices=devices_without("/dev/nvidia2")), "/dev/")


def test_sysfs_shows_the_module_and_only_the_chosen_gpus():
    assert set(under(plan(1), "/sys/")) == {"module/nvidia", "bus/pci/devices/0000:3b:00.0"}


@pytest.mark.parametrize(("image", "prefix"), [(True, "/usr/local/nvidia"), (False, "/run/nvidia")])
def test_compute_libraries_and_tools_are_read_only_and_found_by_their_usual_names(image, prefix):
    made = plan(image=image, env={"PATH": "/bin"})
    assert under(made, prefix) == {
        f"/lib64/libcuda.so.{DRIVER}": ("system", f"/usr/lib64/libcuda.so.{DRIVER}"),
        "/lib64/libcuda.so.1": ("symlink", f"libcuda.so.{DRIVER}"),
        "/lib64/libcuda.so": ("symlink", f"libcuda.so.{DRIVER}"),
        f"/lib64/libnvidia-nvvm.so.{DRIVER}": ("system", f"/usr/lib64/libnvidia-nvvm.so.{DRIVER}"),
        "/lib64/libnvidia-nvvm.so.4": ("symlink", f"libnvidia-nvvm.so.{DRIVER}"),
        "/bin/nvidia-smi": ("system", "/usr/bin/nvidia-smi"),
    }
    assert made.env["LD_LIBRARY_PATH"] == f"{prefix}/lib64"
    assert made.env["PATH"] == f"{prefix}/bin:/bin"


def test_the_hosts_driver_comes_before_an_images_own_libraries():
    made = plan(env={"LD_LIBRARY_PATH": "/cuda/stubs:/usr/local/nvidia/lib64"})
    assert made.env["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64:/cuda/stubs"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"driver": None}, "not loaded"),
        ({"gpus": 4}, "4 GPUs were asked for, but this machine has 3"),
        ({"gpus": (0, 3)}, "GPU 3 was asked for"),
        ({"devices": {}}, "no GPU"),
        ({"devices": devices_without("/dev/nvidia-uvm")}, "nvidia-modprobe"),
        ({"driver": "555.1"}, r"libcuda\.so\.555\.1.*reboot"),
    ],
)
def test_what_the_host_lacks_is_an_error_with_the_fix(changes, message):
    with refused("unsupported_host", HostError, match=message):
        plan(**changes)


def test_nodes_kept_to_a_group_serve_a_host_root_but_not_an_image():
    devices = dict.fromkeys(HOST.devices, 0o660)
    assert under(plan(image=False, devices=devices), "/dev/")
    with refused("unsupported_host", HostError, match="NVreg_DeviceFileMode"):
        plan(image=True, devices=devices)


def test_a_host_without_the_driver_has_an_empty_inventory(tmp_path):
    assert take_inventory(tmp_path) == Inventory(None, (), {}, {}, {}, ())


@pytest.mark.parametrize("module", ["x86_64 Kernel Module", "Open Kernel Module for x86_64"])
def test_the_inventory_finds_the_loaded_drivers_64_bit_files(tmp_path, module):
    cuda = f"libcuda.so.{DRIVER}"
    files = {
        "proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX {module}  {DRIVER}  Tue\n",
        "proc/driver/nvidia/gpus/0000:3b:00.0/information": "Device Minor: \t 3\n",
        "proc/driver/nvidia/gpus/0000:5e:00.0/information": "Device Minor: 4\nGPU Excluded:\t Yes",
        "etc/ld.so.cache": f"glibc\0/lib32/{cuda}\0libcuda.so.1\0/lib/libcuda.so.1\0",
        f"lib32/{cuda}": "\x7fELF\x01",
        f"lib/current/{cuda}": "\x7fELF\x02",
        "lib/current/libcuda.so.470.1": "\x7fELF\x02",
        "usr/bin/nvidia-smi": "",
        "sys/module/nvidia/initstate": "live",
        "dev/nvidia-caps/nvidia-cap1": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "usr/bin/nvidia-smi").chmod(0o755)
    (tmp_path / "lib/libcuda.so.1").symlink_to(f"current/{cuda}")
    (tmp_path / "dev/nvidia3").symlink_to("/dev/null")
    assert take_inventory(tmp_path) == Inventory(
        driver=DRIVER,
        gpus=(Gpu("0000:3b:00.0", "/dev/nvidia3"),),
        devices={"/dev/nvidia3": 0o666},
        libraries={cuda: f"{tmp_path}/lib/current/{cuda}"},
        tools={"nvidia-smi": f"{tmp_path}/usr/bin/nvidia-smi"},
        sysfs=("/sys/module/nvidia",),
    )
