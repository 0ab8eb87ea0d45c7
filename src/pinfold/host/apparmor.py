"""The programs that `pinfold setup` installs for one user, where AppArmor is in the way.

A profile goes by a program's path, and passes to whatever that program starts unless that has a
profile of its own. So ours is attached to `python`, a script that only its user can run, and which
runs the interpreter that it is given: any virtualenv works, and goes on working after an upgrade.
`bwrap` is a copy of the system's, at a path to which the distribution's profile does not apply.
"""

from __future__ import annotations

import os

from pinfold.host.ids import find_program

FOLDER = "/usr/local/libexec/pinfold"


def folder() -> str:
    return f"{FOLDER}/{os.geteuid()}"


def under_profile(argv: list[str]) -> list[str]:
    """A command that needs user namespaces, as it is to be run."""
    script = f"{folder()}/python"
    return [script, *argv] if os.access(script, os.X_OK) else argv


def find_bubblewrap() -> str | None:
    """The copy is passed over once the system's is updated, as it would lack the update."""
    system, copy = find_program("bwrap"), f"{folder()}/bwrap"
    if system and os.access(copy, os.X_OK):
        theirs, ours = os.stat(system), os.stat(copy)
        if (theirs.st_size, int(theirs.st_mtime)) == (ours.st_size, int(ours.st_mtime)):
            return copy
    return system
