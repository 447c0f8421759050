"""The cluster's nodes, and which of them could ever take a worker."""

import asyncio
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.units import MIB, format_size
from yurt.config.keys.nomad_fields import canonical
from yurt.engines.nomad.cluster.requirements import DeviceGroup, Requirement, requirements_in
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.net.nomad.api import Api, NomadError


class Node(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    address: str
    version: int
    is_settled: bool  # Up, and not draining.
    is_eligible: bool
    is_draining: bool = False
    attributes: dict[str, str]  # Under the names that constraints use.
    drivers: frozenset[str]
    memory: int
    mhz: int
    mhz_per_core: int
    disk_mb: int = 0
    devices: tuple[DeviceGroup, ...] = ()  # Healthy or not, as with drivers: health comes back.
    host_volumes: dict[str, bool] = {}  # Whether each volume may be written to.

    @property
    def takes_work(self) -> bool:
        return self.is_settled and self.is_eligible

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        facts = raw["Attributes"] or {}
        attributes = {f"attr.{key}": value for key, value in facts.items()}
        attributes |= {f"meta.{key}": value for key, value in (raw["Meta"] or {}).items()}
        attributes |= {
            "node.unique.id": raw["ID"],
            "node.unique.name": raw["Name"],
            "node.datacenter": raw["Datacenter"],
            "node.class": raw["NodeClass"],
            "node.pool": raw.get("NodePool") or "default",
        }
        total, reserved = raw["NodeResources"], raw.get("ReservedResources") or {}
        mhz = total["Cpu"]["CpuShares"]
        per_core = mhz // max(1, int(facts.get("cpu.numcores", 1)))
        return cls(
            id=raw["ID"],
            name=raw["Name"],
            address=facts.get("unique.network.ip-address") or raw["HTTPAddr"].rpartition(":")[0],
            version=raw["ModifyIndex"],
            is_settled=raw["Status"] == "ready" and not raw.get("DrainStrategy"),
            is_eligible=raw["SchedulingEligibility"] == "eligible",
            is_draining=bool(raw.get("DrainStrategy")),
            attributes=attributes,
            drivers=frozenset(
                name for name, state in (raw["Drivers"] or {}).items() if state["Detected"]
            ),
            memory=(total["Memory"]["MemoryMB"] - reserved.get("Memory", {}).get("MemoryMB", 0))
            * MIB,
            mhz=mhz - reserved.get("Cpu", {}).get("CpuShares", 0),
            # An operator who sets cpu_total_compute above the hardware's means to overcommit.
            mhz_per_core=max(1, min(per_core, int(facts.get("cpu.frequency") or 0) or per_core)),
            disk_mb=(total.get("Disk") or {}).get("DiskMB", 0),
            devices=tuple(
                DeviceGroup(
                    group["Vendor"], group["Type"], group["Name"], len(group["Instances"] or ())
                )
                for group in total.get("Devices") or ()
            ),
            # A dynamic volume has an ID, and access modes that the node does not list.
            host_volumes={
                name: bool(volume.get("ID")) or not volume.get("ReadOnly")
                for name, volume in (raw.get("HostVolumes") or {}).items()
            },
        )


class NoNode(Exception):
    """No node could ever take the worker. The message says why."""


class Placement(Struct, frozen=True):
    driver: str
    nodes: list[Node]
    service_drivers: dict[str, str] = {}

    @property
    def mhz_per_core(self) -> int:
        return min(node.mhz_per_core for node in self.nodes)

    @property
    def largest(self) -> Resources:
        cores = max(node.mhz for node in self.nodes) * 1000 // self.mhz_per_core / 1000
        return Resources.of(cores, max(node.memory for node in self.nodes))


class Cluster(Struct):
    """The nodes as last fetched, shared by the engine and its members."""

    nodes: list[Node]
    oversubscribes: bool

    @classmethod
    async def fetch(cls, api: Api) -> Self:
        try:
            config = await api.get("/v1/operator/scheduler/configuration") or {}
        except NomadError:  # The token need not allow reading the scheduler's settings.
            config = {}
        oversubscribes = config.get("SchedulerConfig", {}).get("MemoryOversubscriptionEnabled")
        cluster = cls([], bool(oversubscribes))
        await cluster.refresh(api)
        return cluster

    async def refresh(self, api: Api) -> None:
        """Fetch the nodes that have changed. A run's jobs keep the placements they began with."""
        if (stubs := await api.get("/v1/nodes")) is None:
            raise NomadError(404, "not found; is NOMAD_ADDR right?", "GET /v1/nodes")
        up = {stub["ID"]: stub["ModifyIndex"] for stub in stubs if stub["Status"] != "down"}
        same = {node.id: node for node in self.nodes if up.get(node.id) == node.version}
        changed = await asyncio.gather(*(api.get(f"/v1/node/{key}") for key in up.keys() - same))
        nodes = [*same.values(), *(Node.parse(raw) for raw in changed if raw)]
        self.nodes = sorted(nodes, key=lambda node: node.name)

    def place(self, spec: WorkerSpec) -> Placement:
        nodes, service_drivers = self.matching(spec), {}
        for name, service in spec.services.items():
            wanted = _drivers_for(replace(service.worker, transfer=spec.transfer))
            found = (driver for driver in wanted if any(driver in node.drivers for node in nodes))
            if not (driver := next(found, None)):
                raise NoNode(
                    f"no node has the {' or '.join(wanted)} driver, for its service {name}"
                )
            nodes = [node for node in nodes if driver in node.drivers]
            service_drivers[name] = driver
        drivers = _drivers_for(spec)
        offers = [
            Placement(name, [node for node in nodes if name in node.drivers]) for name in drivers
        ]
        if not (offers := [offer for offer in offers if offer.nodes]):
            is_narrowed = spec.constraints or len(nodes) < len(self._linux_nodes(spec))
            which = "node that meets its constraints" if is_narrowed else "node"
            raise NoNode(f"no {which} has the {' or '.join(drivers)} driver")
        problems = []
        for offer in offers:
            large_enough = [node for node in offer.nodes if node.memory >= (spec.declared or 0)]
            if not large_enough:
                sizes = format_size(spec.declared or 0), format_size(offer.largest.memory)
                problems.append(
                    "it asks for {} of memory, and the largest node has {}".format(*sizes)
                )
            elif spec.cpu > (cores := Placement(offer.driver, large_enough).largest.cpu):
                problems.append(f"it asks for {spec.cpu:g} CPU, and the largest node has {cores:g}")
            else:
                return Placement(offer.driver, large_enough, service_drivers)
        raise NoNode(problems[0])

    def matching(self, spec: WorkerSpec) -> list[Node]:
        nodes = candidates = self._linux_nodes(spec)
        own = map(Requirement.of, spec.constraints)
        for requirement in (*own, *requirements_in(canonical(spec.nomad))):
            if not (left := list(filter(requirement.is_met_by, nodes))):
                advice = next(filter(None, (requirement.advice(n.attributes) for n in nodes)), "")
                is_met_elsewhere = any(map(requirement.is_met_by, candidates))
                which = "node that meets its other requirements" if is_met_elsewhere else "node"
                raise NoNode(f"no {which} {requirement.wording}{advice}")
            nodes = left
        return nodes

    def _linux_nodes(self, spec: WorkerSpec) -> list[Node]:
        pool = node_pool(spec)
        nodes = [node for node in self.nodes if pool in ("all", node.attributes["node.pool"])]
        if not nodes:
            raise NoNode(f"the node pool '{pool}' has no node that is up")
        nodes = [node for node in nodes if node.attributes.get("attr.kernel.name") == "linux"]
        if not nodes:
            raise NoNode(f"the node pool '{pool}' has no Linux node that is up")
        return nodes


def node_pool(spec: WorkerSpec) -> str:
    names_one = any(rule.attribute == "node.pool" for rule in spec.constraints)
    return str(canonical(spec.nomad).get("NodePool") or ("all" if names_one else "default"))


def _drivers_for(spec: WorkerSpec) -> list[str]:
    """The drivers that could run a worker, with the best first."""
    match canonical(spec.nomad):
        case {"TaskGroups": [{"Tasks": [{"Driver": str(driver)}, *_]}, *_]} if driver:
            return [driver]
    if spec.image:
        return ["docker"]
    return ["raw_exec"] if spec.has_override or not spec.transfer else ["raw_exec", "exec"]
