"""Reads and evaluates a group's `scaling` block as the Nomad Autoscaler does."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from yurt.base import units
from yurt.model.reasons import members as reasons
from yurt.model.scaling import Reading, ScalingPolicy, Strategy
from yurt.policy.scaling.decide import MemberUse, Vote, measured, no_data, whole_members

DEFAULT_COOLDOWN = 300.0
_ACTIONS = ("delta", "percentage", "value")
_WHY_IGNORED = {
    "evaluation_interval": "all policies share --autoscaler-evaluation-interval",
    "query_window": "each evaluation takes one instant sample",
    "on_check_error": "a check that fails always forbids scaling in, and nothing else",
    "on_error": "a check that fails always forbids scaling in, and nothing else",
}
USAGE_QUERY = re.compile(r"(avg|sum|min|max)_(cpu|memory)(-allocated)?")


def policy_from_block(block: dict[str, Any] | None) -> tuple[ScalingPolicy | None, list[str]]:
    """A group's policy if it has one, and a line for all that is not understood."""
    if not (block and (keys := _flat(block.get("Policy")))):
        return None, []
    targets = [name for name in _flat(keys.pop("target", None)) if name != "nomad-target"]
    if targets or "schedule" in keys:
        what = f"the target {targets[0]}" if targets else "schedule"
        return None, [f"its scaling policy is ignored, since {what} is not understood"]
    problems, strategies, durations = [], {}, {}
    for name, check in _flat(keys.pop("check", None)).items():
        try:
            strategies[name], ignored = _strategy(_flat(check))
            problems += [f"check {name}: {_ignored(key)}" for key in ignored]
        except ValueError as error:
            strategies[name] = Strategy(problem=f"{error}, so the group is never scaled in")
    for key in ("cooldown", "cooldown_on_scale_up"):
        try:
            durations[key] = _take(keys, key, units.parse_duration)
        except ValueError as error:
            problems.append(f"{error}; it is ignored")
    cooldown = durations.get("cooldown")
    policy = ScalingPolicy(
        enabled=block.get("Enabled") is not False,
        min=block.get("Min") or 0,
        max=block["Max"],
        cooldown=DEFAULT_COOLDOWN if cooldown is None else cooldown,
        cooldown_out=durations.get("cooldown_on_scale_up"),
        strategies=strategies,
    )
    problems += [f"check {name}: {odd.problem}" for name, odd in strategies.items() if odd.problem]
    return policy, [*problems, *map(_ignored, keys)]


def _strategy(keys: dict[str, Any]) -> tuple[Strategy, list[str]]:
    """A check, and those of its keys that are ignored. Raises ValueError."""
    source, query = keys.pop("source", None) or "nomad-apm", str(keys.pop("query", ""))
    kinds = _flat(keys.pop("strategy", None))
    if len(kinds) != 1:
        raise ValueError("it needs exactly one strategy")
    ((kind, body),) = kinds.items()
    if kind not in ("target-value", "threshold"):
        raise ValueError(f"the strategy {kind} is not understood, only target-value and threshold")
    if source not in ("prometheus", "nomad-apm"):
        raise ValueError(f"the source {source} is not understood, only prometheus and nomad-apm")
    if not query or (source == "nomad-apm" and not USAGE_QUERY.fullmatch(query)):
        raise ValueError(f"the query '{query}' is not understood by {source}")
    if "schedule" in keys:
        raise ValueError("schedule is not understood")
    config = _flat(body)
    fields = _target_value(config) if kind == "target-value" else _threshold(config)
    strategy = Strategy(
        query=query,
        is_usage=source == "nomad-apm",
        group=str(keys.pop("group", query)),
        **{name: value for name, value in fields.items() if value is not None},
    )
    return strategy, [*keys, *config]


def _target_value(config: dict[str, Any]) -> dict[str, Any]:
    if (target := _take(config, "target", _finite)) is None:
        raise ValueError("target-value needs a target")
    limits = {key: _take(config, key, _whole) for key in ("max_scale_up", "max_scale_down")}
    return {"target": target, "tolerance": _take(config, "threshold", _finite), **limits}


def _threshold(config: dict[str, Any]) -> dict[str, Any]:
    bounds = {key: _take(config, key, _finite) for key in ("lower_bound", "upper_bound")}
    if all(bound is None for bound in bounds.values()):
        raise ValueError("threshold needs a lower_bound or an upper_bound")
    if len(actions := [key for key in _ACTIONS if key in config]) != 1:
        raise ValueError("threshold needs exactly one of delta, percentage and value")
    return bounds | {
        "action": actions[0],
        "amount": _take(config, actions[0], _finite),
        "trigger": _take(config, "within_bounds_trigger", _whole),
    }


def _take(keys: dict[str, Any], key: str, parse: Callable[[str], Any]) -> Any:
    if (value := keys.pop(key, None)) is None:
        return None
    try:
        return parse(str(value))
    except ValueError:
        raise ValueError(f"{key} = {value} is not understood") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def _whole(text: str) -> int:
    return round(_finite(text))


def _flat(block: Any) -> dict[str, Any]:
    """HCL gives each block as a list of objects, and a job in JSON may give just one."""
    parts = block if isinstance(block, list) else [block]
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def _ignored(key: str) -> str:
    return f"{key} is ignored: {_WHY_IGNORED.get(key, 'it is not understood')}"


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
