"""Scaling policies, and how a pool's `scale` key writes one."""

from typing import Any, Literal

from msgspec import Struct

from yurt.spec import units
from yurt.spec.document import Node
from yurt.spec.kinds import NAME, Kind, Scope, as_mapping, map_of, one_of, record, scalar

DEFAULT_STABILIZATION = 300.0  # For a policy with a target.


class Usage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Percentages of what the members reserve, of CPU or of memory."""

    out_above: float | None = None
    in_below: float | None = None
    target: float | None = None

    def __bool__(self) -> bool:
        return bool(self.out_above or self.in_below or self.target)


class QueryCheck(Struct, frozen=True, kw_only=True):
    query: str
    above: bool  # Fires above `value`, or else below it.
    value: float
    direction: Literal["in", "out"]
    enabled: bool = True


class Demand(Struct, frozen=True, kw_only=True):
    """A query for the whole load, which has a value even when there are no members."""

    query: str
    per_member: float


class Strategy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A check of the Nomad Autoscaler: `target-value` if it has a target, and else `threshold`."""

    query: str = ""
    is_usage: bool = False  # The query is of its allocations, such as avg_cpu, not for Prometheus.
    problem: str | None = None  # It is not understood, so its signal is always unknown.
    group: str = ""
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
    """Its defaults are Sherpa's."""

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
    cooldown_out: float | None = None  # Before a scale-out, if that differs.

    @property
    def needs_usage(self) -> bool:
        return bool(self.cpu or self.memory) or any(x.is_usage for x in self.strategies.values())

    @property
    def window(self) -> float:
        """How long a lower count must have been enough before scaling in."""
        if self.stabilization is not None:
            return self.stabilization
        return DEFAULT_STABILIZATION if self.demand or self.cpu.target or self.memory.target else 0

    @property
    def queries(self) -> set[str]:
        found = {check.query for check in self.checks.values() if check.enabled}
        found |= {x.query for x in self.strategies.values() if not (x.is_usage or x.problem)}
        return found | {self.demand.query} if self.demand else found

    @property
    def can_wake(self) -> bool:
        """Whether anything could bring it back from zero."""
        return bool(self.demand) or any(
            each.enabled and each.direction == "out" for each in self.checks.values()
        )


def _number(text: str) -> float:
    if not units.is_number(bare := text.removesuffix("%").strip().removeprefix("-")):
        raise ValueError(f"'{text}' is not a number")
    return -float(bare) if text.startswith("-") else float(bare)


def _positive(text: str) -> float:
    if (number := _number(text)) <= 0:
        raise ValueError(f"'{text}' is not above 0")
    return number


_POSITIVE, _COUNT, _DURATION = (
    scalar(_positive),
    scalar(units.parse_count),
    scalar(units.parse_duration),
)
_USAGE = record(dict.fromkeys(Usage.__struct_fields__, _POSITIVE))
_CHECK = record(
    {
        "query": NAME,
        "above": scalar(_number),
        "below": scalar(_number),
        "action": one_of("in", "out"),
    },
    required=("query",),
)
_DEMAND = record({"query": NAME, "per_member": _POSITIVE}, required=("query",))


def _read_check(scope: Scope, node: Node, label: str) -> QueryCheck:
    values = _CHECK.read(scope, node, label)
    if (above := "above" in as_mapping(node).values) == ("below" in as_mapping(node).values):
        raise ValueError("give exactly one of above and below")
    return QueryCheck(
        query=values.get("query", ""),
        above=above,
        value=values.get("above" if above else "below", 0.0),
        direction=values.get("action", "out" if above else "in"),
    )


_SCALE = record(
    {
        "min": scalar(units.parse_member_count),
        "max": scalar(units.parse_member_count),
        "cooldown": _DURATION,
        "step_out": _COUNT,
        "step_in": _COUNT,
        "cpu": _USAGE,
        "memory": _USAGE,
        "checks": map_of(Kind(_read_check, _CHECK.schema)),
        "demand": _DEMAND,
        "stabilization": _DURATION,
    },
    required=("max",),
)


def _read_scale(scope: Scope, node: Node, label: str) -> ScalingPolicy:
    faults_before = len(scope.faults)
    values: dict[str, Any] = {"min": 1, "cooldown": 60.0} | _SCALE.read(scope, node, label)
    values |= {name: Usage(**values[name]) for name in ("cpu", "memory") if name in values}
    if "demand" in values:
        values["demand"] = Demand(**{"query": "", "per_member": 1.0} | values["demand"])
    policy = ScalingPolicy(**values)
    if len(scope.faults) == faults_before:
        if policy.min > policy.max:
            raise ValueError(f"min ({policy.min}) is above max ({policy.max})")
        if policy.min == 0 and (policy.cpu or policy.memory) and not policy.can_wake:
            raise ValueError(
                "with no members there is no CPU or memory to measure; add 'demand', or raise min"
            )
    return policy


SCALE = Kind(_read_scale, _SCALE.schema).described("In place of count: follow the load.")
