"""Constraints get the verdict that Nomad's scheduler would give."""

import pytest

from yurt.model.constraints import Constraint, parse_constraint

UBUNTU = "5.15.0-91-generic"

# fmt: off
VERDICTS = [
    (UBUNTU, "version >= 5.10", False), (UBUNTU, "version < 7", False), (UBUNTU, "version ~> 5.10", False),
    (UBUNTU, "version != 5.15", True), (UBUNTU, "version = 5.15", False), (UBUNTU, f"version {UBUNTU}", True),
    (UBUNTU, "version >= 5.15.0-1", True), (UBUNTU, "version >= 5.10.0-1", False),
    (UBUNTU, "semver >= 5.10, < 7", True), (UBUNTU, "semver >= 5.15", False), (UBUNTU, "semver >= 5.15-0", True),
    ("5.14.0-362.el9.x86_64", "semver >= 5", False), ("5.14.0-362.el9.x86_64", "version != 1", False),
    ("1.11.3+ent", "version = 1.11.3", True), ("v1.02", "semver = 1.2.0", True), ("6.1.21-v8+", "semver > 1", False),
    ("1.2.3", "version >= 1.2.3-rc1", True), ("1.2.3", "version ~> 1.2.3-rc1", False),
    ("1.2.3-rc2", "version ~> 1.2.3-rc1", True), ("1.2.3rc1", "semver = 1.2.3-rc1", True),
    ("1.9", "version ~> 1.2", True), ("2.0", "version ~> 1.2", False), ("1.3.0", "version ~> 1.2.3", False),
    ("1.2.9", "version ~> 1.2.3", True), ("7", "version ~> 1", True), ("1.2.4", "version ~> 1.2.3.0", False),
    ("1.2.3.0", "version = 1.2.3", True), ("1.2.3.0-a", "semver = 1.2.3", True), ("1.2.3.1", "version > 1.2.3", True),
    ("1-a.10", "semver > 1-a.9", True), ("1-a10", "semver > 1-a9", False), ("1-a", "semver > 1-9", True),
    ("1-a.1", "semver > 1-a", True), ("1-a.b", "semver > 1-a", False), (">= 1", "version = 1", False),
    ("9223372036854775808", "version > 1", False), ("20240101120000", "version > 20230101120000", True),
    ("9007199254740993", "> 9007199254740992", True), ("10", "> 9.5", True), ("1e2", "> 20", True),
    ("1_0", "> 9", True), ("1__0", "> 9", False), (" 10", "> 9", False), ("0x1p4", "> 9", True), ("1e999", "> 9", False),
    ("nan", ">= 1", False), ("-inf", "< -5", True), ("5.10.0", "> 5.9.0", False),
    ("a1", "regexp ^[[:alpha:]][[:digit:]]$", True), ("a:", "regexp ^a[[:digit:]]", False),
    ("٣", r"regexp \d", False), ("a.b", r"regexp ^\Qa.\Eb\z", True), ("axb", r"regexp \Qa.\E", False),
    ("ab", "regexp (?<x>a)b", True), ("aa", "regexp ^a{,3}$", False), ("[", "regexp []x[]", True),
    ("a, b", "set_contains b ,a", True), ("a,b", "set_contains_all a,c", False), ("a,b", "set_contains_any c, b", True),
    ("same", "== ${meta.other}", True), ("same", "!= ${meta.other}", False), ("x", "== ${meta.absent}", False),
    (None, "!= ${meta.absent}", False), (None, "!= x", True), (None, "< x", False), ("", "is_set", True),
]
# fmt: on


def node(value):
    return {"meta.other": "same"} | ({} if value is None else {"meta.v": value})


@pytest.mark.parametrize(("value", "test", "holds"), VERDICTS)
def test_the_verdict(value, test, holds):
    assert parse_constraint(f"meta.v {test}").holds(node(value)) is holds


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("semver ~> 1.2", "'semver' has no '~>', so write 'meta.v semver >= 1.2-0, < 2-0'"),
        ("semver >= 1.2rc1", "Nomad rejects the range"),
        ("version >= 1.x", "Nomad rejects the range"),
    ],
)
def test_a_range_that_nomad_rejects_is_refused_or_else_never_met(test, cause):
    with pytest.raises(ValueError, match=cause):
        parse_constraint(f"meta.v {test}")
    constraint = parse_constraint(f"meta.v {test}", check_value=False)
    assert not constraint.holds(node("1.5.0"))
    assert cause in constraint.advice(node("1.5.0"))


@pytest.mark.parametrize(
    ("test", "better", "outside"),
    [
        ("version >= 5.10, < 7", ">= 5.10-0, < 7-0", "7.0.0-1-generic"),
        ("version ~> 5.15.0", ">= 5.15.0-0, < 5.16-0", "5.16.0-1-generic"),
        ("version 5.15", ">= 5.15-0, <= 5.15", "5.15.1-1-generic"),
        ("semver >= 5.15", ">= 5.15-0", "5.14.9"),
    ],
)
def test_the_prerelease_rule_is_explained_with_a_range_that_works(test, better, outside):
    advice = parse_constraint(f"meta.v {test}").advice(node(UBUNTU))
    assert f"takes {UBUNTU} for a prerelease" in advice
    assert advice.endswith(f"write 'meta.v semver {better}'")
    constraint = parse_constraint(f"meta.v semver {better}")
    assert (constraint.holds(node(UBUNTU)), constraint.holds(node(outside))) == (True, False)


def test_other_causes_are_not_blamed_on_the_prerelease_rule():
    constraint = parse_constraint("meta.v version >= 6")
    assert constraint.advice(node(UBUNTU)) == constraint.advice(node(None)) == ""
    assert "cannot read 6.1.0-1.el9.x86_64 as" in constraint.advice(node("6.1.0-1.el9.x86_64"))


@pytest.mark.parametrize(("name", "value"), [("distinct_property", "2"), ("regexp", r"\pL")])
def test_what_cannot_be_judged_is_left_to_nomad(name, value):
    assert Constraint("meta.v", name, value).holds(node("1"))


@pytest.mark.parametrize(("wanted", "holds"), [(">= 5.10", True), (">= 6.2", False)])
def test_on_one_machine_a_kernels_suffix_does_not_make_it_a_prerelease(wanted, holds):
    constraint = Constraint("attr.kernel.version", "version", wanted)
    assert not constraint.holds({"attr.kernel.version": "6.1.0-13-amd64"})
    assert constraint.holds_for_the_release("6.1.0-13-amd64") is holds
