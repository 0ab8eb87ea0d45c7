from pathlib import Path

import pytest

from pinfold.spec.checks import MAX_PATHS, check_timeout
from pinfold.spec.errors import InvalidError
from pinfold.spec.sandbox import make_spec
from tests.sandbox.rig import refused


def test_by_default_nothing_is_shared_and_there_is_no_network():
    spec = make_spec()
    assert (spec.workspace, spec.ro, spec.rw, spec.env, spec.network) == (None, (), (), {}, None)


def test_paths_are_made_normal_and_kept_once():
    spec = make_spec(ro=["//a/./b/", Path("/a/b"), "/a/../c"], alias={"/app/": Path("src")})
    assert (spec.ro, spec.alias) == (("/a/b", "/c"), {"/app": "src"})


def test_the_callers_values_are_copied():
    env = {"A": "1"}
    spec = make_spec(env=env)
    env["A"] = "2"
    assert spec.env == {"A": "1"}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"ro": ["relative"]}, "must be an absolute path"),
        ({"rw": "/one/string"}, "must be a list"),
        ({"ro": ["/a"], "rw": ["/a/"]}, "both ro and rw"),
        ({"ro": [f"/{n}" for n in range(MAX_PATHS + 1)]}, "the limit is 500"),
        ({"workspace": "a\0b"}, "NUL"),
        ({"workspace": "é" * 2048}, "4095 bytes"),
        ({"workspace": 3}, "must be a string"),
        ({"alias": ["/a=b"]}, "must map"),
        ({"env": {"A": 1}}, "must be a string"),
        ({"env": {"": "a"}}, "is empty"),
        ({"env": {"A": "\ud800"}}, "surrogate"),
        ({"env": {"A": "é" * 65536}}, "128 KiB"),
        ({"review": "yes"}, "true or false"),
        ({"review": True}, "needs a workspace"),
        ({"filesystem": "workpace"}, '"workspace" or "host"'),
        ({"filesystem": "host", "ro": ["/a"]}, "ro cannot be used"),
        ({"audit": "log"}, "needs a gateway"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, said):
    with refused("invalid_argument", InvalidError, match=said):
        make_spec(**settings)


@pytest.mark.parametrize("env", [{"A=hunter2": ""}, {"A": "hunter2\0"}, ["A=hunter2"]])
def test_no_error_quotes_a_variables_value(env):
    with pytest.raises(InvalidError) as caught:
        make_spec(env=env)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("value", [0, -1, True, "1", float("nan"), float("inf")])
def test_a_timeout_is_a_positive_finite_number(value):
    with refused("invalid_argument", InvalidError, match="positive number"):
        check_timeout(value)
