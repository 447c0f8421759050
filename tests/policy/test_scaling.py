import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolWhy
from yurt.model.scaling import Demand, QueryCheck, Reading, ScalingPolicy, Usage
from yurt.net.nomad.stats import stats_of
from yurt.net.prometheus import _reading
from yurt.policy.scaling.decide import MemberUse, Situation, decide, usage_of
from yurt.scaling.groups.scaler import Scaler, ScalerOptions
from yurt.scaling.groups.sherpa_policies import (
    parse_job_policy,
    parse_policy,
    policy_from_meta,
    policy_json,
)

BANDS = {"cpu": Usage(out_above=80, in_below=20), "memory": Usage(out_above=90, in_below=30)}
HIGH = QueryCheck(query="q", above=True, value=25, direction="out")
LOW = QueryCheck(query="q", above=False, value=2, direction="in")
CHECK_JSON = {
    "Enabled": True,
    "Provider": "prometheus",
    "Query": "q",
    "ComparisonOperator": "less-than",
    "ComparisonValue": 2,
    "Action": "scale-in",
}


def judge(policy, count=5, cpu=None, memory=None, q=None, now=1000, **facts):
    readings = {
        name: value if isinstance(value, Reading) else Reading(value)
        for name, value in {"cpu": cpu, "memory": memory}.items()
    }
    return decide(
        policy, Situation(count=count, queries={"q": Reading(q)}, **readings, **facts), now
    )


@pytest.mark.parametrize(
    ("settings", "facts", "desired"),
    [
        pytest.param(BANDS, {"cpu": 120, "memory": 26}, 6, id="high cpu beats low memory"),
        pytest.param(BANDS, {"cpu": 50, "memory": 10}, 5, id="low memory alone does not scale in"),
        pytest.param(BANDS, {"cpu": 0, "memory": 10}, 4, id="all agree"),
        pytest.param(BANDS, {"cpu": 80, "memory": 90}, 5, id="comparisons are strict"),
        pytest.param(
            {**BANDS, "checks": {"h": HIGH}},
            {"cpu": 1, "memory": 1, "q": 30},
            6,
            id="an external out beats a resource in",
        ),
        pytest.param(
            {**BANDS, "checks": {"l": LOW}},
            {"cpu": 99, "memory": 1, "q": 0},
            6,
            id="a resource out beats an external in",
        ),
        pytest.param(
            {**BANDS, "checks": {"h": HIGH}},
            {"cpu": 1, "memory": 1},
            5,
            id="a failed query blocks in",
        ),
        pytest.param(
            {**BANDS, "checks": {"h": HIGH}},
            {"cpu": 99, "memory": 1},
            6,
            id="a failed query does not block out",
        ),
        pytest.param(
            BANDS,
            {"cpu": Reading(1, "a node is silent"), "memory": 1},
            5,
            id="partial data blocks in",
        ),
        pytest.param(
            BANDS,
            {"cpu": Reading(99, "a node is silent"), "memory": 1},
            6,
            id="partial data may scale out",
        ),
        pytest.param({"cpu": BANDS["cpu"]}, {"cpu": 1}, 4, id="some thresholds are enough"),
        pytest.param(
            {"checks": {"h": HIGH, "l": LOW}, "step_out": 3}, {"q": 26}, 8, id="its own step out"
        ),
        pytest.param(
            {"checks": {"h": HIGH, "l": LOW}}, {"q": 25}, 5, id="exactly on a value holds"
        ),
        pytest.param(
            {**BANDS, "max": 9, "step_out": 3},
            {"count": 7, "cpu": 110, "memory": 10},
            9,
            id="steps are clamped",
        ),
        pytest.param({"min": 2, "max": 4}, {"count": 1}, 2, id="below its bounds with no check"),
        pytest.param({"min": 2, "max": 4}, {"count": 9}, 4, id="above its bounds with no check"),
        pytest.param({"min": 7, "max": 4}, {}, 5, id="bounds that contradict"),
        pytest.param({**BANDS, "enabled": False}, {"count": 1, "cpu": 99}, 1, id="disabled"),
        pytest.param(BANDS, {"cpu": 99, "last_scaled": 900}, 5, id="cooling"),
        pytest.param(BANDS, {"cpu": 99, "last_scaled": 800}, 6, id="cooled"),
        pytest.param(BANDS, {"cpu": 99, "blocked": reasons.DEPLOYING}, 5, id="deploying"),
        pytest.param({"cpu": Usage(target=50)}, {"cpu": 90}, 9, id="a target in one step"),
        pytest.param({"cpu": Usage(target=50)}, {"cpu": 54}, 5, id="near its target"),
        pytest.param(
            {"min": 0, **BANDS, "demand": Demand(query="q", per_member=4)},
            {"count": 0, "q": 9},
            3,
            id="demand wakes it from zero",
        ),
        pytest.param(
            {
                "min": 0,
                "cpu": Usage(target=50),
                "demand": Demand(query="q", per_member=4),
                "stabilization": 0,
            },
            {"cpu": 1, "q": 0},
            0,
            id="to zero",
        ),
    ],
)
def test_decisions(settings, facts, desired):
    decision = judge(ScalingPolicy(**settings), **facts)
    assert decision.desired == desired
    assert decision.reason.text


@pytest.mark.parametrize(
    ("settings", "facts", "kind", "is_held"),
    [
        ({}, {"cpu": 99}, PoolWhy.SIGNALS, False),
        ({"max": 5}, {"cpu": 99}, PoolWhy.MAXIMUM, True),
        ({"max": 4}, {"cpu": 99}, PoolWhy.MAXIMUM, False),
        ({"min": 5}, {"cpu": 1}, PoolWhy.MINIMUM, False),
        ({"min": 20}, {}, PoolWhy.BAD_POLICY, True),
        ({"enabled": False}, {}, PoolWhy.DISABLED, True),
        ({"stabilization": 9}, {"cpu": 1}, PoolWhy.STABILIZATION, False),
        ({}, {"cpu": 99, "last_scaled": 999}, PoolWhy.COOLDOWN, False),
        ({}, {"cpu": 99, "pending": 1}, PoolWhy.PENDING, True),
        ({}, {"cpu": 99, "blocked": reasons.DEPLOYING}, PoolWhy.DEPLOYING, True),
    ],
)
def test_the_kind_of_each_reason(settings, facts, kind, is_held):
    decision = judge(ScalingPolicy(cpu=BANDS["cpu"], **settings), **facts)
    assert (decision.reason.kind, decision.is_held) == (kind, is_held)


def test_a_hold_says_what_it_measured_and_why():
    assert (
        judge(ScalingPolicy(**BANDS), cpu=50, memory=10).reason.text == "cpu 50.0% is not below 20%"
    )
    assert (
        judge(ScalingPolicy(**BANDS), cpu=99, memory=50, last_scaled=900).reason.text
        == "cooling down for 1 min 20 s; then 6, since cpu 99.0% is above 80%"
    )


def test_scaling_in_waits_out_the_stabilisation_window():
    policy = ScalingPolicy(
        min=0, cooldown=0, demand=Demand(query="q", per_member=1), stabilization=30
    )
    count, wishes, counts = 8, (), []
    for step, demand in enumerate([2, 2, 5, 2, 2, 2, 9]):
        decision = judge(policy, count, q=demand, now=10 * step, wishes=wishes)
        count, wishes = decision.desired, decision.wishes
        counts.append(count)
    assert counts == [8, 8, 8, 5, 5, 2, 9]


def test_a_block_is_named_rather_than_the_window_that_it_outlasts():
    policy = ScalingPolicy(demand=Demand(query="q", per_member=1), stabilization=30)
    assert judge(policy, q=2).reason.text.endswith(
        "it keeps 5 until fewer have been enough for 30 s"
    )
    held = judge(policy, q=2, blocked=reasons.set_by_hand("p"))
    assert (held.desired, held.reason.kind, held.delay) == (5, PoolWhy.BY_HAND, None)


VALUES = st.none() | st.floats(0, 1e30)


@given(st.integers(0, 20), VALUES, VALUES, VALUES, st.booleans())
def test_counts_stay_in_bounds_and_missing_data_never_scales_in(count, cpu, memory, q, tracks):
    extra = (
        {"demand": Demand(query="q", per_member=3), "cpu": Usage(target=60), "stabilization": 0}
        if tracks
        else {}
    )
    desired = judge(
        ScalingPolicy(**BANDS | extra, checks={"l": LOW}), count, cpu, memory, q
    ).desired
    assert 2 <= desired <= 10
    assert None not in (cpu, memory, q) or desired >= min(count, 10)


def test_usage_is_over_the_whole_group():
    cpu, memory = usage_of(
        [MemberUse(300, 100, 10, 100), MemberUse(0, 100, 30, 100), "one is silent"]
    )
    assert (cpu, memory.value) == (Reading(150, "one is silent", 2), 20)


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ({"RSS": 5, "Usage": 70}, 5),
        ({"RSS": 0, "Usage": 70, "Cache": 63}, 7),
        ({"RSS": 0, "Usage": 70, "Cache": 0}, None),
        ({"RSS": 0, "Usage": 0}, "publish_allocation_metrics"),
    ],
)
def test_memory_leaves_out_the_page_cache_and_finished_tasks_or_is_unknown(memory, expected):
    class Api:
        async def send_once(self, *_):
            usages = {"main": memory, "init": {"RSS": 1000}}
            return {"Tasks": {k: {"ResourceUsage": {"MemoryStats": v}} for k, v in usages.items()}}

    states = {"main": {"State": "running"}, "init": {"State": "dead"}}
    stats = asyncio.run(stats_of(Api(), {"ID": "id", "TaskStates": states}))
    assert expected in stats if isinstance(expected, str) else stats.memory == expected


@pytest.mark.parametrize(
    ("result", "problem"),
    [([], "no series"), ([{"value": [1, "1"]}] * 2, "2 series"), ([{"value": [1, "NaN"]}], "NaN")],
)
def test_a_query_must_give_one_number(result, problem):
    assert problem in _reading({"data": {"resultType": "vector", "result": result}}).problem


def test_a_groups_policy_in_json():
    written = {
        "enabled": True,
        "MINCOUNT": 4,
        "MaxCount": 0,
        "ScaleOutCPUPercentageThreshold": 75.0,
        "ScaleInMemoryPercentageThreshold": 12.5,
        "ExternalChecks": {"low": CHECK_JSON},
    }
    policy = parse_policy(written)
    assert policy == ScalingPolicy(
        min=4, cpu=Usage(out_above=75), memory=Usage(in_below=12.5), checks={"low": LOW}
    )
    assert '"ScaleOutCPUPercentageThreshold": 75,' in json.dumps(policy_json(policy))
    assert parse_policy(policy_json(policy)) == policy


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"MaxCuont": 3}, "unknown field 'MaxCuont'; did you mean 'MaxCount'"),
        ({"ExternalChecks": {"low": CHECK_JSON | {"Querry": "up"}}}, "'low'.* mean 'Query'"),
    ],
)
def test_an_unknown_field_is_refused_with_the_likely_one(fields, cause):
    with pytest.raises(ValueError, match=cause):
        parse_policy({"Enabled": True} | fields)


def test_a_whole_job_gets_the_defaults_too():
    (policy,) = parse_job_policy({"web": {"Enabled": True, "MinCount": 1}}).values()
    assert policy_json(policy) == {
        "Enabled": True,
        "Cooldown": 180,
        "MinCount": 1,
        "MaxCount": 10,
        "ScaleOutCount": 1,
        "ScaleInCount": 1,
    }
    assert judge(policy, cpu=99).reason.text == "it has no checks"


@pytest.mark.parametrize(
    "written",
    [
        [],
        {},
        {"Enabled": "true"},
        {"MinCount": 1.5},
        {"MinCount": -1},
        {"MinCount": True},
        {"Enabled": True, "ExternalChecks": {"x": CHECK_JSON | {"Action": "up"}}},
        {"Enabled": True, "TargetCPUPercentage": float("nan")},
    ],
)
def test_a_bad_policy_is_refused(written):
    with pytest.raises(ValueError, match=r"must|please"):
        parse_policy(written)


@pytest.mark.parametrize(
    "checks",
    [{"low": CHECK_JSON}, {"ExternalChecks": {"low": CHECK_JSON}}],
    ids=["bare", "wrapped"],
)
def test_meta(checks):
    meta = {
        "sherpa_enabled": "1",
        "build": "7",
        "sherpa_min_count": "0",
        "sherpa_scale_out_count": "3",
        "sherpa_scale_in_cpu_percentage_threshold": "15",
    }
    policy = policy_from_meta(meta | {"sherpa_external_checks": json.dumps(checks)}).policy
    assert policy == ScalingPolicy(min=0, step_out=3, cpu=Usage(in_below=15), checks={"low": LOW})


@pytest.mark.parametrize(("cpu", "desired"), [(95, 5), (50, 2), (5, 1)])
def test_pending_members_are_not_added_to_and_go_once_the_others_are_enough(cpu, desired):
    policy = ScalingPolicy(min=1, cpu=BANDS["cpu"])
    decision = judge(policy, cpu=cpu, pending=3, why_pending="no room")
    assert (decision.desired, decision.is_held) == (desired, desired == 5)


def test_a_halted_update_holds_all_but_the_dropping_of_pending_members():
    policy, facts = (
        ScalingPolicy(min=1, cpu=BANDS["cpu"]),
        {"blocked": reasons.update_halted("p-0"), "may_drop_pending": True},
    )
    assert judge(policy, cpu=5, pending=2, **facts).desired == 3
    assert (held := judge(policy, cpu=5, **facts)).desired == 5
    assert (held.is_held, held.reason.kind) == (True, PoolWhy.UPDATE_HALTED)


@pytest.mark.parametrize(("build", "warns"), [("1.8.1:abc", True), ("1.8.2", False)])
def test_a_server_that_cannot_scale_safely_draws_a_warning(build, warns):
    async def get(_):
        return {"Members": [{"Name": "s1", "Tags": {"build": build}}]}

    said, api = [], SimpleNamespace(address="", get=get)
    scaler = Scaler(api, None, SimpleNamespace(), ScalerOptions(), "", "", said.append)
    asyncio.run(scaler.warn_of_old_servers())
    assert any("upgrade it to 1.8.2" in line for line in said) == warns
