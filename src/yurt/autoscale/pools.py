"""Scales pools, by the same decision as Nomad groups."""

import time

from yurt.autoscale.journal import Journal
from yurt.autoscale.prometheus import Prometheus
from yurt.autoscale.records import decided_scaling
from yurt.policy import scaling
from yurt.policy.roster import Roster
from yurt.policy.scaling import Reading, Sample, Situation
from yurt.pools.controller import PoolController

JENKINS_QUERY = "jenkins"  # Stands for the builds that a pool of agents has, or that wait for it.


async def scale_pool(
    controller: PoolController,
    name: str,
    prometheus: Prometheus,
    journal: Journal,
    *,
    dry_run: bool,
) -> None:
    roster = await controller.roster(name)
    if not (roster and roster.is_active and (policy := roster.pool.scale)):
        journal.forget(name)
        return
    status = await controller.status(name)
    cpu, memory = scaling.usage_of(
        await _samples(controller, roster) if policy.cpu or policy.memory else ()
    )
    blocked = "it is being updated" if status.updating else None
    if roster.count is not None:
        blocked = f"its size was set by hand, until 'yurt pool up {name}'"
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
        wishes=previous.wishes if (previous := journal.latest.get(name)) else (),
    )
    journal.decided(name, decision := scaling.decide(policy, situation, time.time()))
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
        journal.held(name, "this is a dry run" if dry_run else "it has changed meanwhile")


async def _samples(controller: PoolController, roster: Roster) -> list[Sample | str]:
    samples: list[Sample | str] = []
    for slot in roster.slots:
        if slot.wanted:
            worker = controller.member(roster, slot).worker
            load = await controller.members.load_of(worker.id)
            samples.append(
                f"{worker.name}: {load}"
                if isinstance(load, str)
                else Sample(load.cores, worker.cpu, load.memory, worker.memory)
            )
    return samples
