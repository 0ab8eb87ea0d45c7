import pytest

from pinfold.api.e2b import convert
from pinfold.host.cgroups.parent import Diagnosis


@pytest.mark.parametrize(
    ("missing", "role", "cpus"), [([], None, 2), (["cpu"], None, None), (["cpu"], "api", 2)]
)
def test_cpus_that_nobody_asked_for_are_limited_only_where_they_can_be(
    monkeypatch, missing, role, cpus
):
    found = Diagnosis(2, "/", dict.fromkeys(missing, "it is not delegated"))
    monkeypatch.setattr(convert, "diagnose", lambda: found)
    assert convert.usual_cpus.__wrapped__(role) == cpus
