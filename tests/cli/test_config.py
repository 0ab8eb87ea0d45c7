import json

import pytest

from pinfold.cli.config import ConfigFile
from pinfold.cli.settings import sandbox_arguments, with_config
from pinfold.spec.errors import InvalidError
from pinfold.spec.settings import FLAGS
from tests.cli.rig import fails, write
from tests.sandbox.rig import refused

SAMPLE = 'timeout = 60\n\n[env]\nWHO = "é"\nVERSION = 3.10\n'


@pytest.fixture
def config(user, monkeypatch):
    monkeypatch.chdir(user.project)
    return user.project / "pinfold.toml"


def test_settings_that_widen_nothing_need_no_trust_and_flags_win(user, config):
    write(config, SAMPLE)
    assert user.run("echo $WHO $VERSION").stdout == "é 3.10\n"
    assert user.run("echo $WHO $VERSION", "--env", "WHO=flag").stdout == "flag 3.10\n"


def test_trust_is_for_one_content_at_one_path(user, config):
    write(user.home / "data/file", "seen\n")
    write(config, 'ro = ["../data"]\n')
    assert "widens the sandbox's access with ro" in user.refused()
    user.run("test ! -e ../data", "--no-config")
    assert f"{user.home}/data" in user.pinfold("trust").stdout
    clone = write(user.home / "clone/pinfold.toml", config.read_text()).parent
    assert "pinfold trust" in user.refused(cwd=clone)
    assert user.run("cat ../data/file; echo 'rw = \"~\"' >>pinfold.toml").stdout == "seen\n"
    assert "with ro, rw" in user.refused()


def test_trust_can_be_revoked_while_the_file_is_gone(user, config):
    write(config, 'network = "host"')
    ConfigFile(str(config)).trust()
    config.unlink()
    assert "no longer trusted" in user.pinfold("trust", "--revoke").stdout
    assert not ConfigFile(str(write(config, 'network = "host"'))).is_trusted()


# For each key that takes a value: a right one, and a wrong one.
VALUES = {
    **dict.fromkeys(("workspace", "ro", "rw", "home", "save-diff", "audit"), ("/srv", "a" * 5000)),
    **dict.fromkeys(("allow", "allow-subdomains", "deny"), ("example.com", "exa mple")),
    **dict.fromkeys(("pids", "timeout"), ("99999", "lots")),
    **dict.fromkeys(("cwd", "user"), ("a", "")),
    "name": ("dev", "my dev"),
    "hide": (".env", "a" * 5000),
    "memory": ("1g", "lots"),
    "disk": ("1g", "lots"),
    "cpus": ("1", "lots"),
    "alias": ("/a=b", "a"),
    "volume": ("./in:/in:ro", "/in"),
    "env": ("PATH", "=x"),
    "filesystem": ("host", "Host"),
    "runtime": ("bubblewrap", "kata"),
    "image": ("a/b:1", "UP PER"),
    "snapshot": ("ready", "../x"),
    "entrypoint": ("sh", True),
    "gpus": ("all", "some"),
    "network": ("allowlist", "Deny"),
    "secret": ("UNSET@example.com", "example.com"),
    "publish": ("80", "70000"),
}
KEYS = sorted(FLAGS.keys() - {"config", "no-config", "detach"})


@pytest.mark.parametrize("name", KEYS)
def test_a_wrong_value_is_reported_before_trust_is_asked_for(config, name):
    right, wrong = (True, "yes") if FLAGS[name].arity == "switch" else VALUES[name]
    widening = "learn = true" if name == "userns" else "userns = true"
    write(config, f"{widening}\n{name} = {json.dumps(right)}")
    with refused("config_untrusted"):
        with_config({})
    write(config, f"{widening}\n{name} = {json.dumps(wrong)}")
    with refused("config_invalid", match="pinfold.toml: "):
        with_config({})


def test_a_file_with_a_wrong_value_cannot_be_trusted(user, config):
    write(config, 'network = "Deny"')
    assert "network must be" in user.pinfold("trust", status=125).stderr
    assert not ConfigFile(str(config)).is_trusted()


@pytest.mark.parametrize("line", ['runtime = "gVisor"', 'filesystem = "workspace"'])
def test_a_strictest_value_needs_no_trust(config, line):
    write(config, line)
    assert len(with_config({})) == 1


def test_every_key_needs_trust_unless_it_is_known_to_be_harmless(config):
    harmless = set()
    for name in KEYS:
        value = True if FLAGS[name].arity == "switch" else VALUES[name][0]
        write(config, f"{name} = {json.dumps(value)}")
        try:
            with_config({})
            harmless.add(name)
        except InvalidError as error:
            assert error.code == "config_untrusted"
    assert harmless == {
        "no-new-privileges",
        "timeout",
        "review",
        "cwd",
        "no-workspace",
        "no-tools",
        "memory",
        "cpus",
        "disk",
        "deny",
        "hide",
        "hold-config",
    }


def test_a_link_does_not_make_an_outside_path_harmless(user, config):
    (user.project / "docs").symlink_to(user.home)
    write(config, 'ro = "docs"')
    with refused("config_untrusted", InvalidError, match="with ro"):
        with_config({})


def test_dots_after_a_link_are_judged_as_they_are_mounted(user, config):
    write(user.home / "canary", "secret")
    (user.project / "a/b").mkdir(parents=True)
    (user.project / "link").symlink_to("a/b")
    write(config, 'ro = "link/../../canary"')
    assert "widens" in user.refused()


def test_a_named_file_needs_trust_only_where_a_sandbox_can_write_it(user, config):
    path = str(write(user.home / "profiles/open.toml", 'network = "host"'))
    assert with_config({"config": path})["network"] == "host"
    for flags in ({"rw": ["../profiles"]}, {"home": "../profiles"}, {"filesystem": "host"}):
        with refused("config_untrusted", InvalidError, match="with network"):
            with_config({"config": path, **flags})


def test_a_flag_overrules_the_file_but_never_another_flag(config):
    ConfigFile(str(write(config, 'allow = "example.com"\napply = true'))).trust()
    flags = {"network": "deny", "review": True}
    assert with_config(flags) == flags
    with refused("invalid_argument", InvalidError, match="--learn opens the network"):
        sandbox_arguments(with_config({"network": "deny", "learn": True}))


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("timeout", "Timeout").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(config, content):
    config.write_bytes(content)
    assert ConfigFile(str(config)).settings == {"timeout": "60", "env": ["WHO=é", "VERSION=3.10"]}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"timeuot = 1", "unknown key 'timeuot'; the nearest valid one is 'timeout'"),
        (b"alow = []", "the nearest valid one is 'allow'"),
        (b'review = "yes"', "true or false"),
        (b"ro = [[]]", "takes PATH"),
        (b'rw = ""', "empty path"),
        (b"no_tools = true\nno-tools = false", "given twice"),
        (b"timeout =", "line 1|end of document"),
        ("user = “a”".encode(), "curly quotes"),
        ("timeout =\xa01".encode(), "no-break space"),
        (b'user = "\xe9"', "save it as UTF-8"),
        (b"ro = " + b"[" * 5000, "too deeply nested"),
        (b"#" * (1 << 21), "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(config, content, said):
    config.write_bytes(content)
    with pytest.raises(InvalidError, match=said) as caught:
        with_config({})
    assert caught.value.code == "config_invalid"


def test_the_file_can_keep_itself_from_the_command(user, config):
    write(config, 'ro = ["pinfold.toml"]')
    user.run(fails("rm pinfold.toml", "echo >pinfold.toml"))


def test_a_planted_fifo_does_not_hang_the_next_run(user):
    user.run("mkfifo pinfold.toml")
    assert "not a regular file" in user.refused()
