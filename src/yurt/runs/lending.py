"""Pools for the length of a run."""

import asyncio
from collections.abc import Sequence

from yurt.engines.base import Engine, Say
from yurt.errors import InputError
from yurt.policy.roster import Roster
from yurt.policy.sizing import AUTO_GUESS
from yurt.pools import operations
from yurt.pools.controller import PoolController
from yurt.pools.fit import refuse_unschedulable_pools
from yurt.runs.loans import Lender, PoolsNotReady
from yurt.spec.model import Job, Project
from yurt.spec.resources import Resources
from yurt.spec.units import format_duration
from yurt.store.store import Store


class PoolLender(Lender):
    def __init__(self, store: Store, engine: Engine, project: Project, say: Say) -> None:
        self._pool_controller = PoolController(store, engine, project, say)
        self._say = say
        self._returning: asyncio.Task[None] | None = None
        self._asked: dict[str, asyncio.Task[str]] = {}

    def check(self, jobs: Sequence[Job]) -> None:
        project, engine = self._pool_controller.project, self._pool_controller.engine
        pools = operations.with_needs(project, {name for job in jobs for name in job.pools})
        refuse_unschedulable_pools(project, engine, pools)
        if (capacity := engine.capacity) is None:
            return
        for job in filter(lambda job: job.pools, jobs):
            if (job.worker.declared or 1) > (capacity - self.taken_beside(job)).memory:
                raise InputError(
                    f"{job.name} can never start: it does not fit beside "
                    f"{', '.join(job.pools)}; lower its memory"
                )

    def taken_beside(self, job: Job) -> Resources:
        pools = operations.with_needs(self._pool_controller.project, job.pools)
        members = [
            pool.member.worker
            for pool in (pools if self._pool_controller.engine.capacity else ())
            for _ in range(1 if pool.per_node else pool.count)
        ]
        memory = sum(spec.declared or spec.memory_cap(spec.cpu, AUTO_GUESS) for spec in members)
        return Resources.of(sum(spec.cpu for spec in members), memory)

    async def borrow(self, names: Sequence[str], token: str) -> str:
        for name in names:
            if name not in self._asked:
                self._asked[name] = asyncio.create_task(self._bring(name, token))
        return "".join([await asyncio.shield(self._asked[name]) for name in names])

    async def _bring(self, name: str, token: str) -> str:
        pool_controller = self._pool_controller
        pools, started = operations.with_needs(pool_controller.project, [name]), False

        def join(roster: Roster) -> None:
            nonlocal started
            if started := roster.mode != "up":
                if not roster.is_active:
                    pool_controller.take_from_file(roster)
                roster.borrowers = sorted({*roster.borrowers, token})

        for pool in pools:
            await pool_controller.edit(pool.name, join)
        timeout = pools[-1].timeout
        status = await operations.reconcile_until(
            pool_controller, name, lambda now: now.ready, timeout, restarts=started
        )
        if status.ready:
            return status.peers
        await self._leave([name], token)
        raise PoolsNotReady(
            f"the pool {name} was not ready in {format_duration(timeout)}: "
            + "; ".join(status.missing()[:10])
        )

    def give_back_soon(self, token: str) -> None:
        self._returning = asyncio.create_task(self._return_all(token))

    async def give_back(self, token: str) -> None:
        returning, self._returning = self._returning, None
        await (returning or self._return_all(token))

    async def _return_all(self, token: str) -> None:
        for task in self._asked.values():
            task.cancel()
        await asyncio.gather(*self._asked.values(), return_exceptions=True)
        self._asked.clear()
        pools = operations.with_needs(
            self._pool_controller.project, self._pool_controller.project.pools
        )
        await self._leave([pool.name for pool in reversed(pools)], token)

    async def _leave(self, names: list[str], token: str) -> None:
        def leave(roster: Roster) -> None:
            roster.borrowers = [each for each in roster.borrowers if each != token]

        for name in names:
            roster = await self._pool_controller.roster(name)
            # A run that was killed may have left the pool, and not yet have stopped it.
            if roster and (token in roster.borrowers or not roster.is_active):
                await self._pool_controller.edit(name, leave)
                status = await operations.await_stop(self._pool_controller, name)
                if status.members and not status.up:
                    self._say(f"{name} has not stopped yet; see: yurt pool status {name}")
