"""Scaling policies as Sherpa writes them: in JSON, and in a group's meta."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from yurt.base.errors import suggest
from yurt.base.units import FALSE_WORDS, TRUE_WORDS
from yurt.model.scaling import Demand, QueryCheck, ScalingPolicy, Usage
from yurt.scaling.groups.written import Written

_COUNTS = {
    "Cooldown": "cooldown",
    "MinCount": "min",
    "MaxCount": "max",
    "ScaleOutCount": "step_out",
    "ScaleInCount": "step_in",
}
_USAGES = {
    "ScaleOutCPUPercentageThreshold": ("cpu", "out_above"),
    "ScaleOutMemoryPercentageThreshold": ("memory", "out_above"),
    "ScaleInCPUPercentageThreshold": ("cpu", "in_below"),
    "ScaleInMemoryPercentageThreshold": ("memory", "in_below"),
    "TargetCPUPercentage": ("cpu", "target"),
    "TargetMemoryPercentage": ("memory", "target"),
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_META_NUMBERS = {
    "sherpa_cooldown": "Cooldown",
    "sherpa_min_count": "MinCount",
    "sherpa_max_count": "MaxCount",
    "sherpa_scale_out_count": "ScaleOutCount",
    "sherpa_scale_in_count": "ScaleInCount",
    "sherpa_scale_out_cpu_percentage_threshold": "ScaleOutCPUPercentageThreshold",
    "sherpa_scale_out_memory_percentage_threshold": "ScaleOutMemoryPercentageThreshold",
    "sherpa_scale_in_cpu_percentage_threshold": "ScaleInCPUPercentageThreshold",
    "sherpa_scale_in_memory_percentage_threshold": "ScaleInMemoryPercentageThreshold",
    "yurt_target_cpu_percentage": "TargetCPUPercentage",
    "yurt_target_memory_percentage": "TargetMemoryPercentage",
    "yurt_demand_per_member": "DemandPerMember",
    "yurt_stabilization_window": "StabilizationWindow",
}
_META_KEYS = ("sherpa_enabled", *_META_NUMBERS, "sherpa_external_checks", "yurt_demand_query")


class _Fields:
    """A JSON object as Go reads one: keys in any case, and null as absent."""

    def __init__(self, value: Any, what: str) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{what} must be a JSON object")
        self._values = {key.lower(): field for key, field in value.items() if field is not None}
        self._written = list(value)
        self._known: dict[str, str] = {}

    def refuse_unread(self) -> None:
        for key in self._written:
            if key.lower() not in self._known:
                fix = suggest(key, self._known.values())
                raise ValueError(f"unknown field '{key:.100}'; {fix}")

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        self._known[key.lower()] = key
        value = self._values.get(key.lower(), default)
        if value is default:
            return value
        fits = type(value) is kind or (kind is float and type(value) is int)
        if not fits or (kind in (int, float) and not abs(value) < 2**63):
            expected = _TYPE_NAMES.get(kind, "an object")
            raise ValueError(f"{key} must be {expected}, not {json.dumps(value)[:60]}")
        return value

    def amount(self, key: str, kind: type) -> Any:
        if (value := self.get(key, kind)) is not None and value < 0:
            raise ValueError(f"{key} must not be negative")
        return value

    def choice(self, key: str, *words: str) -> str:
        if (value := self.get(key, str, "")) not in words:
            raise ValueError(f"{key} must be {' or '.join(words)}, not '{value}'")
        return str(value)


def parse_policy(value: Any, *, in_meta: bool = False) -> ScalingPolicy:
    """Raises ValueError. In meta, 0 is a count, and a policy may have nothing but defaults."""
    fields = _Fields(value, "a group's policy")
    counts = {name: fields.amount(key, int) for key, name in _COUNTS.items()}
    enabled = fields.get("Enabled", bool, False)
    settings = {name: count for name, count in counts.items() if count or (count == 0 and in_meta)}
    if to_zero := fields.get("ScaleToZero", bool):
        settings["min"] = 0
    usages: dict[str, dict[str, float]] = {"cpu": {}, "memory": {}}
    for key, (resource, name) in _USAGES.items():
        usages[resource][name] = fields.amount(key, float)
    query = fields.get("DemandQuery", str)
    per_member = fields.amount("DemandPerMember", float) or 1
    policy = ScalingPolicy(
        enabled=enabled,
        cpu=Usage(**usages["cpu"]),
        memory=Usage(**usages["memory"]),
        checks={
            name: _parse_check(name, check)
            for name, check in fields.get("ExternalChecks", dict, {}).items()
        },
        demand=Demand(query=query, per_member=per_member) if query else None,
        stabilization=fields.amount("StabilizationWindow", float),
        **settings,
    )
    fields.refuse_unread()
    if not (in_meta or enabled or any(counts.values())):
        raise ValueError("please specify non-default scaling policy")
    if to_zero and policy.queries and not policy.can_wake:
        raise ValueError("ScaleToZero needs a DemandQuery or a scale-out check, to come back by")
    return policy


def _parse_check(name: str, value: Any) -> QueryCheck:
    try:
        fields = _Fields(value, "it")
        fields.choice("Provider", "prometheus")
        operator = fields.choice("ComparisonOperator", "greater-than", "less-than")
        action = fields.choice("Action", "scale-in", "scale-out")
        check = QueryCheck(
            enabled=fields.get("Enabled", bool, False),
            query=fields.get("Query", str, ""),
            above=operator == "greater-than",
            value=fields.get("ComparisonValue", float, 0),
            direction="out" if action == "scale-out" else "in",
        )
        fields.refuse_unread()
    except ValueError as error:
        raise ValueError(f"the external check '{name}': {error}") from None
    return check


def parse_job_policy(value: Any) -> dict[str, ScalingPolicy]:
    if not isinstance(value, dict):
        raise ValueError("a job's policy must be a JSON object, with a key for each group")
    policies = {}
    for group, written in value.items():
        try:
            policies[group] = parse_policy(written)
        except ValueError as error:
            raise ValueError(f"{group}: {error}") from None
    return policies


def policy_from_meta(meta: Mapping[str, str] | None) -> Written | None:
    """Any error refuses the policy: a default in place of a bad bound could remove members."""
    meta = meta or {}
    if not any(key.lower().startswith("sherpa_") or key in _META_KEYS for key in meta):
        return None
    enabled, errors = meta.get("sherpa_enabled"), []
    if enabled is None:
        errors.append("sherpa_enabled is missing")
    elif enabled not in TRUE_WORDS + FALSE_WORDS:
        errors.append(f"sherpa_enabled must be true or false, not '{enabled:.60}'")
    document: dict[str, Any] = {"Enabled": enabled in TRUE_WORDS}
    for key, text in meta.items():
        if key == "sherpa_enabled" or not key.lower().startswith(("sherpa_", "yurt_")):
            continue
        try:
            addition = _meta_field(key, text)
            parse_policy(addition, in_meta=True)
        except (ValueError, RecursionError) as error:
            errors.append(f"{key:.100}: {error}")
        else:
            document |= addition
    if errors and enabled not in FALSE_WORDS:
        return Written(None, errors)
    return Written(parse_policy(document, in_meta=True))


def _meta_field(key: str, text: str) -> dict[str, Any]:
    """One key of meta, as a policy in JSON has it. Raises ValueError."""
    if key == "sherpa_external_checks":
        return {"ExternalChecks": _unwrapped(json.loads(text))}
    if key == "yurt_demand_query":
        return {"DemandQuery": text}
    if not (name := _META_NUMBERS.get(key)):
        raise ValueError(f"unknown key; {suggest(key, _META_KEYS)}")
    kind = int if name in _COUNTS else float
    try:
        return {name: kind(text)}
    except ValueError:
        raise ValueError(f"'{text:.60}' is not {_TYPE_NAMES[kind]}") from None


def misplaced_meta(job_meta: Mapping[str, str], group: Mapping[str, Any]) -> Written | None:
    """Nomad passes a job's meta down to its tasks, so it looks as if any level would do."""
    places = {f"the task {task.get('Name')}": task.get("Meta") for task in group["Tasks"]}
    for place, meta in ({"the job": job_meta} | places).items():
        if meta and meta.get("sherpa_enabled") in TRUE_WORDS:
            return Written(None, [f"sherpa_enabled is in the meta of {place}, not of the group"])
    return None


def _unwrapped(checks: Any) -> Any:
    """Sherpa's guide puts the checks inside one more object."""
    match checks:
        case dict() if [key.lower() for key in checks] == ["externalchecks"]:
            (inner,) = checks.values()
            if isinstance(inner, dict) and all(isinstance(part, dict) for part in inner.values()):
                return inner
    return checks


def policy_json(policy: ScalingPolicy) -> dict[str, Any]:
    checks = {
        name: {
            "Enabled": check.enabled,
            "Provider": "prometheus",
            "Query": check.query,
            "ComparisonOperator": "greater-than" if check.above else "less-than",
            "ComparisonValue": _as_go_writes(check.value),
            "Action": f"scale-{check.direction}",
        }
        for name, check in policy.checks.items()
    }
    fields = {
        "Enabled": policy.enabled,
        **{key: getattr(policy, name) for key, name in _COUNTS.items()},
        **{key: getattr(getattr(policy, usage), name) for key, (usage, name) in _USAGES.items()},
        "ScaleToZero": policy.min == 0 or None,
        "DemandQuery": policy.demand and policy.demand.query,
        "DemandPerMember": policy.demand and policy.demand.per_member,
        "StabilizationWindow": policy.stabilization,
        "Strategies": msgspec.to_builtins(policy.strategies) or None,
        "ExternalChecks": checks or None,
    }
    return {key: _as_go_writes(value) for key, value in fields.items() if value is not None}


def _as_go_writes(value: Any) -> Any:
    """Sherpa's command line reads 75 as a threshold, and fails on 75.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
