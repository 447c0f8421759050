"""A worker as a Nomad task that runs the wrapper."""

import math
from typing import Any

from yurt.base.units import MIB
from yurt.engines.nomad.task.registry import verbatim
from yurt.engines.nomad.task.scripts import script
from yurt.model.worker import Worker

HOLD_SECONDS = 3600  # How long a task waits for yurt, before its command and after it.
SMALLEST_MEMORY_MB = 10
KILL_MARGIN = 5  # Seconds beyond the grace period, for the wrapper to kill the job and report.
SECOND = 10**9
_WRAPPER_PROCESSES = 6
_FEEDER_PROCESSES = 3  # The processes that pass a command its input.


def wrapper_arguments(worker: Worker, grace: float, *role: str) -> list[str]:
    settings = (HOLD_SECONDS, math.ceil(grace * 10), int(bool(worker.spec.image)))
    return [*map(str, settings), *role]


def render_task(
    name: str, worker: Worker, driver: str, mhz: float, grace: float, *role: str
) -> dict[str, Any]:
    resources = {
        "CPU": max(1, math.floor(mhz)),
        "MemoryMB": max(SMALLEST_MEMORY_MB, math.ceil(worker.memory / MIB)),
    }
    if worker.limit > worker.memory:
        resources["MemoryMaxMB"] = math.ceil(worker.limit / MIB)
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
        config["pids_limit"] = spec.pids_max + _WRAPPER_PROCESSES
        if worker.has_input:
            config["pids_limit"] += _FEEDER_PROCESSES
    if spec.cpu_max == worker.cpu:
        config["cpu_hard_limit"] = True
    if worker.shares_network:
        config["network_mode"] = "host"
    if not spec.transfer:
        config["volumes"] = [verbatim(f"{worker.workspace}:{worker.workspace}")]
    return config
