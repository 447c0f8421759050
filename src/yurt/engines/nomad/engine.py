"""The Nomad engine."""

from collections.abc import Collection, Iterable
from pathlib import Path

from yurt.base.errors import InputError, Say
from yurt.base.units import counted, format_size
from yurt.config.keys.nomad_keys import obstacle
from yurt.engines.base import Engine, Running, fitting
from yurt.engines.members import Members
from yurt.engines.nomad import render
from yurt.engines.nomad.attempts import Attempts
from yurt.engines.nomad.cluster.known_faults import faults_of, scaling_faults_of
from yurt.engines.nomad.cluster.nodes import Cluster, NoNode, Placement
from yurt.engines.nomad.members import NomadMembers
from yurt.engines.nomad.task import registry
from yurt.engines.nomad.task.task import job_ids, purge_all
from yurt.model.resources import Resources
from yurt.model.specs import Job, MemberSpec, WorkerSpec
from yurt.model.starting import Finding
from yurt.model.worker import Worker
from yurt.net.nomad.api import OUTAGE_SECONDS, Api


class NomadEngine(Engine):
    _api: Api | None = None
    _is_open = False

    async def connect(self) -> None:
        self._api = self.api = Api(self._say)
        self._placements: dict[int, tuple[WorkerSpec, Placement]] = {}
        self.cluster_name, self.api.patience = self.api.settings, 2
        self.cluster = await Cluster.fetch(self.api)
        self.api.patience = OUTAGE_SECONDS
        self.elastic = self.cluster.oversubscribes

    async def open(self, home: Path) -> None:
        self._attempts = Attempts(
            self.api, home, self._placement, self.options.grace, self.say_once
        )
        self._is_open = True

    async def close(self) -> None:
        """Workers whose endings were not stored stay, for `--resume` to take up."""
        if self._is_open:
            await self._attempts.close()

    def lose_patience(self) -> None:
        self.api.lose_patience()

    async def tidy(self) -> None:
        await self._attempts.tidy()

    async def disconnect(self) -> None:
        if self._api:
            await self._api.close()

    def members(self, folder: Path) -> Members:
        return NomadMembers(folder, self.api, self.cluster, self.options.grace)

    def _placement(self, spec: WorkerSpec) -> Placement:
        if id(spec) not in self._placements:
            self._placements[id(spec)] = spec, self.cluster.place(spec)
        return self._placements[id(spec)][1]

    def largest(self, spec: WorkerSpec) -> Resources:
        # A run caches placements, so that a job's limits stay the same. A server must not: it
        # keeps getting new workers, and the nodes change.
        return (self._placement(spec) if self._is_open else self.cluster.place(spec)).largest

    def total_memory(self) -> int:
        return sum(
            each.memory for each in self.cluster.nodes if each.is_settled and each.is_eligible
        )

    def refusal(self, spec: WorkerSpec) -> str | None:
        if problem := obstacle(spec.nomad):
            raise InputError(problem)
        if spec.services and render.has_own_network(spec):
            return "its services need the node's network; remove the network's Mode under 'nomad'"
        if name := registry.unset_variable(spec):
            return f"its registry's login needs ${name}, which is not set"
        try:
            placement = self.cluster.place(spec)
        except NoNode as reason:
            return str(reason)
        drivers = [placement.driver, *placement.service_drivers.values()]
        workers = [spec, *(each.worker for each in spec.services.values())]
        for worker, driver in zip(workers, drivers, strict=True):
            for warning in render.lost_guarantees(worker, driver):
                self.say_once(warning)
        return None

    def member_refusal(self, member: MemberSpec) -> str | None:
        if "_" in member.service:
            return f"Nomad allows no _ in a service's name; change '{member.service}'"
        if len(member.fixed_ports) < sum(map(bool, member.ports.values())):
            return "Nomad does not let two of its ports have one number"
        if self.cluster.place(member.worker).driver == "exec":
            return "Nomad's exec driver cannot keep a member's data; use an image, or raw_exec"
        return None

    def most_members(self, spec: WorkerSpec, *, one_per_node: bool) -> int:
        placement = self.cluster.place(spec)
        if one_per_node:
            return len(placement.nodes)
        per_core = placement.mhz_per_core
        return sum(fitting(spec, Resources.of(x.mhz / per_core, x.memory)) for x in placement.nodes)

    def preview(self, worker: Worker) -> object:
        job = render.render(worker, self._placement(worker.spec), self.options.grace)
        return {"Job": render.secrets_apart(job, worker)[0]}

    def take_snapshot(self, workspace: Path, jobs: Iterable[Job]) -> None:
        self._attempts.shipping.take_snapshot(workspace, jobs)

    async def changed_input(self, workspace: Path, job: Job, made: Collection[str]) -> str | None:
        return await self._attempts.shipping.changed_input(workspace, job, made)

    async def start(self, worker: Worker, waiting: Say) -> Running:
        return await self._attempts.start(worker, waiting)

    async def recover(self, worker: Worker, waiting: Say) -> Running | None:
        return await self._attempts.recover(worker, waiting)

    async def has_workers(self, prefix: str) -> bool:
        return bool(await job_ids(self.api, prefix))

    async def discard(self, prefix: str, keep: Collection[str] = ()) -> int:
        return await purge_all(
            self.api, prefix, await self._attempts.find(prefix, keep) if keep else ()
        )

    async def examine(self) -> list[Finding]:
        nodes = self.cluster.nodes
        findings = [Finding("nomad", True, f"{self.api.address}, namespace {self.api.namespace}")]
        if not nodes:
            return [*findings, Finding("nodes", False, "none is up", "start a Nomad client")]
        largest = format_size(max(node.memory for node in nodes))
        findings.append(
            Finding("nodes", True, f"{counted(len(nodes), 'node')}, the largest with {largest}")
        )
        for topic, drivers in (("commands", ("raw_exec", "exec")), ("images", ("docker",))):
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
        if self.elastic:
            findings.append(Finding("auto", True, "jobs may exceed their reservation"))
        else:
            fix = "nomad operator scheduler set-config -memory-oversubscription=true"
            findings.append(
                Finding("auto", False, "a reservation is a hard limit, doubled when it is hit", fix)
            )
        return findings
