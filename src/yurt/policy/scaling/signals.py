"""What scaling measures, and what each signal makes of it."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from yurt.model.scaling import USAGE_QUERY, Reading


class Vote(Struct, frozen=True):
    signal: str
    value: float | None
    threshold: float | None
    count: int | None
    says: str


class Sample(Struct, frozen=True):
    """What one member uses and reserves. The units cancel."""

    cpu: float
    cpu_reserved: float
    memory: float | str  # Or why it is not known.
    memory_reserved: float
    cores: float = 0.0
    cpu_doubt: str | None = None  # Why it may use more CPU than that.


def no_data(name: str, reading: Reading, count: int) -> Vote:
    return Vote(name, None, None, count, f"{name} is not known: {reading.problem or 'no data'}")


def whole_members(exact: float) -> int:
    return math.ceil(round(min(max(exact, 0), 1e9), 6))


def usage_of(samples: Sequence[Sample | str]) -> tuple[Reading, Reading]:
    """A group's CPU and memory. A string says why a member could not be measured."""
    return _percentage(samples, "cpu"), _percentage(samples, "memory")


def _percentage(samples: Sequence[Sample | str], resource: str) -> Reading:
    known, problem = _measured(samples, resource)
    if not known:
        return Reading(problem=problem)
    used, reserved = sum(each for each, _, _ in known), sum(each for _, each, _ in known)
    return Reading(100 * used / (reserved or math.inf), problem, len(known))


def usage_queries(samples: Sequence[Sample | str], queries: Iterable[str]) -> dict[str, Reading]:
    """As the Nomad Autoscaler's own source answers them: avg_cpu, max_memory-allocated."""
    readings = {}
    for match in filter(None, map(USAGE_QUERY.fullmatch, queries)):
        operation, resource, is_relative = match.groups()
        known, problem = _measured(samples, resource)
        values = [100 * x / (of or math.inf) if is_relative else plain for x, of, plain in known]
        results = (
            {
                "avg": sum(values) / len(values),
                "sum": sum(values),
                "min": min(values),
                "max": max(values),
            }
            if values
            else {}
        )
        readings[match[0]] = Reading(results.get(operation), problem, len(values))
    return readings


def _measured(
    samples: Sequence[Sample | str], resource: str
) -> tuple[list[tuple[float, float, float]], str | None]:
    """For each: what it uses, what it reserves, and its use in percent of a core or in bytes."""
    known, problems = [], []
    for each in samples:
        if isinstance(each, str):
            problems.append(each)
        elif resource == "cpu":
            known.append((each.cpu, each.cpu_reserved, 100 * each.cores))
            problems += filter(None, [each.cpu_doubt])
        elif isinstance(each.memory, str):
            problems.append(each.memory)
        else:
            known.append((each.memory, each.memory_reserved, each.memory))
    return known, next(iter(problems), None if known else "no member is running")
