"""`scripts/test editors` tries the stub on real editors."""

import pinfold
from tests.rigs import stubs
from tests.rigs.surface import attributes


def test_the_stub_is_what_the_code_gives():
    rewrite = "rewrite the stub with: .venv/bin/python -m tests.rigs.stubs"
    assert stubs.STUB.read_text() == stubs.describe(), rewrite


def test_the_stub_has_each_attribute_that_an_instance_gets():
    for kind in (getattr(pinfold, name) for name in stubs.BLOCKING):
        declared = {key for each in kind.__mro__ for key in vars(each).get("__annotations__", ())}
        assert {key for key in attributes(kind) if key[0] != "_"} <= declared, kind
