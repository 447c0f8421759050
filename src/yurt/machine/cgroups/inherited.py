"""The limits that a process is under, from its own cgroup and from those above it."""

import re

from msgspec import Struct

from yurt.base.kernel_files import read, read_number
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy
from yurt.machine.cgroups.v1 import quota_above

GROUP_PREFIX = "yurt_auto_"  # No dashes, which in the name of a slice would make it a path.
_LIMIT_GROUP = re.compile(f"[/-]{GROUP_PREFIX}[0-9a-f]+(\\.slice)?$")
_WORKER = re.compile("/yurt-[0-9a-f]{12}/yurt-[^/]+$")
_UNLIMITED = 2**62  # v1 shows no limit as a number just below 2**63.
_MEMORY_FILES = (("memory", "memory.limit_in_bytes"), (UNIFIED, "memory.max"))


class InheritedLimits(Struct, frozen=True, kw_only=True):
    """The tightest limit of each kind, where there is any."""

    cores: float | None = None
    memory: int | None = None
    memory_high: int | None = None
    swap: int | None = None
    pids: int | None = None


def inherited_limits(mounted: dict[str, Hierarchy]) -> InheritedLimits:
    def tightest(*places: tuple[str, str]) -> int | None:
        return min(_limits(mounted, *places).values(), default=None)

    cores = [quota_above(mounted["cpu"].own)] if "cpu" in mounted else []
    for folder in _lineage(mounted, UNIFIED):
        allowed, _, period = read(f"{folder}/cpu.max").partition(" ")
        if allowed.isdigit():
            cores.append(int(allowed) / int(period))
    return InheritedLimits(
        cores=min((quota for quota in cores if quota < _UNLIMITED), default=None),
        memory=tightest(*_MEMORY_FILES),
        memory_high=tightest((UNIFIED, "memory.high")),
        swap=tightest((UNIFIED, "memory.swap.max")),
        pids=min(pids_limits(mounted).values(), default=None),
    )


def memory_limits(mounted: dict[str, Hierarchy]) -> dict[str, int]:
    """Where the kernel starts to kill or to throttle, by the folder of each limited cgroup."""
    limits = _limits(mounted, *_MEMORY_FILES)
    for folder, high in _limits(mounted, (UNIFIED, "memory.high")).items():
        limits[folder] = min(high, limits.get(folder, high))
    return limits


def pids_limits(mounted: dict[str, Hierarchy]) -> dict[str, int]:
    """The limits on processes, by the folder of each cgroup that has one."""
    return _limits(mounted, ("pids", "pids.max"), (UNIFIED, "pids.max"))


def is_limit_group(folder: str) -> bool:
    return bool(_LIMIT_GROUP.search(folder))


def _limits(mounted: dict[str, Hierarchy], *places: tuple[str, str]) -> dict[str, int]:
    """Each place is a hierarchy's name and a file's."""
    return {
        folder: limit
        for name, file in places
        for folder in _lineage(mounted, name)
        # The brake of an outer yurt's job moves as that job grows.
        if not (file == "memory.high" and _WORKER.search(folder))
        if (limit := read_number(f"{folder}/{file}")) is not None and limit < _UNLIMITED
    }


def _lineage(mounted: dict[str, Hierarchy], name: str) -> list[str]:
    folders = mounted[name].lineage() if name in mounted else []
    # The limit shared by the `auto` jobs of an outer yurt comes and goes.
    return [folder for folder in folders if not is_limit_group(folder)]
