"""`yurt run`, from a request to its result."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from yurt.capacity.fit import refuse_unschedulable
from yurt.engines.base import Engine, EngineOptions, Say
from yurt.engines.choose import connected
from yurt.errors import InputError
from yurt.runs import opening
from yurt.runs.driver import Driver
from yurt.runs.session import close_dead_runs, owning, stop_leftovers
from yurt.scheduler.signals import Signals
from yurt.scheduler.state import Observer
from yurt.spec.model import Job, Project
from yurt.store.results import Kind, RunResult
from yurt.store.runs import NewRun
from yurt.store.store import Store

MOST_EXPLAINED = 10


class Request(Struct, frozen=True, kw_only=True):
    project: Project
    options: EngineOptions
    selection: Sequence[str] = ()
    resume: RunResult | None = None
    fail_fast: bool = False

    def selected(self) -> list[str]:
        if self.resume:
            return opening.resumed_selection(self.resume, self.project, self.selection)
        return list(self.selection)


def perform(store: Store, request: Request, observer: Observer, signals: Signals) -> RunResult:
    # Only the id comes out of the loop, since asyncio takes the repr of what it returns.
    return store.runs.result(asyncio.run(_perform(store, request, observer, signals)))


async def _perform(store: Store, request: Request, observer: Observer, signals: Signals) -> int:
    project, say = request.project, observer.notice
    if request.resume:
        opening.refuse_if_alive(request.resume)
    if not (jobs := project.select(request.selected())):
        raise InputError("the file has no jobs; add one under 'jobs:'")
    for warning in project.warnings_for(jobs):
        say(f"warning: {warning}")
    async with connected(request.options, say) as engine:
        refuse_unschedulable(project.file, jobs, engine)
        pools = None
        if project.pools:
            from yurt.runs.borrowing import PoolBorrower  # Most runs are spared this import.

            pools = PoolBorrower(store, engine, project, say)
            pools.check(jobs)
        async with owning(store, engine) as owner:
            if request.resume:
                opened = await _resume(store, request, jobs, engine, owner, say)
            else:
                await close_dead_runs(store, store.runs.unfinished(project.workspace), say, pools)
                opened = _begin(store, request, jobs, owner)
            driver = Driver(
                opened, store, engine, observer, fail_fast=request.fail_fast, pools=pools
            )
            with signals.cancelling(driver.scheduler):
                await driver.drive()
                if pools:
                    await pools.give_back(opened.run.id_prefix)
                await engine.tidy()
                await driver.scheduler.store_end()
    return opened.run.id


def _begin(store: Store, request: Request, jobs: list[Job], owner: str) -> opening.Opened:
    project = request.project
    new = NewRun(
        kind=Kind.RUN,
        project=project.name,
        workspace=project.workspace,
        engine=request.options.engine,
        file=project.file,
        vars=project.overrides,
        selection=request.selected(),
    )
    run = opening.open_new(store, new, jobs, owner)
    return opening.Opened(project, jobs, run, store.runs.jobs(run.id))


async def _resume(
    store: Store, request: Request, jobs: list[Job], engine: Engine, owner: str, say: Say
) -> opening.Opened:
    assert request.resume
    run, project, name = int(request.resume.run), request.project, request.options.engine
    left = opening.remainder(store, run, project, jobs)
    explain_repeats(left, say)
    opened = opening.open_again(store, run, project, request.selected(), left.done, name, owner)
    if request.resume.engine == name:
        await engine.discard(opened.run.id_prefix, keep=opened.recoverable_workers())
    else:
        await stop_leftovers(store, request.resume, say)
    return opened


def explain_repeats(left: opening.Remainder, say: Say) -> None:
    causes = [each for each in left.repeated.items() if each[1] != opening.AFTER_ITS_NEEDS]
    for name, reason in causes[:MOST_EXPLAINED]:
        say(f"{name} runs again, with the jobs that need it: {reason}")
    if len(causes) > MOST_EXPLAINED:
        say(f"and so do {len(causes) - MOST_EXPLAINED} more; --dry-run gives each reason")
