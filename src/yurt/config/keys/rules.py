"""Retry rules, and how they are written."""

import re
from collections.abc import Callable
from typing import Any, get_args

from yurt.base import units
from yurt.base.errors import suggest
from yurt.config.document import kinds
from yurt.config.document.kinds import Scope, ValueKind, list_of, map_of, record, scalar
from yurt.config.document.nodes import Node, Scalar, Sequence, as_mapping
from yurt.config.keys.words import ENVIRONMENT
from yurt.config.modifiers import parse_modifier
from yurt.model.rules import Curve, Increase, Rule, Wait
from yurt.model.states import Outcome

_FAILURES = [end.value for end in Outcome if end not in (Outcome.OK, Outcome.CANCELLED)]


def _parse_cause(text: str) -> Outcome | tuple[int, int]:
    if text in _FAILURES:
        return Outcome(text)
    match = re.fullmatch(r"([0-9]{1,18})(?:\s*(?:-|\.\.)\s*([0-9]{1,18}))?", text.strip())
    if not match:
        raise ValueError(
            f"'{text}' is not a failure, a code or a range like 130-145; {suggest(text, _FAILURES)}"
        )
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise ValueError(f"the range '{text}' is empty; did you mean {high}-{low}?")
    if high == 0:
        raise ValueError("0 is success, which is never retried")
    return low, high


def _parse_jitter(text: str) -> float:
    if text.lower() in ("true", "false"):
        return 0.5 if units.parse_flag(text) else 0.0
    number = text.removesuffix("%").strip()
    if units.is_number(number) and (share := float(number) / (100 if "%" in text else 1)) <= 1:
        return share
    raise ValueError(f"'{text}' is not a share of the wait; write it like 20% or 0.2")


def _parse_pattern(text: str) -> str:
    try:
        return re.compile(kinds.not_blank(text)).pattern
    except (re.error, OverflowError) as error:
        raise ValueError(f"'{text}' is not a regular expression: {error}") from None


def _step(parse: Callable[[str], float], *, rising: bool) -> ValueKind:
    values_kind = list_of(scalar(parse))

    def read(scope: Scope, node: Node, label: str) -> Increase:
        text = scope.fill(node.text).strip() if isinstance(node, Scalar) else ""
        if text.startswith("+"):
            if (amount := parse(text[1:])) <= 0:
                raise ValueError(f"'{text}' adds nothing")
            return Increase(amount=amount)
        if text.startswith(("x", "X")):
            number = text[1:].strip()
            if not units.is_number(number) or float(number) <= (1 if rising else 0):
                raise ValueError(f"'{text}' is not a factor above {int(rising)}, such as x1.5")
            return Increase(factor=float(number))
        if not (node.items if isinstance(node, Sequence) else text):
            raise ValueError("expected a factor like x2, a step with +, or a list of values")
        values = values_kind.read(scope, node, label)
        if list(values) != sorted(set(values)):
            raise ValueError("the values must rise")
        return Increase(values=values)

    return ValueKind(read, values_kind.schema)


_CURVE = record(
    {
        "curve": kinds.one_of(*get_args(Curve)),
        "base": kinds.DURATION,
        "max": kinds.DURATION,
        "jitter": scalar(_parse_jitter),
    },
    required=("base",),
)


def _read_wait(scope: Scope, node: Node, label: str) -> Wait:
    if isinstance(node, Scalar):
        return Wait(base=kinds.DURATION.read(scope, node, label))
    return Wait(**_CURVE.read(scope, node, label))


_RULE = record(
    {
        "when": list_of(scalar(_parse_cause)).described("Outcomes, codes and ranges of codes."),
        "output": scalar(_parse_pattern).described("A regular expression for the end of the log."),
        "attempts": kinds.COUNT.described("Tries in all; 1 means never retry."),
        "wait": ValueKind(_read_wait, {"anyOf": [kinds.DURATION.schema, _CURVE.schema]}),
        "then": kinds.one_of("fail", "pause").described("What to do when the tries are spent."),
        "memory": _step(units.parse_size, rising=True),
        "memory_per_cpu": _step(units.parse_size, rising=True),
        "timeout": _step(units.parse_timeout, rising=False),
        "cpu": _step(units.parse_cpu, rising=False),
        "env": ENVIRONMENT,
        "modifier": scalar(parse_modifier).described("An installed Python modifier."),
        "with": map_of(kinds.TEXT).described("Keyword arguments for the modifier."),
    }
)


def _read_rule(scope: Scope, node: Node, label: str) -> Rule:
    if isinstance(node, Scalar):
        raise ValueError("expected a rule, like {when: [exit], attempts: 3}")
    values: dict[str, Any] = _RULE.read(scope, node, label)
    written = as_mapping(node).values
    if not written.keys() & {"when", "output"}:
        raise ValueError("'when' is missing; add it")
    if "memory" in written and "memory_per_cpu" in written:
        raise ValueError("a rule takes memory or memory_per_cpu, not both")
    if "with" in written and "modifier" not in written:
        raise ValueError("'with' needs a 'modifier' to pass its values to")
    if isinstance(when := written.get("when"), Sequence) and not when.items:
        raise ValueError("'when' is empty, so the rule never applies")
    causes = values.pop("when", (Outcome.EXIT,))
    return Rule(
        outcomes=tuple(cause for cause in causes if isinstance(cause, Outcome)),
        codes=tuple(cause for cause in causes if not isinstance(cause, Outcome)),
        pause=values.pop("then", "fail") == "pause",
        options=values.pop("with", {}),
        **values,
    )


_WHEN_OR_OUTPUT = [{"required": ["when"]}, {"required": ["output"]}]
RULES = list_of(ValueKind(_read_rule, _RULE.schema | {"anyOf": _WHEN_OR_OUTPUT}))
