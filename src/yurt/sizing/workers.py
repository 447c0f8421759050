"""What a size means for a worker: its limit, its variables, and the workers of its services."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from yurt.base.units import MIB
from yurt.model.scripts import argv_of, placed
from yurt.model.specs import Memory, WorkerSpec
from yurt.model.worker import EngineLog, Log, Role, Worker
from yurt.policy.sizing.values import SIZE_VARIABLE

SMALLEST_RESERVATION = 32 * MIB


def memory_limit(spec: WorkerSpec, memory: int, cpu: float, largest: int, *, elastic: bool) -> int:
    """An `auto` worker may exceed its reservation, up to its cap, if the engine is `elastic`."""
    return spec.memory_cap(cpu, largest) if spec.memory is None and elastic else memory


def size_variables(memory: int, cpu: float) -> dict[str, str]:
    return {SIZE_VARIABLE: str(memory // MIB), "YURT_CPUS": str(math.ceil(cpu))}


def least_memory(spec: WorkerSpec) -> int:
    return spec.declared or SMALLEST_RESERVATION


def least_for_services(spec: WorkerSpec) -> int:
    return sum(least_memory(service.worker) for service in spec.services.values())


def with_services(
    worker: Worker,
    sizes: Mapping[str, int],
    env: Mapping[str, str],
    logs: Mapping[str, str | None],
    path: tuple[str, ...] = (),
) -> Worker:
    """`env` and `path` are what the services share with the job."""
    workers = {}
    for name, service in worker.spec.services.items():
        size, command = sizes[name], argv_of(service.command, name)
        cpu = service.worker.cpu if service.reserves_cpu else worker.cpu
        workers[name] = Worker(
            spec=replace(service.worker, memory=Memory(size), transfer=worker.spec.transfer),
            memory=size,
            limit=size,
            cpu=cpu,
            id=f"{worker.id}.{name}",
            id_prefix=worker.id_prefix,
            name=f"{worker.name}/{name}",
            project=worker.project,
            command=command and placed(command, None, path),
            env={**env, **service.worker.env, **size_variables(size, cpu)},
            workspace=worker.workspace,
            io=Log(log) if (log := logs.get(name)) else EngineLog(),
            role=Role.SERVICE,
        )
    return replace(worker, services=workers)
