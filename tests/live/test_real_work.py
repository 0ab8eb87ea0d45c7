"""A notebook, tmux and PostgreSQL go on in three forks, and after a power cut."""

import json
import subprocess
import sys

import pytest

from pinfold import Sandbox
from tests.live.rig import kill_everything
from tests.rigs.services import services_rootfs
from tests.sandbox.rig import output
from tests.support import eventually, need

SERVICES = """
pg_ctlcluster "$(ls /etc/postgresql)" main start
tmux new -d -s db 'su postgres -c "psql -At -P pager=off"'
tmux new -d -s shell 'bash --norc'
"""


def typed(box, session, line, answer):
    output(box, ["tmux", "send-keys", "-t", session, f"{line} ", "Enter"])
    eventually(lambda: answer in output(box, ["tmux", "capture-pane", "-pt", session]).split("\n"))


def begin_services(box):
    output(box, SERVICES)
    typed(box, "shell", "n=100; echo n=$n", "n=100")
    typed(box, "db", "create table t (n int); begin; insert into t values (100);", "INSERT 0 1")


def add_to_services(box, more, total):
    typed(box, "shell", f"n=$((n + {more})); echo n=$n", f"n={total}")
    typed(
        box, "db", f"insert into t values ({more}); select 'sum=' || sum(n) from t;", f"sum={total}"
    )
    assert committed(box) == "0\n"


def committed(box):
    return output(box, ["psql", "-Atc", "select count(*) from t"], user="postgres")


def begin_notebook(box):
    code = "import numpy, pandas; frame = pandas.DataFrame({'n': numpy.full(12_500_000, 100)})"
    assert box.run_code(f"{code}; int(frame.n.nbytes)").text == "100000000"


def add_to_notebook(box, more, total):
    assert box.run_code(f"frame.n += {more}; int(frame.n.mean())").text == str(total)


@pytest.mark.parametrize("what", ["services", "notebook"])
def test_it_diverges_in_three_forks_and_goes_on_after_hibernating(what, tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_HOME", home := str(tmp_path / "state"))
    # In a process of its own, as this one's keeper is to be killed too.
    for step in ("before", "after"):
        code = f"from {__name__} import {step}; {step}({json.dumps(what)})"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        need("subordinate ids" not in done.stderr, "PostgreSQL needs subordinate ids")
        assert done.returncode == 0, done.stderr
        kill_everything(home)


def steps(what):
    return (
        (begin_services, add_to_services)
        if what == "services"
        else (begin_notebook, add_to_notebook)
    )


def before(what):
    from pinfold import Images

    begin, add = steps(what)
    image = Images().load(services_rootfs(), "services")[0].id if what == "services" else None
    with Sandbox(name="work", image=image, memory="1Gi") as box:
        begin(box)
        forks = [box.fork(live=True) for _ in range(3)]
        for more, fork in enumerate(forks, 1):
            add(fork, more, 100 + more)
        for fork in forks:
            fork.close()
        add(box, 10, 110)
        box.stop(keep_memory=True)


def after(what):
    from pinfold import Images

    with Sandbox.open("work") as box:
        steps(what)[1](box, 5, 115)
        if what == "services":
            typed(box, "db", "commit;", "COMMIT")
            assert committed(box) == "3\n"
        box.remove()
    for image in Images().list():
        Images().remove(image.id, force=True)
