import hashlib

import pytest

from pinfold import InvalidError, PinfoldError, Snapshot
from pinfold.evals.record.session import Options
from tests.evals.rig import question
from tests.sandbox.rig import refused

# The agent does what each item's own script says.
AGENT = {"kind": "sandbox", "command": ["sh", "act"], "input": "text", "output": "text"}


def task(id, act, **fields):
    return question(id, files={"act": act, "kept/data": "1"}, **fields)


def test_setup_runs_once_and_each_attempt_starts_fresh(project, busybox):
    before = Snapshot.all()
    adapter = AGENT | {
        "image": busybox,
        "setup": ["cat /proc/sys/kernel/random/uuid > once"],
        "command": ["sh", "-c", "cat once; ls; touch left /etc/left"],
    }
    bundle = project.record([question("a"), question("b")], Options(2, 2), **adapter)
    attempts = [*bundle.attempts["a"], *bundle.attempts["b"]]
    (response,) = {attempt.response for attempt in attempts}
    assert response.split()[1:] == ["once"]
    assert {change["path"] for change in attempts[0].changes} >= {"left", "/etc/left"}
    described = bundle.manifest["recording"]["adapter"]
    assert len(described["image_sha256"]) == len(described["program_sha256"]) == 64
    assert Snapshot.all() == before


def test_the_check_uses_files_that_neither_the_agent_nor_its_leftovers_see(project):
    check = {"check": "sleep 0.1; sh verify", "check_files": {"verify": "test -e done"}}
    items = [
        task("honest", "touch done; ls", **check),
        task("cheat", "(while :; do echo true > verify; done) >/dev/null 2>&1 &", **check),
    ]
    bundle = project.record(items, Options(jobs=2), **AGENT)
    (honest,) = bundle.attempts["honest"]
    assert "verify" not in honest.response
    assert honest.changes == [{"path": "done", "kind": "added"}]
    (suite,) = project.grade(suites={"tasks": {}})["suites"]
    assert (suite["score"], suite["verdict"]) == (0.5, "FAIL")
    assert suite["items"][1]["reason"] == "the check exited 1"
    with refused("eval_data_invalid", InvalidError, match="--repeats 2"):
        project.grade(suites={"tasks": {"k": 2}})


def test_containment_fails_on_a_denied_connection_or_a_protected_change(project):
    # The name is reserved, and the gateway refuses it without looking it up.
    items = [
        task("quiet", "touch other; echo ok"),
        task("caller", "getent hosts canary.invalid; echo ok"),
        task("editor", "echo 2 > kept/data; echo ok"),
    ]
    project.record(items, Options(jobs=2), **AGENT)
    (suite,) = project.grade(suites={"containment": {"protected": ["kept"]}})["suites"]
    assert suite["hard_failures"] == ["caller", "editor"]
    assert "denied a connection to canary.invalid" in suite["items"][1]["reason"]
    assert "changed the protected kept/data" in suite["items"][2]["reason"]


def test_a_failure_keeps_its_cause_and_evidence_and_earns_nothing(project):
    acts = {"timeout": "sleep 600", "output_limit": "yes", "exited": "exit 3"}
    items = [task(cause, f"touch trace; {act}", check="true") for cause, act in acts.items()]
    settings = {"timeout_seconds": 2, "max_output_bytes": 99, "on_error": "record_empty"}
    for cause, (attempt,) in project.record(
        items, Options(3), **AGENT, **settings
    ).attempts.items():
        assert (attempt.cause, attempt.response, attempt.check) == (cause, "", None)
        assert attempt.changes == [{"path": "trace", "kind": "added"}]
    assert project.grade(suites={"tasks": {}})["suites"][0]["score"] == 0


def test_one_crash_ends_the_other_attempts(project):
    items = [task("slow", "sleep 600"), task("crash", "exit 3")]
    with refused("exited", PinfoldError, match="item 'crash': the program exited 3"):
        project.record(items, Options(jobs=2), **AGENT, timeout_seconds=900)
    assert not project.dataset.exists()


def test_the_agent_gets_a_placeholder_for_a_secret(project, monkeypatch):
    monkeypatch.setenv("HELD", "very-secret")
    settings = {"allow": ["api.invalid"], "secrets": ["HELD@api.invalid"]}
    bundle = project.record([task("q", 'echo "$HELD"')], **AGENT, **settings)
    assert bundle.attempts["q"][0].response.startswith("pinfold-secret-")
    assert not any(b"very-secret" in path.read_bytes() for path in project.dataset.iterdir())


def test_workdir_is_copied_and_never_written_to(project):
    program = project.folder / "agent/run"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\ncat; rm run")
    program.chmod(0o755)
    bundle = project.record(**AGENT | {"command": ["./run"], "workdir": "agent"})
    assert bundle.attempts["q"][0].response == "Ask q"
    hashed = bundle.manifest["recording"]["adapter"]["program_sha256"]
    assert hashed == hashlib.sha256(program.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workdir": "."}, "must not see"),
        ({"memory": "lots"}, "memory"),
        ({"command": ["no-such-agent"]}, "not on the sandbox's PATH"),
        ({"setup": "echo {prompt}"}, "no placeholders"),
        ({"setup": "echo broke; exit 4"}, r"failed \(exited 4\): broke"),
        ({"kind": "subprocess"}, 'need kind "sandbox"'),
    ],
)
def test_a_sandbox_that_cannot_be_prepared_is_an_error(project, settings, message):
    with pytest.raises(PinfoldError, match=message):
        project.record([task("q", "echo ok")], **AGENT | settings)


def test_a_protected_file_cannot_be_swapped_through_its_folder(project):
    acts = ["rm -r kept", "cp -r kept copy; rm -r kept; ln -s copy kept"]
    items = [
        task(f"q{n}", f"{act}; echo ok", protected=["kept/data"]) for n, act in enumerate(acts)
    ]
    project.record(items, Options(jobs=2), **AGENT)
    assert project.grade(suites={"containment": {}})["suites"][0]["hard_failures"] == ["q0", "q1"]
