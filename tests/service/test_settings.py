import pytest

from pinfold import InvalidError
from pinfold.service.node import schedule
from pinfold.service.settings import load
from pinfold.service.tenants.keys import Keys
from tests.sandbox.rig import refused

TEXT = (
    'port = 9\nallow_host_paths = ["data"]\n\n[tenants.a]\napi_keys = ["k"]\nmax_memory = "1Gi"\n'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "c.toml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    settings = load(str(tmp_path / "c.toml"), {"port": 10})
    assert (settings.port, settings.tenant("a").max_memory) == (10, 1 << 30)
    assert settings.allow_host_paths == [str(tmp_path / "data")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("prot = 1", "prot: there is no such setting"),
        ("port = ", "not TOML"),
        ('api_keys = "hush"', "api_keys"),
        ('api_keys = [""]', "visible ASCII"),
        ('tls_cert = "a"', "give both"),
        ('allow_networks = ["nowhere"]', "allow_networks"),
        ("[tenants.a]", "needs api_keys"),
        ('api_keys = ["hush"]\n[tenants.a]\napi_keys = ["hush"]', "share a key"),
        ('[pools.p]\nsize = 1\ntenant = "b"', "not a tenant"),
    ],
)
def test_a_bad_setting_is_named_and_no_key_is_repeated(tmp_path, text, said):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InvalidError, match=said) as raised:
        Keys(load(str(tmp_path / "c.toml"), {}), str(tmp_path))
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "at"), [("@every 1m30s", 100), ("@hourly", 3600), ("*/5 * * * *", 300)]
)
def test_a_schedule_gives_its_next_time(text, at):
    assert schedule.following(text, 10) == at


@pytest.mark.parametrize("text", ["@every 500ms", "@every", "* * * * * *", "0 0 30 2 *", "@never"])
def test_a_schedule_that_never_comes_is_refused(text):
    with refused("schedule_invalid", InvalidError):
        schedule.check(text)
