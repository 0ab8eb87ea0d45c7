"""Jobs for the trees' owner. Only the standard library, as each is imported afresh."""

import hashlib
import os
import socket
import stat
import subprocess

from pinfold.kernel.libc import syscall
from pinfold.trees.stubs import Stack

CLONE_NEWNS = 0x20000


def listing(root):
    """Path to (mode, uid, gid, mtime, content, xattrs), with None for a folder's content."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in [folder, *(os.path.join(folder, name) for name in folders + files)]:
            status = os.lstat(path)
            content = None
            if stat.S_ISLNK(status.st_mode):
                content = "-> " + os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    data = file.read()
                content = data if len(data) < 100 else hashlib.sha256(data).hexdigest()
            names = os.listxattr(path, follow_symlinks=False)
            xattrs = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
            owner = status.st_uid, status.st_gid
            row = (status.st_mode, *owner, int(status.st_mtime), content, xattrs)
            found[path[len(root) + 1 :] or "."] = row
    return found


def mount(layers, scratch):
    """Mount the layers as a sandbox would, for this process alone. Gives the root."""
    syscall("unshare", CLONE_NEWNS)
    for name in ("upper", "work", "root"):
        os.makedirs(f"{scratch}/{name}")
    top = os.stat(layers[-1])
    os.chown(f"{scratch}/upper", top.st_uid, top.st_gid)
    os.chmod(f"{scratch}/upper", top.st_mode)
    os.utime(f"{scratch}/upper", ns=(top.st_mtime_ns, top.st_mtime_ns))
    lowers = Stack(layers, lambda path: os.open(path, os.O_PATH)).lowerdir(f"{scratch}/layer")
    options = f"userxattr,lowerdir={lowers},upperdir={scratch}/upper,workdir={scratch}/work"
    syscall("mount", b"overlay", f"{scratch}/root".encode(), b"overlay", 0, options.encode())
    return f"{scratch}/root"


def view(layers, scratch):
    return listing(mount(layers, scratch))


def change(layers, scratch, script):
    """Run a host shell in the mounted image. Gives the result; the change is in scratch/upper."""
    os.chdir(root := mount(layers, scratch))
    subprocess.run(["sh", "-ec", script], check=True)
    return listing(root)


def leave_socket(folder, name):
    os.chdir(folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)


def run(layers, scratch, argv):
    os.chroot(mount(layers, scratch))
    os.chdir("/")
    return subprocess.check_output(argv, env={"PATH": "/usr/bin:/bin"}, text=True)


def same_file(first, second):
    return os.path.samestat(os.lstat(first), os.lstat(second))
