"""Scaling policies."""

from typing import Literal

from msgspec import Struct

DEFAULT_STABILIZATION = 300.0  # The window of a policy with a target.


class Reading(Struct, frozen=True):
    """A signal's value, or why there is none. With both, the true value may be higher."""

    value: float | None = None
    problem: str | None = None
    members: int | None = None  # How many it was measured over.


class Usage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Percentages of what the members reserve, of CPU or of memory."""

    out_above: float | None = None
    in_below: float | None = None
    target: float | None = None

    def __bool__(self) -> bool:
        return bool(self.out_above or self.in_below or self.target)


class QueryCheck(Struct, frozen=True, kw_only=True):
    query: str
    above: bool  # The check fires above `value`, or else below it.
    value: float
    direction: Literal["in", "out"]
    enabled: bool = True


class Demand(Struct, frozen=True, kw_only=True):
    """A query for the whole load, which has a value even when there are no members."""

    query: str
    per_member: float


class Strategy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A check of the Nomad Autoscaler: `target-value`, `pass-through`, or else `threshold`."""

    query: str = ""
    is_usage: bool = False  # The query is of its allocations, such as avg_cpu, not for Prometheus.
    problem: str | None = None  # Why the check is not understood, and so is always unknown.
    group: str = ""
    passes_through: bool = False  # The query's value is the count.
    target: float | None = None
    tolerance: float = 0.01
    max_scale_up: int | None = None
    max_scale_down: int | None = None
    lower_bound: float | None = None
    upper_bound: float | None = None
    trigger: int = 5
    action: Literal["delta", "percentage", "value"] = "delta"
    amount: float = 0.0


class ScalingPolicy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The defaults are Sherpa's."""

    enabled: bool = True
    min: int = 2
    max: int = 10
    cooldown: float = 180
    step_out: int = 1
    step_in: int = 1
    cpu: Usage = Usage()
    memory: Usage = Usage()
    checks: dict[str, QueryCheck] = {}
    demand: Demand | None = None
    stabilization: float | None = None
    strategies: dict[str, Strategy] = {}
    cooldown_out: float | None = None  # The cooldown before a scale-out, if that differs.

    @property
    def needs_usage(self) -> bool:
        asks = (strategy.is_usage for strategy in self.strategies.values())
        return bool(self.cpu or self.memory) or any(asks)

    @property
    def window(self) -> float:
        """How long a lower count must have been enough before scaling in."""
        if self.stabilization is not None:
            return self.stabilization
        return DEFAULT_STABILIZATION if self.demand or self.cpu.target or self.memory.target else 0

    @property
    def queries(self) -> set[str]:
        found = {check.query for check in self.checks.values() if check.enabled}
        understood = (strategy for strategy in self.strategies.values() if not strategy.problem)
        found |= {strategy.query for strategy in understood if not strategy.is_usage}
        return found | {self.demand.query} if self.demand else found

    @property
    def can_wake(self) -> bool:
        """Whether anything could bring it back from zero."""
        return bool(self.demand) or any(
            check.enabled and check.direction == "out" for check in self.checks.values()
        )
