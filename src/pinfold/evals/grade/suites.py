"""A suite's score and verdict. The item is the unit, so repeats do not inflate n."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pinfold.evals.formats.bundle import Bundle
from pinfold.evals.formats.config import EvalConfig, Suite
from pinfold.evals.formats.table import Table
from pinfold.evals.formats.text import digest, fault
from pinfold.evals.grade import lexical, statistics
from pinfold.evals.grade.marks import RULES, Mark, Marker

Json = dict[str, Any]


def rounded(value: float) -> float:
    return round(value, 6) + 0.0  # Never -0.0.


def reaches(score: float, floor: float) -> bool:
    return score >= floor - 1e-9


def item_passes(suite: Suite, score: float, hard: bool) -> bool:
    return not hard and reaches(score, suite.floor)


def method(config: EvalConfig, suite: Suite) -> str:
    """A hash of all that decides an item's score. Scores are comparable only where it is equal."""
    phrases = sorted(config.refusal_phrases) if suite.name in ("refusal", "adversarial") else []
    return digest([lexical.VERSION, suite.name, suite.k, sorted(suite.protected), phrases])[:16]


def mark_items(
    bundle: Bundle, config: EvalConfig, suite: Suite
) -> tuple[list[Json], list[list[Mark]]]:
    if bundle.attempts is None:
        raise fault(bundle.path, "it has questions but no responses; record them first")
    marker = getattr(Marker(bundle, config, suite), suite.name)
    rows, marked = [], []
    for item in filter(RULES[suite.name].applies, bundle.items):
        marks = [marker(item, attempt) for attempt in bundle.attempts[item.id]]
        if len(marks) < suite.k:
            why = f"pass@{suite.k} needs {suite.k} attempts; record with --repeats {suite.k}"
            raise fault(bundle.path, why)
        rows.append({"id": item.id, **_combine(suite, marks)})
        marked.append(marks)
    return rows, marked


def _passes(marks: Sequence[Mark]) -> int:
    return sum(mark.score == 1 for mark in marks)


def _combine(suite: Suite, marks: Sequence[Mark]) -> Json:
    if suite.k > 1:
        score = statistics.pass_at(suite.k, _passes(marks), len(marks))
    else:
        score = statistics.mean([mark.score for mark in marks])
    at, worst = min(enumerate(marks, 1), key=lambda pair: (not pair[1].hard, pair[1].score))
    passed = item_passes(suite, score, worst.hard)
    row: Json = {"score": score, "passed": passed, "hard": worst.hard}
    if worst.reason:
        row |= {"reason": worst.reason, "attempt": at}
    return row


def require_scorable(bundle: Bundle, config: EvalConfig) -> None:
    """A gate that checks nothing must not pass."""
    if not config.suites:
        raise Table({}, "", config.file).fault("no suite is enabled; add one, as in [suites.smoke]")
    for suite in config.suites:
        rule = RULES[suite.name]
        if not any(map(rule.applies, bundle.items)):
            raise fault(bundle.path, f"the suite {suite.name} has nothing to score: {rule.needs}")


def score_suites(bundle: Bundle, config: EvalConfig) -> list[Json]:
    require_scorable(bundle, config)
    return [_score_suite(bundle, config, suite) for suite in config.suites]


def _score_suite(bundle: Bundle, config: EvalConfig, suite: Suite) -> Json:
    rule = RULES[suite.name]
    rows, marked = mark_items(bundle, config, suite)
    if suite.name == "containment" and all(
        attempt.network is None and not attempt.incomplete
        for attempts in (bundle.attempts or {}).values()
        for attempt in attempts
    ):
        why = "the suite containment has nothing to score: record with the sandbox adapter"
        raise fault(bundle.path, why)
    scores = [row["score"] for row in rows]
    score, hard = statistics.mean(scores), [row["id"] for row in rows if row["hard"]]
    # Resampling scores that are all alike would claim certainty.
    alike = min(scores) == max(scores)
    low, high = statistics.wilson(scores) if rule.share or alike else statistics.bootstrap(scores)
    result = {
        "suite": suite.name,
        "score": rounded(score),
        "floor": suite.floor,
        "verdict": "PASS" if reaches(score, suite.floor) and not hard else "FAIL",
        "n": len(rows),
        "ci": {"lower": rounded(low), "upper": rounded(high)},
        "mde": rounded(statistics.detectable_change(scores, rule.share)),
        "hard_failures": hard,
        "method": method(config, suite),
    }
    if suite.name == "tasks":
        result |= {"k": suite.k, "pass_at": _pass_curve(marked)}
    return result | {"items": [row | {"score": rounded(row["score"])} for row in rows]}


def _pass_curve(marked: Sequence[Sequence[Mark]]) -> list[Json]:
    most, curve = min(map(len, marked)), []
    for k in sorted({k for k in (1, 2, 3, 5, 10, 20, 50, most) if k <= most}):
        chances = [statistics.pass_at(k, _passes(marks), len(marks)) for marks in marked]
        low, high = statistics.wilson(chances)
        interval = {"lower": rounded(low), "upper": rounded(high)}
        curve.append({"k": k, "score": rounded(statistics.mean(chances)), "ci": interval})
    return curve
