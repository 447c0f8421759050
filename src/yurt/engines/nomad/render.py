"""A worker as a Nomad job."""

import math
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any

from yurt.engines.base import Worker
from yurt.engines.members import Member
from yurt.engines.nomad.cluster import Placement, node_pool
from yurt.engines.nomad.evidence import TASK
from yurt.engines.nomad.exclusion import META_KEY
from yurt.engines.nomad.launch import IMAGE_DATA_DIR, data_path
from yurt.errors import InputError
from yurt.spec.constraints import Constraint
from yurt.spec.model import WorkerSpec
from yurt.spec.units import MIB
from yurt.spec.workers import merge_json

HOLD_SECONDS = 3600  # How long a task waits for yurt, before its command and after it.
SMALLEST_MEMORY_MB = 10
_WRAPPER_PROCESSES = 5
_SECOND = 10**9
_OURS = ("ID", "Namespace", "Region", "Type", "Job")


@cache
def script(name: str) -> str:
    """One of the shell scripts beside this file, without its comments."""
    lines = (line.strip() for line in files(__package__).joinpath(name).read_text().splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#"))


def check_overrides(spec: WorkerSpec) -> None:
    for key in filter(spec.nomad.__contains__, _OURS):
        fix = {
            "Job": "put its keys directly under 'nomad'",
            "Namespace": "set NOMAD_NAMESPACE",
            "Region": "set NOMAD_REGION",
        }
        raise InputError(f"nomad: '{key}' cannot be set; {fix.get(key, 'yurt depends on it')}")


def lost_guarantees(spec: WorkerSpec, driver: str) -> list[str]:
    found = []
    if spec.has_override:
        found.append("with a cgroup override, Nomad sets no memory limit, so no job is 'oom'")
    if "memory" in spec.cgroup_v1_override:
        found.append("Nomad does not honour a cgroup_v1_override of the memory controller")
    if spec.pids_max and driver != "docker":
        found.append(f"Nomad's {driver} driver does not enforce pids_max")
    if spec.cpu_max and (driver != "docker" or spec.cpu_max != spec.cpu):
        found.append("Nomad enforces cpu_max only in an image, and only where it equals cpu")
    if driver == "exec":
        found.append("Nomad's exec driver hides a task's cgroup, so peaks are unknown")
    return found


def render(
    worker: Worker, placement: Placement, grace: float, avoid: Collection[str] = ()
) -> dict[str, Any]:
    return _with_overrides(_job(worker, placement, grace, avoid, linger=True), worker.spec)


def render_member(member: Member, placement: Placement, grace: float) -> dict[str, Any]:
    job = _job(member.worker, placement, grace, (), linger=False)
    group = job["TaskGroups"][0]
    if member.node:
        job["Constraints"].append(
            {"LTarget": "${node.unique.id}", "Operand": "=", "RTarget": member.node}
        )
    service: dict[str, Any] = {
        "Name": member.service,
        "Provider": "nomad",
        "Tags": [member.worker.name],
    }
    if member.ports:
        ports = [{"Label": name, "Value": number} for name, number in member.ports.items()]
        group["Networks"], service["PortLabel"] = [{"ReservedPorts": ports}], ports[0]["Label"]
    if (check := member.ready) and check.port:
        kind = {"Type": "http", "Path": check.path} if check.path else {"Type": "tcp"}
        service["Checks"] = [
            {
                "Name": "ready",
                "PortLabel": check.port,
                "Interval": _SECOND,
                "Timeout": 2 * _SECOND,
                **kind,
            }
        ]
    group["Services"] = [service] if member.service else []
    if member.worker.spec.image and not member.is_disposable:
        # Relative to the task's own folder.
        volume = f"../../../{data_path(member)}:{IMAGE_DATA_DIR}"
        group["Tasks"][0]["Config"].setdefault("volumes", []).append(volume)
    return _with_overrides(job, member.worker.spec)


def _job(
    worker: Worker, placement: Placement, grace: float, avoid: Collection[str], *, linger: bool
) -> dict[str, Any]:
    spec = worker.spec
    resources = {
        "CPU": max(1, math.floor(worker.cpu * placement.mhz_per_core)),
        "MemoryMB": max(SMALLEST_MEMORY_MB, math.ceil(worker.memory / MIB)),
    }
    if worker.limit > worker.memory:
        resources["MemoryMaxMB"] = math.ceil(worker.limit / MIB)
    task = {
        "Name": TASK,
        "Driver": placement.driver,
        "Config": _driver_config(worker, placement.driver, grace, linger),
        "Resources": resources,
        "KillSignal": "SIGTERM",
        # The wrapper keeps the log: Nomad's rotates, and loses the end of a container's.
        "LogConfig": {"Disabled": True},
    }
    group: dict[str, Any] = {
        "Name": "yurt",
        "Count": 1,
        # Retries are yurt's alone.
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        "Tasks": [task],
    }
    meta = {"yurt_project": worker.project, "yurt_job": worker.name}
    if exclusion_key := worker.exclusion_key:
        meta[META_KEY] = exclusion_key
    constraints = [
        *spec.constraints,
        *(Constraint("node.unique.id", "!=", node) for node in sorted(avoid)),
    ]
    return {
        "ID": worker.id,
        "Name": worker.id,
        "Type": "batch",
        "Datacenters": ["*"],
        "NodePool": node_pool(spec),
        "Meta": meta,
        "Constraints": [
            {"LTarget": f"${{{each.attribute}}}", "Operand": each.operator, "RTarget": each.value}
            for each in constraints
        ],
        "TaskGroups": [group],
    }


def _with_overrides(job: dict[str, Any], spec: WorkerSpec) -> dict[str, Any]:
    extra = dict(spec.nomad)
    # Constraints add up; merged item by item, they would overwrite the worker's.
    if isinstance(extra.get("Constraints"), list):
        job["Constraints"] = [*job["Constraints"], *extra.pop("Constraints")]
    merged: dict[str, Any] = merge_json(job, extra)
    return merged


def _driver_config(worker: Worker, driver: str, grace: float, linger: bool) -> dict[str, Any]:
    spec = worker.spec
    settings = (HOLD_SECONDS, math.ceil(grace * 10), int(bool(spec.image)), int(linger))
    arguments = ["-c", _verbatim(script("wrapper.sh")), "yurt", *map(str, settings)]
    if not spec.image:
        config: dict[str, Any] = {"command": "/bin/sh", "args": arguments}
        if spec.cgroup_v2_override:
            config["cgroup_v2_override"] = _verbatim(spec.cgroup_v2_override)
        if spec.cgroup_v1_override:
            config["cgroup_v1_override"] = [
                {key: _verbatim(path) for key, path in spec.cgroup_v1_override.items()}
            ]
        return config
    config = {"image": spec.image, "entrypoint": ["/bin/sh"], "args": arguments}
    if spec.pids_max and driver == "docker":
        config["pids_limit"] = spec.pids_max + _WRAPPER_PROCESSES
    if spec.cpu_max == worker.cpu:
        config["cpu_hard_limit"] = True
    if worker.peers is not None:
        config["network_mode"] = "host"
    if not spec.transfer:
        config["volumes"] = [_verbatim(f"{worker.workspace}:{worker.workspace}")]
    return config


def _verbatim(text: str) -> str:
    """Nomad reads a driver's strings as templates."""
    return text.replace("${", "$${").replace("%{", "%%{")
