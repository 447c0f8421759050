"""A cluster for the pool policy alone, whose passes can be stalled between any two steps."""

import copy
import itertools
import math

import msgspec

from yurt.base.units import GIB, MIB
from yurt.model.observations import Host, Observation, Stage
from yurt.model.pools import MemberSpec, Pool
from yurt.model.specs import Check, Memory, WorkerSpec
from yurt.model.states import Outcome
from yurt.policy.pools.pool_state import PoolFacts
from yurt.policy.pools.reconcile import reconcile
from yurt.policy.pools.roster import Roster
from yurt.pools.status import status_of


def pool(version="1", **keys):
    member = MemberSpec(
        command=(version,),
        worker=WorkerSpec(memory=Memory(100 * MIB)),
        service="zk",
        ports={"client": 0},
        ready=Check(port="client"),
    )
    keys.setdefault("hold", 600 if keys.get("per_node") else 0)
    return Pool(name="zk", member=member, **keys)


class Cluster:
    """Keeps the promises of the Members interface, and no others."""

    def __init__(self, definition, nodes="abc"):
        self.roster = Roster(id_prefix="t", pool=definition, workspace="", mode="up")
        self.hosts = {name: Host(name, name, f"{name}.example") for name in nodes}
        self.workers, self.stopping, self.launches = {}, set(), []
        self.room, self.restarts = math.inf, True
        self.now, self.ports = 1000.0, itertools.count(10_000)

    def set(self, worker, **changes):
        self.workers[worker] = msgspec.structs.replace(self.workers[worker], **changes)

    def reconciling(self):
        read = copy.deepcopy(self.roster)
        yield
        facts = PoolFacts(
            hosts=dict(self.hosts),
            observations=dict(self.workers),
            now=self.now,
            largest_memory=GIB,
            new_port=self.ports.__next__,
            restarts=self.restarts,
        )
        yield
        actions = reconcile(roster := copy.deepcopy(read), facts)
        if self.roster != read:
            return
        self.roster = copy.deepcopy(roster)
        for action, slot in [
            (name, slot)
            for name in ("warn", "stop", "prepare", "launch")
            for slot in getattr(actions, name)
        ]:
            yield
            getattr(self, action)(roster.worker_id(slot), slot, roster)
        for worker in actions.remove:
            yield
            assert worker not in self.workers or self.workers[worker].stage is not Stage.RUNNING
            self.workers.pop(worker, None)

    def prepare(self, worker, slot, roster):
        if (
            node := slot.node
            or slot.preferred
            or next((x.id for x in self.hosts.values() if x.accepts), None)
        ) in self.hosts:
            self.workers.setdefault(worker, Observation(stage=Stage.PLACING, node=node))
            self.place()

    def place(self):
        """The oldest first, while there is room."""
        for worker, seen in self.workers.items():
            placed = sum(x.stage in (Stage.WAITING, Stage.RUNNING) for x in self.workers.values())
            if seen.stage is Stage.PLACING and seen.node and placed < self.room:
                self.set(worker, stage=Stage.WAITING)

    def launch(self, worker, slot, roster):
        if worker in self.workers and self.workers[worker].stage is Stage.WAITING:
            assert not self.holders(slot.index), "two live holders"
            assert all(
                before < slot.generation
                for index, before, *_ in self.launches
                if index == slot.index
            )
            self.launches.append(
                (slot.index, slot.generation, roster.spec_of(slot).command[0], roster.peers())
            )
            self.set(worker, stage=Stage.RUNNING, ready=roster.spec_of(slot).command != ("broken",))
            self.set(
                worker, unhealthy="hangs" if roster.spec_of(slot).command == ("hangs",) else None
            )

    def warn(self, worker, slot, roster):
        if worker in self.workers:
            self.set(worker, is_warned=True)

    def stop(self, worker, slot, roster):
        self.stopping.add(worker)

    def holders(self, index):
        return [
            name
            for name, seen in self.workers.items()
            if name.split("-")[1] == str(index) and seen.stage is Stage.RUNNING
        ]

    def end(self, worker, outcome=Outcome.EXIT):
        if worker in self.workers:
            self.set(worker, stage=Stage.ENDED, outcome=outcome, note=outcome.value)

    def lose(self, node):
        self.hosts.pop(node, None)
        for worker in [name for name, seen in self.workers.items() if seen.node == node]:
            self.end(worker, Outcome.LOST)

    def settle(self, steps=40, seconds=1):
        for _ in range(steps):
            list(self.reconciling())
            while self.stopping:
                self.end(self.stopping.pop(), Outcome.CANCELLED)
            self.place()
            self.now += seconds
        return status_of(self.roster, self.workers, {}, self.now, self.hosts)

    def running(self):
        return {name: seen for name, seen in self.workers.items() if seen.stage is Stage.RUNNING}

    def versions(self):
        """What each running member runs, by index."""
        latest = {index: version for index, _, version, _ in self.launches}
        return [latest[index] for index in sorted(latest) if self.holders(index)]

    def nodes(self):
        return {slot.node: slot.index for slot in self.roster.slots if slot.wanted}


def drain(cluster, *nodes):
    for node in nodes:
        cluster.hosts[node] = Host(node, node, node, accepts=False, is_draining=True)
