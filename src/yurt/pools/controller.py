"""Reconciles pools: reads the roster, observes the members, decides, stores, and only then acts."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import msgspec

from yurt.base.errors import InputError, Say
from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.engines.checks import LIVE, READY, with_checks
from yurt.engines.masking import masker_for, secrets_of
from yurt.engines.members import Member, digest
from yurt.model.observations import Observation, Stage
from yurt.model.specs import Pool, WorkerSpec
from yurt.policy.pools.pool_state import Snapshot, Steps
from yurt.policy.pools.reconcile import memory_of, reconcile
from yurt.policy.pools.roster import Phase, Roster, Slot
from yurt.pools import ports, rosters
from yurt.pools.consul import Consul
from yurt.pools.deployments import Deployments
from yurt.pools.reservations import NoCapacity, Reservations
from yurt.pools.status import PoolStatus, status_of
from yurt.sizing.fit import why_no_member_can_start
from yurt.sizing.workers import Size, memory_limit, new_worker
from yurt.store.store import Store

_UNBOUNDED = 2**50  # The largest memory, until a node that suits the pool has been seen.


class PoolHooks(ABC):
    """Called while reconciling a pool whose members are also Jenkins nodes."""

    #: For a member whose definition has none.
    command: tuple[str, ...]

    @abstractmethod
    async def busy(self, roster: Roster) -> Collection[str]:
        """The names of the members that have a build. It is called before the other hooks."""

    @abstractmethod
    async def admit(self, roster: Roster, name: str) -> dict[str, str]:
        """Make ready for a member's launch, and give the variables that are not stored."""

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
        self.deployments = Deployments(self.members, say)
        self.hooks: PoolHooks | None = None
        self.reservations = Reservations(store, engine)
        #: Keeps the history of its pools apart from that of others with the same names.
        self.scope = f"{engine.cluster_name or engine.options.engine} {project.name}"
        self.last_seen: dict[str, Roster] = {}  # By `status` or `reconcile`.
        self._say = say
        self.consul = Consul(say)
        self._largest: dict[str, int] = {}

    async def roster(self, name: str) -> Roster | None:
        blob, _ = await self.members.load(self._key(name))
        return self._decode(name, blob) if blob else None

    async def edit(self, name: str, change: Callable[[Roster], None]) -> None:
        """Change a roster, making one from the file if there is none."""
        key = self._key(name)
        async with self.members.exclusive(key):
            while True:
                blob, version = await self.members.load(key)
                roster = (
                    self._decode(name, blob) if blob else self._new_roster(self.project.pools[name])
                )
                archives = roster.archives
                change(roster)
                new = msgspec.json.encode(roster)
                if new == blob or await self.members.save(key, new, version):
                    break
        await self.deployments.drop(self.project, name, archives - roster.archives)

    def adopt(self, roster: Roster, pool: Pool) -> None:
        """`pool` is from `Deployments.with_files`."""
        roster.adopt(pool)
        roster.workspace = str(self.project.workspace)

    async def status(self, name: str) -> PoolStatus:
        """Changes nothing."""
        if (roster := await self.roster(name)) is None:
            return PoolStatus(name=name)
        self.last_seen[name] = roster
        hosts = {host.id: host for host in await self.members.hosts(roster.pool.member.worker)}
        observations = await self.members.observe(roster.id_prefix, self._members_of(roster))
        reasons = {}
        if any(slot.wanted and slot.phase is Phase.VACANT for slot in roster.slots):
            others = await ports.neighbours_of(self.members, roster)
            reasons = _port_waits(roster, await ports.port_holders(self.members, roster, others))
        unstarted = {
            roster.name_of(slot): slot.index
            for slot in roster.slots
            if (seen := observations.get(roster.worker_id(slot))) and seen.stage is Stage.WAITING
        }
        if unstarted and (why := self.reservations.why_refused(roster.workspace, unstarted)):
            reasons |= dict.fromkeys(unstarted.values(), why)
        return status_of(roster, observations, reasons, time.time(), hosts, self._obstacle(roster))

    async def reconcile(self, name: str, *, restarts: bool) -> PoolStatus:
        """Take one step towards what the roster asks for. Processes may do this concurrently."""
        key = self._key(name)
        async with self.members.exclusive(key):
            while True:
                blob, version = await self.members.load(key)
                if blob is None:
                    return PoolStatus(name=name)
                roster = self._decode(name, blob)
                needed = [
                    await self.status(other) for other in roster.pool.needs if roster.is_active
                ]
                snapshot = await self._observe(roster, restarts, all(each.ready for each in needed))
                steps = reconcile(roster, snapshot)
                if steps.launch:
                    roster.passed = sorted({*roster.passed, *filter(_can_mask, roster.pass_env)})
                if await self._commit(key, blob, msgspec.json.encode(roster), version, steps):
                    break
            self.last_seen[name] = roster
            # A server does not wait until it needs them, by when their holders may be gone.
            if steps.launch or (restarts and roster.is_active):
                await self.deployments.fetch(self.project, roster, [*snapshot.observations])
            if obstacle := self._obstacle(roster):
                steps.launch = [
                    x for x in steps.launch if roster.spec_of(x) is not roster.pool.member
                ]
            wait_reasons = _port_waits(roster, snapshot.port_holders) | await self._act(
                roster, steps, snapshot, "".join(each.peers for each in needed)
            )
        for other in needed:
            if not other.ready:
                wait_reasons |= {
                    slot.index: f"waits for the pool {other.name}" for slot in roster.slots
                }
        status = status_of(
            roster, snapshot.observations, wait_reasons, time.time(), snapshot.hosts, obstacle
        )
        await self.consul.announce(roster, status)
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
                stored.passed = []
                member = msgspec.structs.replace(stored.pool.member, files=None)
                stored.pool = msgspec.structs.replace(stored.pool, member=member)

        await self.edit(name, reset)
        return left

    async def _observe(self, roster: Roster, restarts: bool, may_launch: bool) -> Snapshot:
        spec = roster.pool.member.worker
        hosts = {host.id: host for host in await self.members.hosts(spec)}
        if any(host.accepts for host in hosts.values()):
            self._largest[roster.id_prefix] = self.engine.largest(spec).memory
        observations = await self.members.observe(roster.id_prefix, self._members_of(roster))
        if hooks := self._hooks_of(roster):
            busy = await hooks.busy(roster)
            for slot in roster.slots:
                if roster.name_of(slot) in busy and (
                    seen := observations.get(roster.worker_id(slot))
                ):
                    observations[roster.worker_id(slot)] = msgspec.structs.replace(seen, busy=True)
        others = await ports.neighbours_of(self.members, roster)
        return Snapshot(
            hosts=hosts,
            observations=observations,
            now=time.time(),
            largest_memory=self._largest_for(roster),
            new_port=ports.free_ports(self.members, roster, others).__next__,
            port_holders=await ports.port_holders(self.members, roster, others),
            restarts=restarts,
            may_launch=may_launch,
        )

    def _obstacle(self, roster: Roster) -> str | None:
        wanted = [slot for slot in roster.slots if slot.wanted]
        if not roster.is_active or (wanted and all(slot.is_running for slot in wanted)):
            return None
        return why_no_member_can_start(self.engine, roster.pool.member)

    async def _commit(self, key: str, old: bytes, new: bytes, version: int, steps: Steps) -> bool:
        """Compare and swap: False if another process has changed the roster since it was read."""
        if new != old:
            return await self.members.save(key, new, version)
        acts = steps.prepare or steps.launch or steps.warn or steps.stop or steps.remove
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
            if member.worker.archive and not member.worker.archive.exists():
                wait_reasons[slot.index] = (
                    "its deployed files are not to be had from here; deploy them again with: "
                    f"yurt pool up {roster.pool.name} --redeploy"
                )
                return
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

        masked = secrets_of(*roster.worker_specs)
        await asyncio.gather(*(members.remove(each, masked) for each in steps.remove))
        await asyncio.gather(
            *(
                members.warn(roster.worker_id(x), is_due=x.warned_at is not None)
                for x in steps.warn
            ),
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
        named = {READY: spec.ready, LIVE: spec.live and spec.live.check}
        checks = {kind: check for kind, check in named.items() if check}
        command = spec.argv() or (self.hooks.command if self.hooks else ())
        worker = new_worker(
            spec.worker,
            Size(memory=memory, limit=limit, cpu=cpu),
            id=roster.worker_id(slot),
            id_prefix=roster.id_prefix,
            name=name,
            project=self.project.name,
            command=with_checks(command, checks),
            env=spec.env | spec.worker.env | identity,
            workspace=Path(roster.workspace),
            log=str(self.members.folder),  # The engine knows where a member's log belongs.
        )
        if files := spec.files:
            path = self.deployments.path_of(self.project, roster.pool.name, files.digest)
            worker = msgspec.structs.replace(worker, archive=path, archive_prefix=files.prefix)
        return Member(
            id=roster.member_id(slot),
            worker=msgspec.structs.replace(worker, peers=peers, rotates_log=True),
            node=slot.node,
            ports=slot.ports,
            checks=checks,
            service=spec.service,
        )

    def why_unmasked(self, roster: Roster) -> str | None:
        """Why this process cannot keep secrets out of the members' logs, if it cannot."""
        if self.engine.capabilities.is_single_node:  # Each supervisor masks what it writes.
            return None
        missing = ", ".join(f"${name}" for name in roster.passed if not _can_mask(name))
        return (
            f"its members were given {missing}, which yurt can mask only where it is set"
            if missing
            else None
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

    def _new_roster(self, pool: Pool) -> Roster:
        return Roster(id_prefix=_new_id_prefix(), pool=pool, workspace=str(self.project.workspace))

    def _decode(self, name: str, blob: bytes) -> Roster:
        return rosters.decode(blob, self.project.pools.get(name))

    def _key(self, name: str) -> str:
        return rosters.key_of(self.project.name, name)


def _can_mask(variable: str) -> bool:
    return masker_for(WorkerSpec(pass_env=(variable,))) is not None


def _new_id_prefix() -> str:
    return f"yurt-pool-{os.urandom(5).hex()}"


def _port_waits(roster: Roster, holders: Mapping[str, str]) -> dict[int, str]:
    if not holders:
        return {}
    reason = f"no node has its port free; it is taken by {', '.join(sorted(holders.values())[:3])}"
    return {slot.index: reason for slot in roster.slots if slot.phase is Phase.VACANT}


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
