"""The votes of the Nomad Autoscaler's `target-value` and `threshold` strategies."""

from collections.abc import Iterator, Mapping

from yurt.model.scaling import Reading, Strategy
from yurt.policy.scaling.signals import Vote, no_data, whole_members


def streaks_of(
    strategies: Mapping[str, Strategy], readings: Mapping[str, Reading], before: Mapping[str, int]
) -> dict[str, int]:
    """For each threshold, how many evaluations in a row have found it within its bounds."""
    return {
        name: before.get(name, 0) + 1
        for name, each in strategies.items()
        if each.target is None
        and (value := readings.get(each.query, Reading()).value) is not None
        and (each.lower_bound is None or value >= each.lower_bound)
        and (each.upper_bound is None or value < each.upper_bound)
    }


def strategy_votes(
    strategies: Mapping[str, Strategy],
    readings: Mapping[str, Reading],
    streaks: Mapping[str, int],
    count: int,
) -> Iterator[Vote]:
    fired = {name for name, streak in streaks.items() if streak >= strategies[name].trigger}
    decided = {strategies[name].group for name in fired}
    for name, each in strategies.items():
        reading = (
            Reading(problem=each.problem) if each.problem else readings.get(each.query, Reading())
        )
        if reading.problem or reading.value is None:
            yield no_data(name, reading, count)
        if (value := reading.value) is None:
            continue
        if each.target is not None:
            needed = _for_target(each, value, reading.members or count)
            says = f"{name} {value:g} needs {needed} for a target of {each.target:g}"
            yield Vote(name, value, each.target, needed, says)
            continue
        bound = each.upper_bound if each.lower_bound is None else each.lower_bound
        stepped = _stepped(each, count)
        if name in fired:
            yield Vote(name, value, bound, stepped, f"{name} {value:g} is {_bounds(each)}")
            continue
        where = (
            f"has been {_bounds(each)} {streaks[name]} of {each.trigger} times"
            if name in streaks
            else f"is not {_bounds(each)}"
        )
        # As ever, a check that would scale in and does not is a vote to stay.
        stays = stepped < count and each.group not in decided
        yield Vote(name, value, bound, count if stays else None, f"{name} {value:g} {where}")


def _bounds(strategy: Strategy) -> str:
    bounds = (("at least", strategy.lower_bound), ("below", strategy.upper_bound))
    return " and ".join(f"{words} {bound:g}" for words, bound in bounds if bound is not None)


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
