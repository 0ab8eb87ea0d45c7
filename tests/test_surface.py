"""What is released stays supported, so the public surface changes only on purpose."""

import difflib
import re

from tests.rigs import surface


def test_no_released_line_has_gone():
    """Each release leaves its list in tests/upgrade."""
    released = list(surface.LIST.parent.glob("upgrade/surface-*.txt"))
    assert released
    listed = set(surface.LIST.read_text().splitlines())
    # A command that has gained an optional last argument still takes what it took.
    listed |= {re.sub(r"^(pinfold .*) \[[A-Z]+\]\.\.\.$", r"\1", line) for line in listed}
    for path in released:
        lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
        assert [line for line in lines if line not in listed] == []


def test_the_public_surface_is_the_listed_one():
    listed, found = surface.LIST.read_text().splitlines(), surface.describe().splitlines()
    changes = "\n".join(difflib.unified_diff(listed, found, "listed", "found", n=0, lineterm=""))
    assert not changes, (
        f"{changes}\n\nA line that has been released must stay. Make a new name private, or list "
        "it with: .venv/bin/python -m tests.rigs.surface"
    )
