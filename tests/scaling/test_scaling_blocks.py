"""Policies in the Nomad Autoscaler's words."""

import pytest

from yurt.model.scaling import Reading
from yurt.policy.scaling.decide import MemberUse, Situation, decide
from yurt.scaling.groups.scaling_blocks import Strategies, policy_from_block, usage_query


def check(kind, source="prometheus", query="q", **config):
    return [{"source": source, "query": query, "strategy": [{kind: [config]}]}]


def read(policy=None, **checks):
    listed = [{name: each} for name, each in checks.items()]
    found = policy_from_block({"Min": 0, "Max": 50, "Policy": {"check": listed, **(policy or {})}})
    return found.policy, found.errors


def counts(policy, count, *values, **facts):
    """What each of several evaluations in a row decides."""
    found, strategies = [], Strategies()
    for value in values:
        votes = list(strategies.votes(policy.strategies, {"q": Reading(value)}, (), count))
        found.append(decide(policy, Situation(count=count, votes=votes, **facts), 1000).desired)
    return found


@pytest.mark.parametrize(
    ("config", "count", "value", "desired"),
    [
        ({}, 4, 100, 8),
        ({}, 4, 50.4, 4),
        ({}, 4, 20, 2),
        ({}, 0, 120, 3),
        ({}, 0, 0, 0),
        ({}, 4, None, 4),
        ({"threshold": "0.5"}, 4, 70, 4),
        ({"max_scale_up": 1}, 4, 500, 5),
        ({"max_scale_down": 1}, 4, 0, 3),
    ],
)
def test_target_value(config, count, value, desired):
    policy, problems = read(c=check("target-value", target=50, **config))
    assert (counts(policy, count, value), problems) == ([desired], [])


@pytest.mark.parametrize(
    ("config", "count", "value", "desired"),
    [
        ({}, 1, 3, 3),
        ({}, 0, 2.9, 2),
        ({}, 4, 0, 0),
        ({}, 4, -1, 0),
        ({}, 4, 1e300, 50),
        ({}, 4, None, 4),
        ({"max_scale_up": 2}, 4, 9, 6),
        ({"max_scale_down": "1"}, 4, 0, 3),
    ],
)
def test_pass_through(config, count, value, desired):
    policy, errors = read(c=check("pass-through", **config))
    assert (counts(policy, count, value), errors) == ([desired], [])


def test_pass_through_does_not_overrule_a_threshold_that_has_not_fired():
    policy, _ = read(c=check("pass-through"), low=check("threshold", upper_bound=1, delta=-1))
    assert counts(policy, 4, *[2] * 6) == [4] * 6


def test_thresholds_fire_after_enough_samples_in_a_row():
    policy, _ = read(
        high=check("threshold", lower_bound=70, percentage=50, within_bounds_trigger=2),
        low=check("threshold", lower_bound=10, upper_bound=30, delta=-1, within_bounds_trigger=1),
        idle=check("threshold", upper_bound=10, value=0, within_bounds_trigger=1),
    )
    assert counts(policy, 3, 70, 50, 70, 70, 30, 29, 9) == [3, 3, 3, 5, 3, 2, 0]


def test_a_scale_out_may_have_its_own_cooldown():
    policy, _ = read({"cooldown_on_scale_up": "10s"}, c=check("target-value", target=50))
    assert counts(policy, 2, 100, 10, last_scaled=900) == [4, 2]


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        (check("app-sizing-max"), "the strategy app-sizing-max"),
        (check("pass-through", max_scale_dwn=1), "did you mean 'max_scale_down'"),
        (check("pass-through", max_scale_up=-1), "max_scale_up = -1"),
        (check("threshold", lower_bound=1, delta=1, max_scale_up=1), "max_scale_up is not"),
        ([check("pass-through")[0] | {"schedule": [{}]}], "schedule is not understood"),
        (check("target-value", source="datadog", target=1), "the source datadog"),
        (check("target-value", source="nomad-apm", query="p99_cpu", target=1), "p99_cpu"),
        (check("target-value", target="most"), "target = most"),
        (check("threshold", lower_bound=1), "exactly one of delta"),
        ("text", "exactly one strategy"),
    ],
)
def test_a_check_that_is_not_understood_is_named_and_forbids_scaling_in(odd, named):
    policy, (problem,) = read(odd=odd, c=check("target-value", target=50))
    assert named in problem
    assert counts(policy, 4, 10, 100) == [4, 8]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"cooldown": "soon"}, "cooldown = soon"),
        ({"cooldwn": "1h"}, "did you mean 'cooldown'"),
        ({"target": [{"aws-asg": [{}]}]}, "the target aws-asg"),
        ({"schedule": [{}]}, "schedule"),
    ],
)
def test_any_other_error_refuses_the_policy(keys, named):
    policy, (error,) = read(keys, c=check("pass-through"))
    assert (policy, named in error) == (None, True)


def test_settings_that_yurt_has_its_own_way_for_are_only_warnings():
    checks = {"c": check("pass-through")[0] | {"query_window": "5m"}}
    found = policy_from_block({"Max": 5, "Policy": {"evaluation_interval": "5s", "check": checks}})
    assert (found.policy.queries, found.errors) == ({"q"}, [])
    assert [text.split()[0] for text in found.warnings] == ["evaluation_interval", "check"]


def test_a_disabled_block_has_no_errors():
    found = policy_from_block({"Enabled": False, "Max": 5, "Policy": {"cooldown": "soon"}})
    assert (found.policy.enabled, found.errors) == (False, [])


def test_queries_of_usage():
    samples = [MemberUse(100, 200, 10, 100, cores=0.25), MemberUse(300, 200, 30, 100, cores=0.75)]
    wanted = {"avg_cpu": 50, "max_cpu-allocated": 150, "sum_memory": 40, "min_memory-allocated": 10}
    assert {query: usage_query(query, samples).value for query in wanted} == wanted
