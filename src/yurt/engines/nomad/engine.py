"""The Nomad engine."""

from collections.abc import Collection
from pathlib import Path

from yurt.base.errors import InputError, Say
from yurt.config.keys.nomad_keys import obstacle
from yurt.engines.base import Engine, Running
from yurt.engines.members import Members, fitting
from yurt.engines.nomad import render
from yurt.engines.nomad.attempts import Attempts
from yurt.engines.nomad.cluster.nodes import NoNode, Placement
from yurt.engines.nomad.connection import NomadConnection
from yurt.engines.nomad.diagnostics import NomadDiagnostics
from yurt.engines.nomad.members import NomadMembers
from yurt.engines.nomad.progress import sparingly
from yurt.engines.nomad.task import registry
from yurt.engines.nomad.task.task import purge_all
from yurt.model.resources import Resources
from yurt.model.specs import MemberSpec, WorkerSpec
from yurt.model.starting import EngineOptions, Waiting
from yurt.model.worker import Worker


class NomadEngine(Engine):
    connection: NomadConnection

    def __init__(self, options: EngineOptions, say: Say) -> None:
        super().__init__(options, say)
        self.connection = NomadConnection(say)
        self.pools = _NomadPools(self.connection, options.grace)
        self.diagnostics = NomadDiagnostics(self.connection, options.grace)
        self._placements: dict[int, tuple[WorkerSpec, Placement]] = {}

    @property
    def elastic(self) -> bool:
        return self.connection.cluster.oversubscribes

    def largest(self, spec: WorkerSpec) -> Resources:
        return self._placement(spec).largest

    def _placement(self, spec: WorkerSpec) -> Placement:
        # A run caches placements, so that a job's limits stay the same. A server, whose engine is
        # never open, must not: it keeps getting new workers, and the nodes change.
        if not self.connection.attempts:
            return self.connection.cluster.place(spec)
        if id(spec) not in self._placements:
            self._placements[id(spec)] = spec, self.connection.cluster.place(spec)
        return self._placements[id(spec)][1]

    def refusal(self, spec: WorkerSpec) -> str | None:
        if problem := obstacle(spec.nomad):
            raise InputError(problem)
        if spec.services and render.has_own_network(spec):
            return "its services need the node's network; remove the network's Mode under 'nomad'"
        if name := registry.unset_variable(spec):
            return f"its registry's login needs ${name}, which is not set"
        try:
            placement = self.connection.cluster.place(spec)
        except NoNode as reason:
            return str(reason)
        drivers = [placement.driver, *placement.service_drivers.values()]
        workers = [spec, *(service.worker for service in spec.services.values())]
        for worker, driver in zip(workers, drivers, strict=True):
            for warning in render.lost_guarantees(worker, driver):
                self.say_once(warning)
        return None

    async def open(self, home: Path) -> None:
        attempts = Attempts(
            self.connection.api, home, self._placement, self.options.grace, self.say_once
        )
        self._attempts = self.connection.attempts = attempts
        self.files = attempts.shipping

    async def start(self, worker: Worker, waiting: Waiting) -> Running:
        return await self._attempts.start(worker, sparingly(waiting))

    async def recover(self, worker: Worker, waiting: Waiting) -> Running | None:
        return await self._attempts.recover(worker, sparingly(waiting))

    async def discard(self, prefix: str, keep: Collection[str] = ()) -> int:
        kept_jobs = await self._attempts.find(prefix, keep) if keep else ()
        return await purge_all(self.connection.api, prefix, kept_jobs)

    async def close(self) -> None:
        """Workers whose endings were not stored stay, for `--resume` to take up."""
        if self.connection.attempts:
            await self.connection.attempts.close()


class _NomadPools:
    def __init__(self, connection: NomadConnection, grace: float) -> None:
        self._connection, self._grace = connection, grace

    def refusal(self, member: MemberSpec) -> str | None:
        if "_" in member.service:
            return f"Nomad allows no _ in a service's name; change '{member.service}'"
        if len(member.fixed_ports) < sum(map(bool, member.ports.values())):
            return "Nomad does not let two of its ports have one number"
        if self._connection.cluster.place(member.worker).driver == "exec":
            return "Nomad's exec driver cannot keep a member's data; use an image, or raw_exec"
        return None

    def most_members(self, spec: WorkerSpec, *, one_per_node: bool) -> int:
        placement = self._connection.cluster.place(spec)
        if one_per_node:
            return len(placement.nodes)
        rooms = (Resources.of(n.mhz / placement.mhz_per_core, n.memory) for n in placement.nodes)
        return sum(fitting(spec, room) for room in rooms)

    def members(self, folder: Path) -> Members:
        return NomadMembers(folder, self._connection.api, self._connection.cluster, self._grace)
