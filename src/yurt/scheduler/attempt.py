"""One attempt, from asking the engine for a worker to the verdict on its ending."""

import asyncio

from msgspec.structs import replace

from yurt.capacity.learning import Learning, reads_size
from yurt.engines.base import Ending, Engine, Say, StartFailed, Worker
from yurt.policy import retry
from yurt.scheduler.state import JobState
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
    if not (timeout := state.settings and state.settings.timeout):
        return await running.wait()
    loop = asyncio.get_running_loop()
    alarm: asyncio.TimerHandle

    def check() -> None:
        nonlocal alarm
        if (left := timeout - running.elapsed) > 0:  # It was paused meanwhile.
            alarm = loop.call_later(left, check)
        else:
            running.stop(Outcome.TIMEOUT)

    alarm = loop.call_later(timeout - running.elapsed, check)
    try:
        return await running.wait()
    finally:
        alarm.cancel()


def complete(record: AttemptResult, ending: Ending) -> None:
    ending.limit_bytes = ending.limit_bytes or record.limit_bytes
    for name in ending.__struct_fields__:
        setattr(record, name, getattr(ending, name))


def judge_failure(
    state: JobState, record: AttemptResult, output: str, learning: Learning, obstacle: str | None
) -> retry.Decision:
    """`obstacle` rules out a retry, and says why."""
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
        output=output,
    )
    decision = retry.decide(
        learning.worker_of(state.job),
        failure,
        state.settings,
        state.failures,
        state.limits,
        chance=random.random(),
        find_modifier=lambda name: installed_modifiers()[name].load(),
        last_good=learning.last_good(state.job, record, heap_error=retry.has_heap_error(failure)),
        reads_size=reads_size(state.job),
    )
    if obstacle and decision.action is retry.Action.RETRY:
        return replace(decision, action=retry.Action.FAIL, reason=f"not retried: {obstacle}")
    return decision
