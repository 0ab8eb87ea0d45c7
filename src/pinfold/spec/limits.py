"""How much of the machine a sandbox may use, and the ways to spell that."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from pinfold.spec.errors import InvalidError, printable

# Threads count too. This is room for a parallel build or a JVM, and an eighth of the smallest
# usual pid_max, so a fork bomb leaves the machine able to start processes.
DEFAULT_PIDS = 4096

Quantity = int | float | str
Gpus = Literal["all"] | int | tuple[int, ...]

_MIB = 1 << 20
_PIB = 1 << 50
MAX_FORKS = 1000
_MAX_GPUS = 255  # NVIDIA's device numbers end there.
# The lengths are bounded so that no spelling makes a number too large to compute with.
_NUMBER = r"(?a)\+?(\d{0,30})(?:\.(\d{0,30}))?(?:[eE]([-+]?\d{1,2}))? ?([A-Za-z]{0,3})"

_SIZE_FORMS = "bytes, or a size such as 512Mi, 1.5Gi, 1G, 512m, 2g, 1gb or 1e9"
_CPU_FORMS = "a number of CPUs such as 2 or 0.5, or thousandths such as 500m"
_PID_FORMS = "a whole number of processes and threads, such as 256"
_GPU_FORMS = '"all", a count such as 2, or indices such as [0, 2], "0,2" or "device=0"'


class Limits(NamedTuple):
    """`memory` and `disk` are bytes. None means that no limit was asked for."""

    memory: int | None = None
    cpus: float | None = None
    pids: int | None = None
    disk: int | None = None


def parse_limits(
    memory: Quantity | None = None,
    cpus: Quantity | None = None,
    pids: Quantity | None = None,
    disk: Quantity | None = None,
) -> Limits:
    """Read limits given as numbers, or as Kubernetes or Docker would spell them.

    The two disagree about sizes. A lone capital `M`, `G`, `T` or `P` is Kubernetes's power of
    1000. Every other unit is a power of 1024: `Ki`, `Mi` and `Gi` as in Kubernetes, and `k`, `m`,
    `g`, `mb`, `GB` and `GiB` as in Docker. So "512M" is 512,000,000 bytes, and "512m" is 512 MiB,
    never Kubernetes's half a byte. For `cpus`, `m` is a thousandth. Fractions of a byte, and of a
    thousandth of a CPU, round up.
    """
    return Limits(
        memory=None if memory is None else parse_size("memory", memory, least=16 * _MIB),
        cpus=None if cpus is None else _cpus(cpus),
        pids=None if pids is None else _pids(pids),
        disk=None if disk is None else parse_size("disk", disk, least=_MIB),
    )


def parse_gpus(gpus: object) -> Gpus | None:
    """Read "all", a count, or indices. None, 0 and an empty list all mean no GPU.

    As in Docker, a lone number is a count: one index is `[1]`, "device=1" or "1,".
    """
    value = gpus
    if isinstance(value, str):
        text = value.strip().strip('"').replace(" ", "")
        if text == "all":
            return "all"
        if re.fullmatch(r"(count=)?[0-9]{1,9}", text):
            value = int(text.removeprefix("count="))
        elif re.fullmatch(r"(device=)?[0-9]{1,9}(,[0-9]{1,9})*,?", text):
            value = [int(part) for part in text.removeprefix("device=").split(",") if part]
    if value is None:
        return None
    if type(value) is int and 0 <= value <= _MAX_GPUS:
        return value or None
    if isinstance(value, list | tuple) and all(
        type(index) is int and 0 <= index < _MAX_GPUS for index in value
    ):
        return tuple(sorted(set(value))) or None
    raise _refuse("gpus", gpus, "is not understood", _GPU_FORMS)


def parse_size(field: str, value: object, least: int = 0) -> int:
    top, bottom, unit = _split(field, value, _SIZE_FORMS)
    prefix, rest = unit[:1].lower(), unit[1:].lower()
    if unit in ("", "b", "B"):
        scale = 1
    elif prefix in "kmgtp" and rest in ("", "i", "b", "ib"):
        base = 1000 if unit in ("M", "G", "T", "P") else 1024
        scale = base ** ("kmgtp".index(prefix) + 1)
    else:
        raise _refuse(field, value, "has an unknown unit", _SIZE_FORMS)
    size = -(-top * scale // bottom)
    if size < least:
        problem = f"is less than the {least // _MIB}Mi that a sandbox needs"
        raise _refuse(field, value, problem, _SIZE_FORMS)
    if size > _PIB:
        raise _refuse(field, value, "is more than 1Pi", _SIZE_FORMS)
    return size


def _cpus(value: object) -> float:
    top, bottom, unit = _split("cpus", value, _CPU_FORMS)
    if unit not in ("", "m"):
        raise _refuse("cpus", value, "has an unknown unit", _CPU_FORMS)
    # Rounded first, so that the float 0.1 + 0.2 is 300 thousandths and not 301.
    billionths = top * (10**6 if unit else 10**9) // bottom
    thousandths = -(-billionths // 10**6)
    # The kernel's smallest quota is 1 ms in each 100 ms.
    if not 10 <= thousandths <= 8192_000:
        raise _refuse("cpus", value, "is not between 0.01 and 8192", _CPU_FORMS)
    return thousandths / 1000


def _pids(value: object) -> int:
    top, bottom, unit = _split("pids", value, _PID_FORMS)
    if unit or top % bottom:
        raise _refuse("pids", value, "is not a whole number", _PID_FORMS)
    # The sandbox's own processes count. The upper end is the kernel's PID_MAX_LIMIT.
    if not 8 <= top // bottom <= 4194304:
        raise _refuse("pids", value, "is not between 8 and 4194304", _PID_FORMS)
    return top // bottom


def _split(field: str, value: object, forms: str) -> tuple[int, int, str]:
    """An exact numerator, denominator and unit: floats would make "1.1G" a byte too large."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value, 1, ""
    match = re.fullmatch(_NUMBER, str(value).strip()) if isinstance(value, str | float) else None
    if not match or not (match[1] or match[2]):
        raise _refuse(field, value, "is not a positive quantity", forms)
    decimals = match[2] or ""
    power = int(match[3] or 0) - len(decimals)
    return int(match[1] + decimals) * 10 ** max(power, 0), 10 ** max(-power, 0), match[4]


def _refuse(field: str, value: object, problem: str, forms: str) -> InvalidError:
    try:
        shown = printable(repr(value), 60)
    except ValueError:  # Python will not print an int of thousands of digits.
        shown = "…"
    return InvalidError(f"{field}={shown} {problem}. Give {forms}.")
