"""Stands in for an image's sudo where users are emulated. It is a program, and no part of execd.

The real one cannot work for a user other than root, in whose namespace uid 0 does not exist. That
user owns every file already, so there is nothing to grant, and sudoers is not read. All that is
left is to say 0 when a program asks for its ids.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from pinfold.execd import interception
from pinfold.kernel import privileges
from pinfold.protocol import SAVED

_LONG = {"login": "i", "shell": "s", "user": "u", "prompt": "p", "validate": "v", "list": "l"}
_LONG |= {"non-interactive": "n", "preserve-env": "E", "set-home": "H", "stdin": "S"}
_SYSTEM_PATH = "/usr/local/sbin:/usr/sbin:/sbin"


def run(*arguments: str) -> None:
    env = dict(os.environ)
    for name in [name.removeprefix(SAVED) for name in env if name.startswith(SAVED)]:
        if (saved := env.pop(SAVED + name)).startswith("="):
            env[name] = saved[1:]
        else:
            del env[name]
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    if os.getresuid()[0] == 0:  # Unlike getuid, this tells the truth after an earlier sudo.
        os.execve("/usr/bin/sudo", ["sudo", *arguments], env)
    options, command = _parse([*arguments])
    env |= {"SUDO_UID": str(os.getresuid()[0]), "SUDO_GID": str(os.getresgid()[0])}
    if options.get("u", "root") in ("root", "#0"):
        env |= {"USER": "root", "LOGNAME": "root", "PATH": f"{env.get('PATH', '')}:{_SYSTEM_PATH}"}
        env |= {} if "E" in options and "H" not in options else {"HOME": "/root"}
        privileges.forbid_new_privileges()
        privileges.load_filter(interception.read(["as_root"]), 0)
    if "i" in options or "s" in options:
        shell = env.get("SHELL") or ("/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh")
        command = [
            shell,
            *["-l"] * ("i" in options),
            *["-c", '"$@"', "sh"] * bool(command),
            *command,
        ]
    elif "l" in options or not command:
        sys.exit(0 if {*options} & {*"lvkK"} else "sudo: give a command")
    os.execve("/usr/bin/env", ["env", *command], env)  # It takes NAME=VALUE first, as sudo does.


def _parse(words: list[str]) -> tuple[dict[str, str], list[str]]:
    options: dict[str, str] = {}
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, _, value = word[2:].partition("=")
        letters = (
            word[1:] if word[1] != "-" else _LONG.get(name, "?") + value * (name != "preserve-env")
        )
        while letters:
            letter, letters = letters[0], letters[1:]
            if letter in "up" and (letters or words):
                options[letter], letters = letters or words.pop(0), ""
            elif letter in "EHSiklKnsv":
                options[letter] = ""
            else:
                sys.exit(f"sudo: {word} needs subordinate ids, which this sandbox's owner lacks")
    return options, words
