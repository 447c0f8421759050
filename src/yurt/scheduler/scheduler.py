"""Jobs go in at any time, and endings come out.

Each step of the loop is one transaction: it stores the attempts that have ended, and the attempts
that are about to start. Only then does anything start, or anyone hear of it. Whatever may be slow,
such as reading files or calling a modifier, is done outside it.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from yurt.base.clock import SteadyClock
from yurt.engines.base import Engine, Running
from yurt.machine.ledger.admission import admission_for
from yurt.machine.ledger.tmpfs import describe_leftover, find_leftover
from yurt.model.results import AttemptResult, Kind, LastWait
from yurt.model.specs import Job
from yurt.model.states import Outcome, Status
from yurt.model.worker import Ending
from yurt.policy.capacity.accounts import Claim, Holder
from yurt.policy.jobs.retry import Action, Decision, Settings
from yurt.scheduler.attempt import complete, judge_failure, run_attempt
from yurt.scheduler.caller import Caller
from yurt.scheduler.state import WAITS_FOR_ROOM, JobState, Observer, Plan, Progress
from yurt.scheduler.throttle import Throttle
from yurt.scheduler.usage import UsageRecorder
from yurt.scheduler.workers import (
    claim_of,
    limits_for,
    make_worker,
    new_attempt,
    next_settings,
)
from yurt.sizing.learning import Learning
from yurt.sizing.workers import SMALLEST_RESERVATION
from yurt.store import owners
from yurt.store.database import Locked
from yurt.store.jobs import INTERRUPTED
from yurt.store.runs import LiveRun
from yurt.store.store import Store

TICK = 0.1
QUICK_TICK = 0.025  # While `auto` jobs are growing side by side.
WAITING_TICK = 2.0  # Behind other processes, with nothing running. Whoever frees room wakes it.
LOCKED_SECONDS = 3.0
EXPLAIN_EVERY = 0.5
MOST_EXPLAINED = 20
STORE_USAGE_EVERY = 3.0
SLOW_START_SECONDS = 0.5  # One that took longer shows on the timeline of a run that is under way.
_UNFINISHED = (Status.PENDING, Status.RUNNING)

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        store: Store,
        engine: Engine,
        run: LiveRun,
        learning: Learning,
        observer: Observer,
        caller: Caller,
    ) -> None:
        self.observer = observer
        self.clock = SteadyClock(not_before=run.started)
        self.states: dict[str, JobState] = {}
        self.stopping: str | None = None
        self._cancellations = self._requests_to_cancel = 0
        self._spares_none, self._stopped_at = False, 0.0
        self._store, self._runs, self._run = store, store.runs, run
        self._engine, self._learning, self._caller = engine, learning, caller
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        holder = Holder(
            kind=run.kind.value, run=run.id, pid=os.getpid(), workspace=str(run.workspace)
        )
        self.admission = admission_for(store, engine, run.owner, holder, self._claim)
        self._packer = self.admission.packer
        self._active: dict[str, JobState] = {}
        self._throttle = Throttle(engine, self._active)
        if run.kind is not Kind.BUILD:  # A build's steps are processes already.
            self._packer.lets_start = lambda name: self._throttle.lets_start(self.states[name])
        self._sleeping: dict[JobState, asyncio.TimerHandle] = {}
        self._preparing: dict[asyncio.Future[Any], Collection[JobState]] = {}
        self._explained: list[JobState] = []
        self._in_next_step: list[Callable[[], object]] = []
        self._after_commit: list[Callable[[], object]] = []
        self._crash: BaseException | None = None
        self._no_retries: str | None = None
        self._done, self._is_dozing = 0, False
        self._next_explanation = self._loop.time() + EXPLAIN_EVERY
        self._usage = UsageRecorder(engine, self.clock.now())
        self._usage_stored = self.clock.now()

    # For the caller

    @property
    def cancelled(self) -> bool:
        return self._cancellations > 0

    def is_stopped(self, state: JobState) -> bool:
        return bool(self.stopping) and (self._spares_none or not self._caller.spares(state))

    def is_winding_down(self) -> bool:
        """Whether jobs are still in their grace period, or are to run although it has stopped."""
        # A job's services are stopped after it, and get a grace period of their own.
        if self.running() and self._loop.time() < self._stopped_at + 2 * self._engine.options.grace:
            return True
        left = (each for each in self.states.values() if each.status in _UNFINISHED)
        return not all(map(self.is_stopped, left))

    def enter(self, job: Job, priority: float = 0.0, input_bytes: int | None = None) -> None:
        """Store a job that is new to the run, and submit it. Call inside a transaction."""
        now = self.clock.now()
        row = self._runs.add_job(self._run.id, job.name, job.fingerprint(), WAITS_FOR_ROOM, now)
        limits = limits_for(self._engine, job)
        self.add(state := JobState(job, row, limits, priority=priority, input_bytes=input_bytes))
        self.submit(state)

    def add(self, state: JobState) -> None:
        """Count in a job that has its row in the store. It may have ended already."""
        self.states[state.name] = state
        self._done += state.status is not Status.PENDING

    def submit(self, state: JobState, wait: float = 0.0) -> None:
        """Run it, after `wait` seconds, as soon as there is room."""
        if self.is_stopped(state):
            self.soon(partial(self._caller.left_out, [state]))
        elif wait > 0:
            self._sleeping[state] = self._loop.call_later(wait, self._awaken, state)
        else:
            state.queued = state.queued or self.clock.now()
            self._packer.push(state.name, state.priority)
            self._wake.set()

    def recover(self, state: JobState, record: AttemptResult, env: dict[str, str]) -> None:
        """Take up an attempt that a dead yurt started."""
        state.settings = Settings(
            memory=record.memory_bytes, cpu=record.cpu, timeout=record.timeout, env=env
        )
        state.service_sizes = {name: each.memory_bytes for name, each in record.services.items()}
        self._launch(state, record, recover=True)

    def after(
        self, work: asyncio.Future[T], states: Collection[JobState], then: Callable[[T], None]
    ) -> None:
        """Call `then` inside a transaction once `work`, which these jobs wait for, is done."""

        def finish() -> None:
            del self._preparing[work]
            if not work.cancelled():
                then(work.result())

        self._preparing[work] = states
        work.add_done_callback(lambda _: self.soon(finish))
        if self.stopping and all(map(self.is_stopped, states)):
            work.cancel()

    def soon(self, action: Callable[[], object]) -> None:
        """Call it inside the next transaction."""
        self._in_next_step.append(action)
        self._wake.set()

    def after_commit(self, action: Callable[[], object]) -> None:
        self._after_commit.append(action)

    def set_status(self, state: JobState, status: Status, reason: str | None = None) -> None:
        _log.debug("%s: %s%s", state.name, status, f": {reason}" if reason else "")
        is_cut_short = status is Status.CANCELLED and state.status is Status.PENDING
        if is_cut_short and (state.reason or state.queued):
            now = datetime.fromtimestamp(self.clock.now(), UTC)
            self._runs.set_last_wait(state.id, LastWait(state.reason or WAITS_FOR_ROOM, now))
        state.status, state.reason = status, reason
        self._runs.set_job(state.id, status, reason)

    def held_up(self, state: JobState, reason: str) -> None:
        """Say why a job does not start, or with no reason that it does."""
        if (reason or None) != state.reason:
            self._restate(state, reason or None)
            if reason:
                self.observer.held_up(state)

    def conclude(self, state: JobState, status: Status, reason: str | None = None) -> None:
        self._done += 1
        self.set_status(state, status, reason)
        state.settings = state.claim = None
        if state.is_allowed_failure:
            self._runs.allow_failure(state.id)
        if state.attempts > 1 and status is not Status.CANCELLED:
            self._runs.set_plan(state.id, None)
        self._caller.concluded(state)

    def active(self) -> list[JobState]:
        return list(self._active.values())

    def running(self) -> list[Running]:
        return [state.running for state in self._active.values() if state.running]

    def step_aside(self) -> None:
        """The process is about to be suspended, with its jobs."""
        self.admission.step_aside()
        self._caller.pausing()
        self.observer.pausing()

    def forbid_retries(self, reason: str) -> None:
        self._no_retries = reason

    def lose_patience(self) -> None:
        self._engine.lose_patience()

    def crash(self, error: Exception) -> None:
        """Have `drive` raise an error that came up in a callback, where nobody would hear of it."""
        self._crash = error
        self._wake.set()

    def cancel(self) -> None:
        """Stop every job that the caller does not spare; the second time, all and at once."""
        self._cancellations += 1
        self.lose_patience()
        self.stop("the run was cancelled", at_once=self._cancellations > 1)

    def stop(self, reason: str, *, at_once: bool = False) -> None:
        self.stopping, self._stopped_at = self.stopping or reason, self._loop.time()
        self._spares_none |= at_once
        for state in list(filter(self.is_stopped, self._sleeping)):
            self._sleeping.pop(state).cancel()
        for work, states in self._preparing.items():
            if all(map(self.is_stopped, states)):
                work.cancel()
        for state in filter(self.is_stopped, self._active.values()):
            state.stop(Outcome.CANCELLED, at_once=at_once)
        pending = [state for state in self.states.values() if state.status is Status.PENDING]
        spared = [
            each for each in pending if each.name in self._packer and not self.is_stopped(each)
        ]
        self._packer.clear()
        for state in spared:
            self.submit(state)
        self.soon(partial(self._caller.left_out, list(filter(self.is_stopped, pending))))

    async def drive(self, begin: Callable[[], None]) -> None:
        """Call `begin` inside a transaction, and return when no job is left to wait for."""
        self.observer.run_began(self._run, len(self.states), self._done)
        bell = owners.listen(self._store.owners / self._run.owner)
        self._loop.add_reader(bell, self._answer, bell)
        self._timer = self._loop.call_later(QUICK_TICK, self._tick)
        try:
            self.soon(begin)
            while self._in_next_step or self._is_busy():
                await self._wake.wait()
                if self._crash:
                    raise self._crash
                self._step(await self._transaction())
        finally:
            self._timer.cancel()
            self._loop.remove_reader(bell)
            os.close(bell)
            # Only after a failure of yurt's own. What is stored stays open, for `--resume`.
            tasks = [state.task for state in self._active.values() if state.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def store_end(self, status: Status | None = None) -> None:
        """Call it once nothing of the run is left, since only a run with no end is cleared up.

        By default, its status follows from those of its jobs.
        """
        with await self._transaction():
            self._learning.catch_up()
            self._store_usage()
            for state in self.states.values():
                if state.status is Status.PENDING and self.stopping:
                    self.set_status(state, Status.CANCELLED, self.stopping)
            self._runs.finish(self._run.id, status or self._status(), self.clock.now())

    def _is_busy(self) -> bool:
        return bool(self._active or self._sleeping or self._packer or self._preparing)

    def _status(self) -> Status:
        statuses = {each.status for each in self.states.values() if not each.is_allowed_failure}
        order = [Status.FAILED, Status.CANCELLED, Status.PAUSED]
        if self.cancelled:
            order.insert(0, Status.CANCELLED)
        return next((each for each in order if each in statuses), Status.SUCCEEDED)

    # Inside a transaction

    async def _transaction(self) -> AbstractContextManager[object]:
        """While another process keeps the lock, timeouts and signals must still be attended to."""
        began, has_said = self._loop.time(), False
        while True:
            try:
                return self._store.transaction(patience=0)
            except Locked as locked:
                if self._loop.time() - began > LOCKED_SECONDS and not has_said:
                    has_said = True
                    self.observer.notice(f"waiting for the store: {locked}")
                if has_said and self.cancelled and not self.running():
                    raise
            await asyncio.sleep(TICK)

    def _step(self, transaction: AbstractContextManager[object]) -> None:
        actions, self._in_next_step = self._in_next_step, []
        with transaction:
            for action in actions:
                action()
            self._learning.catch_up(at_most_every=TICK)
            self._throttle.begin()
            for name in self.admission.admit():
                self._intend(self.states[name])
        if not self._in_next_step:
            self._wake.clear()
        self.admission.announce()
        actions, self._after_commit = self._after_commit, []
        for action in actions:
            action()
        if self._is_dozing and (self._active or self._preparing):
            self._timer.cancel()
            self._set_timer(QUICK_TICK)

    def _claim(self, name: str) -> Claim:
        return claim_of(self.states[name], self._run, self._engine, self._learning)

    def _intend(self, state: JobState) -> None:
        if state.job.worker.memory is None and (taken := self.admission.leftovers()[0]):
            # Or it would be evicted again and again, for memory that no retry can find.
            left = max(self._packer.capacity.memory - taken, SMALLEST_RESERVATION)
            state.limits = replace(state.limits, memory=min(state.limits.memory, left))
            if state.settings:
                state.resume_with(state.settings)
        state.settings = next_settings(state, self._learning)
        state.attempts += 1
        record = new_attempt(self._run, state, self.clock.now())
        state.queued = 0.0
        _log.debug("%s: admitted as %s", state.name, record)
        self._runs.put_attempt(state.id, record)
        self._launch(state, record, recover=False)

    def _launch(self, state: JobState, record: AttemptResult, *, recover: bool) -> None:
        state.record, self._active[state.name] = record, state
        self.set_status(state, Status.RUNNING)

        def begin() -> None:
            state.task = self._loop.create_task(self._attempt(state, record, recover=recover))
            self.observer.attempt_began(state, record)

        self._after_commit.append(begin)

    def _settle(
        self,
        state: JobState,
        record: AttemptResult,
        running: Running | None,
        decision: Decision | None,
    ) -> None:
        state.record = state.task = None
        del self._active[state.name]
        self._packer.release(state.name)
        self._throttle.release(state.name)
        self._after_commit.append(partial(self.observer.attempt_ended, state, record))
        if decision:
            self._follow(state, record, decision)
        elif record.outcome is Outcome.OK:
            self._learning.learn_soon(state.job, record, state.input_bytes, state.suspect_size)
            self.conclude(state, Status.SUCCEEDED)
        elif record.outcome is Outcome.CANCELLED:
            self.conclude(state, Status.CANCELLED, self.stopping)
        else:  # It died with an earlier yurt.
            assert state.settings
            state.resume_with(state.settings)
            self.set_status(state, Status.PENDING, WAITS_FOR_ROOM)
            self._resubmit(state, 0.0)
        self._runs.put_attempt(state.id, record)
        if running:
            self._after_commit.append(running.acknowledge)

    def _follow(self, state: JobState, record: AttemptResult, decision: Decision) -> None:
        record.decision, state.failures = decision.reason, decision.failures
        sized, attempt = state.job, record
        if decision.service_size and (name := record.failed_service):
            sized, attempt = state.job.service_jobs()[name], record.culprit
            state.service_sizes[name] = decision.service_size
        if decision.wanted_memory:
            self._learning.learn_shortage(sized, attempt)
        if decision.action is not Action.RETRY:
            status = Status.PAUSED if decision.action is Action.PAUSE else Status.FAILED
            self.conclude(state, status, decision.reason)
            return
        if decision.suspects_memory and sized is state.job:
            state.suspect_size = record.memory_bytes
            self._learning.learn_interim(state.job, decision.settings.memory)
        state.settings = decision.settings
        not_before = self.clock.now() + decision.wait
        plan = Plan(decision.settings, not_before, decision.wait, state.service_sizes)
        self._runs.set_plan(state.id, msgspec.msgpack.encode(plan))
        self.set_status(state, Status.PENDING, decision.reason)
        self._resubmit(state, decision.wait)

    def _resubmit(self, state: JobState, wait: float) -> None:
        if not self._caller.defers(state):
            self.submit(state, wait)

    # Between transactions

    async def _attempt(self, state: JobState, record: AttemptResult, *, recover: bool) -> None:
        try:
            worker = make_worker(self._run, state, record)
            try:
                worker = await self._caller.before_attempt(state, worker)
            except asyncio.CancelledError:
                ending = Ending(outcome=Outcome.CANCELLED)
            else:
                waiting = partial(self._starting, state, record)
                ending = await run_attempt(
                    self._engine, state, worker, waiting, self.running, recover=recover
                )
            running, state.running = state.running, None
            complete(record, ending)
            _log.debug("%s: %s", state.name, ending)
            if leftover := await find_leftover(state.name, record, self._run.id):
                self.soon(partial(self.admission.add_leftover, leftover))
                self.observer.notice(describe_leftover(leftover))
            if state.job.worker.memory is None and record.outcome in (Outcome.OOM, Outcome.EVICTED):
                record.detail = record.detail or self.admission.leftovers()[1] or None
            decision = await self._review(state, record)
            self._in_next_step.append(partial(self._settle, state, record, running, decision))
            is_urgent = decision or self.stopping or self.admission.is_contended
            if is_urgent or not self._caller.may_store_late:
                self._wake.set()
        except Exception as error:
            self.crash(error)

    def _starting(self, state: JobState, record: AttemptResult, reason: str) -> None:
        """With no reason, its command has begun."""
        self.held_up(state, reason)
        waits = record.waits
        if not reason and waits and waits.placement + waits.startup > SLOW_START_SECONDS:
            self._in_next_step.append(partial(self._runs.put_attempt, state.id, record))

    async def _review(self, state: JobState, record: AttemptResult) -> Decision | None:
        """What follows a failure. The attempt's ending stands even if the run is stopped now."""
        caller, decision = self._caller, None
        with suppress(asyncio.CancelledError):
            await caller.after_attempt(state, record)
        is_failure = record.outcome not in (Outcome.OK, Outcome.CANCELLED)
        if is_failure and record.detail != INTERRUPTED:
            obstacle = self._no_retries or caller.retry_obstacle()
            decision = caller.judge(state, record) or judge_failure(
                state, record, caller.output_of(record.culprit), self._learning, obstacle
            )
        # An attempt that died with an earlier yurt has no decision, and runs again too.
        goes_again = decision.action is Action.RETRY if decision else is_failure
        with suppress(asyncio.CancelledError):
            if goes_again and not self.is_stopped(state):
                if not (obstacle := await caller.before_retry(state)):
                    return decision
                assert state.settings
                decision = replace(
                    decision or Decision(Action.FAIL, "", state.settings, state.failures),
                    action=Action.FAIL,
                    reason=f"not retried: {obstacle}",
                )
            await caller.after_last_attempt(state, record)
        return decision

    def _awaken(self, state: JobState) -> None:
        del self._sleeping[state]
        self.submit(state)

    def _restate(self, state: JobState, reason: str | None) -> None:
        state.reason = reason
        self.soon(lambda: self.set_status(state, state.status, state.reason))

    def _answer(self, bell: int) -> None:
        """Another process has freed room, or asks for the run to be cancelled."""
        os.read(bell, 4096)
        self._wake.set()
        self._timer.cancel()
        self._set_timer(0)

    def _set_timer(self, seconds: float) -> None:
        self._is_dozing = seconds > TICK
        self._timer = self._loop.call_later(seconds, self._tick)

    def _tick(self) -> None:
        try:
            if self._runs.requests_to_cancel(self._run.id) > self._requests_to_cancel:
                self._requests_to_cancel += 1
                self.cancel()
            if jump := self.clock.jump():
                self.observer.notice(f"{jump}; timeouts, waits and durations are not affected")
            if self._usage.is_due(now := self.clock.now()):
                self._sample_usage(now)
            running = {name: each.running for name, each in self._active.items() if each.running}
            is_due = self.admission.poll(running) or self._throttle.is_due
            if is_due or self._learning.is_behind or self._in_next_step:
                self._wake.set()
            if self._loop.time() >= self._next_explanation:
                self._explain()
            held = (state for states in self._preparing.values() for state in states)
            waiting = [
                each
                for each in (*self._explained, *self._sleeping, *held)
                if each.status is Status.PENDING
            ]
            self.observer.progress(
                Progress(self._done, len(self.states), self._active.values(), waiting)
            )
            if self._active or self._preparing:
                self._set_timer(QUICK_TICK if self.admission.is_moving else TICK)
            else:
                may_doze = self._explained and self.admission.is_behind_others
                self._set_timer(WAITING_TICK if may_doze else EXPLAIN_EVERY)
        except Exception as error:
            self.crash(error)

    def _sample_usage(self, now: float) -> None:
        self._usage.sample(now, self._active.values(), self.admission.held_by_others())
        if self._active and now - self._usage_stored >= STORE_USAGE_EVERY:
            self._usage_stored = now
            self.soon(self._store_usage)

    def _store_usage(self) -> None:
        if trace := self._usage.trace():
            self._runs.put_usage(self._run.id, trace)

    def _explain(self) -> None:
        """Store why the next jobs in line wait, for `yurt show` and the live view."""
        self._next_explanation = self._loop.time() + EXPLAIN_EVERY
        before = self._explained
        self._explained = [self.states[name] for name in self._packer.waiting(MOST_EXPLAINED)]
        for state in before:
            if state.name in self._packer and state not in self._explained:
                self._restate(state, WAITS_FOR_ROOM)  # Its reason would go out of date.
        if shortage := self._throttle.shortage:
            self._engine.say_once(f"running fewer jobs at once, for want of {shortage}")
        for state in self._explained:
            reason = f"waits for {shortage}" if shortage else self.admission.why_waiting(state.name)
            if reason != state.reason:
                self._restate(state, reason)
                if not self._active and state is self._explained[0]:
                    self.observer.held_up(state)
