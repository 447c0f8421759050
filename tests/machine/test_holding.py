"""Who grows, who is held and who is killed: the real scheduler and ledger, on a simulated clock."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rigs.growing_engine import Host
from tests.rigs.workspace import MIB
from yurt.policy.capacity import growth


def job(name, run, **keys):
    return f"{name}: {{run: {run}, {', '.join(f'{key}: {value}' for key, value in keys.items())}}}"


def yurt(*jobs):
    return f"{{{', '.join(jobs)}}}"


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


def held(job):
    return sum(attempt.waits.memory for attempt in job.attempts)


def test_a_job_grows_in_one_attempt_and_starts_larger_next_time(tmp_path):
    host, jobs = Host(tmp_path, 2000), yurt(job("a", "take 370", memory="80MB", memory_max="1GB"))
    (first,) = host.jobs(jobs)["a"].attempts
    assert (first.growth[0].from_bytes, first.growth[-1].to_bytes) == (80 * MIB, first.memory_bytes)
    assert (370 * MIB <= first.memory_bytes <= 470 * MIB, first.holds) == (True, [])
    (second,) = host.jobs(jobs)["a"].attempts
    assert (second.memory_bytes >= first.memory_bytes, second.growth) == (True, [])


def test_memory_max_is_a_hard_cap_and_is_tried_once(tmp_path):
    a = Host(tmp_path, 2000).jobs(yurt(job("a", "take 370", memory="80MB", memory_max="200MB")))[
        "a"
    ]
    assert (outcomes(a), a.attempts[0].memory_bytes) == (["oom"], 200 * MIB)
    assert "raise memory_max" in a.reason


@pytest.mark.parametrize("keys", [{"grow": "false"}, {"retry": "[{when: oom, memory: x2}]"}])
def test_a_job_may_ask_to_be_killed_and_retried(tmp_path, keys):
    a = Host(tmp_path, 2000).jobs(yurt(job("a", "take 300", memory="100MB", **keys)))["a"]
    assert [attempt.memory_bytes // MIB for attempt in a.attempts] == [100, 200, 400]


@pytest.mark.parametrize("is_one_yurt", [True, False], ids=["one yurt", "two"])
@pytest.mark.parametrize("memory", ["100MB", "auto"])
def test_the_younger_waits_where_it_stands_and_its_timeout_too(tmp_path, is_one_yurt, memory):
    old = job("old", "compute 3; take 330; compute 20", memory=memory)
    young = job("young", "compute 2; take 330", memory=memory, timeout="10s")
    host = Host(tmp_path, 520)
    jobs = host.jobs(yurt(old, young)) if is_one_yurt else host.jobs(yurt(old), yurt(young))
    assert [outcomes(each) for each in jobs.values()] == [["ok"], ["ok"]]
    assert (held(jobs["old"]), held(jobs["young"]) > 15, host.highest <= 520 * MIB) == (
        0,
        True,
        True,
    )


def test_a_job_is_watched_closely_from_the_moment_that_its_hold_ends(tmp_path):
    """The end of `brief` frees only a little, which `fast` has used up within a tick."""
    host = Host(tmp_path, 520)
    brief = job("brief", "take 20; compute 3", memory="32MB", grow="false")
    long = job("long", "rush 340; compute 10", memory="340MB", grow="false")
    fast = job("fast", "rush 300", memory="32MB", memory_max="1GB")
    jobs = host.jobs(yurt(brief, long), yurt(fast))
    assert (outcomes(jobs["fast"]), host.highest <= 520 * MIB) == (["ok"], True)


def test_eight_jobs_of_unknown_size_that_peak_together_lose_nothing(tmp_path):
    eight = job("a", "take 20; compute 30; take 400; compute 5", matrix=f"{{n: {list(range(8))}}}")
    jobs = Host(tmp_path, 2048).jobs(yurt(eight))
    assert [outcomes(each) for each in jobs.values()] == [["ok"]] * 8


def test_jobs_that_fit_their_sizes_are_never_held_on_a_full_machine(tmp_path):
    five = job("a", "take 99; compute 5", memory="100MB", matrix="{n: [1, 2, 3, 4, 5]}")
    attempts = [each.attempts for each in Host(tmp_path, 500).jobs(yurt(five)).values()]
    assert [(only.growth, only.holds) for (only,) in attempts] == [([], [])] * 5


@pytest.mark.parametrize("how", ["await", "spin"])
def test_a_held_job_that_the_oldest_waits_for_is_let_past(tmp_path, how):
    old = job("old", f"take 90; {how} done", memory="100MB")
    young = job("young", "take 330; touch done", memory="100MB")
    jobs = Host(tmp_path, 520).jobs(yurt(old), yurt(young))
    assert (outcomes(jobs["young"]), 1 < held(jobs["young"]) < 5) == (["ok"], True)


@pytest.mark.parametrize(("how", "patience"), [("await", growth.IDLE_SECONDS), ("spin", 100)])
def test_a_hold_that_no_grant_can_end_ends_in_a_kill(tmp_path, monkeypatch, how, patience):
    monkeypatch.setattr(growth, "LONGEST_HOLD", 100)
    old = job("old", f"take 390; {how} done", memory="400MB", timeout="200s")
    jobs = Host(tmp_path, 520).jobs(yurt(old), yurt(job("young", "take 330", memory="100MB")))
    assert (outcomes(jobs["young"]), outcomes(jobs["old"])) == (["oom", "ok"], ["timeout"])
    assert patience <= held(jobs["young"]) < 2 * patience + 10


def crowded(host):
    """The older job needs more than the younger one's size leaves."""
    old = job("old", "compute 5; take 450", memory="100MB", memory_max="500MB")
    return host.jobs(yurt(old), yurt(job("young", "take 300", memory="200MB")))


def test_when_all_are_held_the_one_that_loses_least_is_killed(tmp_path):
    jobs = crowded(Host(tmp_path, 500))
    assert (outcomes(jobs["old"]), outcomes(jobs["young"])) == (["ok"], ["oom", "ok"])


def test_of_jobs_that_began_together_the_one_that_has_got_furthest_is_spared(tmp_path):
    four = job("a", "take 55; compute 1; take 200", memory="60MB", matrix="{n: [1, 2, 3, 4]}")
    first, *others = map(outcomes, Host(tmp_path, 350).jobs(yurt(four)).values())
    assert (first, others[-1]) == (["ok"], ["oom", "ok"])


def test_with_swap_it_is_paged_out_instead(tmp_path):
    jobs = crowded(host := Host(tmp_path, 500, has_swap=True))
    assert (outcomes(jobs["old"]), outcomes(jobs["young"])) == (["ok"], ["ok"])
    assert host.highest <= 510 * MIB


def test_what_is_freed_goes_to_a_held_job_and_not_to_the_queue(tmp_path):
    grows = job("grows", "take 280", memory="100MB")
    small = job("small", "compute 10", memory="100MB", matrix=f"{{n: {list(range(12))}}}")
    jobs = Host(tmp_path, 400).jobs(yurt(grows, small))
    assert (outcomes(jobs["grows"]), 5 < held(jobs["grows"]) < 11) == (["ok"], True)


JOBS = st.tuples(
    st.sampled_from([None, 50, 100, 250]),
    st.lists(st.tuples(st.integers(1, 19), st.sampled_from(["compute 1", "sleep 3", "compute 8"])), min_size=1, max_size=3),
)  # fmt: skip


@settings(max_examples=10)
@given(st.lists(st.lists(JOBS, min_size=1, max_size=3), min_size=1, max_size=3), st.booleans())
def test_never_over_the_capacity_and_never_stuck(yurts, has_swap):
    fitting, texts = [], []
    for number, jobs in enumerate(yurts):
        texts.append([])
        for index, (size, phases) in enumerate(jobs):
            name, run = f"j{number}{index}", "; ".join(f"take {25 * n}; {then}" for n, then in phases)  # fmt: skip
            texts[-1].append(job(name, run, memory=f"{size}MB" if size else "auto", memory_max="500MB"))  # fmt: skip
            if size and all(25 * n <= size for n, _ in phases):
                fitting.append(name)
    with tempfile.TemporaryDirectory() as folder:
        host = Host(Path(folder), 500, has_swap=has_swap)
        jobs = host.jobs(*(yurt(*each) for each in texts))
    assert {each.status for each in jobs.values()} == {"succeeded"}
    # A job passes its size by one tick's worth before it is held.
    assert host.highest <= (500 + 5 * len(jobs)) * MIB
    assert all(outcomes(jobs[name]) == ["ok"] and not held(jobs[name]) for name in fitting)
