"""The job that this yurt is in, if any. A nested yurt hands out only that job's share."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from yurt.base.kernel_files import read_number
from yurt.base.procfs import ancestors_of, environment_of
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy
from yurt.model.starting import SHARE_VARIABLE

# A worker's cgroup lies in that of its yurt.
_WORKER = re.compile(r".*/yurt-[0-9a-f]{12}/(yurt-[^/]+)")


class Share(Struct, frozen=True):
    worker: str
    cores: int
    memory: int | None
    cgroup: str | None = None


def enclosing_job(mounted: dict[str, Hierarchy]) -> Share | None:
    """The cgroup has the last word, since the job may have scrubbed or copied its environment."""
    hierarchy = mounted.get("memory") or mounted.get(UNIFIED)
    if not (found := hierarchy and _WORKER.match(hierarchy.own)):
        return next(_told(), None)
    if told := next((share for share in _told() if share.worker == found[1]), None):
        return Share(told.worker, told.cores, told.memory, found[0])
    return Share(found[1], _cores_by_weight(mounted, found[0]), None, found[0])


def _told() -> Iterator[Share]:
    """The shares in this process's environment, and then in those of its ancestors."""
    for value in _values_of(SHARE_VARIABLE):
        match value.split():
            case [worker, cores, memory] if cores.isdigit() and memory.isdigit():
                yield Share(worker, int(cores), int(memory))


def _values_of(name: str) -> Iterator[str]:
    yield os.environ.get(name, "")
    with suppress(OSError):
        for pid in ancestors_of(os.getpid()):
            yield environment_of(pid).get(name, "")


def _cores_by_weight(mounted: dict[str, Hierarchy], cgroup: str) -> int:
    if "cpu" in mounted and (found := _WORKER.match(mounted["cpu"].own)):
        return math.ceil((read_number(f"{found[0]}/cpu.shares") or 1024) / 1024)
    return math.ceil((read_number(f"{cgroup}/cpu.weight") or 100) / 100)
