"""What people and runs ask of pools. Each makes passes until what was asked for holds."""

import asyncio
import graphlib
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from yurt.capacity.fit import refuse_unschedulable_pools
from yurt.errors import InputError, suggest
from yurt.policy.roster import Roster
from yurt.pools.controller import PoolController
from yurt.pools.status import PoolStatus
from yurt.spec.model import Pool, Project

PASS_SECONDS = 0.2
STOP_SECONDS = 120.0


def with_needs(project: Project, names: Iterable[str]) -> list[Pool]:
    """These pools and those that they need, the needed first."""
    edges: dict[str, tuple[str, ...]] = {}
    unvisited = list(names)
    while unvisited:
        if (name := unvisited.pop()) not in edges:
            if name not in project.pools:
                raise InputError(f"unknown pool '{name}'; {suggest(name, project.pools)}")
            edges[name] = project.pools[name].needs
            unvisited += edges[name]
    return [project.pools[name] for name in graphlib.TopologicalSorter(edges).static_order()]


async def reconcile_until(
    pool_controller: PoolController,
    name: str,
    done: Callable[[PoolStatus], object],
    timeout: float,
    *,
    restarts: bool = False,
) -> PoolStatus:
    """Gives the last status, whether or not `done` held in time."""
    deadline = time.monotonic() + timeout
    needed = (
        [pool.name for pool in with_needs(pool_controller.project, [name])[:-1]]
        if name in pool_controller.project.pools
        else []
    )
    while True:
        for other in needed:
            await pool_controller.reconcile(other, restarts=restarts)
        status = await pool_controller.reconcile(name, restarts=restarts)
        if done(status) or time.monotonic() >= deadline:
            return status
        await asyncio.sleep(PASS_SECONDS)


def is_settled(status: PoolStatus) -> bool:
    """Every member has been launched, or is draining, and no update is under way."""
    moving = any(
        each.state == "pending" or (each.state == "stopping" and not each.busy)
        for each in status.members
    )
    return bool(status.halted) or not (moving or status.updating)


async def up(
    pool_controller: PoolController, name: str, consul: str | None, timeout: float | None
) -> PoolStatus:
    pools = with_needs(pool_controller.project, [name])
    refuse_unschedulable_pools(pool_controller.project, pool_controller.engine, pools)

    def raise_it(roster: Roster) -> None:
        if roster.pool.name == name or not roster.is_active:
            pool_controller.take_from_file(roster)
            roster.count = None
        roster.mode, roster.consul = "up", consul or roster.consul
        for slot in roster.slots:
            slot.failures, slot.failure = 0, None

    for pool in pools:
        # This pass notes what has failed, for it to be forgiven.
        await pool_controller.reconcile(pool.name, restarts=False)
        await pool_controller.edit(pool.name, raise_it)
    # An update has the pool's timeout for each member.
    status = await reconcile_until(
        pool_controller,
        name,
        lambda now: is_settled(now) or now.updating,
        timeout or pools[-1].timeout,
    )
    if status.updating:
        status = await reconcile_until(
            pool_controller,
            name,
            is_settled,
            timeout or pools[-1].timeout * (len(status.members) + 1),
        )
    return status


async def scale(
    pool_controller: PoolController, name: str, count: int, timeout: float | None
) -> PoolStatus:
    pool = with_needs(pool_controller.project, [name])[-1]
    if pool.per_node:
        raise InputError(
            f"{name} has one member for each node; change its constraints, or give it a count"
        )
    refuse_unschedulable_pools(
        pool_controller.project, pool_controller.engine, [replace(pool, count=count)]
    )

    def resize(roster: Roster) -> None:
        if roster.mode == "down":
            raise InputError(f"{name} is down; start it with: yurt pool up {name}")
        roster.mode, roster.count = "up", count

    await pool_controller.edit(name, resize)
    return await reconcile_until(pool_controller, name, is_settled, timeout or pool.timeout)


async def down(pool_controller: PoolController, name: str) -> PoolStatus:
    if not await pool_controller.roster(name):
        with_needs(pool_controller.project, [name])

    def lower(roster: Roster) -> None:
        roster.mode, roster.borrowers = "down", []

    await pool_controller.edit(name, lower)
    return await await_stop(pool_controller, name)


async def await_stop(pool_controller: PoolController, name: str) -> PoolStatus:
    patience = STOP_SECONDS + pool_controller.engine.options.grace
    return await reconcile_until(
        pool_controller, name, lambda status: status.up or not status.members, patience
    )
