"""What holds for every command, including those that are yet to be written."""

import re
import shlex
import subprocess
import sys
from collections import defaultdict

import click
import pytest

from pinfold.cli.group import pinfold
from tests.cli.mistakes import commands, takes_a_path

COMMANDS = commands()
every_command = pytest.mark.parametrize("name", COMMANDS)


def options():
    return [(n, p) for n, c in COMMANDS.items() for p in c.params if isinstance(p, click.Option)]


def parse(words):
    """As Click would before running it."""
    command, context = pinfold, None
    while isinstance(command, click.Group):
        context = click.Context(command, context)
        _, command, words = command.resolve_command(context, words)
    command.make_context("", words, context)


@every_command
def test_help_has_an_example_that_parses(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    command = COMMANDS[name]
    examples = command.get_help(click.Context(command)).partition("Example")[2].split("\n\n")[0]
    assert name in examples
    for line in examples.splitlines()[1:]:
        words = re.search(r"pinfold ([^|()]*)", line)[1]
        parse(shlex.split(words, comments=True))


def test_no_summary_is_cut_short_on_80_columns():
    for group in (each for each in COMMANDS.values() if isinstance(each, click.Group)):
        listed = group.get_help(click.Context(group, terminal_width=78)).partition("Commands:")[2]
        assert listed
        assert "..." not in listed


def test_every_flag_says_what_it_does_and_takes():
    for name, option in options():
        assert option.help, (name, option.opts)
        assert option.is_flag or option.metavar or isinstance(option.type, click.Choice), option


def test_a_flag_has_one_spelling_and_one_shape():
    longs, shorts, shapes = defaultdict(set), defaultdict(set), defaultdict(set)
    for _, option in options():
        [long] = [word for word in option.opts if word.startswith("--")]
        short = "".join(word for word in option.opts if word != long)
        longs[short].add(long)
        shorts[long].add(short)
        shapes[long].add((option.is_flag, option.multiple))

    def several(found):
        return {name for name, values in found.items() if name and len(values) > 1}

    assert several(shorts) == set()
    # As in Docker, `build --file` and `rm --force`; and `run --volume` beside `build --verbose`.
    assert several(longs) == {"-f", "-v"}
    assert several(shapes) == {"--network"}  # `logs --network` shows what `run --network` allowed.


def test_every_listing_takes_json():
    listings = [n for n, c in COMMANDS.items() if c.help.startswith("List") and c.callback]
    leaves = {n for n in listings if not isinstance(COMMANDS[n], click.Group)}
    assert {"pinfold ps", "pinfold image ls"} <= leaves
    assert leaves <= {name for name, option in options() if "--json" in option.opts}


def test_a_shell_offers_files_wherever_one_is_wanted():
    for name, command in COMMANDS.items():
        for each in command.params:
            if (each.metavar or each.name).upper() in ("FILE", "DIR", "PATH"):
                assert takes_a_path(each), (name, each.name)


def test_help_and_completion_import_nothing_slow_or_optional():
    script = (
        "import sys; from pinfold.cli.group import pinfold; dict(pinfold.commands);"
        "print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pinfold.cli.volume" in imported
    assert not {"asyncio", "httpx2", "rich", "pydantic", "mcp", "nbformat"} & set(imported)
