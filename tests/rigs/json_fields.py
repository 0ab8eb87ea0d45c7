"""The names in Pinfold's JSON, and the keys of an evaluation's config, read from the source."""

import ast
import importlib
import re
from pathlib import Path

from pydantic import BaseModel

import pinfold
from pinfold.backends.local.leftovers import Cleared
from pinfold.evals.formats.attempts import Attempt
from pinfold.evals.formats.config import FLOORS
from pinfold.evals.formats.items import Item, Source
from pinfold.evals.record.adapter import Pace
from pinfold.host.doctor import Finding
from pinfold.images.sweep import ListedImage
from pinfold.rootfs.volumes import StoredVolume

SOURCE = Path(pinfold.__file__).parent
_NAME = re.compile(r"[a-z][A-Za-z0-9_]*")
# Where each format is read and written.
_PLACES = {
    "OpenSandbox and native": ("api/opensandbox/**/*.py", "api/native/*.py", "api/errors.py"),
    "E2B": ("api/e2b/*.py",),
    "command line": (
        "cli/doctor.py",
        "cli/image.py",
        "cli/lifecycle.py",
        "cli/sandboxes.py",
        "cli/snapshot.py",
        "cli/volume.py",
    ),
    "evaluation": ("evals/formats/*.py", "evals/grade/*.py", "evals/record/session.py"),
}
# Records that are written whole.
_RECORDS = {
    "command line": (
        Cleared,
        Finding,
        ListedImage,
        StoredVolume,
        pinfold.SandboxInfo,
        pinfold.NetworkEvent,
    ),
    "evaluation": (Attempt, Item, Pace, Source),
}
_NOT_JSON = {
    "allow_interspersed_args",
    "buffer_max",
    "buffer_min",
    "path_params",
    "pool_max",
    "tenant",
}


def _paths(*patterns):
    return sorted(path for pattern in patterns for path in SOURCE.glob(pattern))


def _module(path):
    parts = path.relative_to(SOURCE.parent).with_suffix("").parts
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


def _written(path):
    """The keys of the dicts that functions build. A module's own tables are not JSON."""
    kinds = ast.FunctionDef | ast.AsyncFunctionDef
    for function in (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, kinds)):
        for node in ast.walk(function):
            keys = node.keys if isinstance(node, ast.Dict) else []
            if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                keys = [node.slice]
            yield from (key.value for key in keys if isinstance(key, ast.Constant))
            if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
                text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
                yield from re.findall(r'[{,] ?"(\w+)": ?', text)  # A reply that is sent in pieces.


def _parsed(path):
    """The fields of the models of request bodies, as the wire spells them."""
    module = _module(path)
    for model in vars(module).values():
        own = isinstance(model, type) and model.__module__ == module.__name__
        if own and issubclass(model, BaseModel):
            yield from (field.alias or name for name, field in model.model_fields.items())


def json_fields():
    for format, patterns in _PLACES.items():
        names = {name for path in _paths(*patterns) for name in (*_written(path), *_parsed(path))}
        names |= {name for record in _RECORDS.get(format, ()) for name in record.__annotations__}
        names -= _NOT_JSON
        for name in sorted(n for n in names if isinstance(n, str) and _NAME.fullmatch(n)):
            yield f"{format}: {name}"


def eval_config_keys():
    """Each table refuses all but the keys that it gives to `only`."""
    found = set()
    for path in _paths("evals/**/*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "only":
                for node in (node for argument in call.args for node in ast.walk(argument)):
                    if isinstance(node, ast.Constant):
                        found.add(node.value)
                    elif isinstance(node, ast.Name):
                        keys = getattr(_module(path), node.id, ())
                        found.update(*(keys.values() if isinstance(keys, dict) else [keys]))
    return [*sorted(f"eval {key}" for key in found), *(f"eval suites.{name}" for name in FLOORS)]
