"""The one table of settings.

The library's checks, the flags and their help, pinfold.toml's keys and their trust, and what a
server, a build or an evaluation takes, all come from here. `pinfold run` reads it before anything
else, so it imports almost nothing.
"""

from __future__ import annotations

import os

from pinfold.spec.runtimes import RUNTIMES, can

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A setting's traits.
COMMAND = 1  # The command line honours it, and the library has no such argument.
ANYWHERE = 2  # It also holds for a sandbox that a server has already.
SERVER = 4  # A server's new sandbox takes it.
BUILD = 8  # Each RUN of a build takes it.
EVAL = 16  # An evaluation's sandbox adapter takes it.
NETWORK = 32  # It means nothing without a network.
ALLOWS = 64  # It makes an allowlist.
GATEWAY = 128  # It needs a gateway.
CONFINES = 256  # It promises something that the host's own, writable files would undo.
HARMLESS = 512  # Whatever its value, it gives no more access, and so needs no trust.

_LIMIT = SERVER | BUILD | EVAL
_ALLOW = SERVER | BUILD | EVAL | NETWORK | ALLOWS
_LISTS = ("paths", "hidden", "aliases", "volumes", "env", "rules", "secrets", "ports")


class Setting:
    """One row.

    `kind` picks its check in `spec.sandbox`, and how `cli.settings` reads its text. A row with
    `help` is also a flag and a key of pinfold.toml. That file needs trust for it, unless it is
    HARMLESS or `safe(value, workspace)` holds. Given as a flag, it puts aside the file's keys in
    `overrules`. `resources` are its names in a request's resourceLimits; the client uses the first.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        traits: int = 0,
        metavar: str = "",
        help: str = "",
        *,
        default: object = None,
        flag: str = "",
        short: str = "",
        safe: Callable[[Any, str | None], bool] | None = None,
        overrules: str = "",
        resources: str = "",
    ) -> None:
        self.name, self.kind, self.traits = name, kind, traits
        self.metavar, self.help, self.short, self.safe = metavar, help, short, safe
        self.overrules, self.resources = overrules.split(), resources.split()
        self.arity = "switch" if kind == "switch" else "many" if kind in _LISTS else "one"
        empty = {"switch": False, "aliases": None, "env": None}.get(kind, ())
        self.default = empty if default is None and self.arity != "one" else default
        self.flag = flag or ("no-" * (default is True) + name).replace("_", "-")


def _literal(entries: list[str], _: str | None) -> bool:
    return all("=" in entry for entry in entries)  # A bare name passes the user's own value on.


def _in_workspace(paths: list[str], workspace: str | None) -> bool:
    reals = (os.path.realpath(path) for path in paths)
    return all(workspace and os.path.commonpath([workspace, real]) == workspace for real in reals)


def _few_pids(value: str, _: str | None) -> bool:
    from pinfold.spec.limits import DEFAULT_PIDS, parse_limits

    return (parse_limits(pids=value).pids or 0) <= DEFAULT_PIDS


# fmt: off
SETTINGS = (
    Setting("name", "name", 0, "NAME",
            "Keep the sandbox and its files under this name, or re-enter the one that has it."),
    Setting("detach", "switch", COMMAND, "",
            "Leave the named sandbox running, with the command in the background.", short="-d"),
    Setting("workspace", "path", 0, "DIR",
            "The directory that the command may change. Default: the current one.",
            overrules="no-workspace"),
    Setting("no_workspace", "switch", COMMAND | ANYWHERE | HARMLESS, "",
            "Use an empty, temporary workspace.", overrules="workspace review apply save-diff"),
    Setting("cwd", "inner path", HARMLESS, "DIR",
            "The command's working directory, inside the sandbox.", short="-w"),
    Setting("ro", "paths", CONFINES, "PATH", "Bind mount this path, read-only.",
            safe=_in_workspace),
    Setting("rw", "paths", CONFINES, "PATH", "Bind mount this path, writable."),
    Setting("hide", "hidden", CONFINES | HARMLESS, "PATH",
            "Make this file or directory of the workspace empty and read-only inside."),
    Setting("hold_config", "switch", CONFINES | HARMLESS, "",
            "Keep changes to your tools' config files, such as .envrc and .claude, for review."),
    Setting("alias", "aliases", CONFINES, "PATH=TARGET",
            "Also mount TARGET, which is in the workspace, at PATH, as in /app=."),
    Setting("volumes", "volumes", SERVER | CONFINES, "SOURCE:TARGET[:ro]",
            "Bind mount a path, such as ./data, or mount a named volume, at TARGET.",
            flag="volume", short="-v"),
    Setting("home", "path", CONFINES, "DIR",
            "Use this directory as HOME. Default: an empty, temporary one."),
    Setting("env", "env", SERVER, "NAME[=VALUE]",
            "Set an environment variable, or pass yours on.", short="-e", safe=_literal),
    Setting("timeout", "text", COMMAND | ANYWHERE | HARMLESS, "SECONDS",
            "End the command and all that it started, and exit with 124."),
    Setting("review", "switch", CONFINES | HARMLESS, "",
            "Hold back changes to the workspace, then show them and ask whether to apply them.",
            overrules="apply"),
    Setting("apply", "switch", COMMAND, "", "As --review, but apply the changes without asking."),
    Setting("save_diff", "path", COMMAND, "FILE", "As --review, and also write the diff to FILE."),
    Setting("track_changes", "switch", default=True),
    Setting("tools", "switch", ANYWHERE | HARMLESS, "",
            "Do not mount the tools on your PATH that are outside the system directories.",
            default=True),
    Setting("userns", "switch", 0, "", "Let the command make user namespaces, as browsers do."),
    Setting("no_new_privileges", "switch", HARMLESS, "",
            "In an image, let no setuid program, such as sudo, gain privileges."),
    Setting("filesystem", "filesystem", 0, "workspace|host",
            "With host, all your files are mounted, writable.", default="workspace",
            safe=lambda v, _: v == "workspace"),
    Setting("runtime", "runtime", EVAL, "|".join(RUNTIMES),
            "With gvisor, the command runs on gVisor's kernel and not on the host's.",
            safe=lambda v, _: v.lower() in RUNTIMES and can(v.lower(), "own_kernel")),
    Setting("image", "image", SERVER | CONFINES, "REF",
            "Run in this OCI (Docker) image, which is pulled if need be.", overrules="snapshot"),
    Setting("snapshot", "snapshot", SERVER, "ID|NAME", "Start from this snapshot.",
            overrules="image"),
    Setting("user", "user", EVAL, "USER[:GROUP]", "Run as this user of the image.", short="-u"),
    Setting("entrypoint", "text", COMMAND, "PROGRAM",
            "Replace the image's ENTRYPOINT and CMD; '' removes them."),
    Setting("memory", "limit", _LIMIT | HARMLESS, "SIZE", "Limit memory, as in 512Mi or 2g.",
            resources="memory"),
    Setting("cpus", "limit", _LIMIT | HARMLESS, "NUMBER", "Limit CPUs, as in 2 or 500m.",
            resources="cpu"),
    Setting("pids", "limit", _LIMIT, "NUMBER",
            "Limit processes and threads. Default: 4096, given cgroups.",
            safe=_few_pids, resources="pids"),
    Setting("disk", "limit", _LIMIT | CONFINES | HARMLESS, "SIZE",
            "Limit what is written to disk.", resources="ephemeral-storage disk"),
    Setting("gpus", "gpus", SERVER, "all|COUNT|0,1", "Give the sandbox NVIDIA GPUs.",
            resources="gpu nvidia.com/gpu"),
    Setting("network", "mode", SERVER | BUILD | NETWORK, "deny|allowlist|open|host",
            "The network mode. Default: deny, or allowlist with --allow.",
            safe=lambda v, _: v == "deny"),
    Setting("allow", "rules", _ALLOW, "HOST[:PORT]", "Add this host to the network allowlist."),
    Setting("allow_subdomains", "rules", _ALLOW, "DOMAIN",
            "Allow every host name below this domain."),
    Setting("deny", "rules", SERVER | BUILD | NETWORK | HARMLESS, "TARGET",
            "Block this host, *.domain or address range, whatever else is allowed."),
    Setting("ask", "switch", NETWORK | GATEWAY, "",
            "Ask you about hosts that no rule matches. Answer with `pinfold approve`."),
    Setting("allow_packages", "switch", COMMAND | NETWORK, "",
            "Allow the package indexes that your pip, npm, cargo and apt use."),
    Setting("trusted_urls", "rules", NETWORK | ALLOWS),
    Setting("allow_private", "switch", BUILD | NETWORK | GATEWAY, "",
            "Let wildcards and the open network reach private addresses."),
    Setting("secrets", "secrets", SERVER | BUILD | EVAL | NETWORK, "ENVVAR@HOST[:PORT]",
            "Add this environment variable's value to requests to that host. The sandbox sees "
            "only a placeholder.", flag="secret"),
    Setting("ssh_agent", "switch", COMMAND, "", "Let the command use your ssh-agent."),
    Setting("docker", "switch", COMMAND, "",
            "Give the sandbox a Docker socket of its own. Containers get its policy and limits."),
    Setting("join", "joins", SERVER),
    Setting("publish", "ports", COMMAND | ANYWHERE, "[HOST_PORT:]PORT",
            "Forward a port on your loopback to this port of the sandbox."),
    Setting("audit", "path", BUILD | NETWORK | GATEWAY, "FILE",
            "Append each network verdict to FILE, as JSON Lines."),
    Setting("learn", "switch", COMMAND | NETWORK, "",
            "Run with the network open, and print the allowlist that was needed.",
            overrules="network"),
    Setting("config", "path", COMMAND | ANYWHERE, "FILE",
            "Read settings from FILE. Default: the workspace's pinfold.toml."),
    Setting("no_config", "switch", COMMAND | ANYWHERE, "",
            "Ignore pinfold.toml and your own config.toml."),
)
# fmt: on
FLAGS = {row.flag: row for row in SETTINGS if row.help}
FOREGROUND = ("name", "detach", "ssh-agent", "docker")  # Only for `run` and `agent`.
ARGUMENTS = {row.name: row for row in SETTINGS if not row.traits & COMMAND}


def having(traits: int) -> list[Setting]:
    """The rows with any of these traits."""
    return [row for row in SETTINGS if row.traits & traits]


def has_allowlist(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(row.name) for row in having(ALLOWS))
