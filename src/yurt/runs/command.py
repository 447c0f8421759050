"""`yurt exec`: one command, with the caller's streams."""

import asyncio
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from yurt.capacity.fit import refuse_unschedulable
from yurt.capacity.learning import Learning
from yurt.capacity.pipelines import own_pipes
from yurt.engines.base import EngineOptions
from yurt.engines.choose import connected
from yurt.runs import opening
from yurt.runs.session import close_dead_like, owning
from yurt.scheduler.caller import Caller
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.signals import Signals
from yurt.scheduler.state import Observer
from yurt.spec.model import Job
from yurt.spec.project import Project
from yurt.spec.states import Status
from yurt.store.database import explained
from yurt.store.results import Kind, RunResult
from yurt.store.runs import NewRun
from yurt.store.store import Store


class Command(Struct, frozen=True, kw_only=True):
    job: Job
    options: EngineOptions
    project: Project | None  # Under which its size is learned, if it is.
    retries: bool = False
    holds_output: bool = False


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
        from yurt.runs.streams import Streams

        with explained(store.folder):
            streams = Streams(store.folder, say, holds_output=command.holds_output)
    async with connected(command.options, say) as engine:
        refuse_unschedulable(None, [job], engine)
        async with owning(store, engine) as owner:
            await close_dead_like(store, new, say)
            run = opening.open_new(store, replace(new, cluster=engine.cluster_name), [], owner)
            if project:
                learning = Learning.of(store, project, say, elastic=engine.elastic)
            else:
                learning = Learning(None, "", elastic=engine.elastic)
            scheduler = Scheduler(store, engine, run, learning, observer, streams or Caller())
            scheduler.admission.packer.account.pipes = own_pipes()
            with signals.passed_on(scheduler, scheduler.running):
                await scheduler.drive(lambda: scheduler.enter(job))
                await engine.tidy()
                await scheduler.store_end()
    if streams and scheduler.states[job.name].status is Status.SUCCEEDED:
        streams.raise_if_cut_short()
    return run.id
