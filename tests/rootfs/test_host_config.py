"""What a sandbox without an image gets of /etc. Each test's machine has an /etc of its own."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pinfold.rootfs.host_config_copy import without_credentials
from tests.cli.rig import PINFOLD, write
from tests.support import need, need_program

PYTHON = Path(PINFOLD[0])
KEY = "-----BEGIN EC PRIVATE KEY-----\nCANARY\n-----END EC PRIVATE KEY-----\n"


class Machine:
    """This machine, with another /etc, /opt, /var and /usr/local/bin."""

    def __init__(self, user):
        self.user = user
        self.root = user.tmp / "machine"
        self.conffiles = ""
        self.binds = []
        for path in ("etc", "opt", "var/lib", "usr/local/bin"):
            (self.root / path).mkdir(parents=True)
            if not any(ours.is_relative_to(f"/{path}") for ours in (PYTHON, PYTHON.resolve())):
                self.binds += ["--bind", self.root / path, f"/{path}"]
        shutil.copy("/etc/ld.so.cache", self.root / "etc")

    def write(self, path, text, mode=0o644):
        return write(self.root / path.lstrip("/"), text, mode)

    def install(self, path, text, mode=0o644):
        """A file of a package's, as dpkg records one."""
        self.conffiles += f" {path} {hashlib.md5(text.encode()).hexdigest()}\n"
        self.write("/var/lib/dpkg/status", f"Package: made-up\nConffiles:\n{self.conffiles}")
        return self.write(path, text, mode)

    def call(self, *argv):
        machine = [need_program("bwrap"), "--dev-bind", "/", "/", *self.binds]
        return self.user.call(*machine, *argv).stdout

    def run(self, script, *flags):
        return self.call(*PINFOLD, "run", *flags, "--", "sh", "-ec", script)


@pytest.fixture
def machine(user):
    mask = os.umask(0o022)
    yield Machine(user)
    os.umask(mask)


def test_secrets_stay_out_and_the_settings_beside_them_come_in(machine):
    hidden = [
        machine.write("/etc/shadow", "root:CANARY:::::::\n", 0o640),
        machine.write("/etc/passwd", "CANARY:x:7:7::/:/bin/sh\n"),
        machine.write("/etc/machine-id", "CANARY\n"),
        machine.write("/etc/environment", "DEPLOY=CANARY\n"),
        machine.write("/etc/gitconfig", "[http]\nextraHeader = CANARY\n"),
        machine.write("/etc/pip.conf", "index-url = https://packages.test/CANARY/\n"),
        machine.write("/etc/app/settings", "CANARY\n"),
        machine.write("/etc/ssl/private/site.pem", "CANARY\n"),
        machine.write("/etc/ssl/certs/site.key", "CANARY\n"),
        machine.write("/etc/java-17/management/jmxremote.password", "admin CANARY\n"),
        machine.write("/etc/fonts/closed.conf", "CANARY\n", 0o640),
        machine.write("/etc/fonts/closed/open.conf", "CANARY\n"),
        machine.write("/var/lib/app/settings", "CANARY\n"),
        machine.install("/etc/tool/closed.conf", "CANARY\n", 0o600),
        machine.install("/etc/agent/agent.yaml", "site: a\napi_key: CANARY\n"),
        machine.install("/etc/agent/identity.pem", KEY),
        machine.install("/etc/default/agent", "JOIN=CANARY\n"),
        machine.install("/etc/tool/edited.conf", "as shipped\n"),
        machine.write("/etc/tool/edited.conf", "CANARY\n"),
        machine.write("/etc/R/Renviron.site", "GITHUB_PAT=CANARY\nR_PAPERSIZE=a4\n"),
        machine.write("/etc/ssl/certs/both.pem", f"certificate\n{KEY}"),
    ]
    (machine.root / "etc/fonts/closed").chmod(0o750)
    (machine.root / "etc/fonts/link.conf").symlink_to("../app/settings")
    os.mkfifo(machine.root / "etc/fonts/pipe")
    machine.install("/etc/tool/tool.conf", "# password = example\nas shipped\n")
    search = "grep -RlsD skip CANARY /etc /var/lib /.pinfold || true"
    outside = set(machine.call("sh", "-c", search).split())
    assert outside >= {f"/{path.relative_to(machine.root)}" for path in hidden}

    shown = "tail -qn1 /etc/tool/tool.conf /etc/R/Renviron.site /etc/ssl/certs/both.pem"
    machine.write("/etc/fonts/shared", "")
    for flags in ([], ["--ro", "/etc/fonts/shared"]):
        found = machine.run(f"{search}; {shown} | grep .", *flags)
        assert found == "as shipped\nR_PAPERSIZE=a4\n"
    copies = ["grep", "-rlsD", "skip", "--exclude=*.so*", "--exclude=python", "CANARY"]
    state = os.environ["PINFOLD_HOME"]
    assert subprocess.run([*copies, f"{state}/runtime"], capture_output=True).stdout == b""


def test_a_change_on_the_host_shows_in_the_next_sandbox(machine):
    policy = machine.write("/etc/ImageMagick-6/deep/policy.xml", "one\n")
    script = "cat /etc/ImageMagick-6/deep/* /etc/tool/* /var/lib/texmf/* 2>/dev/null || true"
    assert machine.run(script) == "one\n"
    policy.write_text("two\n")
    assert machine.run(script) == "two\n"
    machine.install("/etc/tool/tool.conf", "three\n")
    machine.write("/var/lib/texmf/ls-R", "four\n")
    policy.chmod(0o600)
    assert machine.run(script) == "three\nfour\n"


def test_what_is_shared_from_etc_takes_its_place_among_the_rest(machine):
    machine.write("/etc/fonts/fonts.conf", "fonts\n")
    machine.write("/etc/fonts/conf.d/own.conf", "own\n", 0o600)
    (machine.root / "etc/fonts/conf.d/link.conf").symlink_to("../fonts.conf")
    machine.write("/etc/pip.conf", "pip\n")
    machine.write("/etc/app/state", "")
    flags = ["--ro", "/etc/pip.conf", "--ro", "/etc/fonts/conf.d/own.conf", "--rw", "/etc/app"]
    script = "cat /etc/pip.conf /etc/fonts/conf.d/*; whoami >/dev/null; echo kept >/etc/app/state"
    script += "; touch /etc/new /etc/fonts/fonts.conf 2>&1 | grep -c Read-only"
    assert machine.run(script, *flags) == "pip\nfonts\nown\n2\n"
    assert (machine.root / "etc/app/state").read_text() == "kept\n"


def test_a_program_that_links_into_opt_brings_its_installation(machine):
    need({"/opt", "/usr/local/bin"} <= {*machine.binds}, "the tests' Python is in the way")
    machine.write("/opt/vendor/app/run", "#!/bin/sh\ncat /opt/vendor/data\n", 0o755)
    machine.write("/opt/vendor/data", "vendored\n")
    machine.write("/opt/other/data", "")
    (machine.root / "etc/alternatives").mkdir()
    (machine.root / "etc/alternatives/app").symlink_to("/opt/vendor/app/run")
    (machine.root / "usr/local/bin/app").symlink_to("/etc/alternatives/app")
    assert machine.run("app; ls /opt") == "vendored\nvendor\n"
    assert machine.run("ls /opt || echo none", "--no-tools") == "none\n"


def test_a_copy_that_was_removed_or_whose_index_is_damaged_is_made_again(user):
    runtime = Path(os.environ["PINFOLD_HOME"], "runtime")
    user.run("true")
    for index in runtime.glob("etc-*"):
        index.write_bytes(b"\xff")
    assert user.run("cat /etc/hostname").stdout == "pinfold\n"
    for marker in runtime.glob("*/nsswitch.conf"):
        marker.parent.rename(user.tmp / marker.parent.name)
    assert user.run("cat /etc/hostname").stdout == "pinfold\n"


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("AWS_SECRET_ACCESS_KEY=a b", "AWS_SECRET_ACCESS_KEY="),
        ('; mysqli.default_pw = "a"', '; mysqli.default_pw = ""'),
        ("http.proxyPassword: a", "http.proxyPassword: "),
        ("options(repos = 'https://me:a@cran.test')", "options(repos = 'https://@cran.test')"),
        ("Sys.setenv(TOKEN = 'a', B = 'b')", "Sys.setenv(TOKEN = '', B = 'b')"),
        ('{"token": "a", "b": 1}', '{"token": "", "b": 1}'),
        ("$c['password'] => 'a';", "$c['password'] => '';"),
        ("<password>a</password>", "<password></password>"),
        ('<p name="shared-secret" value="a"/>', '<p name="shared-secret" value=""/>'),
        ("keystore.type=pkcs12\nbypass.cache = on\ntoken == b\nprivate_key = $dir/ca.key", None),
    ],
)
def test_a_credential_is_blanked_and_the_syntax_kept(line, left):
    assert without_credentials(line.encode()).decode() == (left or line)
