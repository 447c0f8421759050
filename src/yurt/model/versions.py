"""Versions and their ranges, as Nomad's `version` and `semver` operators judge them."""

import re
from itertools import zip_longest

from msgspec import Struct
from msgspec.structs import replace

_LABEL = r"[A-Za-z0-9~-]+(?:\.[A-Za-z0-9~-]+)*"
_VERSION = re.compile(rf"v?((?>[0-9]+(?:\.[0-9]+)*))((?:{_LABEL})?)(?:\+{_LABEL})?")
_CLAUSE = re.compile(r"(~>|[<>!]=|[<>=])?\s*(.*)", re.DOTALL)
_ACCEPTED = {"=": (0,), "!=": (-1, 1), "<": (-1,), "<=": (-1, 0), ">": (1,), ">=": (0, 1)}


class Version(Struct, frozen=True):
    written: tuple[int, ...]
    suffix: str = ""  # With its hyphen, which `version` does not insist on.

    @property
    def numbers(self) -> tuple[int, ...]:
        return self.written + (0,) * (3 - len(self.written))

    @property
    def prerelease(self) -> str:
        return self.suffix[1:] if re.match(r"-[^.]", self.suffix) else self.suffix

    def __str__(self) -> str:
        return ".".join(map(str, self.written)) + self.suffix


Range = list[tuple[str, Version]]


def parse_int64(text: str) -> int | None:
    match = re.fullmatch(r"([-+]?)0*([0-9]{1,19})", text)
    return number if match and -(2**63) <= (number := int(match[1] + match[2])) < 2**63 else None


def parse_version(text: str) -> Version | None:
    if not (match := _VERSION.fullmatch(text)):
        return None
    parts = match[1].split(".")
    numbers = tuple(number for number in map(parse_int64, parts) if number is not None)
    return Version(numbers, match[2]) if len(numbers) == len(parts) else None


def parse_range(text: str, operator: str) -> Range | None:
    """The clauses, or None if Nomad would reject them. `operator` is `version` or `semver`."""
    clauses = []
    for clause in text.split(","):
        match = _CLAUSE.fullmatch(clause.strip())
        if not (match and (bound := parse_version(match[2]))):
            return None
        lacks_hyphen = bound.suffix and bound.suffix == bound.prerelease
        if operator == "semver" and (match[1] == "~>" or lacks_hyphen):
            return None
        clauses.append((match[1] or "=", bound))
    return clauses


def is_within(version: Version, clauses: Range, operator: str) -> bool:
    return all(_meets(version, sign, bound, operator) for sign, bound in clauses)


def is_kept_out_as_prerelease(version: Version, clauses: Range, operator: str) -> bool:
    """Whether its numbers are in the range, and only its suffix keeps it out."""
    release = replace(version, suffix="")
    return is_within(release, clauses, operator) and not is_within(version, clauses, operator)


def as_semver(clauses: Range) -> str:
    """The range for `semver`, so that 5.15.0-91 counts as 5.15.0. `-0` is the first prerelease."""
    spelt = []
    for sign, bound in clauses:
        lowest = bound if bound.suffix else replace(bound, suffix="-0")
        if sign == "~>":
            spelt.append(f">= {lowest}")
            if fixed := bound.written[:-1]:
                spelt.append(f"< {Version((*fixed[:-1], fixed[-1] + 1), '-0')}")
        elif sign == "=":
            spelt += [f">= {lowest}", f"<= {bound}"]
        else:
            spelt.append(f"{sign} {lowest if sign in ('>=', '<') else bound}")
    return ", ".join(spelt)


def _meets(version: Version, sign: str, bound: Version, operator: str) -> bool:
    # Under `version`, a prerelease is ordered only among the prereleases of the same numbers.
    is_apart = version.suffix and not (bound.suffix and bound.numbers == version.numbers)
    if operator == "version" and is_apart and sign not in ("=", "!="):
        return False
    if sign != "~>":
        return _compare(version, bound) in _ACCEPTED[sign]
    fixed, last = len(bound.written) - 1, len(bound.numbers) - 1
    return (
        bool(version.suffix) == bool(bound.suffix)
        and _compare(version, bound) >= 0
        and version.numbers[:fixed] == bound.numbers[:fixed]
        and last < len(version.numbers)
        and version.numbers[last] >= bound.numbers[last]
    )


def _compare(left: Version, right: Version) -> int:
    if left.numbers != right.numbers:
        pairs = zip_longest(left.numbers, right.numbers, fillvalue=0)
        return next((1 if ours > theirs else -1 for ours, theirs in pairs if ours != theirs), 0)
    if not (left.suffix and right.suffix):
        return bool(right.suffix) - bool(left.suffix)
    labels = zip_longest(left.prerelease.split("."), right.prerelease.split("."), fillvalue="")
    return next((1 if _is_later(*pair) else -1 for pair in labels if pair[0] != pair[1]), 0)


def _is_later(left: str, right: str) -> bool:
    """Compare two unequal prerelease parts. A missing one is below a number, but above a word."""
    ours, theirs = parse_int64(left), parse_int64(right)
    if ours is not None and theirs is not None:
        return ours > theirs
    if not left:
        return theirs is None
    if not right:
        return ours is not None
    return left > right if ours is theirs is None else ours is None
