"""Nomad cannot resize a task. Where it oversubscribes, a job has its cap from the start instead.

The rest of yurt sees a declared size as the job's limit, which has grown if the job went past it.
"""

from msgspec.structs import replace

from yurt.config.keys.nomad_fields import canonical
from yurt.engines.nomad.cluster.placement import Placement
from yurt.model.specs import WorkerSpec
from yurt.model.worker import Worker

_HONOURING = ("raw_exec", "exec", "docker", "podman")  # The drivers that heed MemoryMaxMB.


def starts_at_cap(spec: WorkerSpec, placement: Placement) -> bool:
    if not (placement.oversubscribes and spec.grows and placement.driver in _HONOURING):
        return False
    if spec.memory is None:
        return True
    match canonical(spec.nomad):
        case {"TaskGroups": [{"Tasks": [{"Resources": {"MemoryMB": _}}, *_]}, *_]}:
            return False
    # Where no peak can be seen, only a kill shows that the declared size is too small.
    return placement.driver != "exec" and not spec.has_override


def with_cap(worker: Worker, placement: Placement) -> Worker:
    """An `auto` worker comes with its cap for a limit already."""
    if worker.spec.memory and worker.growth and starts_at_cap(worker.spec, placement):
        return replace(worker, limit=worker.growth.cap)
    return worker
