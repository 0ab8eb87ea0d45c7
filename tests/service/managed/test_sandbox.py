import pytest

from pinfold.service.managed.sandbox import read_note


@pytest.mark.parametrize(
    "note", [b"", b"\xff", b"[]", b'{"format": 1}', b'{"format": 2, "notes": {}}']
)
def test_a_note_that_is_damaged_or_of_a_later_release_is_not_read(note):
    assert read_note(note) is None
    assert read_note(b'{"format": 1, "notes": {"a": 1}}') == {"a": 1}
