"""Makes workers of a given size: for jobs, pool members and Jenkins agents alike."""

import math
from pathlib import Path

from msgspec import Struct

from yurt.base.units import MIB
from yurt.model.specs import WorkerSpec
from yurt.model.worker import Io, Role, Worker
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
