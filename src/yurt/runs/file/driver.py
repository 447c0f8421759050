"""Drives a file's graph: submits each job once its needs have succeeded."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.machine.admission import admission_for
from yurt.model.jobs import Job
from yurt.model.reasons import causes, verdicts
from yurt.model.results import AttemptResult
from yurt.model.states import Status
from yurt.policy.jobs.decision import Decision
from yurt.policy.jobs.graph import Graph, Released
from yurt.runs.file.attempt_io import FileJobIO
from yurt.runs.file.files import JobFiles
from yurt.runs.file.gates.files import FilesAndCache
from yurt.runs.file.gates.locks import Locks
from yurt.runs.file.gates.max_parallel import MaxParallel
from yurt.runs.file.gates.no_command import Gathering, LateMatrices
from yurt.runs.file.gates.outputs import OwnOutputs
from yurt.runs.file.gates.pools import PoolsReady
from yurt.runs.opening import Opened, enter_matched
from yurt.scheduler.caller import Caller
from yurt.scheduler.gates import Gate
from yurt.scheduler.judging import RetryRules, give_up
from yurt.scheduler.observer import Observer
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.state import JobState
from yurt.sizing.fit import refuse_unschedulable
from yurt.sizing.job_sizer import JobSizer
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.pools.borrowing import PoolBorrower


class Driver:
    def __init__(
        self,
        opened: Opened,
        store: Store,
        engine: Engine,
        observer: Observer,
        borrower: "PoolBorrower | None",
        *,
        fail_fast: bool,
        use_cache: bool,
        typed_to: str | None,
    ) -> None:
        run, say, running = opened.run, observer.notice, opened.recoverable
        self._opened, self._store, self._engine = opened, store, engine
        self._observer, self._fail_fast, self._borrower = observer, fail_fast, borrower
        self._graph = Graph(opened.jobs)
        self._unranked: set[str] = set()  # A hit needs no priority, which costs a read to find.
        self._cache_rows: list[tuple[str | None, str | None, int]] = []
        self._sizer = JobSizer.of(store, opened.project, say, elastic=engine.elastic)
        self._rules = RetryRules(self._sizer)
        self._files = JobFiles(opened, store, engine, say, use_cache=use_cache)

        self._late = LateMatrices(opened.project, store, run.id, self._accept_matched, say)
        self._reader = FilesAndCache(
            self._files,
            opened.stored,
            self._must_run,
            lambda error: self.scheduler.crash(error),
        )
        self._pools = PoolsReady(borrower, run.id_prefix, running)
        locks = Locks(store, run)
        self._outputs = OwnOutputs(
            store, run, opened.jobs, lambda action: self.scheduler.in_this_step(action)
        )
        # A job passes them in this order, and holds what each gave until it ends.
        gates: list[Gate] = [self._late, MaxParallel(running), locks, self._outputs]
        gates += [self._reader, self._pools, Gathering()]

        self._io = FileJobIO(
            self._files, self._reader.prepared, locks, self._pools.peers, run.logs, typed_to
        )
        caller = Caller(
            judge=self._judge, io=self._io, gates=gates, on_end=self._ended, on_stop=self._stopped
        )
        has_counts = any(job.worker.resources for job in opened.jobs)
        admission = admission_for(store, engine.machine, run, has_counts=has_counts)
        self.scheduler: Scheduler = Scheduler(
            store, engine, run, self._sizer, admission, observer, caller
        )

    async def drive(self) -> None:
        jobs, done = self._opened.jobs, self._opened.done
        left = [job for job in jobs if job.name not in done]
        for job in left:
            if job.control.cache and not (job.stands_for or job.name in self._opened.recoverable):
                self._unranked.add(job.name)
            self._add(job, 0.0 if job.name in self._unranked else self._priorities[job.name])
        await self._files.start()
        has_succeeded = False
        try:
            self._follow(self._graph.begin(done))
            await self.scheduler.run(done=len(jobs) - len(left))
            has_succeeded = self.scheduler.status is Status.SUCCEEDED
        finally:
            self._io.close_keyboard()
            await self._reader.close()
            self._files.close(succeeded=has_succeeded)

    @cached_property
    def _priorities(self) -> dict[str, float]:
        return self._graph.chain_lengths(self._sizer.expected_seconds)

    def _must_run(self, name: str, input_bytes: int | None) -> None:
        self.scheduler.set_input_size(name, input_bytes)
        if name in self._unranked:
            self.scheduler.set_priority(name, self._priorities[name])

    def _add(self, job: Job, priority: float) -> None:
        stored, taken = self._opened.stored[job.name], self._pools.expect(job)
        self.scheduler.add(job, stored, priority=priority, memory_beside=taken)

    def _follow(self, released: Iterable[Released]) -> None:
        for job, skipped_for in released:
            if job.name not in self.scheduler.jobs:  # A placeholder, whose jobs have all ended.
                self._follow(self._graph.end(job))
            elif skipped_for:
                self.scheduler.skip(job.name, skipped_for)
            else:
                self.scheduler.submit(job.name, self._opened.recoverable.get(job.name))

    def _ended(self, state: JobState) -> None:
        job, status = state.job, state.status
        self._files.note_end(job)
        self._outputs.release(job)
        prepared = self._reader.prepared.get(job.name)
        if prepared and (prepared.cache_hit or prepared.cache_miss):
            if not self._cache_rows:
                self.scheduler.in_this_step(self._store_cache_rows)
            self._cache_rows.append((prepared.cache_hit, prepared.cache_miss, state.id))
        if status is Status.SUCCEEDED and job.stands_for:
            self._replace_placeholder(state)
        elif status is Status.SUCCEEDED or state.is_allowed_failure:
            self._follow(self._graph.end(job))
        elif state.reason == causes.JOB_CANCELLED:
            self._follow(self._graph.end(job, causes.need_cancelled(job.name)))
        elif status is Status.CANCELLED:
            self._follow(self._graph.end(job, state.reason or causes.CANCELLED))
        elif status is Status.FAILED:
            self._io.failed.append(job.name)
            # The jobs that need it are skipped before the others are cancelled.
            self._follow(self._graph.end(job, causes.need_failed(job.name)))
            if self._fail_fast and not self.scheduler.is_stopping:
                self.scheduler.stop(causes.fail_fast(job.name))

    def _store_cache_rows(self) -> None:
        self._store.runs.set_cache(self._cache_rows)
        self._cache_rows.clear()

    def _stopped(self) -> None:
        if self.scheduler.is_cancelled:
            self._io.run_cancelled.set()

    def _judge(self, state: JobState, record: AttemptResult, output: str) -> Decision:
        if state.name in self._io.beyond_retry:
            return give_up(state, verdicts.NOT_RETRIED)
        return self._rules(state, record, output)

    def _accept_matched(self, project: Project, jobs: list[Job]) -> None:
        refuse_unschedulable(project.file, jobs, self._engine)
        if self._borrower:
            self._borrower.check(jobs)
        self._files.use(project)

    def _replace_placeholder(self, state: JobState) -> None:
        placeholder, known = state.job, self.scheduler.jobs
        jobs = self._late.matched.pop(placeholder.name)
        new = [job for job in jobs if job.name not in known and job.name not in self._opened.done]
        self.scheduler.remove(placeholder.name)
        enter_matched(self._store, self._opened, state.id, new)
        self._outputs.expect(new)
        for job in new:
            self._add(job, state.priority + self._sizer.expected_seconds(job))
        self._observer.jobs_added(len(new) - 1)
        awaited = [job.name for job in jobs if job.name != placeholder.family]
        self._follow(self._graph.add(new) + self._graph.postpone(placeholder, awaited))
