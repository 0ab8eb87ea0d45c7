from pinfold.backends.channel import MAX_ID
from pinfold.service.processes import table


def test_a_later_server_tells_each_kind_of_process_by_its_id():
    keyed = {table.kind_of(table.id_for_key(str(n))) for n in range(1000)}
    own = [table.fresh(table.JOB), table.fresh(table.TERMINAL), table.ENTRYPOINT]
    assert keyed == set(range(0x20, 0x40))
    assert [*map(table.kind_of, own)] == [0x08, 0x10, 0x40]
    assert max(own) <= MAX_ID


def test_a_key_has_the_same_id_in_every_version():
    assert table.id_for_key("a") == 4130627838569314233
