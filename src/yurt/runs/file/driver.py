"""Drives a file's graph: hands each job to the scheduler once it has all that it needs."""

import asyncio
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError
from yurt.config.names import named
from yurt.engines.base import Engine
from yurt.model.results import AttemptResult, Turn
from yurt.model.specs import Job, When
from yurt.model.states import Outcome, Status
from yurt.model.worker import Worker
from yurt.policy.jobs.graph import Cause, Graph, Verdict
from yurt.policy.jobs.retry import Action, Decision
from yurt.runs.file.concurrency import Locks, Slots
from yurt.runs.file.preparing import Preparer
from yurt.runs.opening import Opened, enter_matched
from yurt.runs.resume.late_files import match_current
from yurt.scheduler.caller import Caller
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.state import WAITS_FOR_ROOM, JobState, Observer, Plan
from yurt.scheduler.workers import limits_for
from yurt.sizing.fit import refuse_unschedulable
from yurt.sizing.learning import Learning
from yurt.store import logs
from yurt.store.runs import StoredJob
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.pools.borrowing import Borrowed, PoolBorrower
    from yurt.runs.file.keyboard import Keyboard

FROM_THE_CACHE = "taken from the cache"
_NOT_RESUMED = (Status.SUCCEEDED, Status.SKIPPED)


class Manner(Struct, frozen=True, kw_only=True):
    fail_fast: bool = False
    use_cache: bool = True
    typed_to: str | None = None  # The job that gets a terminal, and yurt's keyboard.


class Driver(Caller):
    def __init__(
        self,
        opened: Opened,
        store: Store,
        engine: Engine,
        observer: Observer,
        manner: Manner,
        pools: "PoolBorrower | None" = None,
    ) -> None:
        self._opened, self._project, self._store = opened, opened.project, store
        self._engine, self._observer, self._manner, self._pools = engine, observer, manner, pools
        self._preparer = Preparer(
            opened, store, engine, observer.notice, use_cache=manner.use_cache
        )
        self._slots, self._locks = Slots(), Locks(store, opened.run)
        self._graph, self._verdicts = Graph(opened.jobs), deque[Verdict]()
        self._unprepared: list[JobState] = []
        self._jobs_with_pools: set[str] = set()
        self._keyboard: Keyboard | None = None
        self._is_following = False
        self._learning = Learning.of(store, opened.project, observer.notice, elastic=engine.elastic)
        self.scheduler = Scheduler(store, engine, opened.run, self._learning, observer, self)
        priorities = self._graph.chain_lengths(self._learning.expected_seconds)
        for job in opened.jobs:
            self._add(job, priorities[job.name])

    async def drive(self) -> None:
        await self._preparer.files.undo_earlier_attempts()
        left = (job for job in self._opened.jobs if job.name not in self._opened.done)
        self._engine.take_snapshot(self._project.workspace, left)
        try:
            await self.scheduler.drive(lambda: self._follow(self._graph.begin(self._opened.done)))
        finally:
            if self._keyboard:
                self._keyboard.close()
            states = self.scheduler.states.values()
            has_succeeded = (s.status in _NOT_RESUMED or s.is_allowed_failure for s in states)
            self._preparer.close(succeeded=all(has_succeeded))

    def _add(self, job: Job, priority: float) -> None:
        stored, limits = self._opened.stored[job.name], limits_for(self._engine, job)
        if self._pools and job.pools:
            # If it grew past the memory that its pools leave, it would wait for ever.
            limits = replace(limits, memory=limits.memory - self._pools.memory_beside(job))
        state = JobState(job, stored.id, limits, stored.attempts, priority)
        if job.name in self._opened.done:
            state.status = stored.status
        elif job.pools:
            self._jobs_with_pools.add(job.name)
        self.scheduler.add(state)

    # What the graph decides. All of this runs inside a transaction.

    def _follow(self, verdicts: Iterable[Verdict]) -> None:
        """A loop and no recursion, since a job that does not run brings more verdicts at once."""
        self._verdicts += verdicts
        if self._is_following:
            return
        self._is_following = True
        while self._verdicts:
            job, cause = self._verdicts.popleft()
            if not (state := self.scheduler.states.get(job.name)):  # A matched placeholder.
                self._verdicts += self._graph.end(job)
                continue
            if job.waits_for and not cause:
                self._store.runs.set_ready(state.id, WAITS_FOR_ROOM, self.scheduler.clock.now())
            if self.scheduler.is_stopped(state) and not (cause and self._is_own_failure(cause)):
                self.left_out([state])
            elif cause:
                self._end_unrun(state, Status.SKIPPED, cause.text)
            elif job.stands_for:
                stored = self._store.runs.jobs(self._opened.run.id)
                matching = asyncio.create_task(
                    asyncio.to_thread(self._match, job.stands_for, stored)
                )
                self.scheduler.after(matching, [state], partial(self._matched, state))
            elif self._slots.take(state, is_running=job.name in self._opened.recoverable):
                self._lock(state)
            else:
                reason = f"waits its turn; max_parallel is {job.control.max_parallel}"
                self.scheduler.set_status(state, Status.PENDING, reason)
        self._is_following = False

    def _is_own_failure(self, cause: Cause) -> bool:
        return cause.text != self.scheduler.stopping

    def _end_unrun(self, state: JobState, status: Status, reason: str | None = None) -> None:
        if state.status is Status.PENDING:
            self.scheduler.after_commit(partial(self._observer.ended_unrun, state))
            self.scheduler.conclude(state, status, reason)

    def concluded(self, state: JobState) -> None:
        job, status = state.job, state.status
        if job.pools:
            self.scheduler.after_commit(partial(self._release_pools, job))
        if job.control.lock:
            self.scheduler.after_commit(partial(self._locks.release, state))
        if (prepared := self._preparer.prepared.pop(state, None)) and prepared.lookup:
            self._store.runs.set_cache(state.id, hit=prepared.cache_hit, miss=prepared.lookup.miss)
        if status is Status.SUCCEEDED or state.is_allowed_failure:
            self._follow(self._graph.end(job))
        elif status is Status.FAILED:
            if self._manner.fail_fast and not self.scheduler.stopping:
                self.scheduler.stop(f"{state.name} failed, with --fail-fast")
            self._follow(self._graph.end(job, Cause(f"{state.name} failed")))
        elif status is Status.CANCELLED:
            self._follow(self._graph.end(job, Cause(self.scheduler.stopping or "")))
        for following in self._slots.release(state):
            self._store.runs.set_turn(following.id, Turn("max_parallel", state.name))
            self.scheduler.soon(partial(self._lock, following))

    def spares(self, state: JobState) -> bool:
        when = state.job.control.when
        return when is When.ALWAYS or (when is When.FAILURE and not self.scheduler.cancelled)

    def left_out(self, states: list[JobState]) -> None:
        for state in states:
            if self.scheduler.states.get(state.name) is state:
                self._end_unrun(state, Status.CANCELLED, self.scheduler.stopping)

    # A late matrix

    def _match(
        self, family: str, stored: dict[str, StoredJob]
    ) -> tuple[list[Job], str] | InputError:
        try:
            return match_current(self._project, family, self._store, self._opened.run.id, stored)
        except InputError as error:
            return error

    def _matched(self, state: JobState, found: tuple[list[Job], str] | InputError) -> None:
        if state.status is not Status.PENDING:
            return
        try:
            if isinstance(found, InputError):
                raise found
            jobs = self._take_matched(state.job, found[0])
        except InputError as error:
            self._end_unrun(state, Status.FAILED, str(error))
            return
        if not jobs:
            self._observer.notice(f"{state.name} makes no jobs: {found[1]}")
        new = [job for job in jobs if job.name not in self.scheduler.states]
        enter_matched(self._store, self._opened, state.id, new)
        del self.scheduler.states[state.name]
        for job in new:
            self._add(job, state.priority + self._learning.expected_seconds(job))
        if state.job.pools:
            self.scheduler.after_commit(partial(self._release_pools, state.job))
        self.scheduler.after_commit(partial(self._observer.jobs_added, len(new) - 1))
        awaited = [job.name for job in jobs if job.name != state.job.family]
        self._follow(self._graph.add(new) + self._graph.postpone(state.job, awaited))

    def _take_matched(self, placeholder: Job, found: list[Job]) -> list[Job]:
        """Gives those that were selected. Raises InputError if they cannot run."""
        assert placeholder.stands_for
        project = self._project.with_matched(placeholder.stands_for, found)
        jobs = named(project.members, placeholder.family)
        if not jobs and placeholder.family != placeholder.stands_for:
            raise InputError(f"{placeholder.stands_for} has no such job, now that it is matched")
        refuse_unschedulable(project.file, jobs, self._engine)
        if self._pools:
            self._pools.check(jobs)
        self._project = project
        self._preparer.use(project)
        return jobs

    # A job that may run takes its locks, has its files read, gets its pools, and is submitted.

    def _lock(self, state: JobState) -> None:
        if state.status is not Status.PENDING:
            return
        if not (names := state.job.control.lock):
            self._prepare(state)
            return

        def locked(turn: Turn | None) -> None:
            if turn:
                self._store.runs.set_turn(state.id, turn)
            self._preparer.files_may_have_changed()
            self._prepare(state)

        self.scheduler.set_status(state, Status.PENDING, f"waits for the lock {', '.join(names)}")
        acquiring = self._locks.acquire(state, partial(self.scheduler.held_up, state))
        self.scheduler.after(asyncio.create_task(acquiring), [state], locked)

    def _prepare(self, state: JobState) -> None:
        if obstacle := self._preparer.files.obstacles.get(state.name):
            self._end_unrun(state, Status.FAILED, f"not resumed: {obstacle}")
            return
        if not (state.job.command and self._preparer.has_work(state)):
            self._start(state)
            return
        self.scheduler.set_status(state, Status.PENDING, "waits for its files to be read")
        # Together, so that they share scans, reach the scheduler in one step and start by priority.
        if not self._unprepared:
            self.scheduler.after_commit(self._prepare_together)
        self._unprepared.append(state)

    def _prepare_together(self) -> None:
        states, self._unprepared = self._unprepared, []
        preparing = asyncio.create_task(self._preparer.prepare(states))
        self.scheduler.after(preparing, states, lambda _: self._prepared(states))

    def _prepared(self, states: list[JobState]) -> None:
        for state in (each for each in states if each.status is Status.PENDING):
            prepared = self._preparer.prepared[state]
            if prepared.problem:
                self._end_unrun(state, Status.FAILED, prepared.problem)
            elif prepared.cache_hit:
                self._end_unrun(state, Status.SUCCEEDED, FROM_THE_CACHE)
            else:
                self._start(state)

    def defers(self, state: JobState) -> bool:
        """True if it must wait for its pools. An attempt recovered from a dead yurt has them."""
        job = state.job
        if not job.pools or state.peers is not None or job.name in self._opened.recoverable:
            return False
        if self.scheduler.is_stopped(state):
            return False
        pools = f"the pool {', '.join(job.pools)}"
        self.scheduler.set_status(state, Status.PENDING, f"waits for {pools}")
        if not state.attempts:
            self._store.runs.set_turn(state.id, Turn(pools), unless_set=True)
        assert self._pools
        borrowing = asyncio.create_task(self._pools.borrow(job.pools, self._opened.run.id_prefix))
        self.scheduler.after(borrowing, [state], partial(self._borrowed, state))
        return True

    def _borrowed(self, state: JobState, borrowed: "Borrowed") -> None:
        if borrowed.problem:
            self._end_unrun(state, Status.FAILED, borrowed.problem)
        else:
            state.peers = borrowed.peers
            self._start(state)

    def _release_pools(self, job: Job) -> None:
        assert self._pools
        self._jobs_with_pools.remove(job.name)
        if not self._jobs_with_pools:  # The jobs that are left may need the room that they hold.
            self._pools.give_back_soon(self._opened.run.id_prefix)

    def _start(self, state: JobState) -> None:
        scheduler, job = self.scheduler, state.job
        if state.status is not Status.PENDING or self.defers(state):
            return
        if not job.command:
            self._end_unrun(state, Status.SUCCEEDED)
            return
        if state.reason:
            scheduler.set_status(state, Status.PENDING, WAITS_FOR_ROOM)
        blob = self._opened.stored[state.name].plan
        plan = Plan.decode(blob) if blob else None
        if record := self._opened.recoverable.pop(state.name, None):
            scheduler.recover(state, record, plan.settings.env if plan else {})
        elif plan:
            state.resume_with(plan.settings)
            state.service_sizes = plan.service_sizes
            scheduler.submit(state, min(plan.wait, plan.not_before - scheduler.clock.now()))
        else:
            scheduler.submit(state)

    # Around each attempt

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        worker = await self._preparer.before_attempt(state, worker)
        if state.job.control.lock:
            worker = replace(worker, env=worker.env | self._locks.variable_for(state))
        if state.name == self._manner.typed_to:
            from yurt.runs.file import keyboard

            if keyboard.has_keyboard():
                self._keyboard = keyboard.Keyboard(state)
                worker = replace(worker, keys=self._keyboard.keys)
        return worker

    async def after_attempt(self, state: JobState, record: AttemptResult) -> None:
        if record.outcome is Outcome.OK and (
            fault := await self._preparer.files.fault_of_success(state)
        ):
            record.outcome, record.detail = Outcome.EXIT, fault
        if state.name != self._manner.typed_to or not (keyboard := self._keyboard):
            return
        self._keyboard = None
        keyboard.close()
        if keyboard.was_interrupted and record.outcome is Outcome.EXIT:
            record.outcome = Outcome.CANCELLED
            keyboard.interrupt_run()
            while not self.scheduler.cancelled:
                await asyncio.sleep(0.01)

    def judge(self, state: JobState, record: AttemptResult) -> Decision | None:
        if not self._preparer.files.has_added_to_leftovers(state):
            return None
        assert state.settings
        return Decision(Action.FAIL, "not retried", state.settings, state.failures)

    def pausing(self) -> None:
        if self._keyboard:
            self._keyboard.let_go()

    def output_of(self, record: AttemptResult) -> str:
        return "\n".join(logs.tail(f"{self._opened.run.logs}/{record.log}", logs.TAIL_BYTES)[0])

    async def before_retry(self, state: JobState) -> str | None:
        assert state.record
        return await self._preparer.before_retry(state, state.record.outcome)

    async def after_last_attempt(self, state: JobState, record: AttemptResult) -> None:
        await self._preparer.after_last_attempt(state, record.outcome)
