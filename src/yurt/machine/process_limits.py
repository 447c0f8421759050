"""How many more processes and threads this process and its jobs may start."""

import os
import resource
from collections.abc import Mapping
from contextlib import suppress

from yurt.base.kernel_files import read, read_number
from yurt.base.procfs import all_pids
from yurt.policy.capacity.headroom import Allowance

_PLENTY = 10_000  # Spare threads above which an exact count is not worth its cost.


def free_processes(pids_limits: Mapping[str, int]) -> Allowance | None:
    """What is left below the tightest of RLIMIT_NPROC and these cgroups' limits, if any."""
    found = [
        (limit - used, f"TasksMax or pids.max of {os.path.basename(folder)} is {limit}")
        for folder, limit in pids_limits.items()
        if (used := read_number(f"{folder}/pids.current")) is not None
    ]
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if limit != resource.RLIM_INFINITY and os.getuid():  # The kernel exempts root.
        found.append((limit - _threads_counted_against(limit), f"'ulimit -u' is {limit}"))
    if not found:
        return None
    free, name = min(found)
    return Allowance(
        what="processes", limit=name, free=free, for_yurt=4, for_new=64, for_settled=4, least=8
    )


def _threads_counted_against(limit: int) -> int:
    """This user's threads. Count the machine's, in one read, if even they leave plenty."""
    everyones = read("/proc/loadavg").partition("/")[2].partition(" ")[0]
    if everyones.isdigit() and limit - int(everyones) >= _PLENTY:
        return int(everyones)
    uid, count = os.geteuid(), 0
    with suppress(OSError):
        for pid in all_pids():
            with suppress(OSError):
                threads = os.stat(f"/proc/{pid}/task")
                count += threads.st_nlink - 2 if threads.st_uid == uid else 0
    return count
