"""Writes the generated pages of docs/reference: `python -m tests.docs.reference`."""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import textwrap

import click

import pinfold
from pinfold.cli.group import pinfold as command_line
from pinfold.cli.run_command import run
from pinfold.cli.serve import serve
from pinfold.service import settings as server
from pinfold.spec.settings import HARMLESS, SERVER, SETTINGS
from tests.docs import glossary
from tests.docs.codes import KINDS, raised
from tests.docs.pages import GENERATED, TOP

_PRIVATE_CONSTRUCTORS = """
Files Process Review Watch RemoteSandbox RemoteSnapshot Server Result Listing
"""
_SECTIONS = "Args|Returns|Yields|Raises|Attributes"
_ORDER = "Sandbox Result Process Files Watch Review Snapshot Pool Network Images connect Server"


def prose(text):
    """One line, in which nothing outside backticks can be taken for markup."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*\[\]])", r"\\\1", part).replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts)


def table(headings, rows):
    def cell(text):  # Python-Markdown keeps a backslash in code, and GitHub needs it there.
        return re.sub("`[^`]*`", lambda code: code[0].replace("|", " / "), text)

    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines) if rows else ""


def _command(command, words):
    context = click.Context(command, info_name=" ".join(words))
    yield f"{'#' * min(len(words), 3)} {' '.join(words)}"
    yield f"`{' '.join([*words, *command.collect_usage_pieces(context)])}`"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        exact = paragraph.startswith("\b")
        yield f"```help\n{paragraph[2:]}\n```" if exact else prose(paragraph)
    options = [each for each in command.params if isinstance(each, click.Option)]
    records = [each.get_help_record(context) for each in options]
    shared = [] if command is run else [each.get_help_record(context) for each in run.params]
    own = [record for record in records if record and record not in shared]
    inherited = [re.search(r"--[\w-]+", each[0])[0] for each in records if each and each in shared]
    yield table(["Option", "Meaning"], [[f"`{name}`", prose(text)] for name, text in own])
    if inherited:
        names = ", ".join(f"`{name}`" for name in inherited)
        yield f"It also takes these options of [`pinfold run`](#pinfold-run): {names}."
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _command(command.get_command(context, name), [*words, name])


def commands():
    yield "# Command line reference"
    yield "`pinfold COMMAND --help` prints the same. [Running commands](run.md) has the rest."
    context = click.Context(command_line)
    found = {n: command_line.get_command(context, n) for n in command_line.list_commands(context)}
    rows = [[f"[`{n}`](#pinfold-{n})", prose(c.get_short_help_str(200))] for n, c in found.items()]
    yield table(["Command", "Purpose"], rows)
    for name, command in found.items():
        yield from _command(command, ["pinfold", name])


def _docstring(text):
    summary, *sections = re.split(rf"(?m)^({_SECTIONS}):\n", inspect.cleandoc(text or ""))
    yield from map(prose, summary.split("\n\n"))
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = re.split(r"\n(?=\S)", textwrap.dedent(body).strip())
        pairs = [entry.partition(": ")[::2] for entry in entries]
        if title in ("Returns", "Yields"):
            yield f"**{title}:** {prose(body)}"
        else:
            heading = {"Args": "Argument", "Raises": "Raises", "Attributes": "Attribute"}[title]
            yield table([heading, "Meaning"], [[f"`{a}`", prose(b)] for a, b in pairs])


def _signature(name, function):
    signature = inspect.signature(function)
    given = [each for each in signature.parameters.values() if each.name not in ("self", "cls")]
    bare = [each.replace(annotation=each.empty) for each in given]
    text = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    returns = str(signature.return_annotation).replace("pinfold.", "")
    return f"`{text}`" + f" → `{returns}`" * (returns not in ("None", str(signature.empty)))


def _exported(name):
    found = getattr(pinfold, name)
    yield f"## {name}"
    own_init = inspect.isfunction(vars(found).get("__init__")) or dataclasses.is_dataclass(found)
    if inspect.isfunction(found) or (own_init and name not in _PRIVATE_CONSTRUCTORS.split()):
        yield _signature(name, found)
    yield from _docstring(found.__doc__)
    inherited = {*dir(pinfold.Sandbox)} if name == "RemoteSandbox" else set()
    for key, member in vars(found).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if key[0] != "_" and inspect.isfunction(function) and key not in inherited:
            yield f"### {name}.{key}"
            yield "A property." if isinstance(member, property) else _signature(key, function)
            yield from _docstring(function.__doc__)


def library():
    yield "# Library reference"
    twins = ", ".join(f"`{name}`" for name in pinfold.__all__ if name.startswith("Async"))
    yield f"Import these from `pinfold`. {twins} have the same methods, which are awaited."
    yield "[Using the library](python.md) has examples, and [Error codes](errors.md) the errors."
    rest = (n for n in pinfold.__all__ if not n.startswith("Async") and n not in KINDS)
    for name in dict.fromkeys([*_ORDER.split(), *rest]):
        yield from _exported(name)


def _model(model):
    flags = {each.name: each.opts[0] for each in serve.params}
    flags |= {f"{name}s": flag for name, flag in flags.items()}
    flags = flags if model is server.ServerSettings else {}
    body, rows = ast.parse(inspect.getsource(model)).body[0].body, []
    for field, after in itertools.pairwise([*body, None]):
        if isinstance(field, ast.AnnAssign):
            default = model.model_fields[name := field.target.id].default
            shown = f"`{json.dumps(default)}`" if isinstance(default, str | int) else ""
            flag = f" The flag is `{flags[name]}`." if name in flags else ""
            rows.append([f"`{name}`", shown, prose(after.value.value) + flag])
    return table(["Setting", "Default", "Meaning"], rows)


def settings():
    yield "# Settings reference"
    yield "## Sandbox settings"
    yield (
        "A setting is a flag of [`pinfold run`](cli.md#pinfold-run), and without its dashes a key "
        "of [`pinfold.toml`](run.md#pinfoldtoml). Most are also arguments of "
        "[`Sandbox`](library.md#sandbox)."
    )
    arguments, rows = inspect.signature(pinfold.Sandbox).parameters, []
    for row in SETTINGS:
        trust = "No" if row.traits & HARMLESS else "For some values" if row.safe else "Yes"
        argument = f"`{row.name}`" * (row.name in arguments)
        flag, trust = (f"`--{row.flag}`", trust) if row.help else ("", "")
        rows.append([flag, argument, trust, "Yes" * bool(row.traits & SERVER)])
    yield table(["Flag", "Argument", "Needs `pinfold trust`", "A server takes it"], rows)
    yield "## Environment variables"
    yield table(["Name", "Meaning"], [[f"`{k}`", v] for k, v in glossary.ENVIRONMENT.items()])
    yield "## Server settings"
    yield (
        "These go in the TOML file of `pinfold serve --config`. Paths are relative to that file, "
        "and flags replace its values. A size is a number of bytes, or text such as `512Mi`."
    )
    yield _model(server.ServerSettings)
    yield from ("### Tenant settings", "These go under `[tenants.NAME]`.", _model(server.Tenant))
    yield from ("### Pool settings", "These go under `[pools.NAME]`.", _model(server.PoolSettings))


def errors():
    yield "# Error codes"
    yield (
        "Every error is a `PinfoldError`. Its class and its `code` are stable, and its message is "
        "not. OpenSandbox's routes give the same codes in upper case."
    )
    summaries = {name: inspect.getdoc(kind).partition("\n")[0] for name, kind in KINDS.items()}
    yield table(["Class", "Meaning"], [[f"`{name}`", text] for name, text in summaries.items()])
    classes = raised()
    for topic, meanings in glossary.ERRORS.items():
        yield f"## {topic}"
        rows = []
        for codes, meaning in meanings.items():
            kinds = sorted({kind for code in codes.split() for kind in classes[code]})
            rows.append(
                [*(", ".join(f"`{n}`" for n in c) for c in (codes.split(), kinds)), meaning]
            )
        yield table(["Code", "Class", "Meaning"], rows)


PAGES = {"cli": commands, "library": library, "settings": settings, "errors": errors}


def render(name):
    return "\n\n".join(filter(None, [GENERATED, *PAGES[name]()])) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (TOP / f"docs/reference/{page}.md").write_text(render(page))
