"""How many members a group should have.

Each signal votes for a count, or abstains. The highest vote wins, so any signal can scale out,
and scaling in needs all of them. A signal with no data votes to stay.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.model.scaling import Reading, ScalingPolicy, Usage

TOLERANCE = 0.1  # Usage within this fraction of its target changes nothing.
_DELAYS = (PoolWhy.COOLDOWN, PoolWhy.STABILIZATION)
_SATISFIED = (PoolWhy.SIGNALS, PoolWhy.MINIMUM, PoolWhy.ABSENT)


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


class Situation(Struct, frozen=True, kw_only=True):
    count: int
    cpu: Reading = Reading()
    memory: Reading = Reading()
    queries: Mapping[str, Reading] = {}
    votes: Sequence[Vote] = ()  # The votes of checks that the caller has evaluated.
    last_scaled: float | None = None
    blocked: PoolReason | None = None  # Why nothing may change now, such as a deployment.
    may_drop_pending: bool = False  # Pending members may go even while it is blocked.
    pending: int = 0  # Members that have found no room. They are not measured.
    why_pending: str | None = None
    bounds: tuple[int, int, str] | None = None  # Bounds that outrank any policy, and their owner.
    wishes: Sequence[tuple[float, int]] = ()  # The wishes of the previous decision.


class ScalingDecision(Struct, frozen=True, kw_only=True):
    time: float
    count: int
    desired: int
    reason: PoolReason
    votes: list[Vote] = []
    wishes: list[tuple[float, int]] = []  # Recent desired counts, for the stabilization window.

    @property
    def is_held(self) -> bool:
        """Whether anything but time keeps the count from what is needed."""
        return self.desired == self.count and self.reason.kind not in _DELAYS + _SATISFIED

    @property
    def delay(self) -> PoolWhy | None:
        kind = self.reason.kind
        return kind if self.desired == self.count and kind in _DELAYS else None

    @property
    def unknowns(self) -> set[str]:
        return {vote.says for vote in self.votes if vote.value is None}


def decide(policy: ScalingPolicy, situation: Situation, now: float) -> ScalingDecision:
    count, votes = situation.count, [*_votes(policy, situation), *situation.votes]
    policy, owner = _bounded(policy, situation)
    counts = [vote.count for vote in votes if vote.count is not None]
    wish = max(counts, default=count)
    reason = reasons.signals(vote.says for vote in votes if vote.count == wish or not counts)
    desired = min(max(wish, policy.min), policy.max)
    # With no history yet, the window starts at the present count, which delays a scale-in.
    wishes = [
        (at, earlier)
        for at, earlier in situation.wishes or [(now, count)]
        if 0 <= now - at < policy.window and earlier > desired
    ]
    wishes.append((now, desired))

    def verdict(target: int, why: PoolReason) -> ScalingDecision:
        return ScalingDecision(
            time=now, count=count, desired=target, reason=why, votes=votes, wishes=wishes
        )

    if not policy.enabled:
        return verdict(count, reasons.DISABLED)
    if policy.min > policy.max:
        return verdict(count, reasons.bad_bounds(policy.min, policy.max))
    if not policy.min <= count <= policy.max:
        reason = reasons.outside(count, policy.min, policy.max, owner, reason)
    elif desired != wish:
        reason = reasons.bounded(wish, desired, owner, reason)
    # A block is the better reason, since it outlasts the window.
    is_blocked = situation.blocked and not (situation.may_drop_pending and situation.pending)
    steady = desired if is_blocked else min(wishes[0][1], count, policy.max)
    if steady > desired:
        desired, reason = steady, reasons.stabilizing(steady, policy.window, reason)
    if desired == count:
        if situation.pending:
            reason = reasons.members_pending(situation.why_pending, reason)
        return verdict(count, reason)
    if situation.blocked:
        if is_blocked or desired > count:
            return verdict(count, reasons.blocked(situation.blocked, desired, reason))
        desired = max(desired, count - situation.pending)
    if left := cooldown_left(policy, situation.last_scaled, now, out=desired > count):
        return verdict(count, reasons.cooling_down(left, desired, reason))
    return verdict(desired, reason)


def _bounded(policy: ScalingPolicy, situation: Situation) -> tuple[ScalingPolicy, str | None]:
    """The policy within the situation's bounds, and their owner if they have changed it."""
    if not situation.bounds or policy.min > policy.max:
        return policy, None
    low, high, owner = situation.bounds
    least, most = (min(max(bound, low), high) for bound in (policy.min, policy.max))
    is_same = (least, most) == (policy.min, policy.max)
    return replace(policy, min=least, max=most), None if is_same else owner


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
    if policy.cpu and count:
        yield from _usage_votes(policy, "cpu", policy.cpu, situation.cpu, situation)
    if policy.memory and count:
        yield from _usage_votes(policy, "memory", policy.memory, situation.memory, situation)
    for name, check in policy.checks.items():
        if not check.enabled:
            continue
        reading = situation.queries.get(check.query, Reading())
        if (value := reading.value) is None:
            yield no_data(name, reading, count)
            continue
        fires = value > check.value if check.above else value < check.value
        if check.direction == "out":
            wish = count + policy.step_out if fires else None
        else:
            wish = count - policy.step_in if fires else count
        says = reasons.compared(name, value, check.value, "", above=check.above)
        yield Vote(name, value, check.value, wish, says)
    if demand := policy.demand:
        reading = situation.queries.get(demand.query, Reading())
        if reading.value is None:
            yield no_data("demand", reading, count)
        else:
            needed = whole_members(reading.value / demand.per_member)
            says = reasons.for_demand(reading.value, demand.per_member, needed)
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

    def vote(bound: float, wish: int | None, *, above: bool) -> Vote:
        says = reasons.compared(name, value, bound, "%", above=above)
        return Vote(name, value, bound, wish, says)

    if usage.out_above and value > usage.out_above:
        step = 0 if situation.pending else policy.step_out
        yield vote(usage.out_above, count + step, above=True)
    elif usage.in_below:
        step = policy.step_in if value < usage.in_below else 0
        yield vote(usage.in_below, running - step, above=False)
    elif usage.out_above:
        yield vote(usage.out_above, None, above=True)
    if usage.target:
        ratio = value / usage.target
        needed = max(1, whole_members((reading.members or count) * ratio))
        if abs(ratio - 1) <= TOLERANCE:
            needed = running
        # Even an idle member uses something, which alone must not keep the last one.
        leaves_it_to_demand = policy.demand and needed == 1 and ratio < 1
        says = reasons.for_target(name, value, usage.target, "%", needed)
        yield Vote(name, value, usage.target, None if leaves_it_to_demand else needed, says)
