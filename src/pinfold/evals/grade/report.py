"""The report. It holds no time and no path, so the same inputs give the same bytes anywhere."""

from __future__ import annotations

import os

from pinfold.evals.formats.bundle import Bundle
from pinfold.evals.formats.config import EvalConfig
from pinfold.evals.formats.payload import is_beneath
from pinfold.evals.formats.text import digest, fault, quoted, to_json, write_file
from pinfold.evals.grade import lexical
from pinfold.evals.grade.baseline import compare
from pinfold.evals.grade.junit import junit
from pinfold.evals.grade.markdown import markdown
from pinfold.evals.grade.page import page
from pinfold.evals.grade.suites import Json, score_suites


def grade(bundle: Bundle, config: EvalConfig, version: str) -> Json:
    suites = score_suites(bundle, config)
    warnings = [each.replace(os.path.join(bundle.path, ""), "") for each in bundle.warnings]
    warnings += _cautions(bundle, config)
    baseline = compare(bundle, config, suites, warnings)
    failures = [_failure(suite) for suite in suites if suite["verdict"] == "FAIL"]
    if baseline and config.fail_on_regression:
        failures += [f"{name} regressed beyond noise" for name in baseline["regressed"]]
    recording = bundle.manifest.get("recording") or {}
    report: Json = {
        "format": "pinfold-report",
        "format_version": 1,
        "verdict": "FAIL" if failures else "PASS",
        "failures": failures,
        "target": config.target,
        "provenance": {
            "harness_version": version,
            "judge": {"kind": "lexical", "version": lexical.VERSION},
            "recording": {k: v for k, v in recording.items() if k != "recorded_at"} or None,
        },
        "dataset": {
            "id": bundle.sha256[:12],
            "sha256": bundle.sha256,
            "name": bundle.manifest.get("name"),
            "version": bundle.manifest.get("version"),
            "synthetic": bool(bundle.manifest.get("synthetic")),
            "items": len(bundle.items),
            "repeats": max(map(len, (bundle.attempts or {}).values())),
        },
        "warnings": warnings,
        "baseline": baseline,
        "suites": suites,
    }
    report["provenance"]["run_id"] = digest(report)[:16]
    return report


def _failure(suite: Json) -> str:
    if count := len(suite["hard_failures"]):
        return f"{suite['suite']} has {count} hard failure{'s' * (count > 1)}"
    return f"{suite['suite']} is under its floor"


def _cautions(bundle: Bundle, config: EvalConfig) -> list[str]:
    found, names = [], {suite.name for suite in config.suites}
    attempts = [attempt for each in (bundle.attempts or {}).values() for attempt in each]
    if failed := sum(attempt.cause is not None for attempt in attempts):
        found.append(f"{failed} of {len(attempts)} attempts failed, and were recorded as empty")
    languages = {item.lang.lower().partition("-")[0] for item in bundle.items}
    unknown = sorted(languages.difference(lexical.REFUSAL_LANGUAGES))
    if unknown and not config.refusal_phrases and names & {"refusal", "adversarial"}:
        found.append(f"no refusal is known in {quoted(unknown)}; add [judge] refusal_phrases")
    idle = [i.id for i in bundle.items if (i.forbidden or i.forbidden_claims) and not i.adversarial]
    if idle and "adversarial" in names:
        found.append(f"forbidden text is checked only on adversarial items, not on {quoted(idle)}")
    return found


def require_outside(path: str, config: EvalConfig) -> None:
    for sealed in (config.dataset, config.baseline):
        if sealed and os.path.isdir(sealed) and is_beneath(path, sealed):
            raise fault(path, "writing there would break a bundle's seal; choose another place")


def write_reports(report: Json, bundle: Bundle, out: str) -> str:
    """Give the folder that they are in."""
    folder = os.path.join(out, report["provenance"]["run_id"])
    write_file(os.path.join(folder, "report.json"), to_json(report, 1))
    for name, text in (
        ("report.md", markdown(report)),
        ("junit.xml", junit(report)),
        ("report.html", page(report, bundle)),
    ):
        write_file(os.path.join(folder, name), text.encode("utf-8", "backslashreplace"))
    return folder
