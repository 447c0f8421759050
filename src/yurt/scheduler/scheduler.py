"""Jobs go in at any time, and endings come out.

Each job has a `Lifecycle`, which turns events into commands. This module feeds it the events, and
carries out the commands, inside the steps of a `StepLoop`. Whatever may be slow, such as reading
files or calling a modifier, is done between the steps.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import islice
from typing import Any

from yurt.base.clock import SteadyClock
from yurt.engines.base import Engine, Running
from yurt.machine.admission import Admission
from yurt.model.reasons import causes, startup, waits
from yurt.model.reasons.reason import Reason
from yurt.model.results import AttemptResult
from yurt.model.specs import Job, When
from yurt.model.states import Outcome, Status
from yurt.policy.jobs import lifecycle as life
from yurt.policy.jobs.lifecycle import Command, Lifecycle, Phase
from yurt.policy.sizing.values import SizeKey
from yurt.scheduler.attempts import AttemptRunner
from yurt.scheduler.caller import Caller
from yurt.scheduler.gates import Answer, Hold, Waited
from yurt.scheduler.journal import Journal
from yurt.scheduler.loop import StepLoop
from yurt.scheduler.monitor import Monitor
from yurt.scheduler.observer import Observer, Progress
from yurt.scheduler.sizes import JobSizes, PlannedRetry
from yurt.scheduler.state import Attempt, JobState
from yurt.scheduler.waiting_room import WaitingRoom
from yurt.scheduler.workers import limits_for, make_worker
from yurt.sizing.sizer import Sizer
from yurt.store.runs import LiveRun, StoredJob
from yurt.store.store import Store

SLOW_START_SECONDS = 0.5  # One that took longer shows on the timeline of a run that is under way.
MOST_SHOWN_WAITING = 20

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        store: Store,
        engine: Engine,
        run: LiveRun,
        sizer: Sizer,
        admission: Admission,
        observer: Observer,
        caller: Caller,
    ) -> None:
        self._runs, self._run, self._engine = store.runs, run, engine
        self._sizer, self._observer, self._caller = sizer, observer, caller
        self._clock = SteadyClock(not_before=run.started)
        self._jobs: dict[str, JobState] = {}
        self._active: dict[str, JobState] = {}
        self._waits: dict[JobState, asyncio.Future[Answer] | asyncio.TimerHandle] = {}
        self._recovered: dict[JobState, AttemptResult] = {}
        self._done_before = self._ended = self._cancellations = 0
        self._stop: life.Stopped | None = None
        self._stopped_at = 0.0
        self._until: asyncio.Future[Any] | None = None
        self._loop = StepLoop(store, observer.notice, may_give_up=self._may_give_up)
        self._journal = Journal(store.runs, run, sizer, admission)
        self._runner = AttemptRunner(engine, admission, caller, self.active, observer.notice)
        self._room = WaitingRoom(
            engine,
            admission,
            sizer,
            self._active,
            self._tell_wait,
            is_throttled=caller.is_throttled,
        )
        self._monitor = Monitor(
            store, engine, run, self._loop, self._room, self._clock, observer.notice, self.cancel
        )
        self._commands: dict[Command, Callable[[JobState], None]] = {
            Command.ENTER_GATE: self._enter_gate,
            Command.SLEEP: self._sleep,
            Command.CANCEL_WAIT: self._cancel_wait,
            Command.REQUEST_ROOM: self._room.request,
            Command.WITHDRAW_REQUEST: self._room.withdraw,
            Command.START_ATTEMPT: self._start_attempt,
            Command.RECOVER_ATTEMPT: self._recover_attempt,
            Command.STOP_ATTEMPT: self._stop_attempt,
            Command.CLOSE_ATTEMPT: self._close_attempt,
            Command.FINISH: self._finish,
        }

    # For the caller

    def add(
        self,
        job: Job,
        stored: StoredJob,
        *,
        priority: float = 0.0,
        key: SizeKey | None = None,
        memory_beside: int = 0,
    ) -> None:
        """Count in a job that is stored as pending. It waits until it is submitted or skipped.

        `memory_beside` is what its pools take, which it can therefore never have.
        """
        sizes = JobSizes(job, key or SizeKey.of(job), limits_for(self._engine, job, memory_beside))
        reason = waits.NEEDS if job.waits_for else waits.ROOM
        self._jobs[job.name] = state = JobState(
            job=job,
            id=stored.id,
            life=Lifecycle(gates=len(self._caller.gates), reason=reason),
            sizes=sizes,
            attempts=stored.attempts,
            priority=priority,
        )
        if stored.plan:
            plan = PlannedRetry.decode(stored.plan)
            sizes.settings, sizes.services = plan.settings, plan.service_sizes
            state.not_before = min(plan.not_before, self._clock.now() + plan.wait)
        if self._stop and self._is_stopped(job):
            self._post(state, self._stop)

    def submit(self, name: str, recovered: AttemptResult | None = None) -> None:
        """Run a job that was added; or take up the attempt that a dead yurt left running."""
        state = self._jobs[name]
        if recovered:
            self._recovered[state] = recovered
        self._post(state, life.Submitted(state.not_before, recovers=bool(recovered)))

    def submit_new(self, job: Job, *, priority: float = 0.0, key: SizeKey | None = None) -> None:
        """Store, add and submit a job that is new to the run."""

        def store() -> None:
            now = self._clock.now()
            row = self._runs.add_job(self._run.id, job.name, job.fingerprint(), waits.ROOM, now)
            self.add(job, StoredJob(row, "", "", Status.PENDING), priority=priority, key=key)
            self.submit(job.name)

        self._loop.post(store)

    def skip(self, name: str, cause: Reason) -> None:
        self._post(self._jobs[name], life.Concluded(Status.SKIPPED, cause))

    def remove(self, name: str) -> None:
        """Forget a job that has just ended, and whose row the caller deletes."""
        self._journal.forget(self._jobs.pop(name))
        self._ended -= 1

    def set_input_size(self, name: str, size: int | None) -> None:
        sizes = self._jobs[name].sizes
        sizes.key = SizeKey.of(sizes.job, size)

    def cancel(self) -> None:
        """Stop every job but those with `when: always`; the second time, all and at once."""
        self._cancellations += 1
        self.lose_patience()
        self.stop(causes.CANCELLED, at_once=self._cancellations > 1)

    def stop(self, cause: Reason, *, at_once: bool = False) -> None:
        """Stop the jobs, less those that are meant to follow a failure. The first cause stands."""
        if self._stop:
            cause, at_once = self._stop.reason, at_once or self._stop.at_once
        self._stop = life.Stopped(cause, at_once)
        self._stopped_at = self._clock.now()
        self._caller.on_stop()
        for state in self._jobs.values():
            if state.life.phase is Phase.ENDED or not self._is_stopped(state.job):
                continue
            if state.life.has_attempt:  # Its command must stop even while the store is locked.
                self._handle(state, self._stop)
            else:
                self._post(state, self._stop)

    def forbid_retries(self, obstacle: str) -> None:
        self._runner.retry_ban = obstacle

    def lose_patience(self) -> None:
        if self._engine.connection:
            self._engine.connection.lose_patience()

    def crash(self, error: Exception) -> None:
        self._loop.crash(error)

    def step_aside(self) -> None:
        """The process is about to be suspended, with its jobs."""
        self._room.admission.step_aside()
        self._caller.io.pause()
        self._observer.pausing()

    async def run(self, *, done: int = 0, until: asyncio.Future[Any] | None = None) -> None:
        """Return when no job is left to wait for, and `until` is done, if more jobs may come.

        `done` counts the jobs that an earlier yurt completed.
        """
        self._done_before, self._until = done, until
        self._observer.run_began(self._run, done + len(self._jobs), done)
        if until:
            until.add_done_callback(lambda _: self._loop.wake())
        try:
            with self._monitor.ticking(self._show_progress, self._is_busy):
                while self._loop.has_actions or self._room.admission.has_waiting or self._is_busy():
                    await self._loop.step(self._admit)
                    self._room.admission.announce()
                    self._monitor.after_step()
        finally:
            # Only after a failure of yurt's own. What is stored stays open, for `--resume`.
            attempts = (state.attempt for state in self.active)
            tasks = [attempt.task for attempt in attempts if attempt and attempt.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def store_end(self, status: Status | None = None) -> None:
        """Call it once nothing of the run is left, since only a run with no end is cleared up."""
        if self._engine.connection:
            await self._engine.connection.tidy()
        await self._loop.step_now(partial(self._store_end, status))

    # For the caller to read

    @property
    def jobs(self) -> Mapping[str, JobState]:
        return self._jobs

    @property
    def active(self) -> Collection[JobState]:
        """The jobs that have an attempt under way."""
        return self._active.values()

    @property
    def is_stopping(self) -> bool:
        return self._stop is not None

    @property
    def is_cancelled(self) -> bool:
        return self._cancellations > 0

    @property
    def status(self) -> Status:
        """The run's, from those of its jobs."""
        if self.is_cancelled:
            order = [Status.CANCELLED, Status.FAILED, Status.PAUSED]
        else:
            order = [Status.FAILED, Status.CANCELLED, Status.PAUSED]
        found = {state.status for state in self._jobs.values() if not state.is_allowed_failure}
        return next((status for status in order if status in found), Status.SUCCEEDED)

    def running(self) -> list[Running]:
        return [state.running for state in self.active if state.running]

    def is_winding_down(self) -> bool:
        """Whether jobs are still in their grace period, or are to run although it has stopped."""
        # A job's services are stopped after it, and get a grace period of their own.
        grace_ends = self._stopped_at + 2 * self._engine.options.grace
        if self.running() and self._clock.now() < grace_ends:
            return True
        left = (state.job for state in self._jobs.values() if state.life.phase is not Phase.ENDED)
        return not all(map(self._is_stopped, left))

    def _is_stopped(self, job: Job) -> bool:
        if not self._stop:
            return False
        when = job.control.when
        is_spared = when is When.ALWAYS or (when is When.FAILURE and not self.is_cancelled)
        return self._stop.at_once or not is_spared

    def _is_busy(self) -> bool:
        return bool(self._active or self._waits or (self._until and not self._until.done()))

    def _may_give_up(self) -> bool:
        return self.is_cancelled and not self.running()

    def _show_progress(self) -> None:
        waiting = [*self._room.explained, *islice(self._waits, MOST_SHOWN_WAITING)]
        done, total = self._done_before + self._ended, self._done_before + len(self._jobs)
        self._observer.progress(Progress(done, total, self.active, waiting))

    # Events

    def _post(self, state: JobState, event: life.Event, *, wakes: bool = True) -> None:
        self._loop.post(partial(self._handle, state, event), wakes=wakes)

    def _handle(self, state: JobState, event: life.Event) -> None:
        before = state.status, state.reason
        commands = state.life.handle(event, self._clock.now())
        _log.debug("%s: %s -> %s", state.name, event, state.life.phase.name.lower())
        if (state.status, state.reason) != before:
            self._journal.note_change(state)
        for command in commands:
            self._commands[command](state)

    def _tell_wait(self, state: JobState, reason: Reason, is_news: bool = True) -> None:
        self._post(state, life.Waiting(reason))
        if is_news:
            self._observer.held_up(state, reason)

    def _admit(self) -> None:
        for name in self._room.admit():
            self._handle(self._jobs[name], life.Admitted())
        self._journal.store_changes(self._clock.now())

    def _store_end(self, status: Status | None) -> None:
        self._journal.store_changes(self._clock.now())
        self._sizer.catch_up()
        self._monitor.store_usage()
        self._runs.finish(self._run.id, status or self.status, self._clock.now())

    # Commands

    def _enter_gate(self, state: JobState) -> None:
        answer = self._caller.gates[state.life.gate].enter(
            state.job, partial(self._tell_wait, state)
        )
        if not isinstance(answer, Hold):
            self._take_answer(state, answer)
            return

        def take_answer() -> None:
            if self._waits.pop(state, None):
                self._take_answer(state, future.result())

        self._handle(state, life.Waiting(answer.reason))
        self._waits[state] = future = asyncio.ensure_future(answer.answer)
        future.add_done_callback(lambda _: self._loop.post(take_answer))

    def _take_answer(self, state: JobState, answer: Answer) -> None:
        if isinstance(answer, Waited):
            self._runs.set_turn(state.id, answer.cause)
        self._post(state, answer if isinstance(answer, life.Concluded) else life.GateOpened())

    def _sleep(self, state: JobState) -> None:
        def wake() -> None:
            del self._waits[state]
            self._post(state, life.DelayPassed())

        delay = state.life.not_before - self._clock.now()
        self._waits[state] = asyncio.get_running_loop().call_later(delay, wake)

    def _cancel_wait(self, state: JobState) -> None:
        if wait := self._waits.pop(state, None):
            wait.cancel()

    def _start_attempt(self, state: JobState) -> None:
        self._launch(state, self._journal.open_attempt(state, self._clock.now()))

    def _recover_attempt(self, state: JobState) -> None:
        state.sizes.take_over(record := self._recovered.pop(state))
        self._launch(state, Attempt(state.job, state.id, record, is_recovered=True))

    def _launch(self, state: JobState, attempt: Attempt) -> None:
        """The task begins only after this step, and never if the step cannot be stored."""
        state.attempt, self._active[state.name] = attempt, state
        attempt.task = asyncio.create_task(self._run_attempt(state, attempt))
        self._loop.after_commit(partial(self._observer.attempt_began, state, attempt.record))

    def _stop_attempt(self, state: JobState) -> None:
        assert state.attempt
        assert state.life.stop
        state.attempt.stop(at_once=state.life.stop.at_once)

    def _close_attempt(self, state: JobState) -> None:
        attempt, state.attempt = state.attempt, None
        assert attempt
        del self._active[state.name]
        self._room.release(state)
        self._journal.close_attempt(state, attempt, self._clock.now())
        self._loop.after_commit(partial(self._observer.attempt_ended, state, attempt.record))
        if attempt.ended:
            self._loop.after_commit(attempt.ended.acknowledge)

    def _finish(self, state: JobState) -> None:
        self._ended += 1
        self._journal.close_job(state)
        self._caller.on_end(state)
        for gate in self._caller.gates:
            self._loop.after_commit(partial(gate.leave, state.job))
        if state.life.ended_unrun and state.name in self._jobs:
            self._loop.after_commit(partial(self._observer.ended_unrun, state))

    # Between the steps

    async def _run_attempt(self, state: JobState, attempt: Attempt) -> None:
        record = attempt.record

        def waiting(reason: Reason) -> None:
            self._tell_wait(state, reason, reason not in startup.ROUTINE)

        def began() -> None:
            self._post(state, life.Began(), wakes=False)
            if record.waits and record.waits.placement + record.waits.startup > SLOW_START_SECONDS:
                self._loop.post(partial(self._runs.put_attempt, state.id, record))

        try:
            worker = make_worker(self._run, state.id, state.sizes, record)
            await self._runner.run(state, worker, waiting, began)
        except Exception as error:
            self.crash(error)
            return
        may_wait = self._caller.may_store_late and record.outcome is Outcome.OK
        is_urgent = not may_wait or self.is_stopping or self._room.admission.is_contended
        self._post(state, attempt.event(self._clock.now()), wakes=is_urgent)
