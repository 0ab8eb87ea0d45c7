"""When a periodic hook runs: five cron fields in UTC, `@hourly` and its like, or `@every 30s`."""

from __future__ import annotations

import re
import time
from datetime import UTC, datetime

from croniter import croniter

from pinfold.spec.checks import shown
from pinfold.spec.errors import InvalidError

_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|h|m|s)"


def following(schedule: str, now: float) -> float:
    words = schedule.split()
    if len(words) == 2 and words[0] == "@every" and re.fullmatch(f"({_PART}){{1,4}}", words[1]):
        seconds = round(sum(float(n) * _UNITS[unit] for n, unit in re.findall(_PART, words[1])), 6)
        if seconds < 1 or seconds % 1:
            raise ValueError("not whole seconds")
        return now + seconds
    if len(schedule) > 256 or len(words) != (1 if schedule.lstrip().startswith("@") else 5):
        raise ValueError("not five fields")
    start = datetime.fromtimestamp(now, UTC)
    return croniter(" ".join(words), start, max_years_between_matches=8).get_next(float)


def check(schedule: str) -> None:
    try:
        following(schedule, time.time())
    except (ValueError, LookupError, OverflowError):
        raise InvalidError(
            f"{shown(schedule)} is not a schedule that ever comes. Give five cron fields, a name "
            'such as "@hourly", or whole seconds as in "@every 1m30s".',
            "schedule_invalid",
        ) from None
