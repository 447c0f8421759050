"""One attempt, from asking the engine for a worker to the verdict on its ending."""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from yurt.base.errors import Say
from yurt.config.keys.rules import installed_modifiers
from yurt.engines.base import Engine, Running
from yurt.model.results import AttemptResult
from yurt.model.starting import Shortage, StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker
from yurt.policy.jobs import retry
from yurt.scheduler.state import JobState
from yurt.sizing.learning import Learning, reads_size
from yurt.sizing.services import least_memory
from yurt.store.jobs import INTERRUPTED

_SHORTAGE_PAUSE = 0.2


async def run_attempt(
    engine: Engine,
    state: JobState,
    worker: Worker,
    waiting: Say,
    others: Callable[[], list[Running]],
    *,
    recover: bool,
) -> Ending:
    """`others` gives the workers of the run that have begun."""
    asked = time.monotonic()
    try:
        if recover:
            state.running = await engine.recover(worker, waiting)
        else:
            state.running = await _start(engine, worker, waiting, others)
    except StartFailed as failure:
        return failure.ending
    except asyncio.CancelledError:
        return Ending(outcome=Outcome.CANCELLED)
    finally:
        if not recover and state.record and (waits := state.record.waits):
            placed = max(asked, (state.running and state.running.placed_at) or asked)
            waits.placement = round(placed - asked, 2)
            waits.startup = round(time.monotonic() - placed, 2)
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


async def _start(
    engine: Engine, worker: Worker, waiting: Say, others: Callable[[], list[Running]]
) -> Running:
    """A shortage is waited out within the attempt, for as long as another job's end may help."""
    while True:
        try:
            return await engine.start(worker, waiting)
        except Shortage as shortage:
            if not others():
                raise
            waiting(f"waits for {shortage.what}")
        await asyncio.sleep(_SHORTAGE_PAUSE)


def complete(record: AttemptResult, ending: Ending) -> None:
    ending.limit_bytes = ending.limit_bytes or record.limit_bytes
    for name in ending.__struct_fields__:
        if name != "services":
            setattr(record, name, getattr(ending, name))
    for name, service in record.services.items():
        complete(
            service,
            ending.services.get(name)
            or Ending(
                outcome=Outcome.LOST if ending.outcome is Outcome.LOST else Outcome.CANCELLED
            ),
        )


def judge_failure(
    state: JobState, record: AttemptResult, output: str, learning: Learning, obstacle: str | None
) -> retry.Decision:
    """`output` is the culprit's. `obstacle` rules out a retry, and says why."""
    decision = _judge_service(state, record, output, learning) if record.failed_service else None
    decision = decision or _judge_job(state, record, output, learning)
    if obstacle and decision.action is retry.Action.RETRY:
        return replace(decision, action=retry.Action.FAIL, reason=f"not retried: {obstacle}")
    return decision


def _failure_of(name: str, record: AttemptResult, output: str) -> retry.Failure:
    assert record.outcome
    return retry.Failure(
        job=name,
        attempt=record.number,
        outcome=record.outcome,
        exit_code=record.exit_code,
        app_code=record.app_code,
        peak_bytes=record.peak_bytes,
        output=output,
    )


def _judge_service(
    state: JobState, record: AttemptResult, output: str, learning: Learning
) -> retry.Decision | None:
    """None unless its size is at stake, or the fault was not its own."""
    assert record.failed_service
    assert state.settings
    job, attempt = state.job.service_jobs()[record.failed_service], record.culprit
    failure = _failure_of(job.name, attempt, output)
    spare = state.own_limits.memory - state.settings.memory
    if state.job.worker.memory is None:  # A reservation can give way.
        spare = state.own_limits.memory - least_memory(state.job.worker)
    decision = retry.decide(
        learning.worker_of(job),
        failure,
        retry.Settings(memory=attempt.memory_bytes, cpu=job.worker.cpu),
        state.failures,
        retry.Limits(attempt.memory_bytes + spare, state.limits.cpu, elastic=False),
        last_good=learning.last_good(job, attempt, heap_error=retry.has_heap_error(failure)),
    )
    if decision.action is not retry.Action.RETRY and not decision.wanted_memory:
        return None
    if decision.action is retry.Action.RETRY:
        decision = replace(decision, reason=f"{decision.reason} for {record.failed_service}")
    return replace(decision, settings=state.settings, service_size=decision.settings.memory)


def _judge_job(
    state: JobState, record: AttemptResult, output: str, learning: Learning
) -> retry.Decision:
    import random

    assert state.settings
    failure = _failure_of(state.name, record, "" if record.failed_service else output)
    last_good = learning.last_good(state.job, record, heap_error=retry.has_heap_error(failure))
    return retry.decide(
        learning.worker_of(state.job),
        failure,
        state.settings,
        state.failures,
        state.own_limits,
        chance=random.random(),
        find_modifier=lambda name: installed_modifiers()[name].load(),
        last_good=None if record.failed_service else last_good,
        reads_size=reads_size(state.job),
    )
