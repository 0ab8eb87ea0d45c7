"""What can be checked of the docs without running them. `scripts/test docs` runs their blocks."""

import ast
import itertools
import json
import os
import re
import shlex
import subprocess
import tomllib
from urllib.parse import unquote, urlsplit

import click
import jsonschema
import pytest
import yaml

from pinfold.api.opensandbox.schema import CreatePoolRequest
from pinfold.cli.config import ConfigFile
from pinfold.cli.group import pinfold
from pinfold.evals.formats.bundle import load_questions
from pinfold.evals.formats.config import load_config
from pinfold.evals.record.session import make_adapter
from pinfold.service import settings
from tests.docs import script
from tests.docs.pages import PAGES, TOP, anchors, blocks, commands, inline, output_of

# git's, and those of Docker, Podman, Python, the Dockerfile's instructions and our own scripts.
OTHERS_FLAGS = """
--binary --git-dir --no-prefix --reference --separate-git-dir --shared --security-opt --authfile
--ek --checksum --keep-git-dir --unpack
--chmod --chown --exclude --link --mount --parents --security --quick --strict --exclude-editable
--map-auto --map-root-user --full --rounds --out --no-sandbox --targets --user
"""


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in inline(page, "link_open", "image"):
        url = urlsplit(address := link.attrs.get("href") or link.attrs["src"])
        if not url.scheme:
            path = (TOP / page).parent / unquote(url.path) if url.path else TOP / page
            if not path.exists() or (url.fragment and url.fragment not in anchors(path)):
                broken.append(address)
    assert broken == []


def test_every_page_is_in_the_contents():
    links = (link.attrs["href"].partition("#")[0] for link in inline("docs/README.md", "link_open"))
    linked = {os.path.normpath(f"docs/{link}") for link in links}
    assert set(PAGES) - linked == {"README.md", "docs/README.md"}


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs/guides/")])
def test_a_guide_opens_with_a_block_that_runs_and_its_output(page):
    first = next(block for block in blocks() if block.page == page)
    assert script.runs(first) and output_of(first)


def test_all_output_that_is_shown_is_compared():
    shown = [block for block in blocks("sh", "python") if output_of(block) and script.runs(block)]
    assert len(shown) == len(blocks("text"))


@pytest.mark.parametrize("term", ["environment variable", "bind mount", "port forward", "rootless"])
def test_the_usual_terms_can_be_searched_for(term):
    assert sum(term in (TOP / page).read_text().lower() for page in PAGES) > 1


def test_every_block_is_of_a_kind_that_is_checked():
    """One with no language is a drawing or some output, and must not hold a command."""
    known = {"sh", "python", "toml", "json", "yaml", "text", "help", ""}
    others = [(each.page, each.language) for each in blocks() if each.language not in known]
    assert others == [
        ("docs/guides/slurm.md", "bash")
    ]  # A Slurm job, which tests/images/slurm.py runs.
    assert [str(b) for b in blocks("") if re.search(r"(?m)^\W*(pinfold|import) ", b.text)] == []


def test_the_script_names_only_what_the_docs_have():
    runnable = list(filter(script.runs, blocks("sh", "python")))
    for scene in script.SCENES:
        assert sum(script.scene_of(block) == scene for block in runnable) == 1, scene[:2]
    reasons = {script.left_out(command) for block in blocks("sh") for command in commands(block)}
    assert reasons - {None} == set(script.LEFT_OUT.values())
    assert all(any(text in block.text for block in runnable) for text in script.STAND_INS)


def descend(words):
    """The subcommand that the first words name, and the other words."""
    command = pinfold
    while isinstance(command, click.Group) and words and re.fullmatch("[a-z]+", words[0]):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def parse(words):
    command, words = descend(words)
    try:
        command.make_context(command.name, words)
    except click.BadParameter as error:
        missing = isinstance(error, click.MissingParameter)
        if missing or not isinstance(error.param.type, click.Path | click.File):
            raise


def test_the_parser_refuses_what_the_command_line_would():
    for wrong in ("run --nonesuch -- true", "image pull", "image nonesuch", "serve --port http"):
        with pytest.raises((click.UsageError, KeyError)):
            parse(wrong.split())


@pytest.mark.parametrize("block", blocks("sh"), ids=str)
def test_shell_commands_parse(block):
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    extras = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for command in commands(block):
        for wanted in re.findall(r'"\.\[(.*?)\]"', command):
            assert set(wanted.split(",")) <= extras.keys()
        for path in re.findall(r"(?<![\w/])(?:deploy|scripts|examples)/[\w./-]+", command):
            assert (TOP / path).exists(), path
        program = r'(?:^|/bin/|scripts/|"\$\(which )pinfold(?:\)")? '
        for rest in re.split(program, command.replace("\\\n", ""))[1:]:
            words = shlex.split(rest, comments=True)
            parse([*itertools.takewhile(lambda word: not word.startswith((*"&|<>",)), words)])


def flags(command):
    own = {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
    return own.union(["--help"], *map(flags, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_flags_in_prose_exist(page):
    anywhere, unknown = flags(pinfold) | set(OTHERS_FLAGS.split()), []
    for span in inline(page, "code_inline"):
        first, *words = span.content.split()
        known = flags(descend(words)[0]) if first == "pinfold" else anywhere
        if first.startswith("--") or first in ("pinfold", *pinfold.commands["eval"].commands):
            named = re.findall(r"(?<![\w-])--[a-z][a-z-]*", span.content.partition(" -- ")[0])
            unknown += [f"{flag} in `{span.content}`" for flag in named if flag not in known]
    assert unknown == []


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_compiles(block):
    compile(block.text, str(block), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def client_config(values):
    for server in next(iter(values.values())).values():
        assert server["command"].endswith("/pinfold")
        parse(server["args"])


def chart_values(values):
    def merged(base, over):
        nested = isinstance(base, dict) and isinstance(over, dict)
        return base | {key: merged(base.get(key), over[key]) for key in over} if nested else over

    chart = TOP / "deploy/chart"
    installed = {"image": {"repository": "registry.example/pinfold"}, "database": {"secret": "db"}}
    whole = merged(merged(yaml.safe_load((chart / "values.yaml").read_text()), installed), values)
    jsonschema.validate(whole, json.loads((chart / "values.schema.json").read_text()))
    settings.load(None, values["settings"] | {"role": "node", "database": "postgresql://u@db/p"})


def workflow(values):
    for step in values["jobs"]["test"]["steps"]:
        for command in step.get("run", "").split(" && "):
            if command.startswith("pinfold "):
                parse(shlex.split(command)[1:])


def eval_config(file):
    rest = '[target]\nname = "agent"\n[dataset]\npath = "recorded"\n[suites.smoke]\n'
    file.write_text(file.read_text() + rest)
    (file.parent / "agent").mkdir()
    (file.parent / "agent/agent.py").touch()
    config = load_config(str(file))
    if "[adapter]" in file.read_text():
        make_adapter(config.adapter)


def questions(file):
    for folder in ("totals/given", "totals/hidden"):
        (file.parent / folder).mkdir(parents=True)
        (file.parent / folder / "file").touch()
    assert load_questions(str(file.rename(file.with_suffix(".jsonl"))), None).warnings == []


READERS = {
    ("docs/reference/run.md", "toml"): lambda file: ConfigFile(str(file)),
    ("docs/guides/kubernetes.md", "yaml"): lambda file: chart_values(
        yaml.safe_load(file.read_text())
    ),
    ("docs/reference/evals.md", "toml"): eval_config,
    ("docs/reference/evals.md", "json"): questions,
    ("docs/reference/mcp.md", "json"): lambda file: client_config(json.loads(file.read_text())),
    ("docs/reference/mcp.md", "toml"): lambda file: client_config(tomllib.loads(file.read_text())),
    ("docs/guides/ci.md", "yaml"): lambda file: workflow(yaml.safe_load(file.read_text())),
    ("docs/guides/server.md", "toml"): lambda file: settings.load(str(file), {}),
    ("docs/reference/server.md", "toml"): lambda file: settings.load(str(file), {}),
    ("docs/reference/server.md", "json"): lambda file: CreatePoolRequest.model_validate_json(
        file.read_text()
    ),
}


@pytest.mark.parametrize("block", blocks("toml", "json", "yaml"), ids=str)
def test_data_loads_as_the_product_would_load_it(block, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "the-readers-key")
    (file := tmp_path / f"block.{block.language}").write_text(block.text)
    READERS[block.page, block.language](file)
