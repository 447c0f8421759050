"""Constraints over node attributes, with Nomad's operators."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from yurt.base.errors import suggest
from yurt.model import versions
from yurt.model.go_regexp import compile_go

_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ALIASES = {"==": "=", "is": "=", "not": "!=", "set_contains_all": "set_contains"}
_UNARY = ("is_set", "is_not_set")
_OPERATORS = ("=", "!=", *_ORDERINGS, "regexp", "version", "semver", "set_contains")
_OPERATORS += ("set_contains_any", *_UNARY)
_FORM = r"(?s)(\$\{[^}\s]+\}|[\w./-]+)\s*([=!<>~]+|\b[a-z_]+\b)\s*(.*)"
_DECIMAL = r"(?ai)[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)|nan"
_HEXADECIMAL = r"(?ai)[-+]?0x([0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)p[-+]?[0-9]+"


class Constraint(Struct, frozen=True):
    attribute: str  # attr.kernel.name, meta.class, node.unique.name
    operator: str
    value: str = ""

    def __str__(self) -> str:
        shown = "==" if self.operator == "=" else self.operator
        return f"{self.attribute} {shown} {self.value}".strip()

    def holds(self, attributes: Mapping[str, str]) -> bool:
        actual = attributes.get(self.attribute)
        return is_met(actual, self.operator, resolve(self.value, attributes))

    def holds_for_the_release(self, actual: str) -> bool:
        """Judge by the numbers alone, as people mean it: a kernel 6.1.0-13-amd64 is 6.1.0."""
        numbers, bounds = (re.sub(r"(?<=[0-9])[^0-9.,][^,]*", "", x) for x in (actual, self.value))
        return self.operator in ("version", "semver") and is_met(numbers, "version", bounds)

    def advice(self, attributes: Mapping[str, str]) -> str:
        """The end of a refusal, from its semicolon, where the cause is not plain to see; or ""."""
        if self.operator not in ("version", "semver"):
            return ""
        if not (clauses := versions.parse_range(self.value, self.operator)):
            if "~>" in self.value and (clauses := versions.parse_range(self.value, "version")):
                return f"; 'semver' has no '~>', so write '{self._as_semver(clauses)}'"
            return f"; Nomad rejects the range '{self.value}', so write it like '>= 5.10, < 7'"
        if (actual := attributes.get(self.attribute)) is None:
            return ""
        if not (version := versions.parse_version(actual)):
            return f"; Nomad cannot read {actual} as a version, so match it with 'regexp'"
        if not versions.is_kept_out_as_prerelease(version, clauses, self.operator):
            return ""
        better = self._as_semver(clauses)
        fix = f"write '{better}'" if better.holds(attributes) else "match it with 'regexp'"
        return f"; Nomad takes {actual} for a prerelease, which is outside that range, so {fix}"

    def _as_semver(self, clauses: versions.Range) -> "Constraint":
        return Constraint(self.attribute, "semver", versions.as_semver(clauses))


def resolve(target: str, attributes: Mapping[str, str]) -> str | None:
    """One side of a constraint: an attribute if it is written ${NAME}, and else itself."""
    return attributes.get(target[2:].removesuffix("}")) if target.startswith("${") else target


def is_met(left: str | None, name: str, right: str | None) -> bool:
    """A side is None for an attribute that is not set. An unknown operator is left to Nomad."""
    name = _ALIASES.get(name, name)
    if name not in _OPERATORS:
        return True
    if name in _UNARY:
        return (left is not None) == (name == "is_set")
    if name == "!=":
        return (left or "") != (right or "")
    if left is None or right is None:
        return False
    match name:
        case "=":
            return left == right
        case "regexp":
            return not (pattern := compile_go(right)) or pattern.search(left) is not None
        case "version" | "semver":
            version, clauses = versions.parse_version(left), versions.parse_range(right, name)
            return bool(version and clauses and versions.is_within(version, clauses, name))
        case "set_contains":
            return _items(right) <= _items(left)
        case "set_contains_any":
            return bool(_items(right) & _items(left))
    for parse in (versions.parse_int64, _parse_float):
        if None not in (numbers := (parse(left), parse(right))):
            return _ORDERINGS[name](*numbers)
    return _ORDERINGS[name](left, right)


def parse_constraint(text: str, *, check_value: bool = True) -> Constraint:
    match = re.fullmatch(_FORM, text.strip())
    if not match:
        raise ValueError(f"'{text}' is not LEFT OP RIGHT; write it like 'meta.class == build'")
    attribute = match[1].removeprefix("${").removesuffix("}")
    if not attribute.startswith(("attr.", "meta.", "node.")):
        attribute = f"attr.{attribute}"
    name, value = _ALIASES.get(match[2], match[2]), match[3]
    if name not in _OPERATORS:
        raise ValueError(f"unknown operator '{name}'; {suggest(name, ('==', *_OPERATORS[1:]))}")
    if bool(value) == (name in _UNARY):
        raise ValueError(f"'{match[2]}' takes {'no' if value else 'a'} value on its right")
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    constraint = Constraint(attribute, name, value)
    if check_value:
        _check_value(constraint)
    return constraint


def _check_value(constraint: Constraint) -> None:
    name, value = constraint.operator, constraint.value
    if name == "regexp" and not compile_go(value):
        try:
            re.compile(value)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"'{value}' is not a regular expression: {error}") from None
    if name in ("version", "semver") and not versions.parse_range(value, name):
        raise ValueError(f"'{value}' is not a version range{constraint.advice({})}")


def _items(text: str) -> set[str]:
    return {item.strip() for item in text.split(",")}


def _parse_float(text: str) -> float | None:
    """Parse as Go does: with no spaces, in hexadecimal too, and not if it overflows."""
    digit = "[0-9a-fx]" if "x" in text.lower() else "[0-9]"
    text = re.sub(f"(?ai)(?<={digit})_(?={digit})", "", text)
    if re.fullmatch(_DECIMAL, text):
        number = float(text)
        return None if math.isinf(number) and "inf" not in text.lower() else number
    try:
        return float.fromhex(text) if re.fullmatch(_HEXADECIMAL, text) else None
    except OverflowError:
        return None
