"""Reads and evaluates a group's `scaling` block as the Nomad Autoscaler does."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from yurt.base import units
from yurt.base.errors import suggest
from yurt.model.reasons import members as reasons
from yurt.model.scaling import Reading, ScalingPolicy, Strategy
from yurt.policy.scaling.decide import MemberUse, Vote, measured, no_data, whole_members
from yurt.scaling.groups.written import Written

DEFAULT_COOLDOWN = 300.0
_ACTIONS = ("delta", "percentage", "value")
_ON_ERROR = "a check that fails always forbids scaling in, and nothing else"
_ON_WINDOW = "a query is asked once in each evaluation, and usage is the mean since the last"
# The Nomad Autoscaler's settings for which yurt has one fixed way.
_POLICY_IGNORES = {
    "evaluation_interval": "all policies share --autoscaler-evaluation-interval",
    "on_check_error": _ON_ERROR,
}
_CHECK_IGNORES = {
    "query_window": _ON_WINDOW,
    "query_window_offset": _ON_WINDOW,
    "on_error": _ON_ERROR,
}
_COOLDOWNS = ("cooldown", "cooldown_on_scale_up")
_STEP_LIMITS = ("max_scale_up", "max_scale_down")
_STRATEGY_KEYS = {
    "target-value": ("target", "threshold", *_STEP_LIMITS),
    "threshold": ("lower_bound", "upper_bound", "within_bounds_trigger", *_ACTIONS),
    "pass-through": _STEP_LIMITS,
}
USAGE_QUERY = re.compile(r"(avg|sum|min|max)_(cpu|memory)(-allocated)?")


def policy_from_block(block: dict[str, Any] | None) -> Written | None:
    """A check with an error is a signal that is never known. Any other error refuses the policy."""
    if not (block and (keys := _flat(block.get("Policy")))):
        return None
    errors = _unknown(keys, ["check", "target", *_COOLDOWNS, *_POLICY_IGNORES])
    targets = _flat(keys.get("target")).keys() - {"nomad-target"}
    errors += [f"the target {name} is not understood" for name in sorted(targets)]
    durations = {}
    for key in _COOLDOWNS:
        try:
            durations[key] = _parsed(keys, key, units.parse_duration)
        except ValueError as error:
            errors.append(str(error))
    is_refused, strategies, warnings = bool(errors), {}, _ignored(keys, _POLICY_IGNORES)
    for name, body in _flat(keys.get("check")).items():
        check = _flat(body)
        warnings += [f"check {name}: {text}" for text in _ignored(check, _CHECK_IGNORES)]
        try:
            strategies[name] = _strategy(check)
        except ValueError as error:
            strategies[name] = Strategy(problem=f"{error}, so the group is never scaled in")
            errors.append(f"check {name}: {error}")
    cooldown = durations.get("cooldown")
    policy = ScalingPolicy(
        enabled=block.get("Enabled") is not False,
        min=block.get("Min") or 0,
        max=block["Max"],
        cooldown=DEFAULT_COOLDOWN if cooldown is None else cooldown,
        cooldown_out=durations.get("cooldown_on_scale_up"),
        strategies=strategies,
    )
    if not policy.enabled:
        return Written(policy)
    return Written(None if is_refused else policy, errors, warnings)


def _strategy(keys: dict[str, Any]) -> Strategy:
    """Raises ValueError."""
    source, query = keys.get("source") or "nomad-apm", str(keys.get("query", ""))
    kinds = _flat(keys.get("strategy"))
    if len(kinds) != 1:
        raise ValueError("it needs exactly one strategy")
    ((kind, body),) = kinds.items()
    if kind not in _STRATEGY_KEYS:
        raise ValueError(f"the strategy {kind} is not understood, only {', '.join(_STRATEGY_KEYS)}")
    if source not in ("prometheus", "nomad-apm"):
        raise ValueError(f"the source {source} is not understood, only prometheus and nomad-apm")
    if not query or (source == "nomad-apm" and not USAGE_QUERY.fullmatch(query)):
        raise ValueError(f"the query '{query}' is not understood by {source}")
    config = _flat(body)
    unknown = _unknown(keys, ["source", "query", "group", "strategy", *_CHECK_IGNORES])
    if unknown := unknown + _unknown(config, _STRATEGY_KEYS[kind]):
        raise ValueError("; ".join(unknown))
    fields = {key: _parsed(config, key, _whole) for key in _STEP_LIMITS}
    if kind == "target-value":
        fields |= _target_value(config)
    elif kind == "threshold":
        fields |= _threshold(config)
    return Strategy(
        query=query,
        is_usage=source == "nomad-apm",
        group=str(keys.get("group", query)),
        passes_through=kind == "pass-through",
        **{name: value for name, value in fields.items() if value is not None},
    )


def _target_value(config: dict[str, Any]) -> dict[str, Any]:
    if (target := _parsed(config, "target", _finite)) is None:
        raise ValueError("target-value needs a target")
    return {"target": target, "tolerance": _parsed(config, "threshold", _finite)}


def _threshold(config: dict[str, Any]) -> dict[str, Any]:
    bounds = {key: _parsed(config, key, _finite) for key in ("lower_bound", "upper_bound")}
    if all(bound is None for bound in bounds.values()):
        raise ValueError("threshold needs a lower_bound or an upper_bound")
    if len(actions := [key for key in _ACTIONS if key in config]) != 1:
        raise ValueError("threshold needs exactly one of delta, percentage and value")
    return bounds | {
        "action": actions[0],
        "amount": _parsed(config, actions[0], _finite),
        "trigger": _parsed(config, "within_bounds_trigger", _whole),
    }


def _parsed(keys: dict[str, Any], key: str, parse: Callable[[str], Any]) -> Any:
    if (value := keys.get(key)) is None:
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
    if (number := _finite(text)) < 0:
        raise ValueError
    return round(number)


def _flat(block: Any) -> dict[str, Any]:
    """HCL gives each block as a list of objects, and a job in JSON may give just one."""
    parts = block if isinstance(block, list) else [block]
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def _unknown(keys: Iterable[str], known: Sequence[str]) -> list[str]:
    return [f"{key} is not understood ({suggest(key, known)})" for key in keys if key not in known]


def _ignored(keys: Iterable[str], causes: Mapping[str, str]) -> list[str]:
    return [f"{key} is ignored: {causes[key]}" for key in keys if key in causes]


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
            if check.passes_through:
                # The Nomad Autoscaler drops the fraction.
                needed = _within_step(check, count, whole_members(value // 1))
                yield Vote(name, value, None, needed, reasons.passed_through(name, value, needed))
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
    if value is None or check.target is not None or check.passes_through:
        return False
    lower, upper = check.lower_bound, check.upper_bound
    return (lower is None or value >= lower) and (upper is None or value < upper)


def _for_target(strategy: Strategy, value: float, count: int) -> int:
    factor = value / strategy.target if strategy.target else value
    if count and abs(factor - 1) <= strategy.tolerance:
        return count
    return _within_step(strategy, count, whole_members((count or 1) * factor))


def _within_step(strategy: Strategy, count: int, needed: int) -> int:
    if strategy.max_scale_up is not None:
        needed = min(needed, count + strategy.max_scale_up)
    if strategy.max_scale_down is not None:
        needed = max(needed, count - strategy.max_scale_down)
    return needed


def _stepped(strategy: Strategy, count: int) -> int:
    amount = strategy.amount
    exact = {"delta": count + amount, "percentage": count * (1 + amount / 100), "value": amount}
    return whole_members(exact[strategy.action])
