"""Keeps the pools that a run's jobs need up, for as long as they need them."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec import Struct

from yurt.base.errors import InputError, Say, YurtError
from yurt.base.units import format_duration
from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.model.jobs import Job
from yurt.model.pools import Pool
from yurt.policy.pools.roster import Roster
from yurt.pools import definitions, operations
from yurt.pools.controller import PoolController
from yurt.pools.status import PoolStatus
from yurt.sizing.fit import memory_of_pools, refuse_unschedulable_pools
from yurt.store.store import Store

_log = logging.getLogger(__name__)


class Borrowed(Struct, frozen=True, kw_only=True):
    peers: str | None = None  # The text of $YURT_PEERS_FILE, if the pools are ready.
    problem: str | None = None  # Otherwise each missing member, and why.


class PoolBorrower:
    """A roster lists each run that borrows its pool, by the run's id prefix."""

    def __init__(self, store: Store, engine: Engine, project: Project, say: Say) -> None:
        self._engine, self._project, self._say = engine, project, say
        self._controller = PoolController(store, engine, project, say)
        self._starting: dict[str, asyncio.Task[Borrowed]] = {}
        self._returning: asyncio.Task[None] | None = None

    def check(self, jobs: Sequence[Job]) -> None:
        """Raise InputError if a job could never run together with its pools."""
        pools = operations.with_needs(self._project, {name for job in jobs for name in job.pools})
        refuse_unschedulable_pools(self._project, self._engine, pools)
        for job in jobs:
            if not (job.pools and (taken := self.memory_beside(job))):
                continue
            if (job.worker.declared or 1) > self._engine.largest(job.worker).memory - taken:
                raise InputError(
                    f"{job.name} can never start: it does not fit beside "
                    f"{', '.join(job.pools)}; lower its memory"
                )

    def memory_beside(self, job: Job) -> int:
        """What the job's pools take of the memory that it could otherwise have."""
        return memory_of_pools(self._engine, operations.with_needs(self._project, job.pools))

    async def borrow(self, names: Sequence[str], borrower: str) -> Borrowed:
        """Return once the pools are ready, or one of them has timed out."""
        for name in names:
            if name not in self._starting:
                self._starting[name] = asyncio.create_task(self._start(name, borrower))
        peers = ""
        for name in names:
            borrowed = await asyncio.shield(self._starting[name])  # Other jobs await it too.
            if borrowed.peers is None:
                return borrowed
            peers += borrowed.peers
        return Borrowed(peers=peers)

    async def _start(self, name: str, borrower: str) -> Borrowed:
        pools, started = operations.with_needs(self._project, [name]), False
        try:
            for pool in pools:
                started = await self._join(pool, borrower)
        except YurtError as refusal:
            return Borrowed(problem=str(refusal))
        timeout = pools[-1].timeout

        def is_usable(now: PoolStatus) -> bool:
            # Members that an earlier run left with its own definition are replaced first.
            return now.ready and not (started and now.updating)

        status = await operations.reconcile_until(
            self._controller, name, is_usable, timeout, restarts=started
        )
        if is_usable(status):
            return Borrowed(peers=status.peers)
        await self._leave([name], borrower)
        verdict = f"the pool {name} was not ready in {format_duration(timeout)}"
        missing = "; ".join(status.missing()[:10])
        return Borrowed(problem=f"{verdict}: {missing}")

    async def _join(self, pool: Pool, borrower: str) -> bool:
        """Give whether only runs keep the pool up. Raises YurtError if its definition differs."""
        controller, ours, is_borrowed = self._controller, pool, False
        running = await controller.roster(pool.name)
        if not (running and running.mode == "up"):
            ours = await controller.deployments.with_files(self._project, pool, None, share=False)

        def join(roster: Roster) -> None:
            nonlocal is_borrowed
            if not roster.is_active:
                controller.adopt(roster, ours)
                roster.vars = {}
            elif borrower not in roster.borrowers:
                self._refuse_if_different(roster, ours)
            if is_borrowed := roster.mode != "up":
                roster.borrowers = sorted({*roster.borrowers, borrower})

        await controller.edit(pool.name, join)
        _log.debug("%s: %s", pool.name, "borrowed" if is_borrowed else "used as it is, being up")
        if ours.member.files and (joined := await controller.roster(pool.name)):
            unused = {ours.member.files.digest} - joined.archives
            await controller.deployments.drop(self._project, pool.name, unused)
        return is_borrowed

    def _refuse_if_different(self, roster: Roster, ours: Pool) -> None:
        name, theirs, is_up = ours.name, roster.pool.member, roster.mode == "up"
        if is_up:
            ours = definitions.as_deployed(self._project, roster, own_vars_win=True)
        keys = definitions.differences(theirs, ours.member)
        if is_up:  # Every var reaches every member, though most are meant for jobs.
            script = " ".join(theirs.command)
            keys = [key for key in keys if not key.startswith("VAR_") or key in script]
        elif not keys and theirs.files and theirs.files != ours.member.files:
            # The first run may well have written to a workspace that the two share.
            is_shared = roster.workspace == str(self._project.workspace)
            if theirs.inputs is not None or theirs.excluded_inputs or not is_shared:
                keys = ["files"]
        if not keys:
            return
        if is_up:
            state, remedy = "is up", f"update it with 'yurt pool up {name}'"
        else:
            state = "is in use by another run"
            remedy = f"wait for that run (or, if it was killed, 'yurt pool down {name}')"
        raise YurtError(
            f"the pool {name} {state}, from {roster.workspace}, and differs from this run's in "
            f"{', '.join(keys)}; {remedy}, or give the job its own {name} under 'services'"
        )

    def give_back_soon(self, borrower: str) -> None:
        """Begin in the background. `give_back` must still be called."""
        self._returning = asyncio.create_task(self._return_all(borrower))

    async def give_back(self, borrower: str) -> None:
        """Stop the pools that only this run kept up."""
        returning, self._returning = self._returning, None
        await (returning or self._return_all(borrower))

    async def _return_all(self, borrower: str) -> None:
        for task in self._starting.values():
            task.cancel()
        await asyncio.gather(*self._starting.values(), return_exceptions=True)
        self._starting.clear()
        pools = operations.with_needs(self._project, self._project.pools)
        await self._leave([pool.name for pool in reversed(pools)], borrower)

    async def _leave(self, names: list[str], borrower: str) -> None:
        def leave(roster: Roster) -> None:
            roster.borrowers = [other for other in roster.borrowers if other != borrower]

        for name in names:
            roster = await self._controller.roster(name)
            # A run that was killed may have left the pool, and not yet have stopped it.
            if roster and (borrower in roster.borrowers or not roster.is_active):
                await self._controller.edit(name, leave)
                status = await operations.await_stop(self._controller, name)
                if status.members and not status.up:
                    self._say(f"{name} has not stopped yet; see: yurt pool status {name}")
