import json
import os
import pty
import signal
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from pinfold import InvalidError
from pinfold.client.notebook.document import Document
from tests.sandbox.rig import refused
from tests.support import eventually

COMMAND = [sys.executable, "-m", "pinfold", "notebook"]
RUN = [*COMMAND, "run", "in.ipynb", "-o", "out.ipynb"]


def write(path, *cells, **metadata):
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    path.parent.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=cells, metadata=metadata), path)


def saved(path):
    nbformat.validate(json.loads(path.read_text()))
    return nbformat.read(path, 4).cells


def call(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_notebook_runs_beside_its_data_and_is_saved_with_its_outputs(tmp_path):
    write(
        tmp_path / "sub/in.ipynb",
        new_markdown_cell("# Café"),
        "n = int(open('n').read()); print('a', flush=True); print('b')",
        new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]}),
        new_code_cell("n = 0", metadata={"tags": ["skip-execution"]}),
        "n * 2",
        kernelspec={"name": "conda-env-mine-py", "display_name": "Mine", "language": "python"},
    )
    (tmp_path / "sub/n").write_text("21")
    done = call(tmp_path, *COMMAND, "run", "sub/in.ipynb", "-o", "out.ipynb")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    title, printed, raised, skipped, value = saved(tmp_path / "out.ipynb")
    assert (title.source, skipped.execution_count) == ("# Café", None)
    assert [output.text for output in printed.outputs] == ["a\nb\n"]
    assert raised.outputs[0].ename == "ZeroDivisionError"
    assert (value.outputs[0].data["text/plain"], value.execution_count) == ("42", 3)


def test_a_failure_saves_what_ran_and_follows_no_link_that_a_cell_made(tmp_path):
    (canary := tmp_path / "canary").write_text("mine")
    stale = new_code_cell("2", outputs=[new_output("stream", text="old")], execution_count=9)
    link = f"import os; os.symlink({str(canary)!r}, 'out.ipynb'); 1"
    write(tmp_path / "work/in.ipynb", link, "raise ValueError('bad\\x1b]0;')", stale)
    done = call(tmp_path / "work", *RUN)
    assert done.returncode == 1
    assert done.stderr == "pinfold: code cell 2 of 3 failed: ValueError: bad\\x1b]0;\n"
    ran, failed, unreached = saved(tmp_path / "work/out.ipynb")
    assert (ran.outputs[0].data["text/plain"], failed.outputs[0].ename) == ("1", "ValueError")
    assert (unreached.outputs, unreached.execution_count, canary.read_text()) == ([], None, "mine")


def test_errors_can_be_allowed_and_progress_shows_on_a_terminal(tmp_path):
    write(tmp_path / "in.ipynb", "while True: pass", "'after'")
    master, slave = pty.openpty()
    command = [*RUN[:-1], "-", "--timeout", "1", "--allow-errors"]
    env = os.environ | {"TERM": "xterm"}
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=slave, env=env)
    shown = os.read(master, 1 << 16)
    os.close(master)
    os.close(slave)
    slow, after = nbformat.reads(done.stdout.decode(), 4).cells
    assert (done.returncode, slow.outputs[0].ename, after.execution_count) == (0, "TimeoutError", 2)
    assert b"0/2" in shown


def test_being_told_to_end_saves_what_ran(tmp_path):
    write(tmp_path / "in.ipynb", "7", "open('begun', 'w'); import time; time.sleep(999)")
    with subprocess.Popen(RUN, cwd=tmp_path) as process:
        eventually((tmp_path / "begun").exists)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert saved(tmp_path / "out.ipynb")[0].outputs[0].data["text/plain"] == "7"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "absent.ipynb", "-o", "out.ipynb"], "cannot read absent.ipynb"),
        (["run", "in.ipynb", "-o", "absent/out.ipynb"], "its directory is missing"),
        (["run", "in.ipynb", "-o", "out.ipynb", "--kernel", "cobol"], "no kernel for cobol"),
    ],
)
def test_a_mistake_is_explained_and_nothing_runs(tmp_path, arguments, said):
    write(tmp_path / "in.ipynb", "open('ran', 'w')")
    done = call(tmp_path, *COMMAND, *arguments)
    assert (done.returncode, os.listdir(tmp_path)) == (125, ["in.ipynb"])
    assert said in done.stderr


def test_lab_says_what_to_install_where_it_is_absent(tmp_path, busybox):
    done = call(tmp_path, *COMMAND, "lab", "--image", busybox)
    assert (done.returncode, done.stdout) == (125, "")
    assert "pip install jupyterlab" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_saved_on_windows_reads_like_any_other(encoding):
    text = nbformat.writes(new_notebook(cells=[new_code_cell("'é'")])).replace("\n", "\r\n")
    assert Document(text.encode(encoding), "x").cells[0].source == "'é'"


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b'{"nbformat": 4}', b'{"nbformat": 99}'])
def test_what_is_no_notebook_is_refused(data):
    with refused("notebook_invalid", InvalidError, match="x is not a Jupyter notebook"):
        Document(data, "x")
