"""How many members a group should have.

Each signal votes for a count, or abstains. The highest vote wins, so any signal can scale out,
and scaling in needs all of them. A signal with no data votes to stay.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from yurt.spec.scaling import ScalingPolicy, Usage
from yurt.spec.units import format_duration

TOLERANCE = 0.1  # Usage within this fraction of its target changes nothing.


class Reading(Struct, frozen=True):
    """A value, or why there is none. With both, the value covers only some of the members."""

    value: float | None = None
    problem: str | None = None
    members: int | None = None  # How many it was measured over.


class Situation(Struct, frozen=True, kw_only=True):
    count: int
    cpu: Reading = Reading()
    memory: Reading = Reading()
    queries: Mapping[str, Reading] = {}
    last_scaled: float | None = None
    blocked: str | None = None  # Why nothing may change now, such as a deployment.
    wishes: Sequence[tuple[float, int]] = ()  # From the previous decision.


class Vote(Struct, frozen=True):
    signal: str
    value: float | None
    threshold: float | None
    count: int | None
    says: str


class Decision(Struct, frozen=True, kw_only=True):
    time: float
    count: int
    desired: int
    reason: str
    votes: list[Vote] = []
    wishes: list[tuple[float, int]] = []  # Recent desired counts, for the stabilization window.


def decide(policy: ScalingPolicy, situation: Situation, now: float) -> Decision:
    count, votes = situation.count, list(_votes(policy, situation))
    counts = [vote.count for vote in votes if vote.count is not None]
    wish = max(counts, default=count)
    deciding = [vote for vote in votes if vote.count == wish or not counts]
    reason = "; ".join(vote.says for vote in deciding) or "it has no checks"
    desired = min(max(wish, policy.min), policy.max)
    # With no history yet, the window starts at the present count, which delays a scale-in.
    earlier = [
        (at, each)
        for at, each in situation.wishes or [(now, count)]
        if 0 <= now - at < policy.window
    ]
    wishes = [*((at, each) for at, each in earlier if each > desired), (now, desired)]

    def verdict(target: int, why: str) -> Decision:
        return Decision(
            time=now, count=count, desired=target, reason=why, votes=votes, wishes=wishes
        )

    if not policy.enabled:
        return verdict(count, "its policy is disabled")
    if policy.min > policy.max:
        return verdict(
            count, f"its minimum ({policy.min}) is above its maximum ({policy.max}); fix the policy"
        )
    if not policy.min <= count <= policy.max:
        reason = f"{count} is outside {policy.min} to {policy.max}; {reason}"
    elif desired != wish:
        reason += f"; the {'maximum' if wish > desired else 'minimum'} is {desired}"
    if (steady := min(wishes[0][1], count, policy.max)) > desired:
        reason += f"; but {steady} were needed within the last {format_duration(policy.window)}"
        desired = steady
    if desired == count:
        return verdict(count, reason)
    if situation.blocked:
        return verdict(count, f"{situation.blocked}; otherwise {desired}, since {reason}")
    if left := cooldown_left(policy, situation.last_scaled, now):
        return verdict(
            count,
            f"cooling down for {format_duration(math.ceil(left))}; then {desired}, since {reason}",
        )
    return verdict(desired, reason)


def cooldown_left(policy: ScalingPolicy, last_scaled: float | None, now: float) -> float:
    # An event far in the future is from a clock that was wrong, and must not hold for ever.
    if last_scaled is None or abs(now - last_scaled) >= policy.cooldown:
        return 0.0
    return min(policy.cooldown, last_scaled + policy.cooldown - now)


def _votes(policy: ScalingPolicy, situation: Situation) -> Iterator[Vote]:
    count = situation.count
    for name, usage, reading in (
        ("cpu", policy.cpu, situation.cpu),
        ("memory", policy.memory, situation.memory),
    ):
        if usage and count:
            yield from _usage_votes(policy, name, usage, reading, count)
    for name, check in policy.checks.items():
        if not check.enabled:
            continue
        reading = situation.queries.get(check.query, Reading())
        side = "above" if check.above else "below"
        if (value := reading.value) is None:
            yield _no_data(name, reading, count)
        elif value > check.value if check.above else value < check.value:
            stepped = (
                count + policy.step_out if check.direction == "out" else count - policy.step_in
            )
            yield Vote(
                name, value, check.value, stepped, f"{name} {value:g} is {side} {check.value:g}"
            )
        else:
            says = f"{name} {value:g} is not {side} {check.value:g}"
            yield Vote(name, value, check.value, count if check.direction == "in" else None, says)
    if demand := policy.demand:
        reading = situation.queries.get(demand.query, Reading())
        if reading.value is None:
            yield _no_data("demand", reading, count)
        else:
            needed = _members(reading.value / demand.per_member)
            says = f"demand {reading.value:g} needs {needed} at {demand.per_member:g} each"
            yield Vote("demand", reading.value, demand.per_member, needed, says)


def _usage_votes(
    policy: ScalingPolicy, name: str, usage: Usage, reading: Reading, count: int
) -> Iterator[Vote]:
    if reading.problem or reading.value is None:
        yield _no_data(name, reading, count)
    if (value := reading.value) is None:
        return
    at = f"{name} {value:.1f}%"
    if usage.out_above and value > usage.out_above:
        yield Vote(
            name,
            value,
            usage.out_above,
            count + policy.step_out,
            f"{at} is above {usage.out_above:g}%",
        )
    elif usage.in_below and value < usage.in_below:
        yield Vote(
            name,
            value,
            usage.in_below,
            count - policy.step_in,
            f"{at} is below {usage.in_below:g}%",
        )
    elif usage.in_below:
        yield Vote(name, value, usage.in_below, count, f"{at} is not below {usage.in_below:g}%")
    elif usage.out_above:
        yield Vote(name, value, usage.out_above, None, f"{at} is not above {usage.out_above:g}%")
    if usage.target:
        ratio = value / usage.target
        needed = (
            count
            if abs(ratio - 1) <= TOLERANCE
            else max(1, _members((reading.members or count) * ratio))
        )
        # Even an idle member uses something, which alone must not keep the last one.
        leaves_it_to_demand = policy.demand and needed == 1 and ratio < 1
        says = f"{at} needs {needed} for a target of {usage.target:g}%"
        yield Vote(name, value, usage.target, None if leaves_it_to_demand else needed, says)


def _no_data(name: str, reading: Reading, count: int) -> Vote:
    return Vote(name, None, None, count, f"{name} is not known: {reading.problem or 'no data'}")


def _members(exact: float) -> int:
    return math.ceil(round(min(max(exact, 0), 1e9), 6))


class Sample(Struct, frozen=True):
    """What one member uses and reserves. The units cancel."""

    cpu: float
    cpu_reserved: float
    memory: float
    memory_reserved: float


def usage_of(samples: Sequence[Sample | str]) -> tuple[Reading, Reading]:
    """A group's CPU and memory. A string says why a member could not be measured."""
    good = [each for each in samples if isinstance(each, Sample)]
    problem = next((each for each in samples if isinstance(each, str)), None)
    if not good:
        return (missing := Reading(problem=problem or "no member is running")), missing
    cpu, cpu_reserved, memory, memory_reserved = map(sum, zip(*map(astuple, good), strict=True))
    return (
        Reading(100 * cpu / (cpu_reserved or math.inf), problem, len(good)),
        Reading(100 * memory / (memory_reserved or math.inf), problem, len(good)),
    )
