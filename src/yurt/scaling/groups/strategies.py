"""The Nomad Autoscaler's `target-value` and `threshold` strategies, and its source of usage."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from yurt.model.reasons import members as reasons
from yurt.model.scaling import Reading, Strategy
from yurt.policy.scaling.signals import MemberUse, Vote, measured, no_data, whole_members

USAGE_QUERY = re.compile(r"(avg|sum|min|max)_(cpu|memory)(-allocated)?")


class Strategies:
    """Evaluates one group's checks, of which a threshold must hold several times in a row."""

    def __init__(self) -> None:
        self._streaks: dict[str, int] = {}

    def votes(
        self,
        checks: Mapping[str, Strategy],
        queries: Mapping[str, Reading],
        samples: Sequence[MemberUse | str],
        count: int,
    ) -> Iterator[Vote]:
        readings = {name: _reading(check, queries, samples) for name, check in checks.items()}
        within = (name for name in checks if _is_within_bounds(checks[name], readings[name].value))
        self._streaks = streaks = {name: self._streaks.get(name, 0) + 1 for name in within}
        fired = {name for name, streak in streaks.items() if streak >= checks[name].trigger}
        decided = {checks[name].group for name in fired}
        for name, check in checks.items():
            reading = readings[name]
            if reading.problem or reading.value is None:
                yield no_data(name, reading, count)
            if (value := reading.value) is None:
                continue
            if check.target is not None:
                needed = _for_target(check, value, reading.members or count)
                says = reasons.for_target(name, value, check.target, "", needed)
                yield Vote(name, value, check.target, needed, says)
                continue
            bound = check.upper_bound if check.lower_bound is None else check.lower_bound
            stepped = _stepped(check, count)
            # A check that would scale in, and has not fired, is a vote to stay.
            stays = stepped < count and check.group not in decided
            wish = stepped if name in fired else count if stays else None
            says = reasons.within_bounds(name, value, check, streaks.get(name, 0))
            yield Vote(name, value, bound, wish, says)


def usage_query(query: str, samples: Sequence[MemberUse | str]) -> Reading:
    """The answer to a query such as avg_cpu or max_memory-allocated."""
    match = USAGE_QUERY.fullmatch(query)
    assert match  # A check with any other query has a problem, and is never asked.
    operation, resource, is_relative = match.groups()
    known, problem = measured(samples, resource)
    values = [100 * used / (of or math.inf) if is_relative else plain for used, of, plain in known]
    if not values:
        return Reading(problem=problem)
    results = {"avg": fmean(values), "sum": sum(values), "min": min(values), "max": max(values)}
    return Reading(results[operation], problem, len(values))


def _reading(
    check: Strategy, queries: Mapping[str, Reading], samples: Sequence[MemberUse | str]
) -> Reading:
    if check.problem:
        return Reading(problem=check.problem)
    if check.is_usage:
        return usage_query(check.query, samples)
    return queries.get(check.query, Reading())


def _is_within_bounds(check: Strategy, value: float | None) -> bool:
    if value is None or check.target is not None:
        return False
    lower, upper = check.lower_bound, check.upper_bound
    return (lower is None or value >= lower) and (upper is None or value < upper)


def _for_target(strategy: Strategy, value: float, count: int) -> int:
    factor = value / strategy.target if strategy.target else value
    if count and abs(factor - 1) <= strategy.tolerance:
        return count
    needed = whole_members((count or 1) * factor)
    if strategy.max_scale_up is not None:
        needed = min(needed, count + strategy.max_scale_up)
    if strategy.max_scale_down is not None:
        needed = max(needed, count - strategy.max_scale_down)
    return needed


def _stepped(strategy: Strategy, count: int) -> int:
    amount = strategy.amount
    exact = {"delta": count + amount, "percentage": count * (1 + amount / 100), "value": amount}
    return whole_members(exact[strategy.action])
