"""The scheduler's logic. Times are seconds on a simulated clock."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from tests.rigs.simulation import Machine
from tests.rigs.workspace import spike
from yurt.policy.jobs import retry
from yurt.store.store import Store


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def outcomes(result):
    return {job.name: [str(each.outcome) for each in job.attempts] for job in result.jobs}


def call_later(seconds, action):
    asyncio.get_running_loop().call_later(seconds, action)


def test_jobs_go_in_at_any_time(machine):
    jobs = "{a: {run: sleep 10, cpu: 2}, during: {run: sleep 1}, after: {run: 'true'}}"
    (result,) = machine.simulate(machine.yurt(jobs, later={"during": 4, "after": 60}))
    assert (result.ok, machine.starts) == (True, {"a": [0], "during": [10], "after": [60]})


def test_an_attempt_is_stored_before_it_starts(machine):
    def look(worker):
        with Store(machine.folder) as store:
            stored.append([(each.job, each.record.number) for each in store.runs.open_attempts(1)])

    stored, machine.on_start = [], look
    machine.simulate(machine.yurt(f"{{a: {{memory: 60MB, run: {spike(100)}}}}}"))
    assert stored == [[("a", 1)], [("a", 2)]]


def test_waits_follow_their_curve_and_hold_no_room(machine):
    rule = "{when: exit, attempts: 4, wait: {curve: exponential, base: 1m}}"
    jobs = f"{{a: {{cpu: 2, run: exit 1, retry: [{rule}]}}, b: {{cpu: 2, run: sleep 70}}}}"
    machine.simulate(machine.yurt(jobs))
    assert machine.starts == {"a": [0, 70, 190, 430], "b": [0]}


def test_a_timeout_and_its_grace_period(machine):
    jobs = """{polite: {timeout: 1m, run: sleep 99}, stubborn: {timeout: 1m, run: "trap '' TERM; sleep 99"}}"""
    (result,) = machine.simulate(machine.yurt(jobs))
    assert outcomes(result) == {"polite": ["timeout"], "stubborn": ["timeout"]}
    assert [round(job.attempts[0].seconds) for job in result.jobs] == [60, 65]


def test_cancelling_ends_what_runs_waits_and_sleeps(machine):
    jobs = """{sleeps: {cpu: 2, run: exit 1, retry: [{when: 1, wait: 1h}]},
        runs: {cpu: 2, run: sleep 99}, waits: {run: 'true'}}"""
    (result,) = machine.simulate(machine.yurt(jobs, script=lambda it: call_later(5, it.cancel)))
    assert outcomes(result) == {"sleeps": ["exit"], "runs": ["cancelled"], "waits": []}
    assert {result.status, *(job.status for job in result.jobs)} == {"cancelled"}


def test_a_retry_is_decided_outside_the_stores_lock(machine, monkeypatch):
    def decide(*arguments, **options):
        with Store(machine.folder) as store, store.transaction(patience=0):
            decided.append(real(*arguments, **options))
        return decided[-1]

    decided, real = [], retry.decide
    monkeypatch.setattr(retry, "decide", decide)
    machine.simulate(machine.yurt("{a: {run: exit 1}}"))
    assert len(decided) == 1


def test_a_locked_store_holds_up_no_timeout(machine):
    with closing(sqlite3.connect(machine.folder / "yurt.db", isolation_level=None)) as rival:

        def lock(_):
            call_later(0.05, lambda: rival.execute("BEGIN IMMEDIATE"))
            call_later(1, rival.rollback)

        jobs = "{ends: {run: sleep 0.1}, hangs: {timeout: 0.5s, run: sleep 99}}"
        (result,) = machine.simulate(machine.yurt(jobs, script=lock))
    assert round(result.job("hangs").attempts[0].seconds, 1) == 0.5


def test_waiters_start_in_the_order_they_came_as_soon_as_there_is_room(machine):
    job = "{{j{}: {{memory: 600MB, run: compute 10.3}}}}"
    machine.simulate(*(machine.yurt(job.format(n), at=n) for n in range(4)))
    assert machine.starts == {"j0": [0], "j1": [10.3], "j2": [20.6], "j3": [30.9]}


def test_a_large_job_is_not_starved_by_another_yurts_small_ones(machine):
    small = "{s: {matrix: {n: [1, 2, 3, 4, 5, 6, 7, 8]}, run: compute 2}}"
    machine.simulate(machine.yurt(small), machine.yurt("{big: {cpu: 2, run: 'true'}}", at=1))
    assert machine.starts["big"] == [4]  # One small job had waited longer.


@pytest.mark.parametrize(
    ("holder", "waiter", "start"),
    [
        ("run: sleep 99", "memory: 100MB", 32),
        ("run: sleep 99", "memory: 900MB", 32),
        ("run: compute 99", "memory: 100MB", 99),
        ("run: sleep 99, memory: 500MB", "memory: 600MB", 99),
    ],
    ids=["cpu of an idle job", "reservation of an idle job", "busy", "memory"],
)
def test_what_an_idle_job_holds_is_lent_unless_it_is_declared_memory(
    machine, holder, waiter, start
):
    machine.simulate(
        machine.yurt(f"{{holder: {{cpu: 2, {holder}}}}}"),
        machine.yurt(f"{{waiter: {{run: 'true', {waiter}}}}}", at=1),
    )
    assert machine.starts["waiter"] == [pytest.approx(start, abs=1.5)]


def test_a_runs_own_idle_jobs_keep_their_cpu(machine):
    machine.simulate(machine.yurt("{a: {cpu: 2, run: sleep 99}, b: {run: 'true'}}"))
    assert machine.starts["b"] == [99]


def test_the_fewest_are_evicted_and_the_oldest_finish(tmp_path):
    machine = Machine(tmp_path, cores=4, mebibytes=1024)
    script = f"sleep 5; {spike(400)}; sleep 5"
    yurts = (machine.yurt(f"{{j{n}: {{run: {script}}}}}", at=n / 100) for n in range(4))
    first_attempts = [result.jobs[0].attempts[0].outcome for result in machine.simulate(*yurts)]
    assert first_attempts == ["ok", "ok", "evicted", "evicted"]
