"""A node, and the faults of Nomad that its version and attributes give away."""

from typing import Any, Self

from msgspec import Struct

from yurt.base.units import MIB
from yurt.model.versions import parse_version

_Release = tuple[int, ...]
_CGROUPS = "attr.os.cgroups.version"  # Since 1.7, and only where the agent may use them.


class DeviceGroup(Struct, frozen=True):
    """A node's devices of one model."""

    vendor: str
    type: str
    model: str
    count: int

    def is_called(self, name: str) -> bool:
        """Match TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL."""
        parts = name.split("/", 2) if "/" in name else ["", name]
        own = self.vendor, self.type, self.model
        return all(part in ("", actual) for part, actual in zip(parts, own, strict=False))


class Node(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    address: str
    version: int
    is_settled: bool  # Up, and not draining.
    is_eligible: bool
    is_draining: bool = False
    status: str = "ready"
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

    @property
    def state(self) -> str:
        if self.status != "ready":
            return self.status
        return "draining" if self.is_draining else "ready" if self.is_eligible else "ineligible"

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
            status=raw["Status"],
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


def faults_of(node: Node, driver: str) -> list[str]:
    """Warnings for jobs that use `driver` on the node."""
    if not (release := _release(node)):
        return []
    found = []
    if release < (1, 8):
        found.append("yurt needs 1.8 or later, so jobs may fail there; upgrade it")
    if driver == "docker" and release == (1, 9, 0):
        found.append("exec into a container hangs, so jobs in an image hang; upgrade to 1.9.1")
    # Docker sets its own limits, and the exec driver does not start without cgroups.
    if driver == "raw_exec" and release < (1, 7):
        found.append("raw_exec sets no memory limit, so no job there is 'oom'; upgrade it")
    elif driver == "raw_exec" and _CGROUPS not in node.attributes:
        found.append(
            "its agent has no cgroups, so a job there has no memory limit; run the agent as root"
        )
        if _lacks_fix(release, (1, 10, 4), (1, 9, 12)):
            found.append(
                "exec into raw_exec crashes under an agent that is not root, so jobs cannot start "
                "there; upgrade to 1.10.4"
            )
    return _naming(node, found)


def scaling_faults_of(node: Node) -> list[str]:
    """Warnings that bear only on scaling, and on the statistics that it reads."""
    if not (release := _release(node)):
        return []
    found = []
    if release < (1, 8, 2):
        found.append(
            "a server of that age lets scaling overwrite a change made at the same moment; "
            "upgrade the servers to 1.8.2"
        )
    has_docker_on_v2 = "docker" in node.drivers and node.attributes.get(_CGROUPS) == "2"
    if has_docker_on_v2 and _lacks_fix(release, (1, 10, 1), (1, 9, 9), (1, 8, 13)):
        found.append(
            "on cgroup v2 a container's memory includes the page cache, so it cannot be "
            "scaled on; upgrade to 1.10.1"
        )
    lacks_cgroups = release >= (1, 7) and _CGROUPS not in node.attributes
    has_bare_raw_exec = lacks_cgroups and "raw_exec" in node.drivers
    if has_bare_raw_exec and _lacks_fix(release, (1, 9, 7), (1, 8, 11), (1, 7, 19)):
        found.append("with no cgroups, raw_exec finds no processes to measure; upgrade to 1.9.7")
    return _naming(node, found)


def _release(node: Node) -> _Release | None:
    version = parse_version(node.attributes.get("attr.nomad.version", ""))
    return version.numbers if version else None


def _lacks_fix(release: _Release, fixed: _Release, *backports: _Release) -> bool:
    """A backport, which Nomad Enterprise gets, holds only for its own minor version."""
    return release < fixed and not any(
        release[:2] == backport[:2] and release >= backport for backport in backports
    )


def _naming(node: Node, faults: list[str]) -> list[str]:
    version = node.attributes["attr.nomad.version"]
    return [f"the node {node.name} runs Nomad {version}: {fault}" for fault in faults]
