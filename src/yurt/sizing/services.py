"""Makes the workers of a job's services."""

from collections.abc import Mapping

from msgspec.structs import replace

from yurt.model.scripts import argv_of, placed
from yurt.model.specs import Memory, WorkerSpec
from yurt.model.worker import EngineLog, Log, Role, Worker
from yurt.sizing.workers import SMALLEST_RESERVATION, Size, new_worker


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
        size, command = Memory(sizes[name]), argv_of(service.command, name)
        cpu = service.worker.cpu if service.reserves_cpu else worker.cpu
        workers[name] = new_worker(
            replace(service.worker, memory=size, transfer=worker.spec.transfer),
            Size(memory=size.size, limit=size.size, cpu=cpu),
            id=f"{worker.id}.{name}",
            id_prefix=worker.id_prefix,
            name=f"{worker.name}/{name}",
            project=worker.project,
            command=command and placed(command, None, path),
            env={**env, **service.worker.env},
            workspace=worker.workspace,
            io=Log(log) if (log := logs.get(name)) else EngineLog(),
            role=Role.SERVICE,
        )
    return replace(worker, services=workers)
