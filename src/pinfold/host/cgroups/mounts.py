"""Where a process's cgroups are in the file system. Pure: the callers read /proc."""

from __future__ import annotations

# The name of the v2 hierarchy in /proc/PID/cgroup.
UNIFIED = ""


class Hierarchies:
    """The cgroup trees, by v1 controller or UNIFIED. Co-mounted controllers share a folder."""

    def __init__(self, proc_cgroup: str, mountinfo: str) -> None:
        self.own: dict[str, str] = {}
        for line in proc_cgroup.split("\n"):
            if line:
                _, names, path = line.split(":", 2)
                self.own.update(dict.fromkeys(names.split(","), path))
        self._mounts: list[tuple[list[str], str, str]] = []
        for line in mountinfo.split("\n"):
            if " - cgroup" in line:
                fields = line.split(" ")
                controllers = [UNIFIED] if fields[-3] == "cgroup2" else fields[-1].split(",")
                root, point = _unescape(fields[3]), _unescape(fields[4])
                # A later mount hides the earlier ones at or beneath its place.
                self._mounts = [old for old in self._mounts if not is_within(old[2], point)]
                self._mounts.append((controllers, root, point))
        # Prefer the usual place to a view of the host's tree, such as /host/sys/fs/cgroup.
        self._mounts.sort(key=lambda mount: not is_within(mount[2], "/sys/fs/cgroup"))

    @property
    def version(self) -> int:
        """A hybrid host has a v2 tree too, but its limits are on v1. 0 means no cgroups."""
        if any(name in self.own for name in ("memory", "cpu", "pids")):
            return 1
        return 2 if UNIFIED in self.own else 0

    def folder(self, controller: str, path: str | None = None) -> str | None:
        """The folder of the cgroup `path`, by default our own, if a mount shows it."""
        path = path or self.own.get(controller)
        # ".." is how the kernel writes a cgroup outside our cgroup namespace.
        if path is None or ".." in path.split("/"):
            return None
        for names, root, point in self._mounts:
            # A container's mount starts at its own cgroup, while /proc gives the whole path.
            if controller in names and is_within(path, root):
                return (point + path[len(root.rstrip("/")) :]).rstrip("/")
        return None

    def named(self, controller: str, name: str) -> str | None:
        """The folder of a cgroup given either as a folder or as a path in the hierarchy."""
        for names, _, point in self._mounts:
            if controller in names and is_within(name, point):
                return name
        return self.folder(controller, name)


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def _unescape(field: str) -> str:
    first, *rest = field.split("\\")
    return first + "".join([chr(int(part[:3], 8)) + part[3:] for part in rest])
