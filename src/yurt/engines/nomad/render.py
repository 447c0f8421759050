"""A worker as a Nomad job."""

import math
from collections.abc import Collection
from typing import Any

from yurt.engines.base import Worker
from yurt.engines.members import Member
from yurt.engines.nomad.cluster import Placement, node_pool
from yurt.engines.nomad.exclusion import META_KEY
from yurt.engines.nomad.launch import IMAGE_DATA_DIR, data_path
from yurt.engines.nomad.registry import has_written_password, unpassed_variable, verbatim
from yurt.engines.nomad.scripts import script
from yurt.spec.constraints import Constraint
from yurt.spec.model import WorkerSpec
from yurt.spec.nomad_fields import canonical
from yurt.spec.nomad_keys import TASK
from yurt.spec.units import MIB
from yurt.spec.workers import merge_json

HOLD_SECONDS = 3600  # How long a task waits for yurt, before its command and after it.
SMALLEST_MEMORY_MB = 10
_WRAPPER_PROCESSES = 6
_SECOND = 10**9
KILL_MARGIN = 5  # Seconds beyond the grace period, for the wrapper to kill the job and report.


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
    match canonical(spec.nomad):
        case {"TaskGroups": [{"Tasks": [{"Resources": {"MemoryMB": _}}, *_]}, *_]}:
            found.append("MemoryMB under 'nomad' replaces every size that yurt sets; use 'memory'")
    if name := unpassed_variable(spec):
        found.append(f"a registry's login has ${{{name}}}, which is not under pass_env")
    if has_written_password(spec):
        found.append(
            "a registry's password is kept in the file, or with the run if it came by --var; "
            "write it as ${NAME}, and list NAME under pass_env"
        )
    return found


def may_reuse(worker: Worker, driver: str) -> bool:
    """By default not in a container, whose files a job may change, nor beside other tasks."""
    spec = worker.spec
    # These hide the cgroup, tie the task to one job, or serve just one command.
    if driver == "exec" or spec.has_override or spec.one_per_node or worker.log is None:
        return False
    if spec.reuse is not None:
        return spec.reuse
    return driver == "raw_exec" and "TaskGroups" not in canonical(spec.nomad)


def render(
    worker: Worker, placement: Placement, grace: float, avoid: Collection[str] = ()
) -> dict[str, Any]:
    return _with_overrides(_job(worker, placement, grace, avoid, for_jobs=True), worker.spec)


def render_member(member: Member, placement: Placement, grace: float) -> dict[str, Any]:
    job = _job(member.worker, placement, grace, (), for_jobs=False)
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
    worker: Worker, placement: Placement, grace: float, avoid: Collection[str], *, for_jobs: bool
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
        "Config": _driver_config(worker, placement.driver, grace, for_jobs),
        "Resources": resources,
        "KillSignal": "SIGUSR2",  # The wrapper gives the job TERM for it.
        "KillTimeout": math.ceil(grace + KILL_MARGIN) * _SECOND,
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
        Constraint("attr.kernel.name", "=", "linux"),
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
    extra = canonical(spec.nomad)
    # Constraints add up; merged item by item, they would overwrite the worker's.
    if isinstance(extra.get("Constraints"), list):
        job["Constraints"] = [*job["Constraints"], *extra.pop("Constraints")]
    merged: dict[str, Any] = merge_json(job, extra)
    return merged


def _driver_config(worker: Worker, driver: str, grace: float, for_jobs: bool) -> dict[str, Any]:
    spec = worker.spec
    settings = (HOLD_SECONDS, math.ceil(grace * 10), int(bool(spec.image)), int(for_jobs))
    arguments = ["-c", verbatim(script("wrapper.sh")), "yurt", *map(str, settings)]
    if not spec.image:
        config: dict[str, Any] = {"command": "/bin/sh", "args": arguments}
        if spec.cgroup_v2_override:
            config["cgroup_v2_override"] = verbatim(spec.cgroup_v2_override)
        if spec.cgroup_v1_override:
            config["cgroup_v1_override"] = [
                {key: verbatim(path) for key, path in spec.cgroup_v1_override.items()}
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
        config["volumes"] = [verbatim(f"{worker.workspace}:{worker.workspace}")]
    return config
