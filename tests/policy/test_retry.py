from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yurt import Failure, Outcome, Settings
from yurt.base.units import GIB, MIB
from yurt.config.load import parse_project
from yurt.model.rules import NEVER_RETRY, Wait
from yurt.policy.jobs.decision import Action, Limits
from yurt.policy.jobs.retry import decide, wait_after

LIMITS = Limits(8 * GIB, 8)


def worker(keys):
    return (
        parse_project(f"project: p\njobs: {{a: {{run: x, {keys}}}}}", Path("yurt.yaml"), {})
        .jobs["a"]
        .worker
    )


def failing(spec, causes, modifier=None):
    """The settings of each attempt and the last decision, for a job that fails in these ways."""
    tried, counts = [Settings(memory=spec.declared or 100 * MIB, cpu=spec.cpu, timeout=10)], {}
    for cause in causes:
        if isinstance(cause, int):
            facts = {
                "outcome": Outcome.EXIT,
                "exit_code": cause % 256 or 1,
                "app_code": cause if cause > 255 else None,
            }
        else:
            facts = {"outcome": Outcome(cause), "exit_code": 137}
        failure = Failure(job="a", attempt=len(tried), **facts)
        decision = decide(
            spec, failure, tried[-1], counts, LIMITS, find_modifier=lambda _: modifier
        )
        if decision.action is not Action.RETRY:
            break
        tried.append(decision.settings)
        counts = decision.failures
    return tried, decision


@pytest.mark.parametrize(
    ("keys", "cause", "sizes", "reason"),
    [
        (
            "memory: 100MB",
            "oom",
            [100, 200, 400],
            "cap of 400 MiB has been tried; raise memory_max",
        ),
        ("memory: 100MB, memory_max: 250MB", "oom", [100, 200, 250], "raise memory_max"),
        ("memory: 100MB, memory_max: 100MB", "oom", [100], "raise memory_max"),
        ("memory: 3GB", "oom", [3072, 6144, 8192], "8 GiB is all that there is"),
        ("memory_max: 1GB", "oom", [100], "cap of 1 GiB has been tried"),
        ("memory: 100MB", 1, [100], "not retried"),
        ("memory: 100MB", "timeout", [100], "not retried"),
        ("memory: 100MB", "start_failed", [100], "not retried"),
        ("memory: 100MB", "lost", [100] * 4, "all 4 tries are spent"),
        ("memory: 100MB", "evicted", [100] * 4, "all 4 tries are spent"),
        ("memory_max: 500MB", "evicted", [100, 200, 400, 500, 500, 500, 500], "tries are spent"),
        ("memory: 100MB, retry: {when: oom, attempts: 1}", "oom", [100], "rule 1: not retried"),
        ("memory: 100MB, retry: {when: oom, attempts: 2}", "oom", [100, 200], "all 2 tries"),
        ("memory: 100MB, retry: {when: [70-79]}", 75, [100] * 3, "all 3 tries"),
        ("memory: 100MB, retry: {when: 137, attempts: 9}", "timeout", [100], "not retried"),
        (
            "memory: 100MB, retry: {when: oom, memory: x1.5}",
            "oom",
            [100, 150, 225, 338, 400],
            "cap",
        ),
        (
            "memory: 100MB, retry: {when: oom, memory: [50MB, 120MB, 300MB]}",
            "oom",
            [100, 120, 300],
            "no size above 300 MiB",
        ),
        (
            "cpu: 2, memory_per_cpu: 100MB, memory_max_per_cpu: 220MB,"
            " retry: {when: 50660, attempts: 9, memory_per_cpu: +50MB}",
            50660,
            [200, 300, 400, 440],
            "cap of 440 MiB has been tried; raise memory_max_per_cpu",
        ),
        (
            "memory_per_cpu: 100MB, retry: {when: timeout, cpu: x2}",
            "timeout",
            [100, 200, 400],
            "3 tries",
        ),
    ],
)
def test_sizes_tried(keys, cause, sizes, reason):
    tried, decision = failing(worker(keys), [cause] * 20)
    assert [each.memory // MIB for each in tried] == sizes
    assert decision.action is Action.FAIL
    assert reason in decision.reason.text


def test_the_first_matching_rule_decides_and_each_has_its_own_budget():
    spec = worker(
        "memory: 100MB, retry: [{when: 3, attempts: 1}, {when: 75, attempts: 3}, {when: exit, attempts: 2, then: pause}]"
    )
    tried, decision = failing(spec, [75, 1, "oom", 75, 1])
    assert [each.memory // MIB for each in tried] == [100, 100, 100, 200, 200]
    assert (decision.action, decision.reason.text) == (
        Action.PAUSE,
        "rule 3: all 2 tries are spent",
    )
    assert len(failing(spec, [3, 3])[0]) == 1


def test_a_rule_that_the_user_did_not_write_is_not_named():
    spec = msgspec.structs.replace(worker("memory: 100MB"), retry=(NEVER_RETRY,))
    assert failing(spec, ["oom"])[1].reason.text == "not retried"


def test_modifiers_add_up():
    tried, _ = failing(
        worker("retry: {when: timeout, timeout: x2, cpu: +5, env: {SLOW: 1}}"), ["timeout"] * 2
    )
    assert [(each.timeout, each.cpu, each.env) for each in tried] == [
        (10, 1, {}),
        (20, 6, {"SLOW": "1"}),
        (40, 8, {"SLOW": "1"}),
    ]


@pytest.mark.parametrize(
    ("curve", "waits"),
    [
        ("fixed", [10, 10, 10, 10]),
        ("linear", [10, 20, 30, 40]),
        ("squared", [10, 40, 90, 100]),
        ("exponential", [10, 20, 40, 80]),
    ],
)
def test_curves(curve, waits):
    wait = Wait(curve=curve, base=10, max=100, jitter=0.2)
    assert [wait_after(wait, count, 0) for count in (1, 2, 3, 4)] == waits
    assert wait_after(wait, 1, 1) == 8
    assert wait_after(wait, 10**6, 0) <= 100


def with_modifier(modifier):
    spec = worker("memory: 100MB, retry: {when: exit, attempts: 5}")
    rule = msgspec.structs.replace(spec.retry[0], modifier="mine")
    return failing(msgspec.structs.replace(spec, retry=(rule,)), [1] * 9, modifier)


def test_a_python_modifier_is_held_to_the_cap():
    tried, decision = with_modifier(lambda _, old: replace(old, memory=old.memory * 3))
    assert [each.memory // MIB for each in tried] == [100, 300, 400]
    assert "cap" in decision.reason.text


@pytest.mark.parametrize(
    ("modifier", "message"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: exit(3), "raised SystemExit"),
        (lambda *_: None, "returned None, not yurt.Settings"),
        (lambda _, old: replace(old, memory="2GB"), "returned memory='2GB'"),
        (lambda _, old: replace(old, cpu=float("nan")), "returned cpu=nan"),
        (lambda _, old: replace(old, env={"A": 1}), "returned env="),
    ],
)
def test_a_faulty_modifier_fails_its_job(modifier, message):
    tried, decision = with_modifier(modifier)
    assert (len(tried), decision.action) == (1, Action.FAIL)
    assert f"modifier 'mine' {message}" in decision.reason.text


CAUSES = ["oom", "timeout", "lost", "evicted", "start_failed", 75, 50660]
RULES = st.builds(
    lambda when, *keys: f"{{when: {when}, {''.join(keys)}}}",
    st.lists(st.sampled_from([*CAUSES, "exit"]), min_size=1, max_size=3),
    st.sampled_from(["", "attempts: 1,", "attempts: 6,"]),
    st.sampled_from(
        ["", "memory: x1.5,", "memory: +300MB,", "memory: [1GB, 99GB],", "memory_per_cpu: +200MB,"]
    ),
    st.sampled_from(["", "cpu: x2,", "cpu: x0.5,", "timeout: x2,"]),
)


@settings(max_examples=300)
@given(
    st.sampled_from(["", "memory: 150MB,", "memory_per_cpu: 150MB,"]),
    st.sampled_from(["", "memory_max: 700MB,", "memory_max_per_cpu: 400MB,"]),
    st.lists(RULES, max_size=3),
    st.lists(st.sampled_from(CAUSES), min_size=1, max_size=5),
)
def test_no_size_passes_its_cap_and_retries_always_end(memory, cap, rules, causes):
    spec = worker(f"{memory} {cap} retry: [{', '.join(rules)}]")
    tried, decision = failing(spec, causes * 500)
    assert decision.action is Action.FAIL
    assert all(0 < each.memory <= spec.memory_cap(each.cpu, LIMITS.memory) for each in tried)
    assert all(each.cpu <= LIMITS.cpu for each in tried)


HEAP = 'Exception in thread "main" java.lang.OutOfMemoryError: Java heap space'


@pytest.mark.parametrize(
    ("keys", "output", "options", "size", "reason"),
    [
        ("memory: 100MB", HEAP, {}, 200, "its heap was full; retrying with 200 MiB"),
        ("memory: 100MB", "FATAL ERROR: JavaScript heap out of memory", {}, 200, "heap"),
        ("memory: 100MB", "System.OutOfMemoryException: thrown", {}, 200, "heap"),
        ("memory: 100MB", "OutOfMemoryError: Metaspace\nKilled", {}, None, "not retried"),
        ("memory: 100MB, memory_max: 100MB", HEAP, {}, None, "raise memory_max"),
        ("memory: 100MB, retry: [{when: exit, attempts: 1}]", HEAP, {}, None, "not retried"),
        ("memory: 100MB, retry: [{when: exit}]", HEAP, {}, 200, "heap"),
        ("memory: auto", HEAP, {}, None, "-Xmx"),
        ("memory: auto", HEAP, {"reads_size": True}, 200, "heap"),
        ("memory: 100MB", "", {"last_good": 300 * MIB}, 300, "the last size that worked"),
        ("memory: 100MB, memory_max: 150MB", "", {"last_good": 300 * MIB}, 150, "150 MiB"),
    ],
)
def test_an_exit_that_may_be_for_want_of_memory(keys, output, options, size, reason):
    failure = Failure(job="a", attempt=1, outcome=Outcome.EXIT, exit_code=1, output=output)
    settings = Settings(memory=100 * MIB, cpu=1)
    spec = worker(keys)
    limits = Limits(LIMITS.memory, LIMITS.cpu, elastic=spec.memory is None)
    decision = decide(spec, failure, settings, {}, limits, **options)
    retried_with = decision.settings.memory // MIB if decision.action is Action.RETRY else None
    assert (retried_with, reason in decision.reason.text) == (size, True)


@pytest.mark.parametrize(("reads_size", "action"), [(False, Action.FAIL), (True, Action.RETRY)])
def test_a_heap_that_was_sized_by_the_cap_gains_nothing_from_a_larger_size(reads_size, action):
    failure = Failure(job="a", attempt=1, outcome=Outcome.EXIT, exit_code=1, output=HEAP)
    spec, settings = worker("memory: 100MB"), Settings(memory=100 * MIB, cpu=1)
    at_cap = Limits(LIMITS.memory, LIMITS.cpu, elastic=True)
    assert decide(spec, failure, settings, {}, at_cap, reads_size=reads_size).action is action
