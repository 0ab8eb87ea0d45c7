"""What has to name each setting for itself agrees with the table."""

import inspect
import subprocess
import sys

import pytest

import pinfold
from pinfold.cli.settings import as_arguments
from pinfold.spec.sandbox import make_spec
from pinfold.spec.settings import ARGUMENTS, FLAGS, SERVER, SETTINGS, having

OF_THE_SERVER = {"pool": None, "entrypoint": None, "timeout": None, "metadata": None}


def defaults(function):
    found = list(inspect.signature(function).parameters.values())[1:]
    assert all(each.annotation is not each.empty for each in found)
    return {each.name: each.default for each in found}


@pytest.mark.parametrize("kind", [pinfold.Sandbox, pinfold.AsyncSandbox])
def test_a_sandbox_takes_exactly_the_tables_arguments(kind):
    assert defaults(kind.__init__) == {name: row.default for name, row in ARGUMENTS.items()}


@pytest.mark.parametrize("kind", [pinfold.Server, pinfold.AsyncServer])
def test_a_server_takes_exactly_those_that_are_marked_for_it(kind):
    marked = {row.name: row.default for row in having(SERVER)}
    assert defaults(kind.sandbox) == marked | OF_THE_SERVER


def test_no_two_rows_share_a_spelling_and_each_overrules_real_flags():
    spellings = [[row.name for row in SETTINGS], [row.short for row in SETTINGS if row.short]]
    spellings.append([name for row in SETTINGS for name in row.resources])
    spellings.append([row.flag for row in SETTINGS])
    assert all(len(set(names)) == len(names) for names in spellings)
    assert {flag for row in SETTINGS for flag in row.overrules} <= set(FLAGS)


@pytest.mark.parametrize("name", sorted(ARGUMENTS.keys() - {"snapshot", "name"}))
def test_every_argument_is_checked(name):
    make_spec(**{name: ARGUMENTS[name].default})
    with pytest.raises(pinfold.InvalidError, match=name):
        make_spec(**{name: object()})


def test_flags_become_arguments_by_their_kind(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    flags = {"no-tools": True, "secret": ["A@a.test"], "ro": ["a"], "cwd": "a", "learn": True}
    expected = {"tools": False, "secrets": ["A@a.test"], "ro": [f"{tmp_path}/a"], "cwd": "a"}
    assert as_arguments(flags) == expected


def test_the_table_imports_only_the_runtimes_names():
    code = (
        "import sys, __future__, pinfold.spec.runtimes; before = set(sys.modules)\n"
        "import pinfold.spec.settings; print(*set(sys.modules) - before)"
    )
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.split() == ["pinfold.spec.settings"]
