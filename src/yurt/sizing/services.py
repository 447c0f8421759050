"""Sizes and makes the workers of a job's services."""

from collections.abc import Mapping

from msgspec.structs import replace

from yurt.model.scripts import argv_of, placed
from yurt.model.specs import Job, Memory, WorkerSpec
from yurt.model.worker import Worker
from yurt.sizing.learning import Learning
from yurt.sizing.workers import SMALLEST_RESERVATION, Size, learned_memory, new_worker


def least_memory(spec: WorkerSpec) -> int:
    return spec.declared or SMALLEST_RESERVATION


def least_for_services(spec: WorkerSpec) -> int:
    return sum(least_memory(each.worker) for each in spec.services.values())


def service_sizes(
    job: Job, largest: int, learning: Learning, at_least: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Each service's limit. Together they leave the job its declared size within `largest`."""
    sizes, spare = {}, largest - least_memory(job.worker) - least_for_services(job.worker)
    for name, service in job.service_jobs().items():
        most = least_memory(service.worker) + max(0, spare)
        wanted = (at_least or {}).get(name) or learned_memory(service, most, learning, None)
        sizes[name] = min(wanted, most)
        spare = most - sizes[name]
    return sizes


def with_services(
    worker: Worker,
    sizes: Mapping[str, int],
    env: Mapping[str, str],
    logs: Mapping[str, str | None],
    path: tuple[str, ...] = (),
) -> Worker:
    """`env` and `path` are what they share with the job."""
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
            log=logs.get(name),
        )
    return replace(worker, services=workers)
