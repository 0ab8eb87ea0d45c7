"""The kernel removes a mount when the host replaces the file that it is on."""

import warnings

import pytest

from pinfold import PinfoldWarning, Sandbox


def test_a_read_only_file_that_the_host_replaces_is_warned_of_once(user):
    user.host("echo a >Makefile; echo a >other")
    with Sandbox(user.project, ro=[user.project / "Makefile", user.project / "other"]) as box:
        with warnings.catch_warnings(action="error"):
            user.host("echo b >>Makefile")
            assert "Read-only" in box.run("echo c >Makefile").stderr
        user.host("sed -i s/a/b/ Makefile; sed -i s/b/c/ Makefile")
        with pytest.warns(PinfoldWarning, match="Makefile was replaced on the host") as caught:
            box.run("true")
            box.run("true")
        assert len(caught) == 1
        user.host("sed -i s/a/b/ other")
        with pytest.warns(PinfoldWarning, match="other was replaced on the host"):
            box.close()
