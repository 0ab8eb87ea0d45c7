import importlib
import json
import pkgutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.api import e2b, parsing
from pinfold.api.errors import HttpError

TEXT = st.text('a\\",[{é')
JSON = st.recursive(
    TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8
)


def marks(value):
    if isinstance(value, str):
        return 0
    items = list(value.values()) if isinstance(value, dict) else value
    return max(len(items), 1) + sum(map(marks, items))


@given(JSON, st.integers(1, 7))
def test_values_are_counted_exactly_wherever_a_body_is_cut(value, size):
    data, counter = json.dumps(value).encode(), parsing.ValueCounter()
    for at in range(0, len(data), size):
        counter.feed(data[at : at + size])
    counter.feed(b"," * (parsing.MAX_VALUES - marks(value)))
    with pytest.raises(HttpError, match="413"):
        counter.feed(b",")


def unbounded(schema, definitions, where):
    if isinstance(schema, list):
        for each in schema:
            yield from unbounded(each, definitions, where)
    elif isinstance(schema, dict):
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            yield from unbounded(definitions[name], definitions, name)
        is_map = schema.get("type") == "object" and "properties" not in schema
        if is_map or schema.get("type") == "array":
            yield where, bool({"maxItems", "maxProperties"} & schema.keys())
        for name, each in schema.items():
            yield from unbounded(each, definitions, f"{where}.{name}")


def test_every_list_and_map_of_every_request_has_a_bound(server):
    document, found = server.http.get("/openapi.json").json(), []
    for path, methods in document["paths"].items():
        bodies = [method.get("requestBody") for method in methods.values()]
        found += unbounded(bodies, document["components"]["schemas"], path)
    for module in pkgutil.iter_modules(e2b.__path__, f"{e2b.__name__}."):
        for kind in vars(importlib.import_module(module.name)).values():
            if isinstance(kind, type) and issubclass(kind, parsing.Model):
                schema = kind.model_json_schema()
                found += unbounded(schema, schema.get("$defs"), kind.__name__)
    assert len(found) > 60
    assert {where for where, bounded in found if not bounded} == set()
