"""cgroup v1: a hierarchy for each controller."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import Self

from yurt.base.kernel_files import read, read_counters, read_number
from yurt.base.units import MIB
from yurt.machine import sweep
from yurt.machine.cgroups.base import QUOTA_PERIOD, Cgroup, CgroupLimits, NoCgroups, make, write
from yurt.machine.cgroups.mounts import Hierarchy
from yurt.machine.cgroups.peak import MemoryUse, refaulted_bytes
from yurt.model.states import Outcome

CONTROLLERS = ("memory", "cpu", "cpuacct", "pids")
MOST_LEFT_BEHIND = MIB  # The charge that a reused memory cgroup may add to the next job's peak.


class CgroupV1(Cgroup):
    version = 1

    def __init__(self, by_controller: dict[str, str]) -> None:
        self.folders = list(dict.fromkeys(by_controller.values()))
        self._by_controller = by_controller
        self._memory = by_controller.get("memory")
        self._limit: int | None = None
        self._idle_cpu: list[str] = []  # Folders of the cpu hierarchy, left by ended children.
        self._borrowed_cpu: tuple[str, list[str]] | None = None  # The folder, and its idle list.
        self._idle_memory: list[str] = []
        self._parent: CgroupV1 | None = None
        self._peak: int | None = None  # The last value that was read.
        self._has_kills = self._was_full = False

    @classmethod
    def make_root(cls, mounted: dict[str, Hierarchy], name: str) -> Self:
        """A new cgroup below this process's own, in each hierarchy that allows it."""
        made: dict[str, str] = {}
        for controller in filter(mounted.__contains__, CONTROLLERS):
            folder = f"{mounted[controller].own}/{name}"
            # CPU time also comes with the exit status, so it is not worth a hierarchy of its own.
            if controller == "cpuacct" and folder not in made.values():
                continue
            try:
                with suppress(FileExistsError):  # Controllers may share a mount.
                    make(folder)
                made[controller] = folder
            except OSError as error:
                if controller == "memory":
                    raise NoCgroups(
                        f"cannot make a cgroup in {mounted[controller].own}: {error.strerror}",
                        "run as root, or from memory, cpu and pids cgroups that this user owns; "
                        "in a container, mount /sys/fs/cgroup writable",
                    ) from None
        with suppress(OSError):  # Always on since Linux 5.11.
            write(f"{made['memory']}/memory.use_hierarchy", 1)
        return cls(made)

    @property
    def controllers(self) -> Collection[str]:
        return self._by_controller.keys()

    @property
    def join_files(self) -> list[str]:
        # Moving one thread skips a machine-wide lock that moving a process takes.
        borrowed = self._borrowed_cpu[:1] if self._borrowed_cpu else ()
        return [f"{folder}/tasks" for folder in (*self.folders, *borrowed)]

    def branch(self, name: str) -> Self:
        make(folder := f"{self._memory}/{name}")
        return self._with_memory(folder)

    def beside(self, name: str) -> Self:
        with suppress(FileExistsError):
            make(folder := f"{os.path.dirname(self._memory or '')}/{name}")
        with suppress(OSError):
            write(f"{folder}/memory.use_hierarchy", 1)
        return self._with_memory(folder)

    def _with_memory(self, folder: str) -> Self:
        # Only memory nests: CPU weights compare among siblings.
        shared = {key: folder for key, path in self._by_controller.items() if path == self._memory}
        return type(self)(self._by_controller | shared)

    def leaf(self, name: str, limits: CgroupLimits, without: Collection[str] = ()) -> Self:
        """A cpu cgroup with the default weight is used again, which speeds up short jobs."""
        cpu, pids = self._by_controller.get("cpu"), self._by_controller.get("pids")
        if not cpu or cpu in (self._memory, pids) or without or limits.cpu != 1 or limits.cpu_max:
            return super().leaf(name, limits, without)
        if not self._idle_cpu:
            make(f"{cpu}/{name}")
            self._idle_cpu.append(f"{cpu}/{name}")
        if has_accounting := self._by_controller.get("cpuacct") == cpu:
            write(f"{self._idle_cpu[-1]}/cpuacct.usage", 0)
        child = super().leaf(name, limits, ["cpu"])
        child._borrowed_cpu = self._idle_cpu.pop(), self._idle_cpu
        if has_accounting:
            child._by_controller["cpuacct"] = child._borrowed_cpu[0]
        return child

    def _make(self) -> None:
        """Making and removing a memory cgroup takes the kernel longer than a short job does."""
        if not (self._parent and self._parent._idle_memory):
            super()._make()
            return
        os.rename(self._parent._idle_memory.pop(), self.folders[0])
        write(f"{self._memory}/memory.max_usage_in_bytes", 0)
        self.memory_limit()

    def _set_aside(self) -> bool:
        """Keep the memory cgroup for the next job, if this one has left next to nothing in it."""
        if not (self._parent and self._peak and self._peak <= MOST_LEFT_BEHIND):
            return False
        folder = self.folders[0]
        if self._has_kills or read(f"{folder}/tasks") or sweep.has_children(folder):
            return False
        self._parent._idle_memory.append(folder)
        return True

    def remove_if_empty(self) -> bool:
        is_removed = self._set_aside() or super().remove_if_empty()
        if is_removed and self._borrowed_cpu:
            (folder, idle), self._borrowed_cpu = self._borrowed_cpu, None
            idle.append(folder)
        return is_removed

    def remove(self) -> bool:
        return super().remove() and (
            not self._borrowed_cpu or sweep.remove_tree(self._borrowed_cpu[0])
        )

    def _child(self, name: str, limits: CgroupLimits, without: Collection[str]) -> Self:
        left_out = {self._by_controller.get(controller) for controller in without}
        child = type(self)(
            {
                controller: f"{folder}/{name}"
                for controller, folder in self._by_controller.items()
                if folder not in left_out and (controller != "pids" or limits.pids)
            }
        )
        # Reuse only a cgroup with no other controller, since only memory's settings are made anew.
        if limits.memory and list(child._by_controller) == ["memory"]:
            child._parent = self
        return child

    def _apply(self, limits: CgroupLimits) -> None:
        if limits.memory and self._memory and limits.memory != self._limit:
            self.limit_memory(limits.memory)
        if cpu := self._by_controller.get("cpu"):
            if limits.cpu and limits.cpu != 1:
                write(f"{cpu}/cpu.shares", round(1024 * limits.cpu))
            # v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
            if limits.cpu_max and limits.cpu_max < quota_above(os.path.dirname(cpu)):
                write(f"{cpu}/cpu.cfs_quota_us", round(limits.cpu_max * QUOTA_PERIOD))
        if limits.pids and (pids := self._by_controller.get("pids")):
            write(f"{pids}/pids.max", limits.pids_max)

    def limit_memory(self, size: int) -> None:
        # The limit on memory and swap together may never be the lower of the two.
        files = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
        if self._limit is not None and size >= self._limit:
            files.reverse()
        for name in files:
            try:
                write(f"{self._memory}/{name}", size)
            except FileNotFoundError:
                write(f"{self._memory}/memory.swappiness", 0)
        self._limit = size

    def move_memory_limit(self, size: int, brake: int | None) -> None:
        # A kill that has just happened is told from an outer one by the limit that it met.
        self._was_full = self._was_full or _reached_limit(self._memory or "")
        self.memory_limit()
        self.limit_memory(size)

    def reset_memory(self, size: int, brake: int | None) -> None:
        if size != self._limit:
            self.limit_memory(size)
        write(f"{self._memory}/memory.max_usage_in_bytes", 0)
        self._was_full = False

    def memory_limit(self) -> int | None:
        self._limit = read_number(f"{self._memory}/memory.limit_in_bytes")
        return self._limit

    def usage(self) -> MemoryUse | None:
        stat = read_counters(f"{self._memory}/memory.stat") if self._memory else None
        if not stat:
            return None
        shared = stat.get("total_shmem", 0)
        kernel = read_number(f"{self._memory}/memory.kmem.max_usage_in_bytes") or 0
        needed = stat["total_rss"] + shared + stat.get("total_swap", 0)
        return MemoryUse(
            needed=needed,
            reclaimable=stat["total_cache"] - shared + kernel,
            mapped=max(0, stat["total_mapped_file"] - shared),
            shared=shared,
            refaulted=refaulted_bytes(stat, "total_"),
            unreclaimable=needed,
        )

    def own_usage(self) -> int:
        return read_counters(f"{self._memory}/memory.stat").get("rss", 0)

    def peak(self) -> int | None:
        if self._memory:
            self._peak = read_number(f"{self._memory}/memory.max_usage_in_bytes")
        return self._peak

    def memory_kill(self) -> Outcome | None:
        if not self._memory:
            return None
        if _kills(self._memory):
            self._has_kills = True
            is_own = self._was_full or _reached_limit(self._memory)
            return Outcome.OOM if is_own else Outcome.EVICTED
        # A kill counts only in the victim's own cgroup, which a nested yurt may have made.
        if sweep.has_children(self._memory) and _reached_limit(self._memory):
            below = (folder for folder, _, _ in os.walk(self._memory))
            if any(_kills(folder) and not self._was_stopped_within(folder) for folder in below):
                return Outcome.OOM
        return None

    def _was_stopped_within(self, folder: str) -> bool:
        """Whether a limit was reached between that cgroup and this one."""
        while folder != self._memory and not _reached_limit(folder):
            folder = os.path.dirname(folder)
        return folder != self._memory

    def cpu_seconds(self) -> float | None:
        folder = self._by_controller.get("cpuacct")
        nanoseconds = read_number(f"{folder}/cpuacct.usage") if folder else None
        return None if nanoseconds is None else nanoseconds / 1e9

    def refused_a_fork(self) -> bool:
        folder = self._by_controller.get("pids")
        return bool(folder and read_counters(f"{folder}/pids.events").get("max"))

    def caps_swap(self) -> bool:
        return os.path.exists(f"{self._memory}/memory.memsw.limit_in_bytes")


def quota_above(folder: str) -> float:
    """The tightest CPU quota, in cores, on this cgroup or one above it."""
    cores = float("inf")
    while period := read_number(f"{folder}/cpu.cfs_period_us"):
        if quota := read_number(f"{folder}/cpu.cfs_quota_us"):
            cores = min(cores, quota / period)
        folder = os.path.dirname(folder)
    return cores


def _kills(folder: str) -> int:
    return read_counters(f"{folder}/memory.oom_control").get("oom_kill", 0)


def _reached_limit(folder: str) -> bool:
    # failcnt would say it directly, but stays 0 when the limit with swap is the one that is hit.
    peak = read_number(f"{folder}/memory.max_usage_in_bytes") or 0
    return peak + MIB >= (read_number(f"{folder}/memory.limit_in_bytes") or 0)
