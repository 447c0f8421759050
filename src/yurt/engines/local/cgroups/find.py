"""Picks the cgroup version that governs memory here. Hybrid mounts count as v1."""

from yurt.engines.local.cgroups.base import Cgroup, NoCgroups
from yurt.engines.local.cgroups.mounts import UNIFIED, Hierarchy, hierarchies
from yurt.engines.local.cgroups.v1 import CONTROLLERS, CgroupV1
from yurt.engines.local.cgroups.v2 import CgroupV2


def make_root(mounted: dict[str, Hierarchy], name: str) -> Cgroup:
    """The cgroup that holds all of this process's workers. Raises NoCgroups."""
    if "memory" in mounted:
        return CgroupV1.make_root(mounted, name)
    if UNIFIED in mounted:
        return CgroupV2.make_root(mounted[UNIFIED], name)
    raise NoCgroups("no cgroup filesystem is mounted", "mount one at /sys/fs/cgroup")


def cgroup_of(pid: int) -> Cgroup | None:
    mounted = hierarchies(pid)
    if "memory" in mounted:
        return CgroupV1({name: mounted[name].own for name in CONTROLLERS if name in mounted})
    return CgroupV2(mounted[UNIFIED].own) if UNIFIED in mounted else None
