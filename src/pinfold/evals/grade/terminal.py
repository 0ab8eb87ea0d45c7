"""The report for a terminal or a CI log."""

from __future__ import annotations

from collections.abc import Iterator

from pinfold.evals.grade.suites import Json
from pinfold.evals.grade.wording import comparisons, extent, failing, interval, title
from pinfold.spec.errors import printable


def lines(report: Json, detailed: bool) -> Iterator[tuple[str, str]]:
    """Each line, with the verdict that colours it."""
    compared, shown = comparisons(report), 50 if detailed else 3
    yield f"{printable(report['target'], 200)}, on {extent(report)}", ""
    for suite in report["suites"]:
        score = f"{suite['score']:.3f} ({interval(suite)})"
        figures = f"{score}  floor {suite['floor']:<5g} n={suite['n']}"
        yield f"  {suite['verdict']}  {title(suite):18} {figures}", suite["verdict"]
        rows = failing(suite) if detailed or suite["verdict"] == "FAIL" else []
        for row in rows[:shown]:
            hard = " (hard)" * row["hard"]
            yield printable(f"        item {row['id']}{hard}: {row['reason']}", 200), ""
        if len(rows) > shown:
            yield f"        and {len(rows) - shown} more", ""
        if (change := compared.get(suite["suite"])) and change["change"] != "unchanged":
            text = f"baseline {change['delta']:+.3f}, {change['change']} (p {change['p']:.3f})"
            yield f"        {text}", "FAIL" * (change["change"] == "regressed")
            for key in ("now_failing", "now_passing"):
                if change[key]:
                    text = f"{key.replace('_', ' ')}: {', '.join(change[key])}"
                    yield printable(f"        {text}", 300), ""
    why = f": {'; '.join(report['failures'])}" if report["failures"] else ""
    yield f"{'verdict:':11}{report['verdict']}{why}", report["verdict"]
