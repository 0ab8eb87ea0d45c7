"""A sandbox's network log on disk."""

from pinfold import NetworkEvent
from pinfold.network.settings import GatewayLimits
from pinfold.network.verdict_log import VerdictLog
from pinfold.service.node.network_logs import NetworkLogs
from tests.upgrade.make import HERE


def restored(folder, id, limit=10):
    NetworkLogs(str(folder)).restore(id, log := VerdictLog(GatewayLimits(log_events=limit), None))
    return log


def test_the_first_format_is_read():
    log = restored(HERE, "network-log-1").read()
    assert ([each.host for each in log], log.dropped) == (["a.invalid"], 3)


def test_what_is_saved_in_steps_comes_back_as_it_was_and_a_torn_line_costs_only_itself(tmp_path):
    log, logs, made = restored(tmp_path, "id"), NetworkLogs(str(tmp_path)), 0
    for more in (1, 3, 1, 2, 40, 1, 1):
        for made in range(made, made + more):  # noqa: B020
            log.keep(NetworkEvent(made, False, "default", "proxy", f"host{made % 3}"))
        made += 1
        assert logs.is_behind("id", log)
        logs.save("id", log)
        assert not logs.is_behind("id", log)
        assert (again := restored(tmp_path, "id")).read() == log.read() and again.count == made
    with open(tmp_path / "id", "a") as file:
        file.write('{"time": 1')
    assert restored(tmp_path, "id").read() == log.read()
