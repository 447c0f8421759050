"""The Nomad engine, and its optional parts: the connection, pools and diagnostics."""

from collections.abc import Collection
from pathlib import Path

from yurt.base.errors import InputError, Say
from yurt.base.units import counted, format_size
from yurt.config.keys.nomad_keys import obstacle
from yurt.engines.base import Engine, Running
from yurt.engines.members import Members, fitting
from yurt.engines.nomad import oversubscription, render
from yurt.engines.nomad.cluster.nodes import faults_of, scaling_faults_of
from yurt.engines.nomad.cluster.placement import Cluster, NoNode, Placement
from yurt.engines.nomad.cluster.survey import survey
from yurt.engines.nomad.members import NomadMembers
from yurt.engines.nomad.task import registry
from yurt.engines.nomad.task.task import Task, job_ids, purge_all
from yurt.engines.nomad.transport import NomadTransport
from yurt.engines.overview import ClusterOverview
from yurt.engines.remote.attempts import Attempts
from yurt.engines.remote.progress import sparingly
from yurt.machine.counted import counted_capacity, why_too_few
from yurt.model.pools import MemberSpec
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.model.starting import EngineOptions, Finding, Waiting
from yurt.model.worker import Worker
from yurt.net.nomad.api import OUTAGE_SECONDS, Api


class _Connection:
    def __init__(self, say: Say) -> None:
        self._say = say
        self._is_connected = False
        #: The workers of this process, once its engine is open.
        self.attempts: Attempts[Task] | None = None

    @property
    def name(self) -> str:
        return self.api.settings

    async def connect(self) -> None:
        self.api, self._is_connected = Api(self._say), True
        self.api.patience = 2
        self.cluster = await Cluster.fetch(self.api)
        self.api.patience = OUTAGE_SECONDS

    async def disconnect(self) -> None:
        if self._is_connected:
            await self.api.close()

    def lose_patience(self) -> None:
        self.api.lose_patience()

    async def tidy(self) -> None:
        if self.attempts:
            await self.attempts.tidy()

    async def has_workers(self, prefix: str) -> bool:
        return bool(await job_ids(self.api, prefix))

    async def overview(self) -> ClusterOverview:
        self.api.patience = 2  # Somebody is waiting for a snapshot.
        return await survey(self.api, self.cluster.nodes)


class NomadEngine(Engine):
    connection: _Connection

    def __init__(self, options: EngineOptions, say: Say) -> None:
        super().__init__(options, say)
        self.connection = _Connection(say)
        self.pools = _Pools(self.connection, options.grace)
        self.diagnostics = _Diagnostics(self.connection, options.grace)
        self._placements: dict[int, tuple[WorkerSpec, Placement]] = {}

    @property
    def elastic(self) -> bool:
        return self.connection.cluster.oversubscribes_in("default")

    def starts_at_cap(self, spec: WorkerSpec) -> bool:
        return oversubscription.starts_at_cap(spec, self._placement(spec))

    def largest(self, spec: WorkerSpec) -> Resources:
        return self._placement(spec).largest

    def total_memory(self) -> int:
        return sum(node.memory for node in self.connection.cluster.nodes if node.takes_work)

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
        if reason := why_too_few(spec, counted_capacity()):
            return reason
        try:
            placement = self.connection.cluster.place(spec)
        except NoNode as reason:
            return str(reason)
        drivers = [placement.driver, *placement.service_drivers.values()]
        workers = [spec, *(service.worker for service in spec.services.values())]
        for worker, driver in zip(workers, drivers, strict=True):
            for warning in render.lost_guarantees(worker, driver):
                self.say_once(warning)
        if cut := self.connection.cluster.grace_warning(self.options.grace, placement.nodes):
            self.say_once(cut)
        return None

    async def open(self, home: Path) -> None:
        api, grace = self.connection.api, self.options.grace
        transport = NomadTransport(api, self._placement, grace, self.say_once)
        attempts = Attempts(transport, home, grace, self.say_once)
        self._attempts = self.connection.attempts = attempts
        self.files = attempts.shipping

    async def start(self, worker: Worker, waiting: Waiting) -> Running:
        return await self._attempts.start(self._with_cap(worker), sparingly(waiting))

    async def recover(self, worker: Worker, waiting: Waiting) -> Running | None:
        return await self._attempts.recover(self._with_cap(worker), sparingly(waiting))

    def _with_cap(self, worker: Worker) -> Worker:
        return oversubscription.with_cap(worker, self._placement(worker.spec))

    async def discard(self, prefix: str, keep: Collection[str] = ()) -> int:
        kept_jobs = await self._attempts.find(prefix, keep) if keep else ()
        return await purge_all(self.connection.api, prefix, kept_jobs)

    async def close(self) -> None:
        """Workers whose endings were not stored stay, for `--resume` to take up."""
        if self.connection.attempts:
            await self.connection.attempts.close()


class _Pools:
    def __init__(self, connection: _Connection, grace: float) -> None:
        self._connection, self._grace = connection, grace

    def refusal(self, member: MemberSpec) -> str | None:
        if any(member.worker.resources.values()):
            return "on Nomad, only jobs can have 'resources'"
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


class _Diagnostics:
    def __init__(self, connection: _Connection, grace: float) -> None:
        self._connection, self._grace = connection, grace

    def preview(self, worker: Worker) -> object:
        placement = self._connection.cluster.place(worker.spec)
        job = render.render(oversubscription.with_cap(worker, placement), placement, self._grace)
        return {"Job": render.secrets_apart(job, worker)[0]}

    async def examine(self) -> list[Finding]:
        api, nodes = self._connection.api, self._connection.cluster.nodes
        findings = [Finding("nomad", True, f"{api.address}, namespace {api.namespace}")]
        if not nodes:
            return [*findings, Finding("nodes", False, "none is up", "start a Nomad client")]
        largest = format_size(max(node.memory for node in nodes))
        text = f"{counted(len(nodes), 'node')}, the largest with {largest}"
        findings.append(Finding("nodes", True, text))
        namespace = self._connection.cluster.namespace
        for topic, possible in (("commands", ("raw_exec", "exec")), ("images", ("docker",))):
            if not (drivers := list(filter(namespace.allows, possible))):
                findings.append(Finding(topic, False, namespace.ban_on(possible)))
                continue
            counts = {name: sum(name in node.drivers for node in nodes) for name in drivers}
            text = ", ".join(
                f"{name} on {counted(count, 'node')}" for name, count in counts.items() if count
            )
            fix = None if text else f"enable the {' or '.join(drivers)} driver on a client"
            findings.append(Finding(topic, bool(text), text or "no node can run them", fix))
        for node in nodes:
            faults = [fault for driver in sorted(node.drivers) for fault in faults_of(node, driver)]
            for fault in dict.fromkeys(faults + scaling_faults_of(node)):
                findings.append(Finding("node", False, fault))
        if cut := self._connection.cluster.grace_warning(self._grace, nodes):
            findings.append(Finding("grace", False, cut))
        if self._connection.cluster.oversubscribes_in("default"):
            findings.append(Finding("auto", True, "jobs may exceed their size, up to their cap"))
        else:
            fix = "nomad operator scheduler set-config -memory-oversubscription=true"
            findings.append(
                Finding("auto", False, "every size is a hard limit, doubled when it is hit", fix)
            )
        return findings
