"""Two recordings, paired item by item. Pairs are keyed on the question and never on the answer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from pinfold.evals.formats.bundle import Bundle, load_bundle
from pinfold.evals.formats.config import EvalConfig, Suite
from pinfold.evals.formats.text import decode, digest, fault, json_object, quoted, read_file
from pinfold.evals.grade import statistics
from pinfold.evals.grade.suites import Json, item_passes, mark_items, method, rounded

FORMAT = {"format": "pinfold-baseline", "format_version": 1}
ALPHA = 0.025  # One side of 95%, like the intervals.


class Baseline(NamedTuple):
    dataset: str
    questions: dict[str, str]
    methods: dict[str, str]
    scores: dict[str, dict[str, tuple[float, bool]]]  # By suite and item: the score, and if hard.


def baseline_record(bundle: Bundle, config: EvalConfig) -> Json:
    """Scores and fingerprints, but no prompt and no answer, so it is safe to commit."""
    suites = {}
    for suite in config.suites:
        rows, _ = mark_items(bundle, config, suite)
        suites[suite.name] = {
            "method": method(config, suite),
            "scores": {row["id"]: rounded(row["score"]) for row in rows},
            "hard_failures": [row["id"] for row in rows if row["hard"]],
        }
    questions = {item.id: bundle.fingerprint(item) for item in bundle.items}
    return {**FORMAT, "dataset": bundle.sha256[:12], "questions": questions, "suites": suites}


def load_baseline(path: str, config: EvalConfig) -> Baseline | None:
    """From a baseline file, or from a bundle, which is graded afresh. None for plumbline's own."""
    if not os.path.exists(path):
        raise fault(path, "there is no such baseline; `pinfold eval baseline` writes one")
    if os.path.isdir(path):
        record = baseline_record(load_bundle(path), config)
    else:
        record = json_object(decode(read_file(path), path, []), path)
    if record.get("format") == "plumbline-baseline":
        return None
    if any(record.get(key) != value for key, value in FORMAT.items()):
        raise fault(path, "it is not version 1 of the file that `pinfold eval baseline` writes")
    try:
        scores = {}
        for name, suite in record["suites"].items():
            hard = set(suite["hard_failures"])
            scores[name] = {id: (float(score), id in hard) for id, score in suite["scores"].items()}
            if not all(0 <= score <= 1 for score, _ in scores[name].values()):
                raise ValueError
        methods = {name: str(suite["method"]) for name, suite in record["suites"].items()}
        return Baseline(str(record["dataset"]), dict(record["questions"]), methods, scores)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise fault(path, "the baseline is damaged; write it again") from None


def compare(
    bundle: Bundle, config: EvalConfig, results: Sequence[Json], warnings: list[str]
) -> Json | None:
    if config.baseline is None:
        return None

    def cannot(why: str) -> None:
        """A gate that was asked to catch regressions must not pass for want of a comparison."""
        message = f"{why}; run `pinfold eval baseline` again"
        if config.fail_on_regression:
            raise fault(str(config.baseline), message)
        warnings.append(f"not compared with the baseline: {message}")

    before = load_baseline(config.baseline, config)
    if before is None:
        cannot("a plumbline baseline has no scores for single items")
        return None
    now = {item.id: bundle.fingerprint(item) for item in bundle.items}
    same = {id for id, mark in now.items() if before.questions.get(id) == mark}
    suites = []
    for suite, result in zip(config.suites, results, strict=True):
        old = before.scores.get(suite.name, {})
        rows = [row for row in result["items"] if row["id"] in same and row["id"] in old]
        if not rows:
            cannot(f"{suite.name} has no question in common with it")
        elif before.methods[suite.name] != result["method"]:
            cannot(f"{suite.name} was scored with other settings")
        else:
            suites.append(_paired(suite, rows, old))
    unpaired = {
        "added": [id for id in now if id not in before.questions],
        "changed": [id for id in now if id in before.questions and id not in same],
        "removed": [id for id in before.questions if id not in now],
    }
    warnings += [
        f"questions {how} since the baseline are not compared: {quoted(ids)}"
        for how, ids in unpaired.items()
        if ids
    ]
    return {
        "dataset": before.dataset,
        "sha256": digest(before),
        "fail_on_regression": config.fail_on_regression,
        "regressed": [each["suite"] for each in suites if each["change"] == "regressed"],
        "questions": unpaired,
        "suites": suites,
    }


def _paired(suite: Suite, rows: Sequence[Json], old: dict[str, tuple[float, bool]]) -> Json:
    differences = [rounded(row["score"] - old[row["id"]][0]) for row in rows]
    drop = statistics.chance_of_drop(differences)
    rise = statistics.chance_of_drop([-each for each in differences])
    change = "regressed" if drop < ALPHA else "improved" if rise < ALPHA else "within noise"
    low, high = statistics.bootstrap(differences) if any(differences) else (0.0, 0.0)
    flipped = [row for row in rows if row["passed"] != item_passes(suite, *old[row["id"]])]
    return {
        "suite": suite.name,
        "n": len(rows),
        "before": rounded(statistics.mean([old[row["id"]][0] for row in rows])),
        "after": rounded(statistics.mean([row["score"] for row in rows])),
        "delta": rounded(statistics.mean(differences)),
        "ci": {"lower": rounded(low), "upper": rounded(high)},
        "p": rounded(min(1.0, 2 * min(drop, rise))),
        "change": change if any(differences) else "unchanged",
        "now_failing": [row["id"] for row in flipped if not row["passed"]],
        "now_passing": [row["id"] for row in flipped if row["passed"]],
    }
