"""The schema, execd's handlers and docs/internals/protocol.md say the same."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold.execd import main
from pinfold.protocol import VERSION, ops

PAGE = (Path(__file__).parents[2] / "docs/internals/protocol.md").read_text()


def fields(shape):
    """Their names, with "?" after one that may be left out."""
    found = {}
    for base in reversed(shape.__mro__[:-1]):
        found |= inspect.get_annotations(base)
    return [name + "?" * kind.startswith("NotRequired") for name, kind in found.items()]


def test_each_op_has_a_handler_that_takes_its_request_and_gives_its_reply():
    assert {*main._OPS, "setup", "reset"} == ops.BY_NAME.keys()
    for name, (module, function, is_action) in main._OPS.items():
        op = ops.BY_NAME[name]
        _, stream, request = inspect.signature(main._load(module, function)).parameters.values()
        assert (request.annotation, stream.annotation, is_action) == (
            f"ops.{op.request.__name__}",
            f"Responder[ops.{op.reply.__name__}]",
            op.action,
        )


@pytest.mark.parametrize("op", ops.BY_NAME.values(), ids=ops.BY_NAME)
def test_the_page_gives_each_ops_fields(op):
    (row,) = re.findall(rf"^\| `{op.name}` \|(.*)", PAGE, re.MULTILINE)
    kind, request, reply = row.split("|")[:3]
    scope = fields(ops.Scope) if issubclass(op.request, ops.Scope) else []
    assert scope * ("scope" in request) + re.findall("`(.+?)`", request) == fields(op.request)
    assert re.findall("`(.+?)`", reply) == fields(op.reply)
    assert ("action" in kind, "private" in kind) == (op.action, op.private)


def test_the_page_has_no_other_op_and_gives_the_version():
    table = PAGE.partition("\n| Op |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == ops.BY_NAME.keys()
    assert f"This is version {VERSION} " in PAGE


def test_execd_loads_neither_the_schema_nor_typing():
    handlers = sorted({f"pinfold.execd.{module}" for module, _, _ in main._OPS.values()})
    script = (
        f"import sys; sys.path = {sys.path!r}; import pinfold.execd.main, {', '.join(handlers)}"
    )
    said = subprocess.check_output([sys.executable, "-S", "-c", f"{script}; print([*sys.modules])"])
    loaded = set(ast.literal_eval(said.decode()))
    assert "pinfold.execd.edits" in loaded
    assert not loaded & {"pinfold.protocol.ops", "typing"}
