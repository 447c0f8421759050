"""Reconciles pools: reads the roster, observes the members, decides, stores, and only then acts."""

import asyncio
import hashlib
import os
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import msgspec

from yurt.capacity.reservations import NoCapacity, Reservations
from yurt.capacity.workers import Size, memory_limit, new_worker
from yurt.engines.base import Engine, Say
from yurt.engines.members import Member, digest, with_check
from yurt.errors import InputError, YurtError
from yurt.policy.reconcile import Snapshot, Steps, memory_of, reconcile
from yurt.policy.roster import Phase, Roster, Slot
from yurt.pools.consul import Consul
from yurt.pools.status import PoolStatus, status_of
from yurt.spec.model import Pool
from yurt.spec.observations import Observation, Stage
from yurt.spec.project import Project
from yurt.store.store import Store

PORTS = range(10_000, 20_000)  # Below Nomad's dynamic ports and the kernel's ephemeral ones.
_UNBOUNDED = 2**50  # The largest memory, until a node that suits the pool has been seen.
_ROSTER = msgspec.json.Decoder(Roster)


class PoolHooks(ABC):
    """Called while reconciling a pool whose members are also Jenkins nodes."""

    @abstractmethod
    async def busy(self, roster: Roster) -> Collection[str]:
        """The names of the members that have a build. It is called before the other hooks."""

    @abstractmethod
    async def admit(self, roster: Roster, name: str) -> dict[str, str]:
        """Make ready for a member's launch, and give its secrets."""

    @abstractmethod
    async def may_stop(self, roster: Roster, name: str) -> bool: ...

    @abstractmethod
    async def tidy(self, roster: Roster) -> None: ...

    @abstractmethod
    async def demand(self, roster: Roster) -> float:
        """The builds that its members have, or that wait for one."""


class PoolController:
    def __init__(self, store: Store, engine: Engine, project: Project, say: Say) -> None:
        self.project = project
        self.engine = engine
        self.members = engine.members(store.folder / "pools")
        self.hooks: PoolHooks | None = None
        self.reservations = Reservations(store, engine)
        self._say = say
        self._consul = Consul(say)
        self._largest: dict[str, int] = {}

    async def roster(self, name: str) -> Roster | None:
        blob, _ = await self.members.load(self._key(name))
        return _ROSTER.decode(blob) if blob else None

    async def edit(self, name: str, change: Callable[[Roster], None]) -> None:
        """Change a roster, making one from the file if there is none."""
        key = self._key(name)
        async with self.members.exclusive(key):
            while True:
                blob, version = await self.members.load(key)
                roster = (
                    _ROSTER.decode(blob) if blob else self._new_roster(self.project.pools[name])
                )
                change(roster)
                if (new := msgspec.json.encode(roster)) == blob or await self.members.save(
                    key, new, version
                ):
                    return

    def take_from_file(self, roster: Roster) -> None:
        roster.adopt(self.project.pools[roster.pool.name])
        roster.workspace = str(self.project.workspace)

    async def status(self, name: str) -> PoolStatus:
        """Changes nothing."""
        if (roster := await self.roster(name)) is None:
            return PoolStatus(name=name)
        observations = await self.members.observe(roster.id_prefix, self._members_of(roster))
        return status_of(roster, observations, {}, time.time())

    async def reconcile(self, name: str, *, restarts: bool) -> PoolStatus:
        """Take one step towards what the roster asks for. Processes may do this concurrently."""
        key = self._key(name)
        async with self.members.exclusive(key):
            while True:
                blob, version = await self.members.load(key)
                if blob is None:
                    return PoolStatus(name=name)
                roster = _ROSTER.decode(blob)
                needed = [
                    await self.status(other) for other in roster.pool.needs if roster.is_active
                ]
                snapshot = await self._observe(roster, restarts, all(each.ready for each in needed))
                steps = reconcile(roster, snapshot)
                if await self._commit(key, blob, msgspec.json.encode(roster), version, steps):
                    break
            wait_reasons = await self._act(
                roster, steps, snapshot, "".join(each.peers for each in needed)
            )
        for other in needed:
            if not other.ready:
                wait_reasons |= {
                    slot.index: f"waits for the pool {other.name}" for slot in roster.slots
                }
        status = status_of(roster, snapshot.observations, wait_reasons, time.time())
        await self._consul.announce(roster, status)
        return status

    async def purge(self, name: str) -> list[str]:
        """Delete the data of a pool that is down. Gives a line for what has to stay."""
        if (roster := await self.roster(name)) is None:
            return []
        homes = []
        for slot in roster.slots:
            for number, node in enumerate(slot.homes, 1):
                home = msgspec.structs.replace(slot, node=node, generation=slot.generation + number)
                homes.append(self.member(roster, home))
        left = await self.members.wipe(roster.id_prefix, homes)

        def reset(stored: Roster) -> None:
            # A new prefix too, so that data on a node that is down never comes back.
            if stored.id_prefix == roster.id_prefix and not stored.is_active:
                stored.id_prefix, stored.slots, stored.retired = _new_id_prefix(), [], {}

        await self.edit(name, reset)
        return left

    async def _observe(self, roster: Roster, restarts: bool, may_launch: bool) -> Snapshot:
        spec = roster.pool.member.worker
        hosts = {host.id: host for host in await self.members.hosts(spec)}
        if hosts:
            self._largest[roster.id_prefix] = self.engine.largest(spec).memory
        observations = await self.members.observe(roster.id_prefix, self._members_of(roster))
        if hooks := self._hooks_of(roster):
            busy = await hooks.busy(roster)
            for slot in roster.slots:
                if roster.name_of(slot) in busy and (
                    seen := observations.get(roster.worker_id(slot))
                ):
                    observations[roster.worker_id(slot)] = msgspec.structs.replace(seen, busy=True)
        ports = self._free_ports(roster, await self._ports_of_others(roster))
        return Snapshot(
            hosts=hosts,
            observations=observations,
            now=time.time(),
            largest_memory=self._largest_for(roster),
            new_port=ports.__next__,
            restarts=restarts,
            may_launch=may_launch,
        )

    async def _commit(self, key: str, old: bytes, new: bytes, version: int, steps: Steps) -> bool:
        """Compare and swap: False if another process has changed the roster since it was read."""
        if new != old:
            return await self.members.save(key, new, version)
        acts = steps.prepare or steps.launch or steps.stop or steps.remove
        return not acts or (await self.members.load(key))[1] == version

    async def _act(
        self, roster: Roster, steps: Steps, snapshot: Snapshot, needed_peers: str
    ) -> dict[int, str]:
        for line in steps.messages:
            self._say(line)
        members, peers = self.members, roster.peers() + needed_peers
        wait_reasons: dict[int, str] = {}
        if hooks := self._hooks_of(roster):
            await hooks.tidy(roster)
            steps.stop = [
                slot for slot in steps.stop if await hooks.may_stop(roster, roster.name_of(slot))
            ]

        async def launch(slot: Slot) -> None:
            member = self.member(roster, slot, peers)
            if hooks:
                secrets = await hooks.admit(roster, member.worker.name)
                member = msgspec.structs.replace(member, secrets=secrets)
            try:
                with self.reservations.reserve(
                    member.worker, roster.id_prefix, lasting=True
                ) as granted:
                    await members.launch(member, granted)
            except NoCapacity as reason:
                wait_reasons[slot.index] = str(reason)

        await asyncio.gather(*(members.remove(each, roster.pass_env) for each in steps.remove))
        await asyncio.gather(
            *(members.stop(roster.worker_id(slot)) for slot in steps.stop),
            *(members.prepare(self.member(roster, slot)) for slot in steps.prepare),
            *map(launch, steps.launch),
        )
        if not wait_reasons:
            self.reservations.withdraw(roster.id_prefix)
        if roster.is_active and (
            outdated := _with_other_peers(roster, snapshot.observations, digest(peers))
        ):
            await members.publish(roster.id_prefix, peers, outdated)
        return wait_reasons

    def member(self, roster: Roster, slot: Slot, peers: str = "") -> Member:
        spec, name = roster.spec_of(slot), roster.name_of(slot)
        largest = self._largest_for(roster)
        memory, cpu = memory_of(roster, slot, largest), spec.worker.cpu
        limit = memory_limit(spec.worker, memory, cpu, largest, elastic=self.engine.elastic)
        identity = {
            "YURT_POOL": roster.pool.name,
            "YURT_INDEX": str(slot.index),
            "YURT_NAME": name,
            "YURT_GENERATION": str(slot.generation),
            **{f"YURT_PORT_{port.upper()}": str(number) for port, number in slot.ports.items()},
        }
        if spec.jenkins_label and self.project.jenkins:
            identity |= self.project.jenkins.agent_variables(name)
        worker = new_worker(
            spec.worker,
            Size(memory=memory, limit=limit, cpu=cpu),
            id=roster.worker_id(slot),
            id_prefix=roster.id_prefix,
            name=name,
            project=self.project.name,
            command=with_check(spec.argv(), spec.ready and spec.ready.executable()),
            env=spec.env | spec.worker.env | identity,
            workspace=Path(roster.workspace),
            log=str(self.members.folder),  # The engine knows where a member's log belongs.
        )
        return Member(
            id=roster.member_id(slot),
            worker=msgspec.structs.replace(worker, peers=peers),
            node=slot.node,
            ports=slot.ports,
            ready=spec.ready,
            service=spec.service,
        )

    def _hooks_of(self, roster: Roster) -> PoolHooks | None:
        if roster.pool.member.jenkins_label and roster.is_active and not self.hooks:
            raise InputError(f"{roster.pool.name} holds Jenkins agents, so no job can need it")
        return self.hooks if roster.pool.member.jenkins_label else None

    def _largest_for(self, roster: Roster) -> int:
        if self.engine.capabilities.is_single_node:
            return self.engine.largest(roster.pool.member.worker).memory
        return self._largest.get(roster.id_prefix, _UNBOUNDED)

    def _members_of(self, roster: Roster) -> dict[str, Member]:
        live = (slot for slot in roster.slots if slot.phase is not Phase.VACANT)
        return {roster.worker_id(slot): self.member(roster, slot) for slot in live}

    async def _ports_of_others(self, roster: Roster) -> set[int]:
        wanted = roster.pool.member.ports
        has_all = sum(slot.wanted and slot.ports.keys() >= wanted.keys() for slot in roster.slots)
        if not (wanted and roster.is_active) or (
            has_all >= roster.size and not roster.pool.per_node
        ):
            return set()
        blobs = [(await self.members.load(key))[0] for key in await self.members.keys()]
        slots = (slot for blob in blobs if blob for slot in _ROSTER.decode(blob).slots)
        return {port for slot in slots for port in slot.ports.values()}

    def _free_ports(self, roster: Roster, taken: set[int]) -> Iterator[int]:
        taken |= {port for slot in roster.slots for port in slot.ports.values()}
        # Each pool starts somewhere else, so that two that come up at once seldom collide.
        start = zlib.crc32(roster.id_prefix.encode()) % len(PORTS)
        for port in (*PORTS[start:], *PORTS[:start]):
            if port not in taken and self.members.port_is_free(port):
                yield port
        raise YurtError(f"no port from {PORTS[0]} to {PORTS[-1]} is left for {roster.pool.name}")

    def _new_roster(self, pool: Pool) -> Roster:
        return Roster(id_prefix=_new_id_prefix(), pool=pool, workspace=str(self.project.workspace))

    def _key(self, name: str) -> str:
        return f"{name}-{hashlib.blake2b(self.project.name.encode(), digest_size=6).hexdigest()}"


def _new_id_prefix() -> str:
    return f"yurt-pool-{os.urandom(5).hex()}"


def _with_other_peers(
    roster: Roster, observations: Mapping[str, Observation], current: str
) -> list[str]:
    active = (roster.worker_id(slot) for slot in roster.slots if slot.phase is Phase.ACTIVE)
    return [
        each
        for each in active
        if (seen := observations.get(each))
        and seen.stage is Stage.RUNNING
        and seen.peers != current
    ]
