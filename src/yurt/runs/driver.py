"""The loop that drives one run.

Each turn is one transaction: it stores the attempts that have ended, decides what follows, and
stores the attempts that are about to start. Only then does anything start, or anyone hear of it.
"""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import msgspec

from yurt.engines.base import Ending, Engine
from yurt.policy.graph import Graph
from yurt.policy.packing import Claim, Room
from yurt.policy.retry import Action, Limits, Settings
from yurt.runs.admission import Admission, MachineAdmission
from yurt.runs.attempt import complete, judge_failure, run_attempt
from yurt.runs.clock import SteadyClock
from yurt.runs.learning import Learning, measure_inputs
from yurt.runs.loans import Lender, Loans
from yurt.runs.opening import WAITS_FOR_ROOM, Opened
from yurt.runs.state import JobState, Observer, Plan, Progress
from yurt.runs.workers import first_memory, first_settings, limits_for, make_worker, memory_limit
from yurt.spec.model import Job
from yurt.spec.states import Outcome, Status
from yurt.store.results import AttemptResult
from yurt.store.runs import INTERRUPTED
from yurt.store.store import Store

TICK = 0.1
QUICK_TICK = 0.025  # While `auto` jobs are growing side by side.
EXPLAIN_EVERY = 0.5
MOST_EXPLAINED = 20


class Driver:
    def __init__(
        self,
        opened: Opened,
        store: Store,
        engine: Engine,
        observer: Observer,
        *,
        fail_fast: bool = False,
        lender: Lender | None = None,
    ) -> None:
        self._opened = opened
        self._project, self._run = opened.project, opened.run
        self._store, self._runs = store, store.runs
        self._engine = engine
        self._observer = observer
        self._fail_fast = fail_fast
        self._wake = asyncio.Event()
        to_do = (job for job in opened.jobs if job.name not in opened.done)
        self._loans = Loans(lender, opened.token, to_do, self._wake.set)
        self._logs = str(store.runs.folder_of(opened.run))
        self._started = store.runs.header(opened.run).started.timestamp()
        self.clock = SteadyClock(not_before=self._started)
        self._loop = asyncio.get_running_loop()
        self._learning = Learning(store.sizes, opened.project.name)
        self._graph = Graph(opened.jobs)
        self._priorities = self._graph.chain_lengths(self._learning.expected_seconds)
        self._states = {job.name: self._state_of(job, lender) for job in opened.jobs}
        self._admission = (
            MachineAdmission(store, engine, opened.owner, self._claim)
            if engine.capacity
            else Admission()
        )
        self._packer = self._admission.packer
        self._active: dict[str, JobState] = {}
        self._sleeping: dict[JobState, asyncio.TimerHandle] = {}
        self._explained: list[JobState] = []
        self._ended: list[tuple[JobState, Ending]] = []
        self._after_commit: list[Callable[[], object]] = []
        self._crash: BaseException | None = None
        self._stopping: str | None = None
        self._done = len(opened.done)
        self._next_explanation = self._loop.time() + EXPLAIN_EVERY
        self._timer = self._loop.call_later(QUICK_TICK, self._tick)
        self.cancelled = False

    def cancel(self) -> None:
        """Stop every job; the second time, without a grace period."""
        again, self.cancelled = self.cancelled, True
        self._stop_all("the run was cancelled", at_once=again)

    async def drive(self) -> Status:
        """Gives the status of the run, whose end is for the caller to store."""
        self._observer.run_began(self._run, len(self._states), self._done)
        try:
            self._turn(self._begin)
            while self._active or self._sleeping or self._packer or self._loans.waiting:
                await self._wake.wait()
                self._wake.clear()
                if self._crash:
                    raise self._crash
                self._turn(self._settle)
            with self._store.transaction():
                return self._finish()
        finally:
            self._timer.cancel()
            # Only after a failure of yurt's own. What is stored stays open, for `--resume`.
            tasks = [state.task for state in self._active.values() if state.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    # Turns

    def _turn(self, step: Callable[[], None]) -> None:
        with self._store.transaction():
            step()
            self._learning.catch_up(at_most_every=TICK)
            if self._stopping:
                self._packer.clear()
            for name in self._admission.admit():
                self._intend(self._states[name])
        pending, self._after_commit = self._after_commit, []
        for action in pending:
            action()

    def _begin(self) -> None:
        ready = self._graph.roots()
        for job in self._opened.jobs:
            if job.name in self._opened.done:
                self._states[job.name].status = Status.SUCCEEDED
                ready += self._graph.succeed(job)
        self._make_ready([job for job in ready if job.name not in self._opened.done])

    def _make_ready(self, jobs: list[Job]) -> None:
        measured: dict[tuple[str, ...], int] = {}
        for job in jobs:
            state = self._states[job.name]
            if job.pools and state.peers is None and job.name not in self._opened.recoverable:
                self._borrow(state)
                continue
            if job.inputs:
                if job.inputs not in measured:
                    measured[job.inputs] = measure_inputs(self._project.workspace, job.inputs)
                state.input_bytes = measured[job.inputs]
            if job.needs or job.pools:
                self._set(state, Status.PENDING, WAITS_FOR_ROOM)
            if record := self._opened.recoverable.get(job.name):
                self._recover(state, record)
            elif blob := self._opened.stored[job.name].plan:
                plan = Plan.decode(blob)
                state.settings = _within(state, plan.settings)
                self._enqueue(state, min(plan.wait, plan.not_before - time.time()))
            else:
                self._enqueue(state)

    def _borrow(self, state: JobState) -> None:
        if not self._stopping:
            self._set(state, Status.PENDING, f"waits for the pool {', '.join(state.job.pools)}")
            self._loans.ask(state)

    def _enqueue(self, state: JobState, wait: float = 0.0) -> None:
        if self._stopping:
            return
        if state.job.pools and state.peers is None:  # It was recovered, and is to run again.
            self._opened.recoverable.pop(state.name, None)
            self._borrow(state)
        elif wait > 0:
            self._sleeping[state] = self._loop.call_later(wait, self._awaken, state)
        else:
            self._packer.push(state.name, self._priorities[state.name])

    def _awaken(self, state: JobState) -> None:
        del self._sleeping[state]
        self._enqueue(state)
        self._wake.set()

    def _claim(self, name: str) -> Claim:
        state = self._states[name]
        spec = state.job.worker
        if state.settings:
            cpu, memory = state.settings.cpu, state.settings.memory
        else:
            cpu = spec.cpu
            memory = first_memory(state.job, state.limits, self._learning, state.input_bytes)
        return Claim(Room.of(cpu, memory), spec.turn(self._project.name), spec.memory is None)

    # Attempts

    def _intend(self, state: JobState) -> None:
        state.settings = settings = state.settings or first_settings(
            state.job, state.limits, self._learning, state.input_bytes
        )
        state.attempts += 1
        record = AttemptResult(
            number=state.attempts,
            memory_bytes=settings.memory,
            limit_bytes=memory_limit(state.job, settings, state.limits),
            cpu=settings.cpu,
            timeout=settings.timeout,
            started=datetime.fromtimestamp(self.clock.now(), UTC),
            log=f"{state.id}.{state.attempts}.log" if self._project.file else None,
        )
        self._runs.put_attempt(state.id, record)
        self._launch(state, record, recover=False)

    def _recover(self, state: JobState, record: AttemptResult) -> None:
        plan = self._opened.stored[state.name].plan
        env = Plan.decode(plan).settings.env if plan else {}
        state.settings = Settings(
            memory=record.memory_bytes, cpu=record.cpu, timeout=record.timeout, env=env
        )
        self._launch(state, record, recover=True)

    def _launch(self, state: JobState, record: AttemptResult, *, recover: bool) -> None:
        assert state.settings
        state.record, self._active[state.name] = record, state
        self._set(state, Status.RUNNING)
        worker = make_worker(
            self._project,
            state.job,
            state.settings,
            state.limits,
            worker_id=self._opened.worker_id(state.id, record.number),
            run=str(self._run),
            attempt=record.number,
            log=record.log and f"{self._logs}/{record.log}",
            run_started=self._started,
            peers=state.peers,
        )

        async def attempt() -> None:
            try:
                waiting = partial(self._held_up, state)
                ending = await run_attempt(self._engine, state, worker, waiting, recover=recover)
                self._ended.append((state, ending))
            except Exception as error:
                self._crash = error
            self._wake.set()

        def begin() -> None:
            state.task = self._loop.create_task(attempt())
            self._observer.attempt_began(state, record)

        self._after_commit.append(begin)

    def _held_up(self, state: JobState, reason: str) -> None:
        if (reason or None) != state.reason:
            self._set(state, Status.RUNNING, reason or None)
            if reason:
                self._observer.held_up(state)

    def _settle(self) -> None:
        for state, refusal in self._loans.answers():
            if refusal:
                self._give_up(state, refusal)
            else:
                self._make_ready([state.job])
        ended, self._ended = self._ended, []
        for state, ending in ended:
            record, running = state.record, state.running
            assert record
            state.record = state.task = state.running = None
            del self._active[state.name]
            self._packer.release(state.name)
            complete(record, ending)
            if ending.outcome is Outcome.OK:
                self._succeed(state, record)
            elif ending.outcome is Outcome.CANCELLED:
                self._conclude(state, Status.CANCELLED, self._stopping)
            elif ending.detail == INTERRUPTED:
                assert state.settings
                state.settings = _within(state, state.settings)
                self._set(state, Status.PENDING, WAITS_FOR_ROOM)
                self._enqueue(state)
            else:
                self._fail(state, record)
            self._runs.put_attempt(state.id, record)
            self._after_commit.append(partial(self._observer.attempt_ended, state, record))
            if running:
                self._after_commit.append(running.acknowledge)

    def _succeed(self, state: JobState, record: AttemptResult) -> None:
        self._conclude(state, Status.SUCCEEDED)
        if self._opened.learns:
            self._learning.learn_soon(state.job, record, state.input_bytes)
        self._make_ready(self._graph.succeed(state.job))

    def _fail(self, state: JobState, record: AttemptResult) -> None:
        decision = judge_failure(state, record)
        record.decision, state.failures = decision.reason, decision.failures
        if decision.wanted_memory and self._opened.learns:
            self._learning.learn_shortage(state.job, record)
        if decision.action is Action.RETRY:
            state.settings = decision.settings
            plan = Plan(decision.settings, time.time() + decision.wait, decision.wait)
            self._runs.set_plan(state.id, msgspec.msgpack.encode(plan))
            self._set(state, Status.PENDING, decision.reason)
            self._enqueue(state, decision.wait)
        elif decision.action is Action.PAUSE:
            self._conclude(state, Status.PAUSED, decision.reason)
        else:
            self._give_up(state, decision.reason)

    def _give_up(self, state: JobState, reason: str) -> None:
        self._conclude(state, Status.FAILED, reason)
        for job in self._graph.fail(state.job):
            self._conclude(self._states[job.name], Status.SKIPPED, f"{state.name} failed")
        if self._fail_fast:
            self._stop_all(f"{state.name} failed, with --fail-fast")

    def _conclude(self, state: JobState, status: Status, reason: str | None = None) -> None:
        self._done += 1
        self._set(state, status, reason)
        state.settings = None
        if state.job.pools:
            self._after_commit.append(partial(self._loans.end_need_of, state.job))
        if state.attempts > 1 and status is not Status.CANCELLED:
            self._runs.set_plan(state.id, None)

    def _set(self, state: JobState, status: Status, reason: str | None = None) -> None:
        state.status, state.reason = status, reason
        self._runs.set_job(state.id, status, reason)

    def _state_of(self, job: Job, lender: Lender | None) -> JobState:
        stored, limits = self._opened.stored[job.name], limits_for(self._engine, job)
        if lender and job.pools:  # Grown past what its pools leave, it would wait for ever.
            taken = lender.taken_beside(job)
            cpu = round(limits.cpu - taken.millicores / 1000, 3)
            limits = Limits(limits.memory - taken.memory, cpu, limits.elastic)
        return JobState(job, stored.id, limits, stored.attempts)

    # Between turns

    def _stop_all(self, reason: str, *, at_once: bool = False) -> None:
        self._stopping = self._stopping or reason
        for timer in self._sleeping.values():
            timer.cancel()
        self._sleeping.clear()
        self._loans.cancel()
        for state in self._active.values():
            state.stop(Outcome.CANCELLED, at_once=at_once)
        self._wake.set()

    def _tick(self) -> None:
        try:
            if not self.cancelled and self._runs.cancel_requested(self._run):
                self.cancel()
            if jump := self.clock.jump():
                self._observer.notice(f"{jump}; timeouts, waits and durations are not affected")
            if self._admission.is_stale() or self._learning.is_behind:
                self._wake.set()
            soon = self._admission.balance(self._active.values()) or not self._active
            soon = soon and not (self._sleeping or self._loans.waiting)
            if self._loop.time() >= self._next_explanation:
                self._explain()
            waiting = [
                each
                for each in (*self._explained, *self._sleeping, *self._loans.waiting)
                if each.status is Status.PENDING
            ]
            self._observer.progress(
                Progress(self._done, len(self._states), self._active.values(), waiting)
            )
            self._timer = self._loop.call_later(
                QUICK_TICK if soon else TICK,
                self._tick,
            )
        except Exception as error:
            self._crash = error
            self._wake.set()

    def _explain(self) -> None:
        """Store why the next jobs in line wait, for `yurt show` and the live view."""
        self._next_explanation = self._loop.time() + EXPLAIN_EVERY
        self._explained = [self._states[name] for name in self._packer.waiting(MOST_EXPLAINED)]
        for state in self._explained:
            if (reason := self._admission.why_waiting(state.name)) != state.reason:
                self._set(state, Status.PENDING, reason)
                if not self._active and state is self._explained[0]:
                    self._observer.held_up(state)

    def _finish(self) -> Status:
        self._learning.catch_up()
        for state in self._states.values():
            if state.status is Status.PENDING and self._stopping:
                self._set(state, Status.CANCELLED, self._stopping)
        statuses = {state.status for state in self._states.values()}
        order = [Status.FAILED, Status.CANCELLED, Status.PAUSED]
        if self.cancelled:
            order.insert(0, Status.CANCELLED)
        return next((each for each in order if each in statuses), Status.SUCCEEDED)


def _within(state: JobState, settings: Settings) -> Settings:
    """Settings from before a restart, cut down to a capacity that may have shrunk."""
    memory, cpu = min(settings.memory, state.limits.memory), min(settings.cpu, state.limits.cpu)
    return Settings(memory=memory, cpu=cpu, timeout=settings.timeout, env=settings.env)
