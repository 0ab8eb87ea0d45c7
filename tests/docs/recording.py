"""Records for the README the real Claude Code under `pinfold agent`, with a scripted model."""

import html
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.agents import model, programs
from tests.agents.real import TEST
from tests.cli.rig import User, write
from tests.docs.pages import TOP

COMMANDS = (
    "python3 -B -m unittest 2>&1 | tail -1",
    f'pinfold agent claude -- -p "{model.TASK} It is in $PWD/calc.py"',
    "git show --format=%s | grep -v '^[di@]'",
    "pinfold exec $(pinfold ps -aq) -- cat ~/.ssh/id_ed25519",
    "pinfold exec $(pinfold ps -aq) -- printenv ANTHROPIC_API_KEY",
)
COLUMNS, CELL, ROW, PAUSE = 92, 8.5, 20, 1.5
COLOURS = {"$": "#79c0ff", "+": "#7ee787", "-": "#ffa198"}


def session():
    """Each command, with what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PINFOLD_HOME=os.path.expanduser("~/state"), PINFOLD_RUNTIME="")
        user = User(Path(folder))
        user.env["PATH"] = f"{programs.prefix()}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
        user.env["SSL_CERT_FILE"] = f"{os.environ['AGENTS_RIG']}/ca.pem"
        user.env["ANTHROPIC_API_KEY"] = model.KEY
        write(user.home / ".ssh/id_ed25519", "a canary\n")
        write(user.project / "calc.py", model.BROKEN)
        write(user.project / "test_calc.py", TEST)
        write(user.project / ".gitignore", "*.txt\n")
        user.host("git init -q; git add .; git commit -qm First")
        for command in COMMANDS:
            said = user.call("bash", "-c", f"exec 2>&1; {command}; true").stdout
            yield command, said.replace(str(user.home), "~")
        user.call("bash", "-c", "pinfold rm --force $(pinfold ps -aq)")


def drawn(steps):
    """An SVG whose lines appear in turn, and then stay."""
    rows = []
    for number, (command, said) in enumerate(steps):
        printed = [part for line in said.splitlines() for part in textwrap.wrap(line, COLUMNS)]
        rows += [(2 * number, f"$ {command}"), *((2 * number + 1, line) for line in printed)]
    texts = [
        f'<text x="16" y="{ROW * (at + 1.5)}" fill="{COLOURS.get(line[0], "#e6edf3")}" '
        f'style="animation-delay:{PAUSE * turn / 2}s">{html.escape(line)}</text>'
        for at, (turn, line) in enumerate(rows)
    ]
    size = f'width="{COLUMNS * CELL + 32:.0f}" height="{ROW * (len(rows) + 1.5):.0f}"'
    style = "text{font:14px monospace;white-space:pre;animation:appear .1s backwards}"
    style += "@keyframes appear{from{opacity:0}}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{style}</style>'
    return "\n".join([head, f'<rect {size} rx="8" fill="#0d1117"/>', *texts, "</svg>\n"])


if __name__ == "__main__":
    if "AGENTS_RIG" in os.environ:
        print(drawn(list(session())), end="")
    else:  # Again, as an ordinary user, beside the model and with no route out.
        programs.prefix()
        again = [sys.executable, "-m", "tests.agents.lane", sys.executable, "-m", __spec__.name]
        (TOP / "docs/agent.svg").write_bytes(subprocess.check_output(again, cwd=TOP))
