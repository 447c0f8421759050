"""What a size means for a worker: its limit, its variables, and the workers of its services."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from yurt.base.units import MIB
from yurt.model.scripts import argv_of, placed
from yurt.model.specs import Memory, WorkerSpec
from yurt.model.states import Outcome
from yurt.model.worker import EngineLog, GrowthTerms, Log, Role, Worker
from yurt.policy.sizing.values import SIZE_VARIABLE

SMALLEST_RESERVATION = 32 * MIB


def memory_limit(spec: WorkerSpec, memory: int, cpu: float, largest: int, *, elastic: bool) -> int:
    """An `auto` worker may exceed its reservation, up to its cap, if the engine is `elastic`."""
    return spec.memory_cap(cpu, largest) if spec.memory is None and elastic else memory


def growth_terms(
    spec: WorkerSpec, grant: str, memory: int, cap: int, *, is_guess: bool = False
) -> GrowthTerms | None:
    """None for a worker whose size is a hard limit."""
    if not spec.grows or spec.has_override or (spec.memory and memory >= cap):
        return None
    rule = next((rule for rule in spec.retry if Outcome.EVICTED in rule.outcomes), None)
    runs_once = rule is not None and rule.attempts == 1
    return GrowthTerms(grant=grant, cap=cap, is_guess=is_guess, may_run_again=not runs_once)


def size_variables(memory: int, cpu: float) -> dict[str, str]:
    return {SIZE_VARIABLE: str(memory // MIB), "YURT_CPUS": str(math.ceil(cpu))}


def resized(worker: Worker, like: Worker) -> Worker:
    return replace(
        worker,
        memory=like.memory,
        limit=like.limit,
        growth=like.growth,
        env=worker.env | size_variables(like.memory, like.cpu),
        services={name: resized(own, like.services[name]) for name, own in worker.services.items()},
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
    largest: int,
    path: tuple[str, ...] = (),
) -> Worker:
    """`env` and `path` are what the services share with the job. `largest` is for them all."""
    workers = {}
    for name, service in worker.spec.services.items():
        size, command = sizes[name], argv_of(service.command, name)
        cpu = service.worker.cpu if service.reserves_cpu else worker.cpu
        spec = replace(service.worker, memory=Memory(size), transfer=worker.spec.transfer)
        cap = service.worker.memory_cap(cpu, largest - sum(sizes.values()) + size)
        terms = growth_terms(spec, worker.name, size, cap) if worker.spec.grows else None
        workers[name] = Worker(
            spec=spec,
            memory=size,
            limit=size,
            growth=terms and replace(terms, service=name),
            cpu=cpu,
            id=f"{worker.id}.{name}",
            id_prefix=worker.id_prefix,
            name=f"{worker.name}/{name}",
            project=worker.project,
            command=command and placed(command, None, path),
            env={**env, **service.worker.env, **size_variables(size, cpu)},
            inherits_env=worker.inherits_env,
            workspace=worker.workspace,
            io=Log(log) if (log := logs.get(name)) else EngineLog(),
            role=Role.SERVICE,
        )
    return replace(worker, services=workers)
