import json
import os
from pathlib import Path

import pytest

from pinfold import InvalidError, PinfoldError
from pinfold.evals.record.session import Options, Throttle
from tests.evals.rig import question
from tests.sandbox.rig import refused
from tests.support import eventually

JSON = {
    "kind": "subprocess",
    "command": ["cat"],
    "stdin": {"q": ["{prompt}"]},
    "response_pointer": "q.0",
}
NASTY = "$(touch canary); `touch canary` 'a b' {lang} é"


def script(text, **more):
    return {
        "kind": "subprocess",
        "command": ["sh", "-c", text],
        "input": "text",
        "output": "text",
    } | more


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"command": "cat file"}, "no shell"),
        *[({"command": bad}, "list of strings") for bad in ([], [""], 7, ["cat", 1])],
        ({"command": ["./absent"]}, "is not there"),
        ({"command": ["./questions.jsonl"]}, "not executable"),
        ({"command": ["bash", "-lc", "echo {prompt}"]}, "as code"),
        ({"command": ["env", "python3", "-c", "print('{prompt}')"]}, "as code"),
        ({"command": ["{prompt}"]}, "as code"),
        ({"command": ["sh"]}, "as code"),
        ({"shell": True}, "no shell option"),
        ({"timeout_secs": 5}, "did you mean timeout_seconds"),
        ({"workdir": "absent"}, "not a directory"),
        ({"stdin": None}, "needs the table"),
        ({"input": "text"}, "never be sent"),
        ({"response_pointer": None}, "needs response_pointer"),
        ({"output": "text"}, "no JSON"),
        ({"stdin": {"q": "{question}"}}, "unknown placeholder {question}"),
        ({"stdin": {"q": "{item_id}"}}, "never sends {prompt}"),
        ({"env": {"A": {"env": "PINFOLD_TEST_UNSET"}}}, "PINFOLD_TEST_UNSET"),
        ({"on_error": "ignore"}, "must be one of"),
        *[({"timeout_seconds": bad}, "timeout_seconds") for bad in (0, 901, "5", True)],
        ({"max_output_bytes": 0}, "must be from"),
        ({"min_interval_seconds": 61}, "must be from"),
        ({"max_items": 1}, "max_items is 1"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(project, change, message):
    with refused("eval_config_invalid", InvalidError, match=message):
        project.session([question("a"), question("b")], **JSON | change)
    assert sorted(os.listdir(project.folder)) == ["eval.toml", "questions.jsonl"]


@pytest.mark.parametrize(
    "adapter",
    [JSON, script("cat"), script("", command=["printf", "%s", "{prompt}"], input="none")],
)
def test_the_prompt_arrives_unchanged(project, adapter):
    assert project.record([question(prompt=NASTY)], **adapter).attempts["q"][0].response == NASTY
    assert not (project.folder / "canary").exists()


def test_the_program_gets_only_path_and_what_was_declared(project):
    bundle = project.record(**script("", command=["env"], env={"MODE": "{lang}"}))
    assert bundle.attempts["q"][0].response.split("\n") == [f"PATH={os.environ['PATH']}", "MODE=en"]


def test_provenance_has_hashes_and_no_secret(project, monkeypatch):
    monkeypatch.setenv("HELD", "first-secret")
    env = {"TOKEN": {"env": "HELD"}, "API_KEY": "second-secret"}
    adapter = script('echo "$TOKEN $API_KEY"', env=env)
    (warning,) = project.session(**adapter).warnings
    assert "API_KEY" in warning
    first = project.record(**adapter).manifest["recording"]["adapter"]
    assert not any(b"-secret" in path.read_bytes() for path in project.dataset.iterdir())
    assert first["endpoint"] == "subprocess:sh" and len(first["program_sha256"]) == 64
    assert first["call"]["env_names"] == ["API_KEY", "PATH", "TOKEN"]
    assert first["call"]["bounds"]["max_output_bytes"] == 262_144
    second = project.record(**JSON).manifest["recording"]["adapter"]
    assert first["request_sha256"] != second["request_sha256"]


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (script("echo half; echo broke >&2; exit 7"), "exited 7; on stderr: broke"),
        (script("kill -9 $$"), "signal 9"),
        (script("sleep 600", timeout_seconds=0.1), "did not finish"),
        (script("yes", max_output_bytes=100), "max_output_bytes"),
        (script("echo 1234", max_output_bytes=4), "max_output_bytes"),
        (script("true"), "printed nothing"),
        (script(r"printf '\377'"), "not UTF-8"),
        (JSON | {"command": ["echo", "prose"]}, "not JSON: prose"),
        (JSON | {"command": ["echo", '{"q": [4]}']}, "leads to int"),
        (JSON | {"response_pointer": "q.1"}, "finds no '1'"),
    ],
)
def test_a_failure_is_an_error_and_leaves_nothing_to_grade(project, adapter, message):
    project.record(**JSON)
    with pytest.raises(PinfoldError, match=message):
        project.record(**adapter)
    assert not project.dataset.exists()
    assert (project.folder / "recorded.previous/checksums.json").exists()


def test_heavy_stderr_and_unread_input_stall_nothing(project):
    adapter = script("head -c 5000000 /dev/zero >&2; echo done")
    bundle = project.record([question(prompt="x" * 500_000)], **adapter)
    assert bundle.attempts["q"][0].response == "done"


def ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize(
    ("ending", "timeout", "cause"),
    [("sleep 600", 1.5, "timeout"), ("yes", 60, "output_limit"), ("echo ok", 60, None)],
)
def test_no_descendant_survives_even_in_a_session_of_its_own(project, ending, timeout, cause):
    daemon = "(setsid sh -c 'echo $$ > pid; exec sleep 100' &); until [ -s pid ]; do :; done"
    adapter = script(f"{daemon}; {ending}", timeout_seconds=timeout, on_error="record_empty")
    assert project.record(**adapter).attempts["q"][0].cause == cause
    eventually(lambda: ended(int((project.folder / "pid").read_text())))


def test_a_failure_recorded_as_empty_fails_the_smoke_suite(project):
    project.session(**script("exit 2", on_error="record_empty"))
    done = project.run("record")
    assert done.returncode == 0 and "empty:     1" in done.stdout and "exited 2" in done.stderr
    graded = project.run("audit")
    assert graded.returncode == 1 and "FAIL  smoke" in graded.stdout


def test_jobs_run_at_once_and_repeats_are_all_kept(project):
    meet = 'touch "$$.here"; until [ "$(ls *.here | wc -l)" -ge 4 ]; do sleep 0.01; done; cat'
    bundle = project.record([question("a"), question("b")], Options(4, 2), **script(meet))
    found = {id: [each.response for each in made] for id, made in bundle.attempts.items()}
    assert found == {"a": ["Ask a"] * 2, "b": ["Ask b"] * 2}


def test_an_interrupted_run_resumes_without_asking_twice(project):
    stop = "until grep -q Ask recorded.partial/*; do :; done; kill -TERM $PPID; sleep 100"
    text = f'p=$(cat); if [ "$p" = "Ask b" ] && mkdir once; then {stop}; fi; echo "$p" | tee -a log'
    items = [question(id) for id in "abc"]
    (project.folder / "target.sh").write_text(text)
    adapter = script("", command=["sh", "target.sh"])
    project.session(items, **adapter)
    stopped = project.run("record")
    assert stopped.returncode == 130 and "--resume" in stopped.stderr
    assert not project.dataset.exists()
    with refused("eval_data_invalid", InvalidError, match="questions changed"):
        project.record(items[:2], Options(resume=True), **adapter)
    with open(project.folder / "recorded.partial/journal.jsonl", "a") as journal:
        journal.write('{"id": "b", "att')
    assert len(project.record(items, Options(resume=True), **adapter).attempts) == 3
    assert (project.folder / "log").read_text() == "Ask a\nAsk b\nAsk c\n"
    assert not (project.folder / "recorded.partial").exists()


def test_a_folder_that_is_not_a_recording_is_never_replaced(project):
    project.bundle([question(response="mine")])
    with refused("eval_data_invalid", InvalidError, match="will not be replaced"):
        project.record(**JSON)
    assert json.loads((project.dataset / "responses.jsonl").read_text())["response"] == "mine"


def test_the_throttle_spaces_out_starts():
    throttle = Throttle(0.5, clock=lambda: 10.0)
    assert [throttle.delay() for _ in range(3)] == [0, 0.5, 1]
