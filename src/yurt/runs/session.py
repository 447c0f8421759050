"""What surrounds every run: registering this process, and cleaning up after runs that died."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from yurt.base.errors import InputError, Say, YurtError
from yurt.base.units import counted
from yurt.engines.base import Engine
from yurt.engines.choose import connected
from yurt.machine.ledger.storage import cleared, forget, reap_dead_owners
from yurt.model.results import RunResult
from yurt.model.starting import EngineOptions
from yurt.runs import opening
from yurt.store import shared_folder
from yurt.store.database import explained
from yurt.store.owners import Owner
from yurt.store.runs import NewRun
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.pools.borrowing import PoolBorrower

LONGEST_RUN = timedelta(days=7)  # After that, a cluster that is gone need not be named again.


async def close_dead_runs(
    store: Store, runs: list[RunResult], say: Say, pools: "PoolBorrower | None" = None
) -> None:
    for dead in runs:
        if await stop_leftovers(store, dead, say):
            if pools:
                await pools.give_back(store.runs.id_prefix(int(dead.run)))
            opening.close_dead(store, int(dead.run))


async def close_dead_like(store: Store, new: NewRun, say: Say) -> None:
    """Close only runs of the same command, workspace and engine, so that none loses its resume."""
    dead = store.runs.unfinished(new.workspace)
    alike = [run for run in dead if (run.kind, run.engine) == (new.kind, new.engine)]
    await close_dead_runs(store, alike, say)


@asynccontextmanager
async def owning(store: Store, engine: Engine) -> AsyncIterator[str]:
    """Register as an owner of workers, and open the engine. Yield the owner's id."""
    with explained(store.folder):
        reap_dead_owners(store)
        owner = Owner(store.owners, shared_folder.find())
    try:
        with explained(store.folder):
            await engine.open(owner.folder)
        yield owner.id
    finally:
        await engine.close()
        owner.leave()
        # If this fails, the next process sees that the owner is gone, and does it.
        with suppress(Exception):
            if names := cleared(store, [owner.id], patience=0):
                with store.transaction(patience=1):
                    forget(store, names)


async def refuse_other_cluster(store: Store, engine: Engine, dead: RunResult) -> None:
    """Refuse a cluster on which the run's jobs would be taken for lost, and run twice.

    A cluster may have many addresses, so one that has the run's workers is the same.
    """
    cluster, before = engine.connection, store.runs.cluster(int(dead.run))
    if dead.ended or datetime.now(UTC) - dead.started >= LONGEST_RUN:
        return
    if before is None or (cluster and cluster.name == before):
        return
    if not (cluster and await cluster.has_workers(store.runs.id_prefix(int(dead.run)))):
        raise InputError(f"run {dead.run} was started with {before}; set those again")


async def stop_leftovers(store: Store, dead: RunResult, say: Say) -> bool:
    """Remove the workers of a dead run from its engine, and tell whether it could be reached."""
    try:
        async with connected(EngineOptions(engine=dead.engine), say) as engine:
            await refuse_other_cluster(store, engine, dead)
            count = await engine.discard(store.runs.id_prefix(int(dead.run)))
    except YurtError as error:
        say(f"run {dead.run} died, and may have left jobs on {dead.engine}: {error}")
        return False
    if count:
        say(f"stopped {counted(count, 'job')} that run {dead.run} left on {dead.engine}")
    return True
