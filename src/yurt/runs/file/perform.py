"""`yurt run`, from a request to its result."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from yurt.base.errors import InputError, Say
from yurt.config.names import named
from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.engines.choose import connected
from yurt.model.engines import is_remote
from yurt.model.results import Kind, RunResult
from yurt.model.starting import EngineOptions
from yurt.runs import old_logs, opening
from yurt.runs.file.driver import Driver
from yurt.runs.run_plan import RunPlan
from yurt.runs.session import close_dead_runs, owning, refuse_other_cluster, stop_leftovers
from yurt.scheduler.observer import Observer
from yurt.scheduler.signals import Signals
from yurt.sizing.fit import refuse_unschedulable
from yurt.store.runs import NewRun
from yurt.store.store import Store


class Request(Struct, frozen=True, kw_only=True):
    project: Project
    options: EngineOptions
    selection: Sequence[str] = ()
    resume: RunResult | None = None
    fail_fast: bool = False
    args: Sequence[str] | None = None  # For the one job of the selection.
    only: bool = False
    use_cache: bool = True
    has_terminal: bool = False  # Which a job that runs by itself may have.
    priority: int | None = None  # A resumed run keeps its own, unless one is given.

    @property
    def sends_inputs(self) -> bool:
        return is_remote(self.options.engine)

    def selected(self) -> list[str]:
        if self.resume:
            return opening.resumed_selection(self.resume, self.project, self.selection)
        return list(self.selection)

    def work(self, store: Store) -> RunPlan:
        """The jobs of the run, and which of them are done already."""
        project, names, args = self.project, self.selection, self.args
        if previous := self.resume:
            if args is not None and list(args) != previous.args:
                raise InputError(
                    f"run {previous.run} keeps the arguments that it began with; start a new run"
                )
            names, args = previous.selection, previous.args
        if args is not None and project.takes_args(names[0]):
            project = project.with_args(names[0], args)
        if not previous:
            return RunPlan(project, project.select(names, only=self.only, defer=True))
        from yurt.runs.resume.plan import plan_resume

        only = self.only or previous.only
        return plan_resume(store, int(previous.run), project, self.selected(), only=only)


def perform(store: Store, request: Request, observer: Observer, signals: Signals) -> RunResult:
    most_bytes = old_logs.most_log_bytes()
    # Only the id comes out of the loop, since asyncio takes the repr of what it returns.
    run = asyncio.run(run_file(store, request, observer, signals))
    old_logs.trim_if_grown(store, run, most_bytes)
    return store.runs.result(run)


def checked_work(store: Store, request: Request, say: Say) -> RunPlan:
    """Raises InputError for all that can be told without an engine."""
    project = request.project
    if request.resume:
        opening.refuse_if_alive(request.resume)
    work = request.work(store)
    if not (jobs := work.jobs) and not project.late:
        if project.families:
            raise InputError("every job has 'when: manual'; name one, as 'yurt list' shows them")
        raise InputError("the file has no jobs; add one under 'jobs:'")
    if request.only and not any(job.command for job in jobs):
        raise InputError("--only leaves nothing to run, since that job only gathers its needs")
    if any(job.control.cache for job in jobs):
        from yurt.store.cache.settings import CacheSettings

        CacheSettings.of(store.folder)  # A faulty variable is refused before a run is opened.
    for warning in project.warnings_for(jobs, sends_inputs=request.sends_inputs):
        say(f"warning: {warning}")
    return work


async def run_file(store: Store, request: Request, observer: Observer, signals: Signals) -> int:
    """Gives the run's id."""
    project, say = request.project, observer.notice
    work = checked_work(store, request, say)
    jobs = work.jobs
    async with connected(request.options, say) as engine:
        refuse_unschedulable(project.file, jobs, engine)
        pools = None
        if project.pools and (engine.pools or any(job.pools for job in jobs)):
            from yurt.pools.borrowing import PoolBorrower  # Most runs are spared this import.

            pools = PoolBorrower(store, engine, project, say)
            pools.check(jobs)
        async with owning(store, engine) as owner:
            if request.resume:
                opened = await _resume(store, request, work, engine, owner, say)
            else:
                await close_dead_runs(store, store.runs.unfinished(project.workspace), say, pools)
                opened = _begin(store, request, work, engine, owner)
            if main := _main_job(work, request.selected() or project.default):
                observer.focus(main)
            driver = Driver(
                opened,
                store,
                engine,
                observer,
                pools,
                fail_fast=request.fail_fast,
                use_cache=request.use_cache,
                typed_to=main if request.has_terminal else None,
            )
            with signals.cancelling(driver.scheduler):
                await driver.drive()
                if pools:
                    await pools.give_back(opened.run.id_prefix)
                await driver.scheduler.store_end()
                if opened.recoverable:  # A job may have ended before its attempt was taken up.
                    with store.transaction():
                        opening.write_off_open_attempts(store, opened.run.id)
    return opened.run.id


def _main_job(work: RunPlan, names: Sequence[str]) -> str | None:
    """The only job with a command; or else the only one named, which follows all the others."""
    left = [job for job in work.jobs if job.command and job.name not in work.done]
    if len(left) > 1 and len(names) == 1:
        meant = {names[0], *(job.name for job in named(work.project.members, names[0]))}
        left = [job for job in left if job.name in meant or job.family in meant]
    return left[0].name if len(left) == 1 and not left[0].stands_for else None


def new_run(request: Request, work: RunPlan, engine: Engine) -> NewRun:
    project = work.project
    return NewRun(
        kind=Kind.RUN,
        project=project.name,
        workspace=project.workspace,
        engine=request.options.engine,
        file=project.file,
        vars=project.overrides,
        selection=request.selected(),
        args=None if request.args is None else list(request.args),
        only=request.only,
        cluster=engine.connection.name if engine.connection else None,
        priority=request.priority or 0,
    )


def _begin(
    store: Store, request: Request, work: RunPlan, engine: Engine, owner: str
) -> opening.Opened:
    run = opening.open_new(store, new_run(request, work, engine), work.jobs, owner)
    return opening.Opened(work.project, work.jobs, run, store.runs.jobs(run.id))


async def _resume(
    store: Store, request: Request, left: RunPlan, engine: Engine, owner: str, say: Say
) -> opening.Opened:
    assert request.resume
    run, name = int(request.resume.run), request.options.engine
    if request.resume.engine == name:
        await refuse_other_cluster(store, engine, request.resume)
    for line in left.explanations():
        say(line)
    opened = opening.open_again(store, run, request.selected(), left, name, owner)
    if request.resume.engine == name:
        await engine.discard(opened.run.id_prefix, keep=opened.recoverable_workers())
    else:
        await stop_leftovers(store, request.resume, say)
    with store.transaction():
        store.runs.set_cluster(run, engine.connection.name if engine.connection else None)
        if request.priority is not None:
            store.runs.set_priority(run, request.priority)
    return opened
