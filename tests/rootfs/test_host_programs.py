"""Programs that are installed on the host give the same answers in a sandbox without an image."""

import os

import pytest

from tests.support import need

CHROMIUM = (
    "chromium --headless --disable-gpu --disable-background-networking --disable-component-update "
    "--no-first-run --user-data-dir=/tmp/profile --dump-dom"
)
PAGE = "'data:text/html,<script>document.write(6*7)</script>' | grep -o 42"

# The file that shows the program is installed, a script, and what the script prints.
PROGRAMS = {
    "matplotlib": (
        "/usr/lib/python3/dist-packages/matplotlib",
        "/usr/bin/python3 -c 'import matplotlib; print(matplotlib.rcParams[\"figure.dpi\"])'",
        "100.0",
    ),
    "man": (
        "/usr/share/man/man1/man.1.gz",
        "man man | grep -c '^NAME'; whatis man | head -c 3",
        "1\nman",
    ),
    "convert": (
        "/usr/bin/convert",
        "/usr/bin/convert -size 90x30 xc:white -annotate +5+20 text "
        "-format '%[fx:minima<0.5]' info:",
        "1",
    ),
    "chromium": ("/usr/bin/chromium", f"{CHROMIUM} --no-sandbox {PAGE}", "42"),
    "alternatives": ("/etc/alternatives/awk", "/usr/bin/awk 'BEGIN { print 6 * 7 }'", "42"),
    "openssl": (
        "/usr/bin/openssl",
        "openssl req -x509 -newkey ed25519 -nodes -keyout k -subj /CN=a | "
        "openssl x509 -noout -subject -nameopt RFC2253",
        "subject=CN=a",
    ),
}


def check(user, installed, script, printed, *flags):
    need(os.path.exists(installed), f"{installed} is not installed")
    assert user.run(script, *flags).stdout.strip() == printed


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_finds_its_files(user, name):
    check(user, *PROGRAMS[name])
