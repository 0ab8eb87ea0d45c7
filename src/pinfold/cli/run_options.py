"""The settings of `pinfold run`. Click's flags and pinfold.toml's keys come from this table."""

from __future__ import annotations

from pinfold.spec.runtimes import RUNTIMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SWITCH, ONE, MANY = "switch", "one", "many"

# Each flag's kind, what it takes, and its help.
OPTIONS = {
    "workspace": (ONE, "DIR", "The folder that the command may change. Default: the current one."),
    "no-workspace": (SWITCH, "", "Use an empty, temporary workspace."),
    "cwd": (ONE, "DIR", "Where the command starts, inside."),
    "ro": (MANY, "PATH", "Also show this path, read-only."),
    "rw": (MANY, "PATH", "Also show this path, writable."),
    "alias": (MANY, "PATH=TARGET", "Also show TARGET, which is in the workspace, at PATH."),
    "home": (ONE, "DIR", "Use this folder as HOME. Default: an empty, temporary one."),
    "env": (MANY, "NAME[=VALUE]", "Set a variable, or pass yours on."),
    "timeout": (ONE, "SECONDS", "End the command and all that it started, and exit with 124."),
    "review": (SWITCH, "", "Hold the workspace's changes back, show them, and ask."),
    "apply": (SWITCH, "", "As --review, but apply the changes without asking."),
    "save-diff": (ONE, "FILE", "As --review, and also write the diff to FILE."),
    "no-tools": (SWITCH, "", "Hide the tools on your PATH that lie outside the system folders."),
    "userns": (SWITCH, "", "Let the command make user namespaces, as browsers do."),
    "filesystem": (ONE, "workspace|host", "With host, all your files are there, and writable."),
    "runtime": (ONE, "|".join(RUNTIMES), "With gvisor, it does not run on the host's kernel."),
    "image": (ONE, "REF", "Run in this OCI image, pulling it if need be."),
    "snapshot": (ONE, "ID|NAME", "Start from this snapshot."),
    "user": (ONE, "USER[:GROUP]", "Run as this user of the image."),
    "entrypoint": (ONE, "PROGRAM", "Replace the image's ENTRYPOINT and CMD; '' removes them."),
    "memory": (ONE, "SIZE", "Limit memory, as in 512Mi or 2g."),
    "cpus": (ONE, "NUMBER", "Limit CPUs, as in 2 or 500m."),
    "pids": (ONE, "NUMBER", "Limit processes and threads. Default: 4096, given cgroups."),
    "disk": (ONE, "SIZE", "Limit what is written to disk."),
    "gpus": (ONE, "all|COUNT|0,1", "Give it NVIDIA GPUs."),
    "network": (ONE, "deny|allowlist|open|host", "Default: deny, or allowlist with --allow."),
    "allow": (MANY, "HOST[:PORT]", "Let it reach this host."),
    "allow-subdomains": (MANY, "DOMAIN", "Let it reach every name below this domain."),
    "deny": (MANY, "TARGET", "Keep it from this host, *.domain or range, whatever is allowed."),
    "allow-private": (SWITCH, "", "Let wildcards and the open network lead to private addresses."),
    "secret": (MANY, "ENVVAR@HOST[:PORT]", "Let it use this variable at that host, unseen."),
    "publish": (MANY, "[HOST_PORT:]PORT", "Serve this port of the sandbox on your loopback."),
    "audit": (ONE, "FILE", "Append each network verdict to FILE, as JSON Lines."),
    "learn": (SWITCH, "", "Run with the network open, and print the allowlist that was needed."),
    "config": (ONE, "FILE", "Read settings from FILE. Default: the workspace's pinfold.toml."),
    "no-config": (SWITCH, "", "Ignore pinfold.toml."),
}
SHORT = {"-e": "--env", "-u": "--user", "-w": "--cwd"}


def parse_plain(arguments: list[str]) -> tuple[dict[str, Any], list[str]] | None:
    """The flags that were given, and the command. None for anything that Click should explain."""
    given: dict[str, Any] = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        word = SHORT.get(word, word)
        name, equals, value = word.removeprefix("--").partition("=")
        if name not in OPTIONS or not word.startswith("--"):
            return None
        kind = OPTIONS[name][0]
        if (kind == SWITCH and equals) or (kind != SWITCH and not equals and not rest):
            return None
        if kind == SWITCH:
            given[name] = True
        elif kind == ONE:
            given[name] = value if equals else rest.pop(0)
        else:
            given.setdefault(name, []).append(value if equals else rest.pop(0))
    return given, rest
