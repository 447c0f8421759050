"""`yurt exec`: one command, with the caller's streams."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.base.printing import printable
from yurt.engines.base import Engine
from yurt.engines.choose import connected
from yurt.machine.admission import admission_for
from yurt.machine.ledger.pipelines import own_pipes
from yurt.model.jobs import Job
from yurt.model.results import AttemptResult, Kind, RunResult
from yurt.model.starting import EngineOptions
from yurt.model.states import Outcome, Status
from yurt.model.worker import Ending, Inherit, Worker
from yurt.policy.capacity.accounts import NO_PIPES
from yurt.runs import opening
from yurt.runs.session import close_dead_like, owning, refuse_other_cluster
from yurt.scheduler.caller import AttemptIO, Caller
from yurt.scheduler.judging import RetryRules
from yurt.scheduler.observer import Observer
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.signals import Signals
from yurt.scheduler.state import Attempt
from yurt.sizing.fit import refuse_unschedulable
from yurt.sizing.job_sizer import JobSizer
from yurt.store import logs
from yurt.store.database import explained
from yurt.store.runs import LiveRun, NewRun
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.base.streams.attempts import Streams
    from yurt.config.project import Project


class ExecRequest(Struct, frozen=True, kw_only=True):
    job: Job
    options: EngineOptions
    project: Project | None  # Under which its size is learned, if it is.
    retries: bool = False
    holds_output: bool | None = None  # None holds only what a retry would otherwise repeat.
    queued: RunResult | None = None  # The run that it was submitted as. Its output is then stored.


def execute(store: Store, command: ExecRequest, observer: Observer, signals: Signals) -> RunResult:
    return store.runs.result(asyncio.run(_execute(store, command, observer, signals)))


async def _execute(store: Store, command: ExecRequest, observer: Observer, signals: Signals) -> int:
    job, name, say = command.job, command.options.engine, observer.notice
    project = command.project
    new = NewRun(
        kind=Kind.EXEC, project=project.name if project else "", workspace=Path.cwd(), engine=name
    )
    # Before any helper process starts, which would look like another writer of the output.
    streams = None
    if command.retries or command.holds_output:
        from yurt.base.streams.attempts import Holding, Streams

        with explained(store.folder):
            kinds = {None: Holding.RESULTS, True: Holding.EVERYTHING, False: Holding.NOTHING}
            streams = Streams(job.name, job.command, store.folder, say, kinds[command.holds_output])
    async with connected(command.options, say) as engine:
        refuse_unschedulable(None, [job], engine)
        async with owning(store, engine) as owner:
            stored = recovered = None
            if queued := command.queued:
                await refuse_other_cluster(store, engine, queued)
                run, stored, recovered = opening.open_command(store, queued, job, owner)
                going_on = {run.worker_id(stored.id, recovered.number)} if recovered else set()
                await engine.discard(run.id_prefix, keep=going_on)
                if stored.status not in (Status.PENDING, Status.RUNNING):
                    with store.transaction():  # Its process died between the job's end and this.
                        store.runs.finish(run.id, stored.status, time.time())
                    return run.id
            else:
                await close_dead_like(store, new, say)
                cluster = engine.connection.name if engine.connection else None
                run = opening.open_new(store, replace(new, cluster=cluster), [], owner)
            sizer = sizer_for(store, command, engine, say)
            changes = store.runs.folder_of(run.id) / f"changes-{run.id_prefix}"
            io = _CommandIO(streams, run, changes, say)
            caller = Caller(judge=RetryRules(sizer, cap_flag="--memory-max"), io=io)
            pipes, has_counts = NO_PIPES if queued else own_pipes(), bool(job.worker.resources)
            admission = admission_for(
                store, engine.machine, run, pipes=pipes, has_counts=has_counts
            )
            scheduler = Scheduler(store, engine, run, sizer, admission, observer, caller)
            with signals.passed_on(scheduler, scheduler.running):
                if stored:
                    scheduler.add(job, stored)
                    scheduler.submit(job.name, recovered)
                else:
                    scheduler.submit_new(job)
                await scheduler.run()
                await scheduler.store_end(Status.FAILED if io.fault and queued else None)
    if scheduler.status is Status.SUCCEEDED:
        if io.fault:
            raise YurtError(f"{job.name}: {io.fault}")
        if streams:
            streams.raise_if_cut_short()
    return run.id


def sizer_for(store: Store, command: ExecRequest, engine: Engine, say: Say) -> JobSizer:
    if command.project:
        return JobSizer.of(store, command.project, say, elastic=engine.elastic)
    return JobSizer(elastic=engine.elastic)


class _CommandIO(AttemptIO):
    """Without `streams`, the command has a log; or the caller's streams, and is never retried."""

    def __init__(self, streams: Streams | None, run: LiveRun, folder: Path, say: Say) -> None:
        """An engine that runs it on a copy of the workspace puts the changes in `folder`."""
        self._streams, self._workspace, self._folder, self._say = (
            streams,
            run.workspace,
            folder,
            say,
        )
        self._logs = run.logs
        self._began_ns = time.time_ns()
        #: Why the workspace is not as the command would have left it.
        self.fault: str | None = None

    async def open(self, attempt: Attempt, worker: Worker) -> Worker:
        worker = worker.with_files(changes=self._folder)
        return replace(worker, io=Inherit(*self._streams.open())) if self._streams else worker

    async def close(self, attempt: Attempt, ending: Ending) -> Ending:
        if self._streams:
            await self._streams.close()
        return ending

    def output_of(self, record: AttemptResult) -> str:
        if self._logs:
            return "\n".join(logs.tail(f"{self._logs}/{record.log}")[0])
        return self._streams.tail() if self._streams else ""

    async def undo(self, attempt: Attempt) -> str | None:
        return self._streams.obstacle() or self._streams.undo() if self._streams else None

    async def commit(self, attempt: Attempt) -> None:
        """Files come before held output, whose reader may go on to read them."""
        name = attempt.job.name
        if self._folder.exists():
            self.fault = self._merge(name)  # Not in a thread, so no signal can cut it short.
            if self.fault and attempt.record.outcome is not Outcome.OK:
                self._say(f"{name}: {self.fault}")
        if self._streams:
            await self._streams.commit()

    def _merge(self, name: str) -> str | None:
        from yurt.files.transfer.changes import Incoming, Merge, one_at_a_time

        if (incoming := Incoming(self._folder)).is_whole:
            try:
                with one_at_a_time(self._folder.parent.parent):  # The folder of all runs.
                    (merge := Merge(self._workspace, self._folder, self._began_ns)).apply()
            except OSError as error:
                return f"cannot write its files ({error}); they are in {incoming.archive}"
            if merge.replaced:
                self._say(
                    f"{name}: replaced {_first_of(merge.replaced)}, which git ignores and it was "
                    f"not sent; the old version is in {merge.replaced_folder}"
                )
            if paths := list(merge.unapplied):
                incoming.discard()
                kept = merge.unapplied_folder
                where = f"; the command's version is in {kept}" if kept.exists() else ""
                return (
                    f"{_first_of(paths)} {merge.unapplied[paths[0]]}, and is left as it is{where}"
                )
        incoming.discard()
        return None


def _first_of(paths: list[str]) -> str:
    return printable(paths[0]) + (f" (with {len(paths) - 1} more)" if paths[1:] else "")
