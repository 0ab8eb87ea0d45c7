"""Writes pinfold/__init__.pyi, which is what editors and type checkers see of the package.

The package imports its names lazily, and derives each blocking method from its asyncio twin. An
editor can follow neither, so the stub names the exports and spells the blocking classes out.
"""

import inspect
import subprocess
import sys
import textwrap
import types
import typing
from pathlib import Path

import pinfold

STUB = Path(pinfold.__file__).with_suffix(".pyi")
HEADER = "# Generated from the code. To rewrite it:  .venv/bin/python -m tests.rigs.stubs\n"
BLOCKING = [name for name in pinfold.__all__ if f"Async{name}" in pinfold.__all__]
_SPECIAL = ("__init__", "__enter__", "__exit__", "__iter__")
_CONSTRUCTED = ("Images", "Network", "Pool", "Sandbox")  # Only Pinfold makes the others.


class Writer:
    def __init__(self):
        self.imports = set()
        self.shadowed = ()

    def name(self, value):
        name = getattr(value, "__name__", None) or value._name
        if value.__module__.startswith("pinfold"):
            assert name in pinfold.__all__, f"a public signature names the private {name}"
        elif value.__module__ != "builtins":
            self.imports.add(f"from {value.__module__} import {name}")
        elif name in self.shadowed:
            self.imports.add("import builtins")
            return f"builtins.{name}"
        return name

    def type(self, hint):
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if hint in (None, type(None), ...):
            return "..." if hint is ... else "None"
        if isinstance(hint, list):
            return f"[{', '.join(map(self.type, hint))}]"
        if origin in (typing.Union, types.UnionType):
            return " | ".join(map(self.type, parts))
        if origin is None:
            return self.name(hint)
        spell = repr if origin is typing.Literal else self.type
        return f"{self.name(origin)}[{', '.join(map(spell, parts))}]"

    def function(self, name, function):
        hints, signature = typing.get_type_hints(function), inspect.signature(function)
        spelt = {key: _Text(self.type(hint)) for key, hint in hints.items()}
        parameters = [
            each.replace(annotation=spelt.get(each.name, each.empty))
            for each in signature.parameters.values()
        ]
        head = signature.replace(parameters=parameters, return_annotation=spelt["return"])
        return f"def {name}{head}:{_body(function.__doc__) or ' ...'}"

    def kind(self, name):
        kind = getattr(pinfold, name)
        self.shadowed = dir(kind)
        bases = [base for base in kind.__mro__[1:] if base.__name__ in BLOCKING]
        own = [each for each in kind.__mro__[:-1] if not any(each in b.__mro__ for b in bases)]
        hints = typing.get_type_hints(kind)
        annotated = [key for each in own for key in inspect.get_annotations(each)]
        members = [f"{key}: {self.type(hints[key])}" for key in annotated if key[0] != "_"]
        for key, value in {k: v for each in own[::-1] for k, v in vars(each).items()}.items():
            if (key[0] == "_" and key not in _SPECIAL) or key in annotated:
                continue
            if isinstance(value, property):
                members.append("@property\n" + self.function(key, value.fget))
            elif key != "__init__" or name in _CONSTRUCTED:
                decorator = "@classmethod\n" if isinstance(value, classmethod) else ""
                text = decorator + self.function(key, getattr(value, "__func__", value))
                if bases and _differs(getattr(bases[0], key, value), value):
                    text = text.replace(":\n", ":  # type: ignore[override, unused-ignore]\n", 1)
                members.append(text)
        self.shadowed = ()
        head = f"class {name}{f'({bases[0].__name__})' if bases else ''}:{_body(kind.__doc__)}"
        return head + "\n" + textwrap.indent("\n".join(members), "    ")


class _Text(str):
    __repr__ = str.__str__


def _differs(inherited, own):
    return typing.get_type_hints(inherited) != typing.get_type_hints(own)


def _body(doc):
    if not doc:
        return ""
    text = inspect.cleandoc(doc).replace("\\", "\\\\")
    return "\n" + textwrap.indent(f'"""{text}{chr(10) * (chr(10) in text)}"""', "    ")


def describe():
    writer = Writer()
    spelt = [*map(writer.kind, BLOCKING), writer.function("connect", pinfold.connect)]
    exports = [
        f"from {getattr(pinfold, name).__module__} import {name} as {name}"
        for name in pinfold.__all__
        if name not in (*BLOCKING, "connect")
    ]
    names = [f"__all__ = {pinfold.__all__}", "__version__: str"]
    text = HEADER + "\n".join([*sorted(writer.imports), *exports, *names, *spelt]) + "\n"
    for step in (["check", "--fix-only"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "-qn", "--stdin-filename", str(STUB)]
        text = subprocess.check_output(command, input=text, text=True)
    return text


if __name__ == "__main__":
    STUB.write_text(describe())
