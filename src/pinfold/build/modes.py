"""The value of --chmod: octal, or symbolic as for chmod."""

from __future__ import annotations

import re

from pinfold.build.dockerfile import invalid
from pinfold.spec.errors import printable

_ACTION = r"([-+=])([ugo]|[rwxXst]*)"
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_WHAT = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


def changed(text: str, mode: int, is_folder: bool) -> int:
    if re.fullmatch(r"0?[0-7]{3,4}", text):
        return int(text, 8)
    for clause in text.split(","):
        if not (found := re.fullmatch(f"([ugoa]*)((?:{_ACTION})+)", clause)):
            raise invalid(f"--chmod takes a mode such as 755 or u+x, not '{printable(text, 80)}'")
        who = sum(_WHO[each] for each in set(found[1].replace("a", "ugo") or "ugo"))
        for sign, letters in re.findall(_ACTION, found[2]):
            if letters in ("u", "g", "o"):
                bits = (mode >> 3 * "ogu".index(letters) & 7) * 0o111
            else:
                letters = letters.replace("X", "x" if is_folder or mode & 0o111 else "")
                bits = sum(_WHAT[each] for each in set(letters))
            kept = mode & ~who if sign == "=" else mode
            mode = kept & ~(bits & who) if sign == "-" else kept | bits & who
    return mode
