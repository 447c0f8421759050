"""What a size means for a worker: its limit, its variables, and the workers of its services."""

import math
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.units import MIB
from yurt.model.scripts import argv_of, placed
from yurt.model.specs import Memory, WorkerSpec
from yurt.model.worker import EngineLog, Io, Log, Role, Worker
from yurt.policy.sizing.values import SIZE_VARIABLE

SMALLEST_RESERVATION = 32 * MIB


class Size(Struct, frozen=True, kw_only=True):
    memory: int  # Reserved.
    limit: int
    cpu: float
    overhead: int = 0  # Added to both, for a process beside the command, such as an agent's JVM.


def memory_limit(spec: WorkerSpec, memory: int, cpu: float, largest: int, *, elastic: bool) -> int:
    """An `auto` worker may exceed its reservation, up to its cap, if the engine is `elastic`."""
    return spec.memory_cap(cpu, largest) if spec.memory is None and elastic else memory


def size_variables(memory: int, cpu: float) -> dict[str, str]:
    return {SIZE_VARIABLE: str(memory // MIB), "YURT_CPUS": str(math.ceil(cpu))}


def new_worker(
    spec: WorkerSpec,
    size: Size,
    *,
    id: str,
    id_prefix: str,
    name: str,
    project: str,
    command: tuple[str, ...],
    env: dict[str, str],
    workspace: Path,
    io: Io,
    role: Role,
) -> Worker:
    """Add the variables that tell the command its size, which leave out the overhead."""
    return Worker(
        id=id,
        id_prefix=id_prefix,
        name=name,
        project=project,
        spec=spec,
        command=command,
        env=env | {SIZE_VARIABLE: str(size.memory // MIB), "YURT_CPUS": str(math.ceil(size.cpu))},
        workspace=workspace,
        memory=size.memory + size.overhead,
        limit=size.limit + size.overhead,
        cpu=size.cpu,
        io=io,
        role=role,
    )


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
