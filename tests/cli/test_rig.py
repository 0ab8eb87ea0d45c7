import pytest

from tests.cli.rig import fails


@pytest.mark.parametrize("slip", ["tuoch /proc/version", "echo >/porc/version", "if", "true"])
def test_a_slip_is_not_taken_for_a_refusal(user, slip):
    user.host(fails("rm -f /proc/version"))
    assert user.call("sh", "-ec", fails(slip), status=None).returncode


def test_what_is_hidden_must_be_there_on_the_host(user):
    user.hidden("cat ~/.gitconfig")
    with pytest.raises(AssertionError):
        user.hidden("cat ~/.gitconfgi")
