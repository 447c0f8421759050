"""A job's services as sidecars in its group, with their ports and checks."""

import copy
import math
import os
from typing import Any

from msgspec.structs import replace

from yurt.engines.nomad.cluster.nodes import Placement
from yurt.engines.nomad.render_task import SECOND, render_task
from yurt.engines.nomad.task.registry import verbatim
from yurt.engines.services import LOOPBACK, LOOPBACK_6, own_variables
from yurt.model.specs import Service
from yurt.model.worker import NodeNetwork, Worker

# The part of a job's CPU that goes to services that reserve none. To Nomad, a weight is reserved.
SHARED_CPU = 0.25
LOG_FILES, LOG_MEGABYTES = 2, 20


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
    task["Config"] |= {"args": list(map(verbatim, args))} if args else {}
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
