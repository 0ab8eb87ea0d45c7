"""git, kept to the workspace's own repository whatever the request says."""

from __future__ import annotations

import os

from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.protocol import ops

# Before the subcommand, only these are let through. One that is unknown could take a value, and so
# hide an option behind it that moves git elsewhere.
_HARMLESS = {
    "--version",
    "-v",
    "--help",
    "-h",
    "--no-pager",
    "-P",
    "--no-optional-locks",
    "--no-replace-objects",
    "--no-lazy-fetch",
    "--no-advice",
    "--literal-pathspecs",
    "--glob-pathspecs",
    "--noglob-pathspecs",
    "--icase-pathspecs",
}


def confine(context: Context, fields: ops.Exec) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment for a git request."""
    if "argv" not in fields:
        raise Refusal("invalid_argument", "git takes a list of arguments, not a shell string")
    words = iter(fields["argv"])
    for word in words:
        if not word.startswith("-"):
            break
        if word == "-c":
            next(words, None)
        elif word not in _HARMLESS:
            raise Refusal(
                "invalid_argument", f"git's option {word.partition('=')[0]} is not allowed"
            )
    for name in fields.get("env", {}):
        if name.startswith("GIT_"):
            raise Refusal("invalid_argument", f"{name} is not allowed; configure git with -c")
    inherited = {
        name: value
        for name, value in context.env.items()
        if not name.startswith("GIT_")
        or name.startswith(("GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_SSL_"))
    }
    # Of the configuration in the environment, only the gateway's credential helpers are kept.
    quoted = context.env.get("GIT_CONFIG_PARAMETERS", "").split("'")
    if helpers := [f"'{q}'" for q in quoted if q.startswith("credential.") and ".helper=!" in q]:
        inherited["GIT_CONFIG_PARAMETERS"] = " ".join(helpers)
    fixed = {
        # git searches the folders below a ceiling, so the ceiling is the workspace's parent.
        "GIT_CEILING_DIRECTORIES": os.path.dirname(context.workspace.path),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_EDITOR": "true",
    }
    if ":" in fixed["GIT_CEILING_DIRECTORIES"]:  # It is a list, with no way to quote a colon.
        fixed["GIT_CEILING_DIRECTORIES"] = "/proc/self/cwd/" + "../" * _depth(context, fields)
    return ["git", *fields["argv"]], inherited | fields.get("env", {}) | fixed


def _depth(context: Context, fields: ops.Exec) -> int:
    """How many steps lead from the folder that git starts in to the workspace's parent."""
    start = os.path.realpath(os.path.join(context.workspace.path, fields.get("cwd", ".")))
    return start.count("/") - context.workspace.path.count("/") + 1
