"""Random files on the simulated clock, with cancellations, kills and resumed runs."""

import asyncio
import json
import random
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.rigs.memory_engine import MIB, MemoryEngine
from tests.rigs.simulation import Machine
from tests.rigs.workspace import spike
from yurt.model.reasons.reason import Reason
from yurt.store.store import Store

CORES, MEBIBYTES = 3, 1000


def random_jobs(chance):
    jobs = {}
    for number in range(chance.randint(2, 7)):
        work = f"sleep {chance.randint(1, 3)}"
        job = chance.choice(
            [
                {"run": work},
                {"run": work},
                {"run": f"{work}; {spike(250)}", "memory": "200MB"},
                {"run": f"{work}; exit 1", "allow_failure": chance.random() < 0.3},
                {"run": f"{work}; exit 1", "retry": [{"when": 1, "attempts": 2, "wait": "2s"}]},
            ]
        )
        job = {"memory": f"{chance.choice([100, 400, 700])}MB", "cpu": chance.randint(1, 2)} | job
        if needs := [name for name in jobs if chance.random() < 0.35]:
            job["needs"] = needs
            job |= chance.choice([{}, {}, {}, {"when": "always"}, {"when": "failure"}])
        job |= chance.choice([{}, {}, {"lock": "db"}])
        job |= chance.choice([{}, {}, {"matrix": {"n": [1, 2, 3]}, "max_parallel": 2}])
        jobs[f"j{number}"] = job
    return jobs


def expected_statuses(jobs):
    statuses, is_broken = {}, {}
    for name, job in jobs.items():
        needs, when = job.get("needs", []), job.get("when")
        follows_failure = any(is_broken[need] for need in needs)
        if when == "failure":
            is_run = follows_failure
        else:
            is_run = when == "always" or not follows_failure and all(statuses[need] != "skipped" for need in needs)  # fmt: skip # noqa: RUF021
        statuses[name] = "skipped" if not is_run else "failed" if "exit" in job["run"] else "succeeded"  # fmt: skip
        has_failed = statuses[name] == "failed" and not job.get("allow_failure")
        is_broken[name] = has_failed or (not is_run and follows_failure)
    return statuses


@contextmanager
def checking_each_start(jobs):
    """No job starts beyond the capacity, its lock or its `max_parallel`, or beside a need."""
    running, faults, start = [], [], MemoryEngine.start

    async def checked(engine, worker, waiting):
        running.append(await start(engine, worker, waiting))
        workers = [each.worker for each in running if not each._task.done()]
        families = [each.name.partition("[")[0] for each in workers]
        checks = {
            "memory": sum(each.memory for each in workers) <= MEBIBYTES * MIB,
            "cpu": sum(each.cpu for each in workers) <= CORES,
            "lock": sum("lock" in jobs[family] for family in families) <= 1,
            "max_parallel": families.count(families[-1]) <= 2,
            "needs": set(families).isdisjoint(jobs[families[-1]].get("needs", [])),
            "once": len({each.name for each in workers}) == len(workers),
        }
        faults.extend((worker.name, name) for name, holds in checks.items() if not holds)
        return running[-1]

    with patch.object(MemoryEngine, "start", checked):
        yield
    assert not faults


def assert_as_expected(result, jobs):
    expected = expected_statuses(jobs)
    assert {job.name: job.status for job in result.jobs} == {
        job.name: expected[job.family or job.name] for job in result.jobs
    }
    assert all(attempt.outcome for job in result.jobs for attempt in job.attempts)


def interrupted(machine, text, seconds, folder, **options):
    """The machine that a kill at that time leaves, or None if the run has ended by then."""
    left = []

    def script(scheduler):
        def kill():
            left.append(machine.after_a_kill(folder))
            scheduler.cancel()
            scheduler.cancel()

        asyncio.get_running_loop().call_later(seconds, kill)

    machine.simulate(machine.run(text, script=script, **options))
    return left[0] if left else None


@pytest.mark.parametrize("seed", range(25))
def test_a_run_ends_the_same_however_often_it_is_killed_or_cancelled(tmp_path, seed):
    chance = random.Random(seed)
    jobs = random_jobs(chance)
    text = f"jobs: {json.dumps(jobs)}"
    machine, resume = Machine(tmp_path / "state", CORES, MEBIBYTES, workspace=tmp_path), None
    with checking_each_start(jobs):
        for number in range(chance.randint(0, 2)):
            seconds = chance.randint(0, 60) / 10
            killed = interrupted(machine, text, seconds, tmp_path / str(number), resume=resume)
            machine, resume = killed if killed and chance.random() < 0.7 else machine, 1
        with Store(machine.folder) as store:
            before = store.runs.result(1).jobs if resume else []
        machine.starts.clear()
        (result,) = machine.simulate(machine.run(text, resume=resume))
    assert_as_expected(result, jobs)
    stands = {job.name for job in before if job.status == "succeeded" and not job.needs}
    assert stands.isdisjoint(machine.starts)


@pytest.mark.parametrize("seed", range(8))
def test_rewording_every_reason_changes_nothing_else(tmp_path, seed):
    def behaviour(folder):
        machine = Machine(tmp_path / folder, CORES, MEBIBYTES, workspace=tmp_path)
        (result,) = machine.simulate(machine.run(text, fail_fast=seed % 2))
        jobs = [
            (job.name, job.status, job.reason_kind, [(it.outcome, it.decision_kind) for it in job.attempts])
            for job in result.jobs
        ]  # fmt: skip
        return result, (machine.starts, jobs)

    text = f"jobs: {json.dumps(random_jobs(random.Random(seed)))}"
    _, plain = behaviour("plain")
    with patch.object(Reason, "text", "reworded"):
        result, reworded = behaviour("reworded")
    assert reworded == plain
    assert {job.reason for job in result.jobs} <= {None, "reworded"}
