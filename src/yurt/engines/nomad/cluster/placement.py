"""Which of the cluster's nodes could ever take a worker.

A setting under `nomad:` that is malformed, or cannot be judged from a node alone, is left to Nomad.
"""

import asyncio
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.units import format_size
from yurt.config.keys.nomad_fields import canonical
from yurt.engines.nomad.cluster.limits import Namespace, grace_warning, kill_timeouts
from yurt.engines.nomad.cluster.nodes import Node
from yurt.model.constraints import Constraint, is_met, resolve
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.net.nomad.api import Api, NomadError

_OVERSUBSCRIPTION = "MemoryOversubscriptionEnabled"

GPU_DEVICE = "nvidia/gpu"


class Requirement(Struct, frozen=True):
    wording: str  # Follows "no node".
    is_met_by: Callable[[Node], bool]
    advice: Callable[[Mapping[str, str]], str] = lambda _: ""  # Given a node's attributes.

    @classmethod
    def of(cls, constraint: Constraint) -> "Requirement":
        wording = f"meets the constraint '{constraint}'"
        return cls(wording, lambda node: constraint.holds(node.attributes), constraint.advice)


def requirements_in(job: dict[str, Any]) -> Iterator[Requirement]:
    """`job` is a worker's `nomad`, with its keys in their canonical case."""
    groups = _objects(job, "TaskGroups")[:1]
    tasks = [task for group in groups for task in _objects(group, "Tasks")]
    yield from _datacenters(job.get("Datacenters"))
    for owner in (job, *groups, *tasks):
        yield from filter(None, map(_constraint, _objects(owner, "Constraints")))
    for group in groups:
        if isinstance(volumes := group.get("Volumes"), dict):
            yield from filter(None, map(_host_volume, volumes.values()))
        match group:
            case {"EphemeralDisk": {"SizeMB": int(size)}}:
                yield _disk(size)
        yield from filter(None, (_vault(task.get("Vault"), group) for task in tasks))
    counts: dict[str, list[int]] = {}
    for device in (raw for task in tasks for raw in _objects(task.get("Resources"), "Devices")):
        name, count = device.get("Name"), device.get("Count")
        if name and isinstance(name, str) and isinstance(count, int | None):
            counts.setdefault(name, []).append(1 if count is None else count)
    yield from map(_devices, counts, counts.values())


def _objects(owner: Any, key: str) -> list[dict[str, Any]]:
    items = owner.get(key) if isinstance(owner, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _datacenters(names: Any) -> Iterator[Requirement]:
    if names and isinstance(names, list) and all(isinstance(name, str) for name in names):
        # The only wildcard is *.
        pattern = re.compile("|".join(".*".join(map(re.escape, n.split("*"))) for n in names))
        yield Requirement(
            "is in the datacenter " + " or ".join(f"'{name}'" for name in names),
            lambda node: bool(pattern.fullmatch(node.attributes["node.datacenter"])),
        )


def _constraint(raw: dict[str, Any]) -> Requirement | None:
    left, operand, right = raw.get("LTarget"), raw.get("Operand"), raw.get("RTarget")
    right = "" if right is None else right
    if not (left and isinstance(left, str) and isinstance(operand, str) and isinstance(right, str)):
        return None
    if left.startswith("${"):
        return Requirement.of(Constraint(left[2:].removesuffix("}"), operand, right))
    return Requirement(
        f"meets the constraint '{left} {operand} {right}'",
        lambda node: is_met(left, operand, resolve(right, node.attributes)),
    )


def _host_volume(raw: Any) -> Requirement | None:
    """A node lists its dynamic host volumes with its static ones. CSI volumes are not its own."""
    if not (isinstance(raw, dict) and raw.get("Type") == "host" and raw.get("Source")):
        return None
    name = f"{raw['Source']}[0]" if raw.get("PerAlloc") else str(raw["Source"])
    if raw.get("ReadOnly"):
        return Requirement(f"has the host volume '{name}'", lambda node: name in node.host_volumes)
    return Requirement(
        f"has a writable host volume '{name}'", lambda node: node.host_volumes.get(name, False)
    )


def _disk(size: int) -> Requirement:
    return Requirement(f"has {size} MB of disk", lambda node: not 0 < node.disk_mb < size)


def _vault(raw: Any, group: dict[str, Any]) -> Requirement | None:
    if not isinstance(raw, dict):
        return None
    cluster = raw.get("Cluster")
    is_named = cluster and cluster != "default"
    attribute = f"attr.vault.{cluster}.version" if is_named else "attr.vault.version"
    # A group's own constraint on the attribute takes the place of the one that Nomad would add.
    if any(rule.get("LTarget") == f"${{{attribute}}}" for rule in _objects(group, "Constraints")):
        return None
    # With none named, the namespace may choose any cluster.
    pattern = re.escape(attribute) if cluster else r"attr\.vault\.(.+\.)?version"
    which = f"the Vault cluster '{cluster}'" if is_named else "Vault"
    return Requirement(
        f"is connected to {which}, which a task's 'Vault' needs",
        lambda node: any(re.fullmatch(pattern, name) for name in node.attributes),
    )


def _devices(name: str, counts: list[int]) -> Requirement:
    def is_met_by(node: Node) -> bool:
        present = [group.count for group in node.devices if group.is_called(name)]
        # One request is never split between models.
        return sum(present) >= sum(counts) and max(present, default=0) >= max(counts)

    total = sum(counts)
    wording = f"has the device '{name}'" if total == 1 else f"has {total} of the device '{name}'"
    return Requirement(wording, is_met_by)


class NoNode(Exception):
    """No node could ever take the worker. The message says why."""


class Placement(Struct, frozen=True):
    driver: str
    nodes: list[Node]
    service_drivers: dict[str, str] = {}
    oversubscribes: bool = False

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
    pool_oversubscribes: dict[str, bool] = {}  # Of the node pools that have their own setting.
    namespace: Namespace = Namespace()
    kill_timeouts: dict[str, float] = {}  # By node, where known.

    @classmethod
    async def fetch(cls, api: Api) -> Self:
        # The first call is alone, so that a Nomad that cannot be reached is tried only once.
        config = await _if_allowed(api, "/v1/operator/scheduler/configuration") or {}
        pools, namespace, agent = await asyncio.gather(
            _if_allowed(api, "/v1/node/pools"),
            _if_allowed(api, f"/v1/namespace/{quote(api.namespace, safe='')}"),
            _if_allowed(api, "/v1/agent/self"),
        )
        cluster = cls(
            [],
            bool(config.get("SchedulerConfig", {}).get(_OVERSUBSCRIPTION)),
            namespace=Namespace.parse(namespace or {}),
            kill_timeouts=kill_timeouts(agent or {}),
        )
        for pool in pools or ():
            if (
                own := (pool.get("SchedulerConfiguration") or {}).get(_OVERSUBSCRIPTION)
            ) is not None:
                cluster.pool_oversubscribes[pool["Name"]] = own
        await cluster.refresh(api)
        return cluster

    def oversubscribes_in(self, pool: str) -> bool:
        return self.pool_oversubscribes.get(pool, self.oversubscribes)

    def grace_warning(self, grace: float, nodes: list[Node]) -> str | None:
        return grace_warning(grace, nodes, self.kill_timeouts)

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
        for added in _added_drivers(spec):
            self._allowed([added], ", for a task under 'nomad'")
        for name, service in spec.services.items():
            possible = _drivers_for(replace(service.worker, transfer=spec.transfer))
            wanted = self._allowed(possible, f", for its service {name}")
            found = (driver for driver in wanted if any(driver in node.drivers for node in nodes))
            if not (driver := next(found, None)):
                raise NoNode(f"no node has {self._naming(possible)}, for its service {name}")
            nodes = [node for node in nodes if driver in node.drivers]
            service_drivers[name] = driver
        drivers = self._allowed(_drivers_for(spec))
        offers = [
            Placement(name, [node for node in nodes if name in node.drivers]) for name in drivers
        ]
        if not (offers := [offer for offer in offers if offer.nodes]):
            is_narrowed = spec.constraints or len(nodes) < len(self._linux_nodes(spec))
            which = "node that meets its constraints" if is_narrowed else "node"
            raise NoNode(f"no {which} has {self._naming(_drivers_for(spec))}")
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
                oversubscribes = self.oversubscribes_in(node_pool(spec))
                return Placement(offer.driver, large_enough, service_drivers, oversubscribes)
        raise NoNode(problems[0])

    def _allowed(self, drivers: list[str], purpose: str = "") -> list[str]:
        if not (allowed := list(filter(self.namespace.allows, drivers))):
            raise NoNode(self.namespace.ban_on(drivers) + purpose)
        return allowed

    def _naming(self, drivers: list[str]) -> str:
        """The drivers that were looked for, and why not the others."""
        banned = [driver for driver in drivers if not self.namespace.allows(driver)]
        text = f"the {' or '.join(driver for driver in drivers if driver not in banned)} driver"
        return f"{text} ({self.namespace.ban_on(banned)})" if banned else text

    def matching(self, spec: WorkerSpec) -> list[Node]:
        nodes = candidates = self._linux_nodes(spec)
        own = list(map(Requirement.of, spec.constraints))
        if spec.gpu:
            own.append(_devices(GPU_DEVICE, [math.ceil(spec.gpu)]))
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


async def _if_allowed(api: Api, path: str) -> Any:
    """The token need not allow reading the cluster's settings."""
    try:
        return await api.get(path)
    except NomadError:
        return None


def node_pool(spec: WorkerSpec) -> str:
    names_one = any(rule.attribute == "node.pool" for rule in spec.constraints)
    return str(canonical(spec.nomad).get("NodePool") or ("all" if names_one else "default"))


def _added_drivers(spec: WorkerSpec) -> list[str]:
    """Those of the user's own tasks, which follow yurt's."""
    groups = _objects(canonical(spec.nomad), "TaskGroups")[:1]
    drivers = (task.get("Driver") for group in groups for task in _objects(group, "Tasks")[1:])
    return [driver for driver in drivers if driver and isinstance(driver, str)]


def _drivers_for(spec: WorkerSpec) -> list[str]:
    """The drivers that could run a worker, with the best first."""
    match canonical(spec.nomad):
        case {"TaskGroups": [{"Tasks": [{"Driver": str(driver)}, *_]}, *_]} if driver:
            return [driver]
    if spec.image:
        return ["docker"]
    return ["raw_exec"] if spec.has_override or not spec.transfer else ["raw_exec", "exec"]
