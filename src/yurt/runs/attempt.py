"""One attempt, from asking the engine for a worker to the verdict on its ending."""

import asyncio

from yurt.engines.base import Ending, Engine, Say, StartFailed, Worker
from yurt.policy import retry
from yurt.runs.state import JobState
from yurt.spec.rules import installed_modifiers
from yurt.spec.states import Outcome
from yurt.store.results import AttemptResult
from yurt.store.runs import INTERRUPTED


async def run_attempt(
    engine: Engine, state: JobState, worker: Worker, waiting: Say, *, recover: bool
) -> Ending:
    try:
        state.running = await (engine.recover if recover else engine.start)(worker, waiting)
    except StartFailed as failure:
        return Ending(outcome=failure.outcome, detail=str(failure))
    except asyncio.CancelledError:
        return Ending(outcome=Outcome.CANCELLED)
    if (running := state.running) is None:
        return Ending(outcome=Outcome.LOST, detail=INTERRUPTED)
    waiting("")
    timeout = state.settings and state.settings.timeout
    if not timeout:
        return await running.wait()
    alarm = asyncio.get_running_loop().call_later(
        timeout - running.elapsed, running.stop, Outcome.TIMEOUT
    )
    try:
        return await running.wait()
    finally:
        alarm.cancel()


def complete(record: AttemptResult, ending: Ending) -> None:
    for name in ending.__struct_fields__:
        setattr(record, name, getattr(ending, name))


def judge_failure(state: JobState, record: AttemptResult) -> retry.Decision:
    import random

    assert record.outcome
    assert state.settings
    failure = retry.Failure(
        job=state.name,
        attempt=record.number,
        outcome=record.outcome,
        exit_code=record.exit_code,
        app_code=record.app_code,
        peak_bytes=record.peak_bytes,
    )
    return retry.decide(
        state.job.worker,
        failure,
        state.settings,
        state.failures,
        state.limits,
        chance=random.random(),
        find_modifier=lambda name: installed_modifiers()[name].load(),
    )
