"""What scaling measures, and what each signal makes of it."""

import math
from collections.abc import Sequence

from msgspec import Struct

from yurt.model.reasons import members as reasons
from yurt.model.scaling import Reading


class Vote(Struct, frozen=True):
    signal: str
    value: float | None
    threshold: float | None
    count: int | None
    says: str


class MemberUse(Struct, frozen=True):
    """What one member uses and reserves. The units cancel."""

    cpu: float
    cpu_reserved: float
    memory: float | str  # A string says why it is not known.
    memory_reserved: float
    cores: float = 0.0
    cpu_doubt: str | None = None  # Why it may use more CPU than that.


def no_data(name: str, reading: Reading, count: int) -> Vote:
    return Vote(name, None, None, count, reasons.unknown(name, reading.problem))


def whole_members(exact: float) -> int:
    return math.ceil(round(min(max(exact, 0), 1e9), 6))


def usage_of(samples: Sequence[MemberUse | str]) -> tuple[Reading, Reading]:
    """A group's CPU and memory. A string says why a member could not be measured."""
    return _percentage(samples, "cpu"), _percentage(samples, "memory")


def _percentage(samples: Sequence[MemberUse | str], resource: str) -> Reading:
    known, problem = measured(samples, resource)
    if not known:
        return Reading(problem=problem)
    used, reserved, _ = map(sum, zip(*known, strict=True))
    return Reading(100 * used / (reserved or math.inf), problem, len(known))


def measured(
    samples: Sequence[MemberUse | str], resource: str
) -> tuple[list[tuple[float, float, float]], str | None]:
    """Each member's use, reservation, and use in percent of a core or in bytes; and any problem."""
    known, problems = [], []
    for sample in samples:
        if isinstance(sample, str):
            problems.append(sample)
        elif resource == "cpu":
            known.append((sample.cpu, sample.cpu_reserved, 100 * sample.cores))
            if sample.cpu_doubt:
                problems.append(sample.cpu_doubt)
        elif isinstance(sample.memory, str):
            problems.append(sample.memory)
        else:
            known.append((sample.memory, sample.memory_reserved, sample.memory))
    return known, next(iter(problems), None if known else "no member is running")
