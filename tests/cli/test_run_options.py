from pathlib import Path
from unittest import mock

import click
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.cli.run_command import run
from pinfold.cli.run_options import parse_plain
from pinfold.spec.settings import FLAGS

LONG = st.sampled_from([f"--{name}" for name in FLAGS])
OTHERS = st.sampled_from(
    ["", "-", "--", "-x", "-e", "-w", "a", "a=b", "0", "--r", "--no_tools", "é"]
)
WORDS = LONG | OTHERS | st.builds("{}={}".format, LONG, OTHERS)


@settings(max_examples=300)
@given(st.lists(WORDS, max_size=6))
def test_the_plain_parser_agrees_with_click(words):
    with mock.patch("pinfold.cli.run.run_and_exit") as called:
        try:
            run.main(list(words), standalone_mode=False)
        except click.UsageError:
            assert parse_plain(words) is None
        else:
            assert parse_plain(words) == called.call_args.args


def test_a_plain_run_imports_nothing_heavy(user):
    user.pinfold("run", "true")  # The first in a state directory stages Python.
    said = user.pinfold("run", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "pinfold.cli.foreground" in imported
    assert not imported & {"click", "asyncio", "subprocess", "json", "tomllib", "rich", "ssl"}


def test_help_and_the_manual_name_every_flag(user):
    shown = user.pinfold("run", "--help").stdout
    manual = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    assert "pinfold run -- pytest" in shown
    assert [n for n in FLAGS if f"--{n} " not in shown or f"`--{n}" not in manual] == []
