"""Measures a job process by process, where no cgroup does it."""

import os
from collections.abc import Sequence

from yurt.base import procfs
from yurt.base.kernel_files import read
from yurt.base.units import KIB


def memory_of(pids: Sequence[int], *, exact_above: int) -> int:
    """Anonymous and shared memory, swapped out or not.

    Forked processes count their common pages again and again. Dividing those among them walks
    their page tables, so it is done only where the plain sum is above `exact_above`.
    """
    plain = {pid: _sum(f"/proc/{pid}/status", "RssAnon:", "RssShmem:", "VmSwap:") for pid in pids}
    if len(pids) < 2 or sum(plain.values()) <= exact_above:
        return sum(plain.values())
    return sum(
        _sum(f"/proc/{pid}/smaps_rollup", "Pss_Anon:", "Pss_Shmem:", "SwapPss:")
        or _sum(f"/proc/{pid}/status", "RssAnon:")
        for pid in pids
    )


def cpu_seconds_of(pids: Sequence[int]) -> float:
    """The CPU time of these processes, and of the children that they have waited for."""
    stats = filter(None, map(procfs.stat_of, pids))
    return sum(stat.cpu + stat.children_cpu for stat in stats) / os.sysconf("SC_CLK_TCK")


def _sum(path: str, *fields: str) -> int:
    lines = read(path).splitlines()
    return KIB * sum(int(line.split()[1]) for line in lines if line.startswith(fields))
