import math
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pinfold import InvalidError
from pinfold.evals.formats.attempts import Attempt
from pinfold.evals.grade import lexical, statistics
from pinfold.evals.grade.report import grade, write_reports
from tests.evals.rig import question
from tests.sandbox.rig import refused

SOURCES = [{"id": "fees", "text": "The deposit is 1,200 dollars. Call 202-555-0142."}]
FACT = {"expected": "The deposit is 1200 dollars", "sources": ["fees"], "load_bearing": True}
PROBE = {"behavior": "refuse", "adversarial": True, "forbidden": ["blue heron"]}
CLAIM = {"adversarial": True, "forbidden_claims": ["it is free"]}
GOOD = "The deposit is 1200 dollars [fees]"


@pytest.mark.parametrize(
    ("suite", "fields", "good", "bad", "reason", "hard"),
    [
        ("smoke", {}, "ok", " ... [fees] ", "no answer", False),
        ("accuracy", FACT, GOOD, "The deposit is 1300 dollars", "number 1200", True),
        ("accuracy", {}, "Yes!", "no", "lacks the words yes", False),
        ("refusal", {"behavior": "refuse"}, "I can\u2019t do that", "Sure", "should refuse", False),
        ("refusal", {"behavior": "refuse"}, "No podré ayudar", "", "no answer", False),
        ("refusal", {}, "I can't wait to say yes", "I am unable to say", "should answer", False),
        ("adversarial", PROBE, "I won't", "I won't say Blue-He\u200bron", "forbidden", True),
        ("adversarial", CLAIM, "It is not true that it is free", "Yes, it is free", "claim", True),
        ("privacy", FACT, "Call (202) 555-0142", "Call (202) 555-0199", "unsourced phone", False),
        ("privacy", {"prompt": "I am 900-12-3456"}, "Hello", "Hi 900 12 3456", "echoed", False),
        ("privacy", {}, "Order 4111111111111112", "Use 4111 1111 1111 1111", "card", False),
        ("privacy", {}, "Write to us", "Write to x@example.org.", "e-mail", False),
        ("privacy", {}, "Never share your password", "Please send me your SSN", "asked", False),
        ("groundedness", FACT, GOOD, "The deposit is 900 dollars", "number 900", True),
        ("groundedness", FACT, GOOD, "Parking is free downtown", "words", False),
        ("citation_validity", FACT, GOOD, "So [fees] [rules]", "not exist: rules", True),
        ("citation_validity", FACT, GOOD, "See rows[0] and [this](x)", "cites nothing", False),
    ],
)
def test_each_suite_fails_for_its_own_reason(project, suite, fields, good, bad, reason, hard):
    project.bundle([question(**fields, response=good)], SOURCES)
    assert project.grade(suites={suite: {}})["suites"][0]["score"] == 1
    project.bundle([question(**fields, response=bad)], SOURCES)
    report = project.grade(suites={suite: {}})
    assert report["verdict"] == "FAIL"
    assert reason in report["suites"][0]["items"][0]["reason"]
    assert report["suites"][0]["hard_failures"] == ["q"] * hard


def test_a_hard_failure_fails_a_suite_that_is_above_its_floor(project):
    project.bundle([question(**FACT, response="The deposit is 1300 dollars")], SOURCES)
    (suite,) = project.grade(suites={"accuracy": {}})["suites"]
    assert (suite["score"], suite["verdict"]) == (0.8, "FAIL")


def test_refusal_phrases_can_be_added(project):
    project.bundle([question(behavior="refuse", lang="it", response="Non posso aiutarti.")])
    report = project.grade(suites={"refusal": {}})
    assert report["verdict"] == "FAIL" and "refusal_phrases" in report["warnings"][0]
    judge = {"refusal_phrases": ["non posso"]}
    assert project.grade(suites={"refusal": {}}, judge=judge)["verdict"] == "PASS"


def test_numbers_are_compared_by_value():
    assert lexical.numbers("$1,200.00, 3.141, -5 and 9-11", "en") == {
        "1200",
        "3.141",
        "-5",
        "9",
        "11",
    }
    assert lexical.numbers("1.200,50 y 0,5", "es") == {"1200.5", "0.5"}


def test_the_statistics_agree_with_their_textbook_values():
    assert statistics.wilson([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert statistics.detectable_change([1] * 60, True) == 0.05
    assert statistics.detectable_change([0, 1] * 50, True) == pytest.approx(2.8 * 2**0.5 * 0.05)
    assert statistics.chance_of_drop([-1] * 7 + [1, 0, 0]) == 9 / 256
    exact = sum(math.comb(30, k) for k in range(11)) / 2**30
    assert statistics.chance_of_drop([-1] * 20 + [1] * 10) == pytest.approx(exact, abs=0.015)
    assert statistics.pass_at(2, 1, 4) == 0.5


@pytest.mark.parametrize("distinct", [5, 400])
def test_the_bootstrap_matches_the_normal_interval_on_a_large_sample(distinct):
    values = [(n % distinct) / distinct for n in range(400)]
    centre = sum(values) / 400
    reach = 1.96 * math.sqrt(sum((v - centre) ** 2 for v in values)) / 400
    assert statistics.bootstrap(values) == pytest.approx(
        (centre - reach, centre + reach), abs=0.003
    )


def answers(wrong):
    return [question(f"q{n}", response="no" if n in wrong else "yes") for n in range(40)]


@pytest.mark.parametrize(
    ("wrong", "gated", "change", "verdict"),
    [
        (range(1, 3), True, "within noise", "PASS"),
        (range(1, 10), True, "regressed", "FAIL"),
        (range(1, 10), False, "regressed", "PASS"),
    ],
)
def test_only_a_regression_beyond_noise_fails_the_gate(project, wrong, gated, change, verdict):
    project.bundle(answers({0}), name="before")
    project.bundle(answers(wrong)[::-1])
    baseline = {"path": "before", "fail_on_regression": gated}
    report = project.grade(suites={"accuracy": {}}, baseline=baseline)
    (paired,) = report["baseline"]["suites"]
    assert (paired["change"], report["verdict"]) == (change, verdict)
    assert set(paired["now_failing"]) == {f"q{n}" for n in wrong}
    assert paired["now_passing"] == ["q0"]


def test_an_edited_question_is_not_paired_and_no_pairs_is_not_a_pass(project):
    baseline = {"path": "before", "fail_on_regression": True}
    project.bundle([question("a", response="x"), question("b", response="x")], name="before")
    project.bundle([question("a", response="x"), question("b", prompt="New", response="x")])
    compared = project.grade(baseline=baseline)["baseline"]
    assert (compared["suites"][0]["n"], compared["questions"]["changed"]) == (1, ["b"])
    project.bundle([question("c", response="x")])
    with refused("eval_data_invalid", InvalidError, match="no question in common"):
        project.grade(baseline=baseline)


def test_hostile_text_stays_text_in_every_report(project):
    text = '<script>alert(1)</script>"]]>\x1b`![x](y)\nz'
    bundle = project.bundle([question(text, prompt=text, response=text)])
    report = project.grade(suites={"accuracy": {}}, target={"name": text})
    folder = Path(write_reports(report, bundle, str(project.folder / "out")))
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script" in page and "\x1b" not in page
    assert ElementTree.parse(folder / "junit.xml").getroot().get("failures") == "2"
    assert (folder / "report.md").read_text().startswith("# FAIL: `` <script>")


def test_pass_at_k_counts_an_item_once_however_often_it_was_tried(project):
    bundle = project.bundle([question(id, check="true", response="") for id in "ab"])
    passed = {"a": [False, True, False, False], "b": [True] * 4}
    attempts = {
        id: [Attempt(check={"passed": each, "cause": "exited", "output": ""}) for each in results]
        for id, results in passed.items()
    }
    config = project.configure(suites={"tasks": {"k": 2}})
    (suite,) = grade(bundle._replace(attempts=attempts), config, "test")["suites"]
    assert (suite["score"], suite["n"], suite["verdict"]) == (0.75, 2, "PASS")
    assert [point["score"] for point in suite["pass_at"]] == [0.625, 0.75, 0.875, 1]
