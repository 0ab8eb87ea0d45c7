from pinfold.backends.base import ENTRYPOINT
from pinfold.backends.channel import MAX_ID
from pinfold.service.processes.table import Kind, id_for_key


def test_a_later_server_tells_each_kind_of_process_by_its_id():
    keyed = [id_for_key(str(n)) for n in range(1000)]
    own = [Kind.JOB.new_id(), Kind.TERMINAL.new_id(), ENTRYPOINT]
    assert {id >> 56 for id in keyed} == set(range(0x20, 0x40))
    assert [id >> 56 for id in own] == [0x08, 0x10, 0x40]
    assert [*map(Kind.of, own)] == [Kind.JOB, Kind.TERMINAL, Kind.COMMAND]
    assert {*map(Kind.of, [*keyed, MAX_ID + 1])} == {Kind.COMMAND}
    assert max(own) <= MAX_ID


def test_a_key_has_the_same_id_in_every_version():
    assert id_for_key("a") == 4130627838569314233
