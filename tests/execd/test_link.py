"""Packets that the library never sends."""

import pytest

from pinfold.protocol import frames
from tests.sandbox.rig import execd_descriptors, fresh_id, output, packet, raw, refused, unchecked
from tests.support import eventually

EXEC = {"shell": "echo >>ran", "stdio": ["null", "pipe", "pipe"]}


@pytest.mark.parametrize("data", [b"", b"\1", frames.header(99, 5), frames.header(frames.DATA, 5)])
def test_an_empty_or_stray_packet_is_not_a_hang_up(shared, data):
    packet(shared, data)
    assert output(shared, "echo alive") == "alive\n"


@pytest.mark.parametrize("op", ["dance", "setup", ""])
def test_an_op_that_execd_does_not_know_is_refused(shared, op):
    with refused("unknown_op", match="unknown op"):
        raw(shared, op, {}, fresh_id())


def test_an_action_without_an_id_is_not_carried_out(box):
    with refused("invalid_argument", match="id other than 0"):
        raw(box, "exec", EXEC, 0)
    assert box.files.list() == []


def test_the_parts_of_a_request_that_is_called_off_are_dropped(box):
    number = 2**63 + fresh_id() + 1  # The one that `unchecked` takes next.
    packet(box, frames.header(frames.PART, number) + bytes(frames.MAX_DATA))
    packet(box, frames.header(frames.CANCEL, number))
    assert unchecked(box, frames.request_body("stat", 0, {"path": ".", "follow": True}))


def test_an_oversized_packet_is_refused_by_op_and_id(box):
    fields = {"path": "big", "mode": None, "padding": bytes(frames.MAX_FRAME)}
    with refused("too_large", match="mkdir 77 is over the 131072 byte limit"):
        unchecked(box, frames.request_body("mkdir", 77, fields))
    assert box.files.list() == []


def test_a_body_that_is_not_fields_is_refused(shared):
    with refused("invalid_argument"):
        unchecked(shared, frames.request_body("stat", 0, {})[:-1])


def test_missing_and_ill_typed_fields_are_refused_and_leave_nothing(box):
    before = execd_descriptors(box)
    ops = "exec attach input resize signal end stat list read write mkdir chmod chown move remove"
    requests = [(op, fields) for op in [*ops.split(), "watch"] for fields in ({}, {"path": 1})]
    wrong = [{"timeout": "soon"}, {"stdio": []}, {"env": {"A": 1}}, {"terminal": {"cols": 1}}]
    for op, fields in requests + [("exec", EXEC | fields) for fields in wrong]:
        with refused("invalid_argument"):
            raw(box, op, fields, fresh_id())
    assert box.files.list() == []
    # execd closes a request's descriptors after it has answered, and `before` may hold one too.
    eventually(lambda: execd_descriptors(box) <= before)
