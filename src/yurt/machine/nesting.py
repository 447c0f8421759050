"""The job that this yurt is in, if it is in one. It then hands out only that job's share."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from yurt.base.kernel_files import read, read_number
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
    if told := next((each for each in _told() if each.worker == found[1]), None):
        return Share(told.worker, told.cores, told.memory, found[0])
    return Share(found[1], _cores_by_weight(mounted, found[0]), None, found[0])


def _told() -> Iterator[Share]:
    """By this process's environment, and then by those that its ancestors started with."""
    for value in _values_of(SHARE_VARIABLE):
        match value.split():
            case [worker, cores, memory] if cores.isdigit() and memory.isdigit():
                yield Share(worker, int(cores), int(memory))


def _values_of(name: str) -> Iterator[str]:
    yield os.environ.get(name, "")
    pid = os.getppid()
    with suppress(OSError, IndexError):
        while pid > 1:
            with open(f"/proc/{pid}/environ", "rb") as file:
                rest = (b"\0" + file.read()).partition(f"\0{name}=".encode())[2]
            yield os.fsdecode(rest.partition(b"\0")[0])
            pid = int(read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1])


def _cores_by_weight(mounted: dict[str, Hierarchy], cgroup: str) -> int:
    if "cpu" in mounted and (found := _WORKER.match(mounted["cpu"].own)):
        return math.ceil((read_number(f"{found[0]}/cpu.shares") or 1024) / 1024)
    return math.ceil((read_number(f"{cgroup}/cpu.weight") or 100) / 100)
