"""A worker as a Nomad job."""

import copy
from collections.abc import Collection
from typing import Any

from yurt.config.keys.nomad_fields import canonical
from yurt.config.keys.nomad_keys import TASK
from yurt.config.keys.workers import merge_json
from yurt.engines.checks import ANSWER_SECONDS
from yurt.engines.members import Member
from yurt.engines.nomad.cluster.placement import Placement, node_pool
from yurt.engines.nomad.exclusion import META_KEY
from yurt.engines.nomad.render_tasks import SECOND, add_services, entry_point_secrets, render_task
from yurt.engines.nomad.task import registry
from yurt.engines.remote.launch import data_path
from yurt.engines.services import IMAGE_DATA_DIR
from yurt.model.constraints import Constraint
from yurt.model.specs import WorkerSpec
from yurt.model.worker import Inherit, Worker

_OPEN_IF_EMPTY = (
    'for x in "$0"/* "$0"/.[!.]*; do [ ! -e "$x" ] || exit 0; done; chmod 1777 "$0" || :'
)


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
    if name := registry.unpassed_variable(spec):
        found.append(f"a registry's login has ${{{name}}}, which is not under pass_env")
    if registry.has_written_password(spec):
        found.append(
            "a registry's password is kept in the file, or with the run if it came by --var; "
            "write it as ${NAME}, and list NAME under pass_env"
        )
    return found


def has_own_network(spec: WorkerSpec) -> bool:
    match canonical(spec.nomad):
        case {"TaskGroups": [{"Networks": [{"Mode": str(mode)}, *_]}, *_]}:
            return mode not in ("", "host")
    return False


def may_reuse(worker: Worker, driver: str) -> bool:
    """By default reuse no container, whose files a job may change, nor a group of several tasks."""
    spec = worker.spec
    # These hide the cgroup, tie the task to one job, or serve just one command.
    if driver == "exec" or spec.has_override or spec.one_per_node or isinstance(worker.io, Inherit):
        return False
    if spec.services:  # Each attempt gets fresh services.
        return False
    if spec.reuse is not None:
        return spec.reuse
    return driver == "raw_exec" and "TaskGroups" not in canonical(spec.nomad)


def render(
    worker: Worker, placement: Placement, grace: float, avoid: Collection[str] = ()
) -> dict[str, Any]:
    job = _with_overrides(_job(worker, placement, grace, avoid, "jobs"), worker.spec)
    return add_services(job, worker, placement, grace)


def secrets_apart(job: dict[str, Any], worker: Worker) -> tuple[dict[str, Any], dict[str, str]]:
    """The job as it is submitted, and the secrets that Nomad is to keep for it."""
    return registry.without_secrets(job, worker.spec, entry_point_secrets(worker))


def render_member(member: Member, placement: Placement, grace: float) -> dict[str, Any]:
    job = _job(member.worker, placement, grace, (), "member")
    group = job["TaskGroups"][0]
    if member.node:
        job["Constraints"].append(
            {"LTarget": "${node.unique.id}", "Operand": "=", "RTarget": member.node}
        )
    elif member.preferred_node and not _has_preferences(member.worker.spec):
        # Nomad spreads only within one job. A bonus for one node would lose to bin packing on a
        # full cluster, and a penalty for all the others does not.
        others = {"LTarget": "${node.unique.id}", "Operand": "!=", "RTarget": member.preferred_node}
        job["Affinities"] = [others | {"Weight": -100}]
    service: dict[str, Any] = {
        "Name": member.service,
        "Provider": "nomad",
        "Tags": [member.worker.name],
    }
    if member.ports:
        ports = [{"Label": name, "Value": number} for name, number in member.ports.items()]
        group["Networks"], service["PortLabel"] = [{"ReservedPorts": ports}], ports[0]["Label"]
    service["Checks"] = [
        {"Name": name, "PortLabel": check.port}
        | {"Interval": SECOND, "Timeout": ANSWER_SECONDS[name] * SECOND}
        | ({"Type": "http", "Path": check.path} if check.path else {"Type": "tcp"})
        for name, check in member.checks.items()
        if check.port
    ]
    group["Services"] = [service] if member.service else []
    if has_volume := member.worker.spec.image and not member.is_disposable:
        # The path is relative to the task's own folder.
        volume = f"../../../{data_path(member)}:{IMAGE_DATA_DIR}"
        group["Tasks"][0]["Config"].setdefault("volumes", []).append(volume)
    job = _with_folders(_with_overrides(job, member.worker.spec), member.worker)
    if has_volume:
        job["TaskGroups"][0]["Tasks"].append(_data_opener(job["TaskGroups"][0]["Tasks"][0]))
    return add_services(job, member.worker, placement, grace)


def _has_preferences(spec: WorkerSpec) -> bool:
    """Whether the worker's `nomad` says which nodes it prefers."""
    match canonical(spec.nomad):
        case (
            {"Affinities": [_, *_]}
            | {"TaskGroups": [{"Affinities": [_, *_]}, *_]}
            | {"TaskGroups": [{"Tasks": [{"Affinities": [_, *_]}, *_]}, *_]}
        ):
            return True
    return False


def _data_opener(task: dict[str, Any]) -> dict[str, Any]:
    """Docker makes a volume's folder as root, and the image's user may be another."""
    kept = ("image", "auth", "auth_soft_fail", "load", "entrypoint", "volumes", "network_mode")
    return {
        "Name": "yurt-data",
        "Driver": task["Driver"],
        "User": "0",
        "Lifecycle": {"Hook": "prestart"},
        "Config": {key: value for key, value in task["Config"].items() if key in kept}
        | {"args": ["-c", _OPEN_IF_EMPTY, IMAGE_DATA_DIR]},
        "Resources": {key: task["Resources"][key] for key in ("CPU", "MemoryMB")},
        "LogConfig": {"Disabled": True},
    } | {key: task[key] for key in ("Artifacts", "Templates", "Vault") if key in task}


def _with_folders(job: dict[str, Any], worker: Worker) -> dict[str, Any]:
    job = copy.deepcopy(job) if worker.files.folders else job
    group = job["TaskGroups"][0]
    task = group["Tasks"][0]
    for variable, folder in worker.files.folders.items():
        name, place = variable.lower(), None
        if folder.volume and task["Driver"] != "raw_exec":  # raw_exec can mount nothing.
            place, volume = f"/.{name}", {"Type": "host", "Source": folder.volume, "ReadOnly": True}
            group["Volumes"] = (group.get("Volumes") or {}) | {name: {"Name": name, **volume}}
            mount = {"Volume": name, "Destination": place, "ReadOnly": True}
            task["VolumeMounts"] = [*(task.get("VolumeMounts") or ()), mount]
        elif folder.url:
            place, source = f"${{NOMAD_TASK_DIR}}/{name}", {"GetterSource": folder.url}
            source |= {"RelativeDest": f"local/{name}", "GetterMode": "dir"}
            artifact = {**source, "GetterOptions": {"checksum": f"sha256:{folder.sha256}"}}
            task["Artifacts"] = [*(task.get("Artifacts") or ()), artifact]
        elif not worker.spec.image:
            place = folder.path
        if place:
            task["Env"] = (task.get("Env") or {}) | {variable: place}
    return job


def _job(
    worker: Worker, placement: Placement, grace: float, avoid: Collection[str], role: str
) -> dict[str, Any]:
    spec = worker.spec
    mhz = worker.cpu * placement.mhz_per_core
    task = render_task(TASK, worker, placement.driver, mhz, grace, role)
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
            {"LTarget": f"${{{rule.attribute}}}", "Operand": rule.operator, "RTarget": rule.value}
            for rule in constraints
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
