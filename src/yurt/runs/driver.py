"""Drives a file's graph: hands each job to the scheduler once it has all that it needs."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from yurt.capacity.learning import Learning
from yurt.engines.base import Engine, Worker
from yurt.policy.graph import Graph
from yurt.policy.retry import Limits
from yurt.runs.files import RunFiles
from yurt.runs.opening import Opened
from yurt.scheduler.caller import Caller
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.state import WAITS_FOR_ROOM, JobState, Observer, Plan
from yurt.scheduler.workers import limits_for
from yurt.spec.model import Job
from yurt.spec.states import Outcome, Status
from yurt.store import logs
from yurt.store.results import AttemptResult
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.runs.borrowing import Borrowed, PoolBorrower


class Driver(Caller):
    def __init__(
        self,
        opened: Opened,
        store: Store,
        engine: Engine,
        observer: Observer,
        *,
        fail_fast: bool = False,
        pools: "PoolBorrower | None" = None,
    ) -> None:
        self._opened, self._project = opened, opened.project
        self._fail_fast, self._pools = fail_fast, pools
        self._files = RunFiles(opened.project.workspace, opened.run, observer.notice)
        self._graph = Graph(opened.jobs)
        self._jobs_with_pools = {job.name for job in opened.jobs if job.pools} - opened.done
        learning = Learning.of(store, opened.project, observer.notice, elastic=engine.elastic)
        self.scheduler = Scheduler(store, engine, opened.run, learning, observer, self)
        priorities = self._graph.chain_lengths(learning.expected_seconds)
        for job in opened.jobs:
            stored = opened.stored[job.name]
            state = JobState(job, stored.id, self._limits(engine, job), stored.attempts)
            state.priority = priorities[job.name]
            if job.name in opened.done:
                state.status = Status.SUCCEEDED
            self.scheduler.add(state)

    async def drive(self) -> None:
        await self.scheduler.drive(self._begin)

    def _limits(self, engine: Engine, job: Job) -> Limits:
        limits = limits_for(engine, job)
        if not (self._pools and job.pools):
            return limits
        # If it grew past the memory that its pools leave, it would wait for ever.
        return replace(limits, memory=limits.memory - self._pools.memory_beside(job))

    # Once its needs are met, a job gets its pools, has its inputs read, and is submitted.

    def _begin(self) -> None:
        ready = self._graph.roots()
        for job in self._opened.jobs:
            if job.name in self._opened.done:
                ready += self._graph.succeed(job)
        self._make_ready([job for job in ready if job.name not in self._opened.done])

    def _make_ready(self, jobs: list[Job]) -> None:
        states = [self.scheduler.states[job.name] for job in jobs]
        states = [state for state in states if not self.defers(state)]
        if any(state.job.inputs for state in states):
            # Together, so that they reach the scheduler in one step, and start by priority.
            reading = asyncio.create_task(asyncio.to_thread(self._files.read_inputs, states))
            self.scheduler.after(reading, states, lambda _: self._submit(states))
        else:
            self._submit(states)

    def defers(self, state: JobState) -> bool:
        """True if it must wait for its pools. An attempt recovered from a dead yurt has them."""
        job = state.job
        if not job.pools or state.peers is not None or job.name in self._opened.recoverable:
            return False
        if not self.scheduler.stopping:
            reason = f"waits for the pool {', '.join(job.pools)}"
            self.scheduler.set_status(state, Status.PENDING, reason)
            assert self._pools
            borrowing = asyncio.create_task(
                self._pools.borrow(job.pools, self._opened.run.id_prefix)
            )
            self.scheduler.after(borrowing, [state], partial(self._borrowed, state))
        return True

    def _borrowed(self, state: JobState, borrowed: "Borrowed") -> None:
        if borrowed.problem:
            self.scheduler.conclude(state, Status.FAILED, borrowed.problem)
        else:
            state.peers = borrowed.peers
            self._make_ready([state.job])

    def _submit(self, states: list[JobState]) -> None:
        scheduler = self.scheduler
        for state in states:
            if state.job.needs or state.job.pools:
                scheduler.set_status(state, Status.PENDING, WAITS_FOR_ROOM)
            blob = self._opened.stored[state.name].plan
            plan = Plan.decode(blob) if blob else None
            if record := self._opened.recoverable.pop(state.name, None):
                scheduler.recover(state, record, plan.settings.env if plan else {})
            elif plan:
                state.resume_with(plan.settings)
                scheduler.submit(state, min(plan.wait, plan.not_before - scheduler.clock.now()))
            else:
                scheduler.submit(state)

    # Around each attempt

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        if state.job.outputs:
            await self._files.watch_outputs(state)
        if needed := state.job.needs and self._project.outputs_before(state.job):
            return replace(worker, needed_outputs=needed)
        return worker

    def output_of(self, record: AttemptResult) -> str:
        return "\n".join(logs.tail(f"{self._opened.run.logs}/{record.log}", logs.TAIL_BYTES)[0])

    async def before_retry(self, state: JobState) -> None:
        await self._files.undo_outputs(state)

    async def after_last_attempt(self, state: JobState, record: AttemptResult) -> None:
        if state.job.inputs or state.job.outputs:
            await self._files.finish(state, succeeded=record.outcome is Outcome.OK)

    def concluded(self, state: JobState) -> None:
        if state.job.pools:
            self.scheduler.after_commit(partial(self._release_pools, state.job))
        if state.status is Status.SUCCEEDED:
            self._make_ready(self._graph.succeed(state.job))
        elif state.status is Status.FAILED:
            for job in self._graph.fail(state.job):
                skipped = self.scheduler.states[job.name]
                self.scheduler.conclude(skipped, Status.SKIPPED, f"{state.name} failed")
            if self._fail_fast:
                self.scheduler.stop(f"{state.name} failed, with --fail-fast")

    def _release_pools(self, job: Job) -> None:
        assert self._pools
        self._jobs_with_pools.remove(job.name)
        if (
            not self._jobs_with_pools
        ):  # The jobs that are left may need the capacity that the pools hold.
            self._pools.give_back_soon(self._opened.run.id_prefix)
