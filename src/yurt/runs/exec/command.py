"""`yurt exec`: one command, with the caller's streams."""

import asyncio
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.engines.choose import connected
from yurt.machine.ledger.pipelines import own_pipes
from yurt.model.results import AttemptResult, Kind, RunResult
from yurt.model.specs import Job
from yurt.model.starting import EngineOptions
from yurt.model.states import Outcome, Status
from yurt.model.worker import Worker
from yurt.runs import opening
from yurt.runs.session import close_dead_like, owning
from yurt.scheduler.caller import Caller
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.signals import Signals
from yurt.scheduler.state import JobState, Observer
from yurt.sizing.fit import refuse_unschedulable
from yurt.sizing.learning import Learning
from yurt.store.database import explained
from yurt.store.runs import NewRun
from yurt.store.store import Store


class Command(Struct, frozen=True, kw_only=True):
    job: Job
    options: EngineOptions
    project: Project | None  # Under which its size is learned, if it is.
    retries: bool = False
    holds_output: bool | None = None  # None holds only what a retry would otherwise repeat.


def execute(store: Store, command: Command, observer: Observer, signals: Signals) -> RunResult:
    return store.runs.result(asyncio.run(_execute(store, command, observer, signals)))


async def _execute(store: Store, command: Command, observer: Observer, signals: Signals) -> int:
    job, name, say = command.job, command.options.engine, observer.notice
    project = command.project
    new = NewRun(
        kind=Kind.EXEC, project=project.name if project else "", workspace=Path.cwd(), engine=name
    )
    # Before any helper process starts, which would look like another writer of the output.
    streams = None
    if command.retries or command.holds_output:
        from yurt.runs.exec.streams import Holding, Streams

        with explained(store.folder):
            kinds = {None: Holding.RESULTS, True: Holding.EVERYTHING, False: Holding.NOTHING}
            streams = Streams(store.folder, say, kinds[command.holds_output])
    async with connected(command.options, say) as engine:
        refuse_unschedulable(None, [job], engine)
        async with owning(store, engine) as owner:
            await close_dead_like(store, new, say)
            run = opening.open_new(store, replace(new, cluster=engine.cluster_name), [], owner)
            if project:
                learning = Learning.of(store, project, say, elastic=engine.elastic)
            else:
                learning = Learning(None, "", elastic=engine.elastic)
            changes = store.runs.folder_of(run.id) / f"changes-{owner}"
            caller = _InWorkspace(streams or Caller(), new.workspace, changes, say)
            scheduler = Scheduler(store, engine, run, learning, observer, caller)
            scheduler.admission.packer.account.pipes = own_pipes()
            with signals.passed_on(scheduler, scheduler.running):
                await scheduler.drive(lambda: scheduler.enter(job))
                await engine.tidy()
                await scheduler.store_end()
    if scheduler.states[job.name].status is Status.SUCCEEDED:
        if caller.fault:
            raise YurtError(f"{job.name}: {caller.fault}")
        if streams:
            streams.raise_if_cut_short()
    return run.id


class _InWorkspace(Caller):
    """If the engine ran the command on a copy, repeats the last attempt's changes here.

    That comes before its held output, whose reader may go on to read the files.
    """

    def __init__(self, streams: Caller, workspace: Path, folder: Path, say: Say) -> None:
        self._streams, self._workspace, self._folder, self._say = streams, workspace, folder, say
        self._began_ns = time.time_ns()
        #: Why the workspace is not as the command would have left it.
        self.fault: str | None = None

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        return await self._streams.before_attempt(state, replace(worker, changes=self._folder))

    async def after_attempt(self, state: JobState, record: AttemptResult) -> None:
        await self._streams.after_attempt(state, record)

    def output_of(self, record: AttemptResult) -> str:
        return self._streams.output_of(record)

    def retry_obstacle(self) -> str | None:
        return self._streams.retry_obstacle()

    async def before_retry(self, state: JobState) -> str | None:
        return await self._streams.before_retry(state)

    async def after_last_attempt(self, state: JobState, record: AttemptResult) -> None:
        if self._folder.exists():
            self.fault = self._merge(state.name)  # Not in a thread, so no signal can cut it short.
            if self.fault and record.outcome is not Outcome.OK:
                self._say(f"{state.name}: {self.fault}")
        await self._streams.after_last_attempt(state, record)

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
