"""Describes Pinfold's public surface, as the code has it.

To rewrite tests/surface.txt:  .venv/bin/python -m tests.rigs.surface
"""

import ast
import functools
import inspect
import json
import re
import textwrap
import typing
from pathlib import Path
from unittest.mock import MagicMock

import click
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

import pinfold
from pinfold.api.app import create_app
from pinfold.api.e2b.dispatch import Dispatcher
from pinfold.api.mcp import tools
from pinfold.cli import config
from pinfold.service.settings import ServerSettings
from pinfold.spec.settings import FLAGS
from tests.cli.mistakes import commands
from tests.rigs.json_fields import eval_config_keys, json_fields

LIST = Path(__file__).parents[1] / "surface.txt"
SOURCE = Path(pinfold.__file__).parent
HEADER = """\
# Pinfold's public surface. Everything else is private. A line that has been released stays.
# To rewrite this file:  .venv/bin/python -m tests.rigs.surface
"""
# Callers make these, and errors. Only Pinfold makes the others, so their constructors are private.
CONSTRUCTED = """AsyncImages AsyncNetwork AsyncPool AsyncSandbox Binding Credential Images
    Network Policy Pool Rule Sandbox Snapshot Substitution Vault""".split()  # noqa: SIM905
_PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__await__")
_CODE = re.compile(r"[a-z]+(_[a-z0-9]+)*|[A-Z]+(_[A-Z0-9]+)*")


@functools.cache
def _texts():
    return {path: path.read_text() for path in sorted(SOURCE.rglob("*.py"))}


def _signature(name, function, end=""):
    """Without types, which may be widened freely.

    An optional keyword that the listed line lacks gets a line of its own, so that line stays.
    """
    listed = re.search(rf"^{re.escape(name)}\((?!\.\.\.).*", LIST.read_text(), re.MULTILINE)
    first, added = [], []
    for each in inspect.signature(function).parameters.values():
        optional = each.kind is each.KEYWORD_ONLY and each.default is not each.empty
        later = optional and listed and not re.search(rf"\b{each.name}=", listed[0])
        if each.name != "self":
            (added if later else first).append(each.replace(annotation=each.empty))
    yield f"{name}{inspect.Signature(first)}{end}"
    yield from (f"{name}(..., {each})" for each in added)


def attributes(kind):
    body = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    for node in ast.walk(body):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            yield node.attr
    yield from inspect.get_annotations(kind)


def _class(name, kind):
    bases = [base.__name__ for base in kind.__mro__[1:-1]]
    public = [b for b in bases if b in (*pinfold.__all__, "list", "tuple", "Exception", "Warning")]
    yield f"class {name}" + "".join(f" < {base}" for base in public[:1])
    if name in CONSTRUCTED or name == "PinfoldError":
        yield from _signature(name, kind.__init__)
    if issubclass(kind, tuple):
        yield f"{name} unpacks as {', '.join(kind._fields)}"
    own = [each for each in kind.__mro__ if each.__module__.startswith("pinfold")]
    # What a public base has is listed under that, unless it has been listed here too.
    own = [each for each in own if not public or each not in _mro(public[0])]
    members = {n for each in own for n in (*vars(each), *attributes(each))}
    members |= {*re.findall(rf"^{name}\.(\w+)", LIST.read_text(), re.MULTILINE)} & {*dir(kind)}
    for member in sorted(n for n in members if not n.startswith("_") or n in _PROTOCOLS):
        value = getattr(kind, member, None)
        if inspect.isroutine(value):
            waits = " async" * (value.__code__.co_flags & inspect.CO_COROUTINE > 0)
            yield from _signature(f"{name}.{member}", value, waits)
        else:
            yield f"{name}.{member}"


def _mro(name):
    return getattr(pinfold, name).__mro__ if name in pinfold.__all__ else ()


def library():
    for name in pinfold.__all__:
        value = getattr(pinfold, name)
        yield from _class(name, value) if isinstance(value, type) else _signature(name, value)


def _strings(node, named, seen=()):
    """What an expression may be, following the names that its module assigns."""
    match node:
        case ast.Constant(str(text)):
            yield text
        case ast.Name(name) if name not in seen:
            for value in named.get(name, ()):
                yield from _strings(value, named, (*seen, name))
        case _:
            parts = {
                ast.IfExp: lambda: (node.body, node.orelse),
                ast.BoolOp: lambda: node.values,
                ast.Dict: lambda: node.values,
                ast.Subscript: lambda: (node.value,),
                ast.Call: lambda: (
                    (node.func.value, *node.args[1:]) if _callee(node) == "get" else ()
                ),
            }
            for part in parts.get(type(node), tuple)():
                yield from _strings(part, named, seen)


def _callee(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _head(node):
    """A class's name and bases, or what a function gives."""
    parts = node.bases if isinstance(node, ast.ClassDef) else filter(None, [node.returns])
    return " ".join([node.name, *map(ast.unparse, parts)])


def error_codes():
    """Each string that reaches the `code` of an error, or of a function that makes one."""
    skipped = re.compile(r"/share/|/e2b/|/evals/record/")  # Others' codes, and an attempt's causes.
    modules = [ast.parse(t) for path, t in _texts().items() if not skipped.search(str(path))]
    nodes = [list(ast.walk(module)) for module in modules]
    places = {name: {1} for name in pinfold.__all__ if name.endswith("Error")}
    del places["CellError"]
    found = {kind.code for kind in (pinfold.PinfoldError, *pinfold.PinfoldError.__subclasses__())}
    for node in (node for module in nodes for node in module):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            inits = [each for each in node.body if getattr(each, "name", "") == "__init__"]
            function = inits[0] if inits else node
            names = [each.arg for each in getattr(getattr(function, "args", None), "args", ())]
            if "code" in names and re.search("Error|Refusal", _head(node)):
                places.setdefault(node.name, set()).add(names.index("code") - ("self" in names))
                if (index := names.index("code") - len(names)) >= -len(function.args.defaults):
                    found |= set(_strings(function.args.defaults[index], {}))
    for module in nodes:
        named = {}
        for node in module:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                named.setdefault(getattr(target, "id", None), []).append(node.value)
        for call in (node for node in module if isinstance(node, ast.Call)):
            if at := places.get(_callee(call)):
                given = [each for index, each in enumerate(call.args) if index in at]
                given += [each.value for each in call.keywords if each.arg == "code"]
                found |= {text for each in given for text in _strings(each, named)}
    return sorted({code.lower() for code in found if _CODE.fullmatch(code)})


def command_line():
    for name, command in commands().items():
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        context = click.Context(command)
        yield " ".join([name, *(each.make_metavar(context) for each in arguments)])
        for option in (each for each in command.params if isinstance(each, click.Option)):
            takes = "" if option.is_flag else f" {option.make_metavar(context)}"
            spellings = ", ".join(sorted(option.opts + option.secondary_opts))
            if spellings == "--runtime":  # The first two choices are a released line.
                yield f"{name} {spellings}{takes.replace('|namespaces', '')}"
            yield f"{name} {spellings}{takes}{' ...' * option.multiple}"


def _routes(router, before=""):
    for route in iter_route_contexts(router.routes):
        path = re.sub(r"\{\w+", "{", route.path).replace("{:path}", "*")
        for method in set(route.methods or ["WEBSOCKET"]) - {"HEAD"}:
            yield f"{before}{path} {method}"


def routes():
    service = MagicMock(settings=ServerSettings())  # No request is made, so nothing is asked of it.
    door = Dispatcher(None, service)
    found = {*_routes(create_app(service)), *_routes(door._rest, "E2B ")}
    for port, router in door._own.items():
        found |= set(_routes(router, f"E2B :{port}"))
    of_roles = re.findall(r'@app\.(\w+)\("([^"]+)', _texts()[SOURCE / "api/roles.py"])
    return sorted(found | {f"{path} {method.upper()}" for method, path in of_roles})


def mcp_tools():
    for tool in tools.ALL:
        schema = tool.describe("", online=False).input_schema
        for name, field in schema["properties"].items():
            default = f" = {json.dumps(field['default'])}" if "default" in field else ""
            needed = ", required" * (name in schema.get("required", ()))
            yield f"{tool.called}({name}): {field['type']}{default}{needed}"
        if not schema["properties"]:
            yield f"{tool.called}()"


def server_settings(model=ServerSettings, before=""):
    for name, field in model.model_fields.items():
        yield before + name
        for each in typing.get_args(field.annotation):
            if isinstance(each, type) and issubclass(each, BaseModel):
                yield from server_settings(each, f"{before}{name}.NAME.")


def _mentioned(pattern):
    return sorted({name for text in _texts().values() for name in re.findall(pattern, text)})


def describe():
    sections = {
        "The library": library(),
        "Error codes, which HTTP gives in upper case": error_codes(),
        "Commands and flags": command_line(),
        "Routes": routes(),
        "MCP tools": mcp_tools(),
        "Keys of pinfold.toml": (f"{key}: {FLAGS[key].arity}" for key in sorted(config._KEYS)),
        "The server's settings": sorted(server_settings()),
        "Keys of an evaluation's config": eval_config_keys(),
        "Field names in JSON": json_fields(),
        "Environment variables": _mentioned(r"\bPINFOLD_[A-Z_]+"),
        "Metrics": _mentioned(r'(?:Counter|Histogram|Gauge|Family)\(\s*"(pinfold_\w+)"'),
    }
    return HEADER + "".join(
        f"\n## {title}\n" + "".join(f"{line}\n" for line in lines)
        for title, lines in sections.items()
    )


if __name__ == "__main__":
    LIST.write_text(describe())
