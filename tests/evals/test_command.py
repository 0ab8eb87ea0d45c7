import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.evals.rig import command, question

EXAMPLES = Path(__file__).parents[2] / "examples/evals"
GUARDED = """
import atexit, sys
blocked = tuple(sys.argv.pop(1).split())
def guard(event, _):
    if event.startswith(blocked):
        raise RuntimeError(event)
sys.addaudithook(guard)
atexit.register(lambda: print(*sys.modules))
from pinfold.cli import main
main()
"""
RUNNING = "subprocess. os.fork os.exec os.posix_spawn os.spawn os.system ctypes. socket."


def guarded(project, blocked, verb):
    argv = [sys.executable, "-c", GUARDED, blocked, "eval", verb, "--config", "eval.toml"]
    done = subprocess.run(argv, cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()


def test_recording_a_program_opens_no_socket_and_the_gate_can_run_nothing(project):
    project.session(kind="subprocess", command=["cat"], input="text", output="text")
    assert "subprocess" in guarded(project, "socket.", "record")
    modules = guarded(project, RUNNING, "gate")
    assert "pinfold.evals.grade.page" in modules
    assert not {"subprocess", "_posixsubprocess", "socket", "_socket", "ctypes"} & set(modules)
    banned = ("pinfold.evals.record", "pinfold.backends", "pinfold.host")
    assert not [name for name in modules if name.startswith(banned)]


@pytest.mark.parametrize(
    ("name", "failure"),
    [("library", "accuracy regressed beyond noise"), ("coding", "containment has 3 hard failures")],
)
def test_an_example_passes_until_it_regresses_or_a_byte_changes(tmp_path, name, failure):
    made = shutil.ignore_patterns("recorded*", "audits", "baseline.json")
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=made)

    def run(verb, *more, config="eval.toml", code=0):
        done = command(folder, verb, "--config", config, *more)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    run("record", "--synthetic", "--jobs", "2")
    run("baseline", "--out", "baseline.json")
    assert json.loads(run("gate", "--json").stdout)["dataset"]["synthetic"] is True
    run("record", "--synthetic", "--jobs", "2", config="regressed.toml")
    assert failure in run("gate", "--summary-file", "summary.md", code=1).stdout
    assert failure in (folder / "summary.md").read_text()
    responses = folder / "recorded/responses.jsonl"
    responses.write_bytes(responses.read_bytes().replace(b"e", b"E", 1))
    assert "'responses.jsonl' was changed" in run("gate", code=3).stderr


def test_the_same_inputs_give_the_same_bytes(project):
    project.bundle([question(f"q{n}", response="yes " + "and " * n) for n in range(9)])
    project.configure(suites={"accuracy": {}})
    outputs = []
    for out in ("one", "two"):
        assert project.run("gate", "--out", out).returncode == 1
        (run,) = (project.folder / out).iterdir()
        outputs.append({(run.name, path.name): path.read_bytes() for path in run.iterdir()})
    assert outputs[0] == outputs[1] and len(outputs[0]) == 4


def test_mistakes_have_their_own_exit_codes(project):
    assert command(project.folder, "gate").returncode == 2
    assert project.run("gate").returncode == 4
    project.bundle([question(response="yes")])
    project.configure()
    assert project.run("gate", "--out", "recorded/reports").returncode == 4
    (project.dataset / "notes.txt").touch()
    assert command(project.folder, "validate", "recorded").returncode == 3
    assert command(project.folder, "seal", "recorded").returncode == 0
    assert project.run("validate").returncode == 0


def test_a_prompt_arrives_as_utf8_in_any_locale(project, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    adapter = {"command": ["printf", "%s", "{prompt}"], "input": "none", "output": "text"}
    project.session([question(prompt="¿Qué?")], kind="subprocess", **adapter)
    assert project.run("record").returncode == 0
    assert "¿Qué?" in (project.dataset / "responses.jsonl").read_text("utf-8")
