import json

from hypothesis import given
from hypothesis import strategies as st

from pinfold.client.notebook.document import Document
from pinfold.client.notebook.messages import Transcript, decode
from pinfold.client.notebook.values import TABLE, Execution

KEYS = ["data", "metadata", "transient", "display_id", "name", "text", "traceback", "ename", "wait"]
KINDS = ["stream", "display_data", "update_display_data", "execute_result", "error", "clear_output"]
TYPES = ["text/plain", "image/png", "application/json", "image/svg+xml", TABLE]
texts = st.text(st.characters(), max_size=5) | st.sampled_from(["\ud800", "AAAA"])
values = st.recursive(
    st.none() | st.floats() | st.integers() | texts,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS + TYPES), inner)
    ),
    max_leaves=6,
)
contents = st.fixed_dictionaries(
    {"data": st.dictionaries(st.sampled_from(TYPES), values, max_size=3)},
    optional=dict.fromkeys(KEYS[1:], values),
)
encoded = (contents | values).map(lambda value: json.dumps(value).encode()) | st.binary(max_size=9)
CELL = {"cell_type": "code", "source": "1", "metadata": {}}
BOOK = json.dumps(
    {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [CELL | {"outputs": []}]}
)


@given(st.lists(st.tuples(st.sampled_from(KINDS), encoded), max_size=3))
def test_whatever_a_kernel_sends_can_be_read_and_saved_as_a_valid_notebook(messages):
    import nbformat

    transcript, document = Transcript(), Document(BOOK.encode(), "x")
    for message in messages:
        transcript.add(*message)
    for result in Execution(outputs=transcript.outputs).results:
        assert isinstance(result.png, bytes | None)
        assert isinstance(result.text, str | None)
        assert isinstance(result.table, list | None)
        json.dumps([result.data, result.metadata], allow_nan=False, ensure_ascii=False).encode()
    document.record(document.cells[0], transcript.outputs, transcript.error, 1)
    nbformat.validate(json.loads(document.to_bytes()))


def test_numbers_and_depths_that_other_parsers_refuse_are_tamed():
    assert decode(b'{"a": [1e999, NaN, %b]}' % (b"9" * 5000)) == {"a": [None, None, "9" * 5000]}
    assert decode(b'{"a":' + b"[" * 100_000) is None
