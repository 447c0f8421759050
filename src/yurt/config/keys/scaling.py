"""Scaling policies, and how a pool's `scale` key writes one."""

from typing import Any

from yurt.base import units
from yurt.config.document.kinds import (
    COUNT,
    DURATION,
    MEMBER_COUNT,
    NAME,
    Scope,
    ValueKind,
    as_mapping,
    map_of,
    one_of,
    record,
    scalar,
)
from yurt.config.document.nodes import Node
from yurt.model.scaling import Demand, QueryCheck, ScalingPolicy, Usage


def _number(text: str) -> float:
    if not units.is_number(bare := text.removesuffix("%").strip().removeprefix("-")):
        raise ValueError(f"'{text}' is not a number")
    return -float(bare) if text.startswith("-") else float(bare)


def _positive(text: str) -> float:
    if (number := _number(text)) <= 0:
        raise ValueError(f"'{text}' is not above 0")
    return number


_POSITIVE = scalar(_positive)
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
        "min": MEMBER_COUNT,
        "max": MEMBER_COUNT,
        "cooldown": DURATION,
        "step_out": COUNT,
        "step_in": COUNT,
        "cpu": _USAGE,
        "memory": _USAGE,
        "checks": map_of(ValueKind(_read_check, _CHECK.schema)),
        "demand": _DEMAND,
        "stabilization": DURATION,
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


SCALE = ValueKind(_read_scale, _SCALE.schema).described("In place of count: follow the load.")
