"""Everything around a run: the store, the engine, signals and the dead runs before it."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from msgspec import Struct

from yurt.engines.base import Engine, EngineOptions, Say
from yurt.engines.choose import make_engine
from yurt.errors import InputError, YurtError
from yurt.runs import opening
from yurt.runs.admission import bury_the_dead
from yurt.runs.driver import Driver
from yurt.runs.loans import Lender
from yurt.runs.state import Observer
from yurt.runs.workers import refuse_misfits
from yurt.spec.model import Project
from yurt.spec.units import counted
from yurt.store.database import explained
from yurt.store.owners import Owner
from yurt.store.results import RunResult
from yurt.store.store import Store


class Request(Struct, frozen=True, kw_only=True):
    project: Project
    options: EngineOptions
    selection: Sequence[str] = ()
    resume: RunResult | None = None
    fail_fast: bool = False
    learns: bool = True
    lender: Callable[[Store, Engine, Project, Say], Lender] | None = None


def perform(store: Store, request: Request, observer: Observer) -> RunResult:
    """Run to the end. INT, TERM and HUP cancel the run."""
    # Only the id comes out of the loop, since asyncio takes the repr of what it returns.
    return store.runs.result(asyncio.run(_perform(store, request, observer)))


async def _perform(store: Store, request: Request, observer: Observer) -> int:
    project, selection, say = request.project, list(request.selection), observer.notice
    if request.resume:
        opening.refuse_if_alive(request.resume)
        selection = opening.resumed_selection(request.resume, project, selection)
    if not (jobs := project.select(selection)):
        raise InputError("the file has no jobs; add one under 'jobs:'")
    async with connected(request.options, say) as engine:
        refuse_misfits(project, jobs, engine)
        lender = request.lender(store, engine, project, say) if request.lender else None
        if lender:
            lender.check(jobs)
        async with owning(store, engine) as owner:
            name = request.options.engine
            if request.resume:
                run = int(request.resume.run)
                opened = opening.open_again(store, run, project, selection, name, owner)
                if request.resume.engine == name:
                    await engine.discard(opened.token, keep=opened.recoverable_workers())
                else:
                    await stop_leftovers(store, request.resume, say)
            else:
                await _close_dead_runs(store, request, lender, say)
                opened = opening.open_new(store, project, selection, name, owner)
            opened.learns = request.learns
            driver = Driver(
                opened, store, engine, observer, fail_fast=request.fail_fast, lender=lender
            )
            with _on_interrupt(driver.cancel):
                status = await driver.drive()
                if lender:
                    await lender.give_back(opened.token)
                await engine.tidy()
                # Last, since only a run with no end is cleared up after.
                store.runs.finish(opened.run, status, driver.clock.now())
    return opened.run


async def _close_dead_runs(store: Store, request: Request, lender: Lender | None, say: Say) -> None:
    for dead in store.runs.unfinished(request.project.workspace):
        # `exec` clears up only after its own kind.
        is_alike = not dead.file and dead.engine == request.options.engine
        if (request.project.file or is_alike) and await stop_leftovers(store, dead, say):
            if lender:
                await lender.give_back(store.runs.token(int(dead.run)))
            opening.close_dead(store, int(dead.run))


@asynccontextmanager
async def connected(options: EngineOptions, say: Say) -> AsyncIterator[Engine]:
    engine = make_engine(options, say)
    try:
        await engine.connect()
        yield engine
    finally:
        await engine.disconnect()


@asynccontextmanager
async def owning(store: Store, engine: Engine) -> AsyncIterator[str]:
    """Be a process that may start workers. Gives the id by which the others know it."""
    with explained(store.folder):
        bury_the_dead(store)
        owner = Owner(store.owners)
    try:
        with explained(store.folder):
            await engine.open(owner.folder)
        yield owner.id
    finally:
        await engine.close()
        owner.close()
        # If this fails, the next process sees that the owner is gone, and does it.
        with suppress(Exception):
            store.ledger.delete(owner.id)


async def stop_leftovers(store: Store, dead: RunResult, say: Say) -> bool:
    """Remove the workers of a dead run from its engine. False if that could not be reached."""
    try:
        async with connected(EngineOptions(engine=dead.engine), say) as engine:
            count = await engine.discard(store.runs.token(int(dead.run)))
    except YurtError as error:
        say(f"run {dead.run} died, and may have left jobs on {dead.engine}: {error}")
        return False
    if count:
        say(f"stopped {counted(count, 'job')} that run {dead.run} left on {dead.engine}")
    return True


@contextmanager
def _on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    loop, before = asyncio.get_running_loop(), {}
    if threading.current_thread() is threading.main_thread():
        before = {
            number: signal.getsignal(number)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        }
        if before[signal.SIGHUP] == signal.SIG_IGN:  # Under nohup.
            del before[signal.SIGHUP]
    for number in before:
        loop.add_signal_handler(number, action)
    try:
        yield
    finally:
        for number, handler in before.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler or signal.SIG_DFL)
