"""Short of processes or open files, fewer jobs run at once. Times are on a simulated clock."""

import pytest

from tests.rigs import memory_engine
from tests.rigs.simulation import Machine
from yurt.machine.process_limits import free_processes
from yurt.model.starting import Shortage

JOBS = "{a: {matrix: {n: [1, 2, 3, 4, 5, 6]}, cpu: 0.1, memory: 10MB, run: sleep 10}}"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def live(monkeypatch):
    """The workers that have begun and not ended."""
    started, start = [], memory_engine.MemoryEngine.start

    async def noting(engine, worker, waiting):
        started.append(await start(engine, worker, waiting))
        return started[-1]

    monkeypatch.setattr(memory_engine.MemoryEngine, "start", noting)
    return lambda: [each for each in started if each.elapsed < 10]


@pytest.mark.parametrize(("limit", "each", "at_once"), [(1000, 1, 6), (100, 40, 2), (9, 8, 1)])
def test_as_many_run_as_the_processes_that_they_use_allow(
    machine, live, monkeypatch, tmp_path, limit, each, at_once
):
    def allowances(_):
        (tmp_path / "pids.current").write_text(str(each * len(live())))
        return [free_processes({str(tmp_path): limit})]

    monkeypatch.setattr(memory_engine.MemoryEngine, "allowances", allowances)
    counts, machine.on_start = [], lambda _: counts.append(len(live()) + 1)
    (result,) = machine.simulate(machine.yurt(JOBS))
    assert result.ok
    assert max(counts) == at_once


def test_a_start_that_is_refused_waits_for_another_job_and_uses_no_attempt(machine, live):
    def refuse(_):
        if len(live()) == 2:
            raise Shortage("processes")

    machine.on_start = refuse
    (result,) = machine.simulate(machine.yurt(JOBS))
    assert [[each.outcome for each in job.attempts] for job in result.jobs] == [["ok"]] * 6


def test_with_no_job_to_wait_for_it_fails_and_names_the_cause(machine):
    def refuse(_):
        raise Shortage("open files")

    machine.on_start = refuse
    (result,) = machine.simulate(machine.yurt("{a: {run: 'true'}}"))
    (attempt,) = result.job("a").attempts
    assert attempt.outcome == "start_failed"
    assert "too few open files" in attempt.detail
