"""A worker as a Nomad task that runs the wrapper, and its services as sidecars beside it."""

import copy
import math
import os
from typing import Any

from msgspec.structs import replace

from yurt.base.units import MIB
from yurt.engines.nomad.cluster.limits import KILL_MARGIN
from yurt.engines.nomad.cluster.placement import GPU_DEVICE, Placement
from yurt.engines.nomad.task.registry import verbatim
from yurt.engines.remote.protocol import script
from yurt.engines.services import LOOPBACK, LOOPBACK_6, own_variables
from yurt.model.specs import Service
from yurt.model.worker import NodeNetwork, Worker

HOLD_SECONDS = 3600  # How long a task waits for yurt, before its command and after it.
SMALLEST_MEMORY_MB = 10
SECOND = 10**9
_WRAPPER_PROCESSES = 6
_FEEDER_PROCESSES = 3  # The processes that pass a command its input.
# The part of a job's CPU for services that reserve none, as Nomad has no weight but a reservation.
SHARED_CPU = 0.25
LOG_FILES, LOG_MEGABYTES = 2, 20


def wrapper_arguments(worker: Worker, grace: float, *role: str) -> list[str]:
    settings = (HOLD_SECONDS, math.ceil(grace * 10), int(bool(worker.spec.image)))
    return [*map(str, settings), *role]


def render_task(
    name: str, worker: Worker, driver: str, mhz: float, grace: float, *role: str
) -> dict[str, Any]:
    resources: dict[str, Any] = {
        "CPU": max(1, math.floor(mhz)),
        "MemoryMB": max(SMALLEST_MEMORY_MB, math.ceil(worker.memory / MIB)),
    }
    if (most := math.ceil(worker.limit / MIB)) > resources["MemoryMB"]:
        resources["MemoryMaxMB"] = most
    if worker.spec.gpu:  # Nomad gives out only whole cards.
        resources["Devices"] = [{"Name": GPU_DEVICE, "Count": math.ceil(worker.spec.gpu)}]
    return {
        "Name": name,
        "Driver": driver,
        "Config": _driver_config(worker, driver, wrapper_arguments(worker, grace, *role)),
        "Resources": resources,
        "KillSignal": "SIGUSR2",  # The wrapper gives the job TERM for it.
        "KillTimeout": math.ceil(grace + KILL_MARGIN) * SECOND,
        # The wrapper keeps the log: Nomad's rotates, and loses the end of a container's.
        "LogConfig": {"Disabled": True},
    }


def _driver_config(worker: Worker, driver: str, arguments: list[str]) -> dict[str, Any]:
    spec = worker.spec
    arguments = ["-c", verbatim(script("wrapper.sh")), "yurt", *arguments]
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
        feeders = _FEEDER_PROCESSES if worker.has_input else 0
        config["pids_limit"] = spec.pids_max + _WRAPPER_PROCESSES + feeders
    if spec.cpu_max == worker.cpu:
        config["cpu_hard_limit"] = True
    if worker.shares_network:
        config["network_mode"] = "host"
    if not spec.transfer:
        config["volumes"] = [verbatim(f"{worker.workspace}:{worker.workspace}")]
    return config


def task_name(service: str) -> str:
    return f"service-{service}"


def port_labels(worker: Worker, service: str) -> dict[str, str]:
    number = list(worker.services).index(service)
    return {port: f"service{number}_{port}" for port in worker.spec.services[service].ports}


def add_services(
    job: dict[str, Any], worker: Worker, placement: Placement, grace: float
) -> dict[str, Any]:
    """Call this last, since the lists under `nomad` are merged by position."""
    if not worker.services:
        return job
    group = (job := copy.deepcopy(job))["TaskGroups"][0]
    own, specs = group["Tasks"][0]["Resources"], worker.spec.services
    sharing = sum(not spec.reserves_cpu for spec in specs.values())
    share = math.floor(own["CPU"] * SHARED_CPU / max(1, sharing))
    own["CPU"] -= share * sharing
    for name, spec in specs.items():
        service = replace(
            worker.services[name], network=None if spec.has_own_network else NodeNetwork()
        )
        labels, driver = port_labels(worker, name), placement.service_drivers[name]
        mhz = spec.reserved_cpu * placement.mhz_per_core or share
        task = render_task(task_name(name), service, driver, mhz, grace, "service", name)
        task["Lifecycle"] = {"Hook": "prestart", "Sidecar": True}
        if spec.has_own_network:
            task["Config"]["ports"] = list(labels.values())
        if not spec.command:
            _use_entry_point(task, service, spec.args, labels)
        group["Tasks"].append(task)
        ports = [{"Label": labels[port], "To": inner} for port, inner in spec.ports.items()]
        if ports:
            network = _list_in(group, "Networks", {})[0]
            _list_in(network, "DynamicPorts").extend(ports)
        # Nomad's TCP check leaves each connection open, and would go on for as long as the job.
        if spec.ready and spec.ready.port and spec.ready.path:
            addresses = [""] if spec.has_own_network else [LOOPBACK, LOOPBACK_6]
            checks = (_check(name, spec, labels[spec.ready.port], host) for host in addresses)
            _list_in(group, "Services").extend(checks)
    return job


def _list_in(owner: dict[str, Any], key: str, *default: object) -> list[Any]:
    owner[key] = found = owner.get(key) or list(default)
    return found


def _use_entry_point(
    task: dict[str, Any], service: Worker, args: tuple[str, ...], labels: dict[str, str]
) -> None:
    for key in ("entrypoint", "args", "volumes"):
        task["Config"].pop(key, None)
    if args:
        task["Config"]["args"] = list(map(verbatim, args))
    del task["KillSignal"]
    ports = own_variables({port: f"${{NOMAD_PORT_{label}}}" for port, label in labels.items()})
    task["Env"] = service.env | ports | {"YURT_DATA_DIR": "${NOMAD_TASK_DIR}"}
    task["KillTimeout"] = SECOND
    task["LogConfig"] = {"MaxFiles": LOG_FILES, "MaxFileSizeMB": LOG_MEGABYTES}


def _check(name: str, spec: Service, label: str, address: str) -> dict[str, Any]:
    assert spec.ready
    kind = {"Type": "http", "Path": spec.ready.path}
    limit = math.ceil(spec.timeout / 2) * SECOND  # Nomad has one limit for all tries.
    suffix = "-ipv6" if address == LOOPBACK_6 else ""  # A check's id leaves out its address.
    return {
        "Name": f"yurt-service{suffix}",
        "Provider": "nomad",
        "PortLabel": label,
        "Address": address,
        "Checks": [{"Name": name + suffix, "Interval": SECOND, "Timeout": limit, **kind}],
    }


def entry_point_secrets(worker: Worker) -> dict[str, list[str]]:
    """By task, the names under `pass_env` that no script of yurt's can set."""
    return {
        task_name(name): [v for v in service.spec.pass_env if v in os.environ.keys() - service.env]
        for name, service in worker.services.items()
        if service.spec.pass_env and not service.command
    }
