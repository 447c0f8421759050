"""Measures a job process by process, where no cgroup does it."""

import os
import resource
import time
from collections.abc import Sequence

from yurt.base import procfs
from yurt.base.kernel_files import read
from yurt.base.units import KIB

_SHARED_SECONDS = 0.5
_MOST_WALKING = 0.02  # The share of a core that walking one process's page tables may take.


class OwnMemory:
    """The anonymous memory of one process. A fork counts only what it does not share."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._shared, self._next_walk = 0, 0.0

    def is_above(self, size: int) -> bool:
        if self._resident() <= size:
            return False
        return not _borrows_memory(self._pid) and self.now() > size

    def now(self) -> int:
        resident = self._resident()
        if not procfs.is_fork(self._pid):
            return resident
        if (began := time.monotonic()) >= self._next_walk:
            private = _sum(f"/proc/{self._pid}/smaps_rollup", "Private_Dirty:")
            self._shared, took = max(0, resident - private), time.monotonic() - began
            self._next_walk = began + max(_SHARED_SECONDS, took / _MOST_WALKING)
        return max(0, resident - self._shared)

    def _resident(self) -> int:
        pages = read(f"/proc/{self._pid}/statm").split()
        return resource.getpagesize() * (int(pages[1]) - int(pages[2])) if pages else 0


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
        if not _borrows_memory(pid)
    )


def _borrows_memory(pid: int) -> bool:
    """After vfork, the child runs in the memory of its parent, and has the very same figures."""
    if not procfs.is_fork(pid):
        return False
    return read(f"/proc/{pid}/statm") == read(f"/proc/{procfs.parent_of(pid)}/statm")


def cpu_seconds_of(pids: Sequence[int]) -> float:
    """The CPU time of these processes, and of the children that they have waited for."""
    stats = filter(None, map(procfs.stat_of, pids))
    return sum(stat.cpu + stat.children_cpu for stat in stats) / os.sysconf("SC_CLK_TCK")


def _sum(path: str, *fields: str) -> int:
    lines = read(path).splitlines()
    return KIB * sum(int(line.split()[1]) for line in lines if line.startswith(fields))
