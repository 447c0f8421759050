"""How many members a group should have.

Each signal votes for a count, or abstains. The highest vote wins, so any signal can scale out,
and scaling in needs all of them. A signal with no data votes to stay.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.units import format_duration
from yurt.model.scaling import Reading, ScalingPolicy, Usage
from yurt.policy.scaling.signals import Vote, no_data, whole_members
from yurt.policy.scaling.strategies import strategy_votes, streaks_of

TOLERANCE = 0.1  # Usage within this fraction of its target changes nothing.


class Situation(Struct, frozen=True, kw_only=True):
    count: int
    cpu: Reading = Reading()
    memory: Reading = Reading()
    queries: Mapping[str, Reading] = {}
    last_scaled: float | None = None
    blocked: str | None = None  # Why nothing may change now, such as a deployment.
    may_drop_pending: bool = False  # Even while it is blocked.
    pending: int = 0  # Members that have found no room. They are not measured.
    why_pending: str | None = None
    bounds: tuple[int, int, str] | None = None  # Stricter than any policy, and whose they are.
    # From the previous decision:
    wishes: Sequence[tuple[float, int]] = ()
    streaks: Mapping[str, int] = {}


class Decision(Struct, frozen=True, kw_only=True):
    time: float
    count: int
    desired: int
    reason: str
    votes: list[Vote] = []
    wishes: list[tuple[float, int]] = []  # Recent desired counts, for the stabilization window.
    streaks: dict[str, int] = {}
    hold: str | None = None  # What keeps it from the count that it needs, other than time.
    delay: Literal["cooldown", "stabilization"] | None = None


def decide(policy: ScalingPolicy, situation: Situation, now: float) -> Decision:
    count, votes = situation.count, list(_votes(policy, situation))
    streaks = streaks_of(policy.strategies, situation.queries, situation.streaks)
    votes += strategy_votes(policy.strategies, situation.queries, streaks, count)
    policy, whose = _bounded(policy, situation)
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

    def verdict(target: int, why: str, hold: str | None = None) -> Decision:
        decision = Decision(time=now, count=count, desired=target, reason=why, hold=hold)
        return replace(decision, votes=votes, wishes=wishes, streaks=streaks)

    if not policy.enabled:
        return verdict(count, "its policy is disabled", "its policy is disabled")
    if policy.min > policy.max:
        fault = f"its minimum ({policy.min}) is above its maximum ({policy.max}); fix the policy"
        return verdict(count, fault, fault)
    if not policy.min <= count <= policy.max:
        reason = f"{count} is outside {policy.min} to {policy.max}{whose}; {reason}"
    elif desired != wish:
        reason += f"; the {'maximum' if wish > desired else 'minimum'} is {desired}{whose}"
    # A block is the better reason, since it outlasts the window.
    is_blocked = situation.blocked and not (situation.may_drop_pending and situation.pending)
    steady = desired if is_blocked else min(wishes[0][1], count, policy.max)
    if is_steadied := steady > desired:
        window = format_duration(policy.window)
        reason += f"; but it keeps {steady} until fewer have been enough for {window}"
        desired = steady
    if desired == count:
        if situation.pending:
            hold = f"some members are pending: {situation.why_pending}"
            return verdict(count, f"{reason}; {hold}", hold)
        if is_steadied:
            return replace(verdict(count, reason), delay="stabilization")
        return verdict(count, reason, f"its maximum is {count}{whose}" if wish > count else None)
    if situation.blocked:
        if is_blocked or desired > count:
            why = f"{situation.blocked}; otherwise {desired}, since {reason}"
            return verdict(count, why, situation.blocked)
        desired = max(desired, count - situation.pending)
    if left := cooldown_left(policy, situation.last_scaled, now, out=desired > count):
        why = f"cooling down for {format_duration(math.ceil(left))}; then {desired}, since {reason}"
        return replace(verdict(count, why), delay="cooldown")
    return verdict(desired, reason)


def _bounded(policy: ScalingPolicy, situation: Situation) -> tuple[ScalingPolicy, str]:
    """With words to follow a bound, if it is not the policy's own."""
    if not situation.bounds or policy.min > policy.max:
        return policy, ""
    low, high, whose = situation.bounds
    least, most = (min(max(each, low), high) for each in (policy.min, policy.max))
    is_same = (least, most) == (policy.min, policy.max)
    return replace(policy, min=least, max=most), "" if is_same else f", by {whose}"


def cooldown_left(
    policy: ScalingPolicy, last_scaled: float | None, now: float, *, out: bool = False
) -> float:
    cooldown = policy.cooldown_out if out and policy.cooldown_out is not None else policy.cooldown
    # An event far in the future is from a clock that was wrong, and must not hold for ever.
    if last_scaled is None or abs(now - last_scaled) >= cooldown:
        return 0.0
    return min(cooldown, last_scaled + cooldown - now)


def _votes(policy: ScalingPolicy, situation: Situation) -> Iterator[Vote]:
    count = situation.count
    for name, usage, reading in (
        ("cpu", policy.cpu, situation.cpu),
        ("memory", policy.memory, situation.memory),
    ):
        if usage and count:
            yield from _usage_votes(policy, name, usage, reading, situation)
    for name, check in policy.checks.items():
        if not check.enabled:
            continue
        reading = situation.queries.get(check.query, Reading())
        side = "above" if check.above else "below"
        if (value := reading.value) is None:
            yield no_data(name, reading, count)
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
            yield no_data("demand", reading, count)
        else:
            needed = whole_members(reading.value / demand.per_member)
            says = f"demand {reading.value:g} needs {needed} at {demand.per_member:g} each"
            yield Vote("demand", reading.value, demand.per_member, needed, says)


def _usage_votes(
    policy: ScalingPolicy, name: str, usage: Usage, reading: Reading, situation: Situation
) -> Iterator[Vote]:
    count = situation.count
    running = count - situation.pending  # If these are enough, the others need not wait for room.
    if reading.problem or reading.value is None:
        yield no_data(name, reading, count)
    if (value := reading.value) is None:
        return
    at = f"{name} {value:.1f}%"
    if usage.out_above and value > usage.out_above:
        yield Vote(
            name,
            value,
            usage.out_above,
            count if situation.pending else count + policy.step_out,
            f"{at} is above {usage.out_above:g}%",
        )
    elif usage.in_below and value < usage.in_below:
        yield Vote(
            name,
            value,
            usage.in_below,
            running - policy.step_in,
            f"{at} is below {usage.in_below:g}%",
        )
    elif usage.in_below:
        yield Vote(name, value, usage.in_below, running, f"{at} is not below {usage.in_below:g}%")
    elif usage.out_above:
        yield Vote(name, value, usage.out_above, None, f"{at} is not above {usage.out_above:g}%")
    if usage.target:
        ratio = value / usage.target
        needed = (
            running
            if abs(ratio - 1) <= TOLERANCE
            else max(1, whole_members((reading.members or count) * ratio))
        )
        # Even an idle member uses something, which alone must not keep the last one.
        leaves_it_to_demand = policy.demand and needed == 1 and ratio < 1
        says = f"{at} needs {needed} for a target of {usage.target:g}%"
        yield Vote(name, value, usage.target, None if leaves_it_to_demand else needed, says)
