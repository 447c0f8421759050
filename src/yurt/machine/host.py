"""What this process may really use, and what this machine is."""

import logging
import os

from yurt.base.kernel_files import read
from yurt.base.units import KIB, MIB
from yurt.machine.cgroups.find import memory_cgroup
from yurt.machine.cgroups.inherited import InheritedLimits, inherited_limits
from yurt.machine.cgroups.mounts import Hierarchy
from yurt.model.resources import Resources

log = logging.getLogger(__name__)

_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}

# At memory.high the kernel kills nothing, and throttles yurt along with its jobs. So the capacity
# leaves room for yurt itself, and a job meets its own limit first.
_BELOW_HIGH = 64 * MIB

#: The limits of the cgroups that this process has left. Its scope copies them only for the
#: controllers that its manager was given.
left_behind: list[InheritedLimits] = []


def usable(mounted: dict[str, Hierarchy]) -> Resources:
    cores = [float(len(os.sched_getaffinity(0)))]
    sizes: list[int | None] = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limits in (inherited_limits(mounted), *left_behind):
        log.debug("this process is under %s", limits)
        if limits.cores:
            cores.append(limits.cores)
        sizes.append(limits.memory)
        if high := limits.memory_high:
            sizes.append(high - min(_BELOW_HIGH, high // 4))
    # Even a fraction of a core runs one ordinary job at a time.
    return Resources.of(max(1.0, min(cores)), min(filter(None, sizes)) // MIB * MIB)


def available_memory(limits: dict[str, int]) -> int | None:
    """The least that is left: of the machine, or below the limit of one of these cgroups."""
    words = read("/proc/meminfo").partition("MemAvailable:")[2].split(None, 1)
    left = [int(words[0]) * KIB] if words else []
    if (below := left_below(limits)) is not None:
        left.append(below)
    return min(left, default=None)


def left_below(limits: dict[str, int]) -> int | None:
    left = (limit - memory_cgroup(folder).unreclaimable() for folder, limit in limits.items())
    return min(left, default=None)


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
