"""What a client asks of a new container: checked, and completed from its image."""

from __future__ import annotations

import ipaddress
import json
import re
import resource
import signal
from typing import Any

from pinfold.api.docker import mounts, schema
from pinfold.api.docker.http import bad
from pinfold.api.docker.schema import WORDS, Json, Maybe, alike, refusal, require_one_of
from pinfold.backends.named.log import MAX_LOG_FILE
from pinfold.rootfs.planner import IMAGE_CAPABILITIES
from pinfold.spec.errors import printable
from pinfold.spec.limits import parse_size

MAX_PUBLISHED = 1000
MAX_LOG_BYTES = 1 << 30
_EMPTY: Json = {}
_HEALTH = alike("Interval Timeout Retries StartPeriod StartInterval", int)
CONFIG = {
    **alike("Hostname Domainname User Image WorkingDir StopSignal", str),
    **alike("AttachStdin AttachStdout AttachStderr Tty", bool),
    **alike("OpenStdin StdinOnce NetworkDisabled ArgsEscaped", bool),
    **alike("Cmd Entrypoint Shell OnBuild", WORDS),
    **alike("ExposedPorts Volumes", {str: _EMPTY}),
    "Env": [str],
    "Labels": {str: str},
    "Healthcheck": Maybe({"Test": [str], **_HEALTH}),
    "StopTimeout": Maybe(int),
}
ENDPOINT = {
    **alike("Aliases Links DNSNames", [str]),
    **alike("NetworkID IPAddress", str),
    "IPAMConfig": {"IPv4Address": str},
}
_HOST = {
    **alike("Binds ExtraHosts GroupAdd VolumesFrom Links", [str]),
    **alike("CapAdd CapDrop SecurityOpt", [str]),
    **alike("AutoRemove PublishAllPorts ReadonlyRootfs Init", bool),
    **alike("Memory MemorySwap NanoCpus CpuQuota CpuPeriod", int),
    **alike("PidsLimit ShmSize MemorySwappiness", int),
    **alike("NetworkMode IpcMode CgroupnsMode Isolation", str),
    **alike("Runtime VolumeDriver ContainerIDFile", str),
    **alike("Tmpfs Sysctls", {str: str}),
    "Mounts": [mounts.SHAPE],
    "PortBindings": {str: [{"HostIp": str, "HostPort": str}]},
    "RestartPolicy": {"Name": str, "MaximumRetryCount": int},
    "LogConfig": {"Type": str, "Config": {str: str}},
    "Ulimits": [{"Name": str, "Soft": int, "Hard": int}],
    "ConsoleSize": [int],
}
_CREATE = CONFIG | {"HostConfig": _HOST, "NetworkingConfig": {"EndpointsConfig": {str: ENDPOINT}}}
OWN_NAMESPACES = "a sandbox shares no namespace with the host or with another"
_DEVICES = "a sandbox gets none of the host's devices"
_RESOLVER = "the sandbox's gateway answers for names, which is how it holds its allowlist"
REASONS = {
    "privileged": "it would hand over the host. CapAdd SYS_ADMIN allows mounts and namespaces",
    **alike("devices devicerequests devicecgrouprules", _DEVICES),
    **alike("pidmode utsmode usernsmode cgroup", OWN_NAMESPACES),
    **alike("dns dnsoptions dnssearch", _RESOLVER),
}
USUAL_CAPABILITIES = (*IMAGE_CAPABILITIES.split(), "SETFCAP")
# In a user namespace, these reach nothing outside the sandbox.
MORE_CAPABILITIES = ["IPC_LOCK", "IPC_OWNER", "LEASE", "NET_BROADCAST", "SYS_NICE", "SYS_RESOURCE"]
_SECURITY = ("label=disable", "apparmor=unconfined", "no-new-privileges=false")
_NO_NEW_PRIVILEGES = ("no-new-privileges", "no-new-privileges=true")
_HOSTNAME = re.compile(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,252}")


def signal_number(text: str) -> int:
    name = "SIG" + text.upper().removeprefix("SIG")
    number = int(text) if re.fullmatch("[0-9]{1,2}", text) else signal.Signals.__members__.get(name)
    if late := re.fullmatch(r"SIGRTMIN\+([0-9]{1,2})", name):
        number = signal.SIGRTMIN + int(late[1])
    if not number or number > signal.SIGRTMAX:
        raise bad(f"invalid signal: {printable(text, 40)}")
    return int(number)


def check_swap(memory: int, with_swap: int) -> None:
    """A limit on memory allows no swap, which is within any limit on the two together."""
    if with_swap > 0 and not 0 < memory <= with_swap:
        raise bad("MemorySwap needs Memory, and cannot be less than that")


def check_host_name(field: str, name: str) -> str:
    if not _HOSTNAME.fullmatch(name):
        raise bad(f"{field} has {printable(name, 80)}, which is no host name")
    return name


def variables(entries: list[str]) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def parse(body: object) -> tuple[Json, Json, Json]:
    """The Config, the HostConfig, and the endpoints by network."""
    config = schema.read(_CREATE, body, reasons=REASONS)
    host, endpoints = config.pop("HostConfig"), config.pop("NetworkingConfig")["EndpointsConfig"]
    if not config["Image"]:
        raise bad("Image is missing")
    require_one_of(
        "HostConfig.IpcMode", host["IpcMode"], "private", "shareable", why=OWN_NAMESPACES
    )
    require_one_of("HostConfig.CgroupnsMode", host["CgroupnsMode"], "private", why=OWN_NAMESPACES)
    require_one_of("HostConfig.Isolation", host["Isolation"], "default")
    require_one_of("HostConfig.VolumeDriver", host["VolumeDriver"], "local")
    require_one_of("HostConfig.MemorySwappiness", host["MemorySwappiness"], -1)
    require_one_of("HostConfig.Runtime", host["Runtime"], "runc", "runsc")
    policy = host["RestartPolicy"]
    require_one_of(
        "RestartPolicy.Name", policy["Name"], "no", "always", "unless-stopped", "on-failure"
    )
    policy["Name"] = policy["Name"] or "no"
    if host["AutoRemove"] and policy["Name"] != "no":
        raise bad("AutoRemove cannot go with a RestartPolicy")
    for option in host["SecurityOpt"]:
        known = (*_SECURITY, *_NO_NEW_PRIVILEGES)
        require_one_of("HostConfig.SecurityOpt", option.replace(":", "=", 1)[:80], *known)
    for name in capabilities(host["CapAdd"]):
        safe = (*USUAL_CAPABILITIES, *MORE_CAPABILITIES, "SYS_ADMIN")
        require_one_of("HostConfig.CapAdd", name, *safe, why="it would weaken the sandbox")
    check_swap(host["Memory"], host["MemorySwap"])
    if host["ShmSize"] < 0:
        raise bad("HostConfig.ShmSize cannot be negative")
    for check in (extra_hosts, ulimits, log_bytes, sysctls):
        check(host)
    host["NetworkMode"] = "none" if config["NetworkDisabled"] else host["NetworkMode"] or "default"
    host["LogConfig"]["Type"] = host["LogConfig"]["Type"] or "json-file"
    return config, host, endpoints


def complete(config: Json, image: Json) -> None:
    """Fill in from the "config" object of an image, by Docker's rules."""
    image = schema.read(CONFIG, {key: image.get(key) for key in CONFIG}, "the image's config")
    inherited = variables(image["Env"])
    for name in inherited.keys() & config["Env"]:
        raise refusal(f"unsetting the image's variable {name}", "give it an empty value")
    asked = variables(config["Env"])
    config["Env"] += [f"{name}={value}" for name, value in inherited.items() if name not in asked]
    for key in ("User", "WorkingDir", "StopSignal"):
        config[key] = config[key] or image[key]
    for key in ("ExposedPorts", "Volumes", "Labels"):
        config[key] = image[key] | config[key]
    if not config["Entrypoint"]:
        config["Cmd"] = config["Cmd"] or image["Cmd"]
        if config["Entrypoint"] is None:
            config["Entrypoint"] = image["Entrypoint"]
    if config["Entrypoint"] == [""]:
        config["Entrypoint"] = []
    given = {key: value for key, value in (config["Healthcheck"] or {}).items() if value}
    if image["Healthcheck"]:
        config["Healthcheck"] = image["Healthcheck"] | given
    _check(config)


def _check(config: Json) -> None:
    if not command(config):
        raise bad("No command specified")
    if config["WorkingDir"] and not config["WorkingDir"].startswith("/"):
        raise bad(f"the working directory {printable(config['WorkingDir'])} must be absolute")
    signal_number(config["StopSignal"] or "TERM")
    for field in ("Hostname", "Domainname"):
        if config[field] and len(check_host_name(field, config[field])) > 64:
            raise bad(f"{field} has at most 64 characters")
    if health := config["Healthcheck"]:
        require_one_of("Healthcheck.Test", "".join(health["Test"][:1]), "NONE", "CMD", "CMD-SHELL")
        for key in _HEALTH:
            if health[key] < 0 or (key != "Retries" and 0 < health[key] < 10**6):
                raise bad(f"Healthcheck.{key} cannot be negative, or less than 1ms")


def command(config: Json) -> list[str]:
    return [*(config["Entrypoint"] or ()), *(config["Cmd"] or ())]


def remote_user(config: Json) -> str:
    """A dev container starts as root, and its user then works on the bind as somebody else."""
    try:
        parts = json.loads(config["Labels"].get("devcontainer.metadata", "[]"))
        return str([part["remoteUser"] for part in parts if "remoteUser" in part][-1])
    except (ValueError, TypeError, IndexError, RecursionError):
        return ""


def capabilities(names: list[str]) -> set[str]:
    return {name.upper().removeprefix("CAP_") for name in names}


def no_new_privileges(host: Json) -> bool:
    return any(each.replace(":", "=", 1) in _NO_NEW_PRIVILEGES for each in host["SecurityOpt"])


def extra_hosts(host: Json) -> list[tuple[str, str]]:
    """Each address, with its name."""
    found = []
    for entry in host["ExtraHosts"]:
        name, _, address = entry.partition("=" if "=" in entry else ":")
        if address == "host-gateway":
            raise refusal("ExtraHosts host-gateway", "a container cannot reach the host")
        try:
            address = str(ipaddress.ip_address(address.strip("[]").replace("%", "!")))
        except ValueError:
            raise bad(f"ExtraHosts has {printable(entry, 80)}, which gives no address") from None
        found.append((address, check_host_name("ExtraHosts", name)))
    return found


def ulimits(host: Json) -> list[tuple[int, int, int]]:
    found = []
    for each in host["Ulimits"]:
        name, soft, hard = each["Name"], each["Soft"], each["Hard"]
        if (kind := vars(resource).get(f"RLIMIT_{name.upper()}")) is None:
            raise refusal(f"the ulimit {name}")
        if min(soft, hard) < -1 or soft % 2**64 > hard % 2**64:
            raise bad(f"the soft limit of {name} is above its hard limit, or one is negative")
        if hard % 2**64 > (most := resource.getrlimit(kind)[1]) % 2**64:
            raise refusal(f"the ulimit {name}={hard}", f"your own hard limit is {most}")
        found.append((kind, soft, hard))
    return found


def sysctls(host: Json) -> dict[str, str]:
    """Only those of its own network namespace, which has no way out but the gateway."""
    for name in host["Sysctls"]:
        if not re.fullmatch(r"net\.(core|ipv4|ipv6|unix)(\.[a-z0-9_]+)+", name):
            raise refusal(f"the sysctl {name}", "only those of the network can be set")
    found: dict[str, str] = host["Sysctls"]
    return found


def log_bytes(host: Json) -> int:
    kind, options = host["LogConfig"]["Type"], host["LogConfig"]["Config"]
    require_one_of("LogConfig.Type", kind, "json-file", "local", "none")
    for name in options:
        require_one_of("LogConfig.Config", name, "max-size", "max-file")
    if not re.fullmatch("[1-9][0-9]{0,3}", files := options.get("max-file", "1")):
        raise bad("LogConfig's max-file must be a small positive number")
    size = 2 * MAX_LOG_FILE
    if "max-size" in options:
        size = parse_size("LogConfig's max-size", options["max-size"].lower(), 1) * int(files)
    if size > MAX_LOG_BYTES:
        raise bad(f"LogConfig may keep at most {MAX_LOG_BYTES} bytes")
    return 0 if kind == "none" else size


def published(config: Json, host: Json) -> list[tuple[int, str, Any]]:
    """Each port inside, with the address and the range of ports to serve it at."""
    bindings, found = dict(host["PortBindings"]), []
    for key in config["ExposedPorts"] if host["PublishAllPorts"] else ():
        bindings.setdefault(key, [{"HostIp": "", "HostPort": ""}])
    for key, wanted in bindings.items():
        port, _, protocol = key.partition("/")
        for binding in wanted:
            require_one_of(f"publishing {key}, with protocol", protocol, "tcp")
            first, _, last = (binding["HostPort"] or "0").partition("-")
            numbers = (port, first, last or first)
            if not all(re.fullmatch("[0-9]{1,5}", n) and int(n) < 65536 for n in numbers):
                raise bad(f"PortBindings has an invalid port for {printable(key, 40)}")
            if not int(port) or not (ports := range(int(first), int(last or first) + 1)):
                raise bad(f"PortBindings has an invalid port for {printable(key, 40)}")
            try:
                address = str(ipaddress.ip_address(binding["HostIp"] or "0.0.0.0"))
            except ValueError:
                raise bad(f"PortBindings has an invalid HostIp for {printable(key, 40)}") from None
            found.append((int(port), address, ports))
    if len(found) > MAX_PUBLISHED:
        raise bad(f"a container publishes at most {MAX_PUBLISHED} ports")
    return found
