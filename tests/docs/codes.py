"""The error codes that the source raises, each with its classes."""

import ast
from collections import defaultdict

from pinfold.backends import channel
from pinfold.spec import errors
from pinfold.trees import failures
from tests.docs.pages import TOP

KINDS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.PinfoldError)
}


def _texts(node):
    if isinstance(node, ast.IfExp):
        return _texts(node.body) + _texts(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) and node.value else []


def raised():
    found = defaultdict(set)
    for name, kind in KINDS.items():
        found[kind.code].add(name)
    for code, kind in channel._CLASSES.items():
        found[code].add(kind.__name__)
    for code in failures._CODES.values():
        found[code].add("FileError")
    for path in (TOP / "src/pinfold").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and len(node.args) == 2:
                name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                for code in _texts(node.args[1]) if name in KINDS else ():
                    found[code].add(name)
    return found
