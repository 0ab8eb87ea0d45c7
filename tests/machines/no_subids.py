"""What a user with no subordinate ids is told."""

import json
import os
from types import SimpleNamespace

import pytest

from pinfold import Sandbox
from pinfold.execd.emulation import spawn_as
from tests.cli.rig import User


def test_doctor_warns_and_gives_a_free_range(tmp_path):
    findings = json.loads(User(tmp_path).pinfold("doctor", "--json").stdout)
    (finding,) = [finding for finding in findings if finding["name"] == "subordinate ids"]
    assert finding["status"] == "warning"
    assert "usermod --add-subuids 100000-165535" in finding["fix"]


@pytest.mark.parametrize(("user", "other"), [("root", "app"), ("app", "root")])
def test_an_images_users_are_emulated(busybox, user, other):
    with Sandbox(image=busybox, user=user) as box:
        assert box.run("touch ~/own && id -un").stdout == f"{user}\n"
        assert box.run("id -un", user=other).stdout == f"{other}\n"
        script = "touch /f; chown app: /f; chown 1234 /f; su app -c true; tar -cf- /f | tar -x"
        assert box.run(["sh", "-ec", script], user="root").ok


def test_a_start_at_the_process_limit_leaks_no_descriptor(monkeypatch):
    def fork():
        raise BlockingIOError

    before = sorted(os.listdir("/proc/self/fd"))
    monkeypatch.setattr(os, "fork", fork)
    with pytest.raises(BlockingIOError):
        spawn_as("/bin/true", ["true"], {}, SimpleNamespace(uid=0, gid=0))
    assert sorted(os.listdir("/proc/self/fd")) == before


def test_the_warning_is_given_once(tmp_path, busybox):
    done = User(tmp_path).run("true", "--image", busybox)
    assert done.stderr.count("not kept apart") == 1


def test_setup_shows_the_range_that_it_would_give_and_does_not_act_unasked(tmp_path):
    done = User(tmp_path).pinfold("setup", status=125)
    assert f"echo {os.geteuid()}:100000:65536 | tee -a /etc/subuid /etc/subgid" in done.stdout
    assert "nothing was changed" in done.stderr
