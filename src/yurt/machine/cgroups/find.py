"""Picks the cgroup version that governs memory here. Hybrid mounts count as v1."""

import os
import re

from yurt.machine.cgroups.base import Cgroup, NoCgroups
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy, hierarchies
from yurt.machine.cgroups.v1 import CONTROLLERS, CgroupV1
from yurt.machine.cgroups.v2 import CgroupV2, ContainerCgroupV2, starting_folder


def is_v2(mounted: dict[str, Hierarchy]) -> bool:
    return "memory" not in mounted and UNIFIED in mounted


def own_cgroup(mounted: dict[str, Hierarchy]) -> str:
    """The folder of the cgroup that governs this process's memory, or nothing."""
    if "memory" in mounted:
        return mounted["memory"].own
    return starting_folder(mounted[UNIFIED]) if UNIFIED in mounted else ""


def is_in_a_job(mounted: dict[str, Hierarchy]) -> bool:
    """Whether an outer yurt made this cgroup, and so started every process in it."""
    own = own_cgroup(mounted)  # The plain test spares most yurts the compiling of a pattern.
    return "/yurt-" in own and bool(re.search(r"/yurt-[0-9a-f]{12}/", own))


def make_root(mounted: dict[str, Hierarchy], name: str) -> Cgroup:
    """The cgroup that holds all of this process's workers. Raises NoCgroups."""
    if "memory" in mounted:
        return CgroupV1.make_root(mounted, name)
    if UNIFIED in mounted:
        return CgroupV2.make_root(mounted[UNIFIED], name)
    raise NoCgroups("no cgroup filesystem is mounted", "mount one at /sys/fs/cgroup")


def root_folders(mounted: dict[str, Hierarchy], name: str) -> list[str]:
    """The folders that `make_root` may make."""
    parents = [mounted[key].own for key in CONTROLLERS if key in mounted]
    if is_v2(mounted):
        parents = [starting_folder(mounted[UNIFIED])]
    return [f"{parent}/{name}" for parent in dict.fromkeys(parents)]


def memory_cgroup(folder: str) -> Cgroup:
    """An existing cgroup, of which only the memory controller is used."""
    is_v1 = os.path.exists(f"{folder}/memory.limit_in_bytes")
    return CgroupV1({"memory": folder}) if is_v1 else CgroupV2(folder)


def container_cgroup(pid: int, container_id: str) -> Cgroup | None:
    """The cgroup that a runtime made for a container, if it made one."""
    folders = {
        name: match[0]
        for name, hierarchy in hierarchies(pid).items()
        if (match := re.match(f".*?{re.escape(container_id)}[^/]*", hierarchy.own))
    }
    if "memory" in folders:
        return CgroupV1({name: folders[name] for name in CONTROLLERS if name in folders})
    cgroup = ContainerCgroupV2(folders[UNIFIED]) if UNIFIED in folders else None
    return cgroup if cgroup and "memory" in cgroup.controllers else None
