"""Runs one attempt, from asking the engine for a worker to the verdict on its ending."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from yurt.base.errors import Say
from yurt.engines.base import Engine, Running
from yurt.machine.admission import Admission
from yurt.model.reasons import causes, verdicts, waits
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import AttemptResult
from yurt.model.starting import Shortage, StartFailed, Waiting
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker
from yurt.policy.jobs.decision import Action
from yurt.scheduler.caller import Caller
from yurt.scheduler.judging import give_up
from yurt.scheduler.state import Attempt, JobState
from yurt.sizing.workers import resized

SHORTAGE_PAUSE_SECONDS = 0.2
_log = logging.getLogger(__name__)

Sized = Callable[[], Worker]  # Makes an attempt's worker, at its present sizes.


class AttemptRunner:
    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        caller: Caller,
        active: Collection[JobState],
        say: Say,
    ) -> None:
        #: Why no attempt of this run may be followed by another.
        self.retry_ban: str | None = None
        self._engine, self._admission, self._active, self._say = engine, admission, active, say
        self._io, self._judge = caller.io, caller.judge

    async def run(
        self, state: JobState, sized: Sized, waiting: Waiting, began: Callable[[], None]
    ) -> None:
        """Fills in the record of the job's attempt, and after a failure its decision."""
        attempt, worker = state.attempt, sized()
        assert attempt
        try:
            worker = await self._io.open(attempt, worker)
            attempt.running = running = await self._start(attempt, worker, sized, waiting)
        except StartFailed as failure:
            ending = failure.ending
        except asyncio.CancelledError:
            ending = Ending(outcome=Outcome.CANCELLED)
        else:
            if running:
                began()
                ending = await _wait(running, worker.timeout)
            else:
                ending = Ending(outcome=Outcome.LOST, detail=causes.INTERRUPTED.text)
                attempt.record.interrupted = True
        attempt.ended, attempt.running = attempt.running, None
        _log.debug("%s: %s", state.name, ending)
        try:
            ending = await self._io.close(attempt, ending)
        except asyncio.CancelledError:
            if ending.outcome is Outcome.OK:  # It is no success until its outputs are checked.
                ending.outcome = Outcome.CANCELLED
        _complete(attempt.record, ending)
        state.sizes.note_growth(attempt.record)
        with suppress(asyncio.CancelledError):
            await self._count_leftovers(attempt)
        await self._review(state, attempt)

    async def _start(
        self, attempt: Attempt, worker: Worker, sized: Sized, waiting: Waiting
    ) -> Running | None:
        """Gives None for a dead yurt's worker that is gone."""
        if attempt.is_recovered:
            return await self._engine.recover(worker, waiting)
        clock = asyncio.get_running_loop().time
        asked = placed = clock()
        try:
            running = await self._start_at_latest_size(attempt, worker, sized, waiting)
            placed = max(asked, running.placed_at or asked)
            return running
        finally:
            assert attempt.record.waits
            attempt.record.waits.placement = round(placed - asked, 2)
            attempt.record.waits.startup = round(clock() - placed, 2)

    async def _start_at_latest_size(
        self, attempt: Attempt, worker: Worker, sized: Sized, waiting: Waiting
    ) -> Running:
        def note(reason: Reason) -> None:
            attempt.is_unplaced = reason.kind is Why.NODE
            waiting(reason)

        assert attempt.task
        while True:
            try:
                return await self._start_when_possible(worker, note)
            except asyncio.CancelledError:
                if not attempt.is_resized or attempt.task.uncancel() or attempt.is_stopped:
                    raise
            finally:
                attempt.is_unplaced = attempt.is_resized = False
            worker = resized(worker, sized())

    async def _start_when_possible(self, worker: Worker, waiting: Waiting) -> Running:
        """A shortage is waited out for as long as another job's end may help."""
        while True:
            try:
                return await self._engine.start(worker, waiting)
            except Shortage as shortage:
                if not any(state.running for state in self._active):
                    raise
                waiting(waits.shortage(shortage.what))
            await asyncio.sleep(SHORTAGE_PAUSE_SECONDS)

    async def _count_leftovers(self, attempt: Attempt) -> None:
        """Files that were left in a tmpfs are memory, and may be why an `auto` job was killed."""
        record = attempt.record
        if notice := await self._admission.count_leftover(attempt.job.name, record):
            self._say(notice)
        was_killed = record.outcome in (Outcome.OOM, Outcome.EVICTED)
        if was_killed and attempt.job.worker.memory is None and not record.detail:
            leftovers = self._admission.leftovers()
            record.detail = leftovers.text if leftovers else None

    async def _review(self, state: JobState, attempt: Attempt) -> None:
        """Decide what follows, and undo or commit. The ending stands even if the run stops now."""
        record = attempt.record
        if record.outcome not in (Outcome.OK, Outcome.CANCELLED) and not record.interrupted:
            attempt.decision = self._judge(state, record, self._io.output_of(record.culprit))
        with suppress(asyncio.CancelledError):
            obstacle = self.retry_ban
            if attempt.is_to_be_repeated and not (obstacle or attempt.is_stopped):
                obstacle = await self._io.undo(attempt)
                if not obstacle:
                    return
            if attempt.is_to_be_repeated and obstacle:
                # A shortage of memory is learned from all the same.
                reason = verdicts.unsafe(obstacle)
                decision = attempt.decision or give_up(state, reason)
                attempt.decision = replace(decision, action=Action.FAIL, reason=reason)
            await self._io.commit(attempt)


async def _wait(running: Running, timeout: float | None) -> Ending:
    if not timeout:
        return await running.wait()
    loop = asyncio.get_running_loop()

    alarm: asyncio.TimerHandle

    def check() -> None:
        nonlocal alarm
        if (left := timeout - running.elapsed) > 0:  # It was paused or held meanwhile.
            alarm = loop.call_later(max(left, 0.01), check)
        else:
            running.stop(Outcome.TIMEOUT)

    alarm = loop.call_later(timeout - running.elapsed, check)
    try:
        return await running.wait()
    finally:
        alarm.cancel()


def _complete(record: AttemptResult, ending: Ending) -> None:
    ending.limit_bytes = ending.limit_bytes or record.limit_bytes
    for name in ending.__struct_fields__:
        if name != "services":
            setattr(record, name, getattr(ending, name))
    record.note_growth(ending.growth, ending.holds)
    for name, service in record.services.items():
        outcome = Outcome.LOST if ending.outcome is Outcome.LOST else Outcome.CANCELLED
        _complete(service, ending.services.get(name) or Ending(outcome=outcome))
