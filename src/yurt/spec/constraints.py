"""Constraints over node attributes, with Nomad's operators."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from yurt.errors import suggest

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
_FORM = re.compile(r"(\$\{[^}\s]+\}|[\w./-]+)\s*([=!<>~]+|\b[a-z_]+\b)\s*(.*)", re.DOTALL)
_VERSION_CLAUSE = re.compile(r"\s*(~>|>=|<=|!=|=|>|<)?\s*v?([0-9]{1,9}(?:\.[0-9]{1,9})*)\S*\s*")


class Constraint(Struct, frozen=True):
    attribute: str  # attr.kernel.name, meta.class, node.unique.name
    operator: str
    value: str = ""

    def __str__(self) -> str:
        shown = "==" if self.operator == "=" else self.operator
        return f"{self.attribute} {shown} {self.value}".strip()

    def holds(self, attributes: Mapping[str, str]) -> bool:
        actual = attributes.get(self.attribute)
        if actual is None:
            return self.operator in ("!=", "is_not_set")
        match self.operator:
            case "=" | "!=":
                return (actual == self.value) == (self.operator == "=")
            case "is_set" | "is_not_set":
                return self.operator == "is_set"
            case "regexp":
                return re.search(self.value, actual) is not None
            case "version" | "semver":
                return all(_version_meets(actual, clause) for clause in self.value.split(","))
            case "set_contains":
                return _items(self.value) <= _items(actual)
            case "set_contains_any":
                return bool(_items(self.value) & _items(actual))
        try:
            return _ORDERINGS[self.operator](float(actual), float(self.value))
        except ValueError:
            return _ORDERINGS[self.operator](actual, self.value)


def parse_constraint(text: str, *, check_value: bool = True) -> Constraint:
    match = _FORM.fullmatch(text.strip())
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
    if check_value:
        _check_value(name, value)
    return Constraint(attribute, name, value)


def _check_value(name: str, value: str) -> None:
    if name == "regexp":
        try:
            re.compile(value)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"'{value}' is not a regular expression: {error}") from None
    if name in ("version", "semver") and not all(map(_VERSION_CLAUSE.fullmatch, value.split(","))):
        raise ValueError(f"'{value}' is not a version range; write it like '>= 5.10, < 7'")


def _items(text: str) -> set[str]:
    return {item.strip() for item in text.split(",")}


def _version_meets(version: str, clause: str) -> bool:
    have, want = _VERSION_CLAUSE.fullmatch(version), _VERSION_CLAUSE.fullmatch(clause)
    if not have or not want:
        return False
    actual, wanted = ([int(part) for part in match[2].split(".")] for match in (have, want))
    fixed = len(wanted) - 1  # ~> lets only the last given part rise.
    length = max(len(actual), len(wanted))
    actual, wanted = (parts + [0] * (length - len(parts)) for parts in (actual, wanted))
    if want[1] == "~>":
        return actual >= wanted and actual[:fixed] == wanted[:fixed]
    if want[1] in _ORDERINGS:
        return _ORDERINGS[want[1]](actual, wanted)
    return (actual == wanted) == (want[1] != "!=")
