"""Scales pools, by the same decision as Nomad groups."""

import asyncio
import time

from yurt.model.scaling import Reading
from yurt.net.nomad.stats import PAGE_CACHE
from yurt.net.prometheus import Prometheus
from yurt.policy.pools.pool_state import lacks_room
from yurt.policy.pools.roster import Roster, Slot
from yurt.policy.scaling import decide as scaling
from yurt.policy.scaling.decide import Situation
from yurt.policy.scaling.signals import Sample, usage_of
from yurt.pools.controller import PoolController
from yurt.scaling.groups.records import decided_scaling
from yurt.scaling.journal import DRY_RUN, Journal

JENKINS_QUERY = "jenkins"  # Stands for the builds that a pool of agents has, or that wait for it.


async def scale_pool(
    controller: PoolController,
    name: str,
    prometheus: Prometheus,
    journal: Journal,
    interval: float,
    *,
    dry_run: bool,
) -> None:
    roster = await controller.roster(name)
    # A dry run is for trying a policy, which it does not put into the roster.
    pool = controller.project.pools.get(name) if dry_run else roster and roster.pool
    if not (roster and roster.is_active and pool and (policy := pool.scale)):
        journal.forget(name)
        return
    status = await controller.status(name)
    states = {each.index: each for each in status.members}
    wanted = [slot for slot in roster.slots if slot.wanted]
    running = [slot for slot in wanted if slot.is_running]
    waiting = {index for index, each in states.items() if each.state == "pending"}
    pending = [slot for slot in wanted if slot.index in waiting and lacks_room(slot, time.time())]
    cpu, memory = usage_of(
        await _samples(controller, roster, running) if policy.needs_usage else ()
    )
    blocked = status.halted and f"its update is halted: {status.halted}"
    if roster.count is not None:
        blocked = f"its size was set by hand, until 'yurt pool up {name}'"
    previous = journal.latest.get(name)
    queries = await prometheus.read(policy.queries - {JENKINS_QUERY})
    if JENKINS_QUERY in policy.queries and controller.hooks:
        queries[JENKINS_QUERY] = Reading(await controller.hooks.demand(roster))
    situation = Situation(
        count=roster.size,
        cpu=cpu,
        memory=memory,
        queries=queries,
        last_scaled=roster.scaled_at,
        blocked=blocked,
        may_drop_pending=roster.count is None,
        pending=len(pending),
        why_pending=states[pending[0].index].reason if pending else None,
        # A pool that may go to zero is not meant to be ready at all times.
        bounds=(min(pool.quorum or 0, policy.max), policy.max, "its quorum")
        if policy.min
        else None,
        wishes=previous.wishes if previous else (),
    )
    decision = scaling.decide(policy, situation, time.time())
    journal.decided(name, decision, policy, interval)
    if decision.desired == decision.count:
        return
    is_applied = False

    def resize(stored: Roster) -> None:
        nonlocal is_applied
        # Another server may have got there first.
        if is_applied := (stored.size, stored.scaled_at) == (roster.size, roster.scaled_at):
            stored.scaled, stored.scaled_at = decision.desired, decision.time

    if not dry_run:
        await controller.edit(name, resize)
    if is_applied:
        journal.scaled(decided_scaling(name, decision))
    else:
        journal.held(name, DRY_RUN if dry_run else "it has changed meanwhile")


async def _samples(
    controller: PoolController, roster: Roster, slots: list[Slot]
) -> list[Sample | str]:
    async def sample(slot: Slot) -> Sample | str:
        worker = controller.member(roster, slot).worker
        if isinstance(load := await controller.members.load_of(worker.id), str):
            return f"{worker.name}: {load}"
        memory = PAGE_CACHE if load.memory is None else load.memory
        return Sample(load.cores, worker.cpu, memory, worker.memory)

    return await asyncio.gather(*map(sample, slots))
