"""`help()` and editors have something to say about every public name."""

import builtins
import inspect
import re
import typing

import pytest

import pinfold
from tests.rigs.surface import CONSTRUCTED

# These have no "Raises", since no failure of Pinfold's comes from them.
NEVER_RAISE = """Auth.basic Auth.bearer PinfoldError Pool.close Process.detach
    RemoteSandbox.detach Server.close Watch.close"""
CLASSES = {n: v for n in pinfold.__all__ if isinstance(v := getattr(pinfold, n), type)}


def members():
    for name, kind in CLASSES.items():
        ours = [each for each in kind.__mro__ if each.__module__.startswith("pinfold")]
        for key in {key for each in ours for key in vars(each) if key[0] != "_"}:
            yield f"{name}.{key}", getattr(kind, key)


PROPERTIES = {name: value.fget for name, value in members() if isinstance(value, property)}
CALLABLES = {name: value for name, value in members() if inspect.isroutine(value)}
CALLABLES |= {name: CLASSES[name].__init__ for name in (*CONSTRUCTED, "PinfoldError")}
CALLABLES["connect"] = pinfold.connect


def sections(doc):
    found = re.findall(r"^(\w+):\n((?:    .*\n?)+)", doc, re.MULTILINE)
    return {title: re.findall(r"^    \**(\w+):", body, re.MULTILINE) for title, body in found}


def faults(name, function):
    doc = inspect.getdoc(function) or ""
    if name in CLASSES:  # A constructor is described with its class, or by itself.
        doc = f"{inspect.getdoc(CLASSES[name])}\n{doc}"
    parts, signature = sections(doc), inspect.signature(function)
    if sorted(parts.get("Args", [])) != sorted(signature.parameters.keys() - {"self"}):
        yield "Args"
    gives = signature.return_annotation not in (None, "None", "NoReturn")
    if gives != bool(parts.keys() & {"Returns", "Yields"}):
        yield "Returns"
    kinds = [CLASSES.get(each) or getattr(builtins, each) for each in parts.get("Raises", [])]
    assert all(issubclass(kind, BaseException) for kind in kinds)
    if not kinds and name.removeprefix("Async") not in NEVER_RAISE.split():
        yield "Raises"
    if not doc:
        yield "docstring"


def test_every_class_and_property_has_a_docstring_of_its_own():
    # A dataclass or a NamedTuple makes one up from its fields.
    bare = [n for n, v in CLASSES.items() if not v.__doc__ or v.__doc__.startswith(f"{n}(")]
    assert bare + [name for name, getter in PROPERTIES.items() if not getter.__doc__] == []


def test_every_callable_describes_its_arguments_its_result_and_its_errors():
    found = {name: list(faults(name, function)) for name, function in CALLABLES.items()}
    assert {name: wrong for name, wrong in sorted(found.items()) if wrong} == {}


def test_the_check_finds_each_kind_of_gap():
    def bare(path: str) -> int: ...

    assert list(faults("bare", bare)) == ["Args", "Returns", "Raises", "docstring"]


def test_every_annotation_can_be_evaluated():
    for each in (*CALLABLES.values(), *PROPERTIES.values()):
        assert "return" in typing.get_type_hints(each)
    for kind in CLASSES.values():
        typing.get_type_hints(kind)


def test_a_blocking_signature_names_no_type_of_asyncios():
    for name, function in CALLABLES.items():
        if not name.startswith("Async"):
            shown = f"{inspect.signature(function)} {typing.get_type_hints(function)}"
            assert "Async" not in shown and not inspect.iscoroutinefunction(function), name


@pytest.mark.parametrize(
    ("method", "gives"),
    [
        ("Sandbox.start", pinfold.Process),
        ("Sandbox.review", pinfold.Review),
        ("Files.watch", pinfold.Watch),
        ("Server.sandbox", pinfold.RemoteSandbox),
    ],
)
def test_a_blocking_method_gives_the_blocking_class(method, gives):
    assert typing.get_type_hints(CALLABLES[method])["return"] is gives
    assert inspect.signature(CALLABLES[method], eval_str=True).return_annotation is gives
