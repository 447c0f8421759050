"""Policies in the Nomad Autoscaler's words."""

import pytest

from yurt.model.scaling import Reading
from yurt.policy.scaling.decide import MemberUse, Situation, decide
from yurt.scaling.groups.scaling_blocks import Strategies, policy_from_block, usage_query


def check(kind, source="prometheus", query="q", **config):
    return [{"source": source, "query": query, "strategy": [{kind: [config]}]}]


def read(policy=None, **checks):
    listed = [{name: each} for name, each in checks.items()]
    return policy_from_block({"Min": 0, "Max": 50, "Policy": {"check": listed, **(policy or {})}})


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
        (check("pass-through"), "the strategy pass-through"),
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


def test_other_keys_are_named():
    policy, problems = read(
        {"evaluation_interval": "5s", "cooldown": "soon"}, c=check("target-value", target=1, x=2)
    )
    assert (policy.cooldown, [each.split()[0] for each in problems]) == (
        300,
        ["check", "cooldown", "evaluation_interval"],
    )
    assert read({"target": [{"aws-asg": [{}]}]})[0] is None


def test_queries_of_usage():
    samples = [MemberUse(100, 200, 10, 100, cores=0.25), MemberUse(300, 200, 30, 100, cores=0.75)]
    wanted = {"avg_cpu": 50, "max_cpu-allocated": 150, "sum_memory": 40, "min_memory-allocated": 10}
    assert {query: usage_query(query, samples).value for query in wanted} == wanted
