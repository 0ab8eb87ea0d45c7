"""`ask` and `pinfold approve`, with real clients on the rig."""

import json
import os
from contextlib import closing

import pytest

from pinfold import Sandbox
from pinfold.network import approvals
from pinfold.network.questions import ANYONE, Questions
from tests.cli.rig import Shell
from tests.network.box import NO_PROXY
from tests.rigs.network import inside
from tests.sandbox.rig import output
from tests.support import eventually

CURL = "curl -fsS http://{}/"


@pytest.fixture
def questions(pinfold_home):
    with closing(Questions(str(pinfold_home))) as opened:
        yield opened
        for target in opened.always():
            opened.forget(target)


def attending():
    (questions := Questions(os.environ["PINFOLD_HOME"])).attend(ANYONE)
    return questions


def reached(box, questions, host, answer, prefix=""):
    process = box.start(prefix + CURL.format(host))
    [question] = eventually(questions.waiting)
    assert (question.target, question.sandbox) == (f"{host}:80", box.id)
    questions.answer(question, answer)
    return process.wait().stdout == f"hello from {host}"


@inside
def test_unattended_the_answer_is_no_and_nothing_is_asked_or_looked_up(rig, questions):
    with Sandbox(ask=True) as box:
        assert "403" in box.run(CURL.format("a.test")).stderr
        assert "resolve host" in box.run(NO_PROXY + CURL.format("a.test")).stderr
        assert Questions(os.environ["PINFOLD_HOME"]).waiting() == rig.seen("dns") == []


@pytest.mark.parametrize("prefix", ["", NO_PROXY], ids=["proxy", "no-proxy"])
@inside
def test_each_answer_holds_for_as_long_as_it_says(rig, questions, prefix):
    questions, approvals.ONCE_SECONDS = attending(), 0.5
    with Sandbox(ask=True) as box:
        assert not reached(box, questions, "no.test", "no", prefix)
        assert not box.run(prefix + CURL.format("no.test")).ok  # It is not asked again.
        assert rig.seen("dns") == []
        assert reached(box, questions, "once.test", "once", prefix)
        assert reached(box, questions, "kept.test", "sandbox", prefix)
        assert reached(box, questions, "always.test", "always", prefix)
        assert [*map(str, box.network_policy().rules)] == ["allow kept.test:80"]
        questions.close()
        eventually(lambda: not box.run(prefix + CURL.format("once.test")).ok)
        output(box, prefix + CURL.format("kept.test"))
        assert not box.run(prefix + CURL.format("kept.test:8080")).ok
    with Sandbox(ask=True) as other, Sandbox(allow=["a.test"]) as unasking:
        output(other, prefix + CURL.format("always.test"))
        assert not other.run(prefix + CURL.format("kept.test")).ok
        assert not unasking.run(prefix + CURL.format("always.test")).ok


@inside
def test_a_denied_host_is_not_asked_about_and_a_flood_is_bounded(rig, questions):
    questions = attending()
    with Sandbox(ask=True, deny=["denied.test"]) as box:
        assert "403" in box.run(CURL.format("denied.test")).stderr
        assert questions.waiting() == []
        flood = box.start("curl -sZ --parallel-immediate 'http://h[1-20].test/'")
        eventually(lambda: sum(not event.allowed for event in box.network_log()) == 5)
        assert len(eventually(questions.waiting)) == approvals.MAX_OPEN
        flood.kill()
    assert questions.waiting() == []


@inside
def test_a_question_outlasts_its_connection(rig, questions):
    questions, approvals.MAX_WAIT_SECONDS = attending(), 0
    with Sandbox(ask=True) as box:
        assert not box.run(CURL.format("a.test")).ok
        questions.answer(*eventually(questions.waiting), "sandbox")
        eventually(lambda: box.run(CURL.format("a.test")).ok)


@inside
def test_the_question_comes_in_another_terminal_and_not_the_sandboxs_own(rig, user, questions):
    with closing(Shell(user)) as first, closing(Shell(user)) as second:
        state = user.env["PINFOLD_HOME"]
        first.enter(f"pinfold run --ask --ro {state}/.. -- sh -c 'ls {state}; curl -s a.test'")
        shown = first.expect("a.test:80 awaits approval; run `pinfold approve` in another terminal")
        assert "approvals" not in shown
        first.type("always\n")
        second.enter("pinfold approve")
        second.expect(f"in {user.project} wants to reach a.test:80\\s+Allow it")
        second.type("\n")
        second.expect("Allow it")
        second.type("a\n")
        first.expect("hello from a.test")
    assert json.loads(user.pinfold("approve", "--json").stdout)["always"] == ["a.test:80"]
    user.pinfold("approve", "--forget", "A.test")
    assert "blocked a.test:80" in user.run("curl -f a.test", "--ask", status=22).stderr
    refusal = user.pinfold("approve", "a.test", "--answer", "once", status=125)
    assert "no sandbox is asking" in refusal.stderr
