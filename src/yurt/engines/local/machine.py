"""What this process may really use, and what this machine is."""

import math
import os

from yurt.engines.base import Resources
from yurt.engines.local.cgroups.base import read, read_number
from yurt.engines.local.cgroups.mounts import UNIFIED, Hierarchy
from yurt.engines.local.cgroups.v1 import quota_above
from yurt.spec.units import MIB

SHARE_VARIABLE = "YURT_SHARE"  # "WORKER CORES BYTES", for a yurt inside a yurt job.
_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}


def usable(mounted: dict[str, Hierarchy]) -> tuple[str, Resources]:
    """The name of the share that this process divides with others, and its size."""
    cores = [float(len(os.sched_getaffinity(0)))]
    sizes: list[int | None] = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if "cpu" in mounted:
        cores.append(quota_above(mounted["cpu"].own))
    for folder in mounted["memory"].lineage() if "memory" in mounted else ():
        # The limit shared by the `auto` jobs of an outer yurt comes and goes.
        if not folder.endswith("/auto"):
            sizes.append(read_number(f"{folder}/memory.limit_in_bytes"))
    for folder in mounted[UNIFIED].lineage() if UNIFIED in mounted else ():
        if not folder.endswith("/auto"):
            sizes.append(read_number(f"{folder}/memory.max"))
        quota, _, period = read(f"{folder}/cpu.max").partition(" ")
        if quota.isdigit():
            cores.append(int(quota) / int(period))
    share = ""
    match os.environ.get(SHARE_VARIABLE, "").split():
        case [worker, cpus, memory] if cpus.isdigit() and memory.isdigit():
            share = worker
            cores.append(int(cpus))
            sizes.append(int(memory))
    # Even a fraction of a core runs one ordinary job at a time.
    return share, Resources(max(1.0, min(cores)), min(filter(None, sizes)) // MIB * MIB)


def share_of(worker_id: str, cpu: float, limit: int) -> str:
    return f"{worker_id} {math.ceil(cpu)} {limit}"


def attributes() -> dict[str, str]:
    """The node attributes that can be answered here, under Nomad's names."""
    system = os.uname()
    return {
        "attr.kernel.name": system.sysname.lower(),
        "attr.kernel.version": system.release,
        "attr.kernel.arch": system.machine,
        "attr.cpu.arch": _GO_ARCHITECTURES.get(system.machine, system.machine),
        "attr.cpu.numcores": str(os.cpu_count()),
        "attr.unique.hostname": system.nodename,
        "node.unique.name": system.nodename,
    }
