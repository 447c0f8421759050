"""cgroup v2: one hierarchy, in which a cgroup holds either processes or limited children."""

import errno
import os
from collections.abc import Collection
from contextlib import suppress
from typing import Self

from yurt.base.kernel_files import read, read_counters, read_number
from yurt.base.procfs import free_swap
from yurt.machine.cgroups.base import QUOTA_PERIOD, Cgroup, CgroupLimits, NoCgroups, make, write
from yurt.machine.cgroups.mounts import Hierarchy
from yurt.machine.cgroups.peak import MemoryUse, refaulted_bytes
from yurt.model.states import Outcome

CONTROLLERS = ("memory", "cpu", "pids")
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
CALLERS = "yurt-callers"  # The leaf that yurt itself is in, beside the cgroups that it makes.


class CgroupV2(Cgroup):
    version = 2
    _OWN_EVENTS = "memory.events.local"

    def __init__(self, folder: str) -> None:
        self.folders, self._folder = [folder], folder

    @classmethod
    def make_root(cls, unified: Hierarchy, name: str) -> Self:
        """A new cgroup below the one that this process was started in. Call `vacate` first."""
        base = cls(starting_folder(unified))
        try:
            return base.branch(name)
        except OSError as error:
            raise _cannot_make(base._folder, error) from None

    def _pass_controllers_down(self) -> None:
        wanted = " ".join(f"+{name}" for name in CONTROLLERS if name in self.controllers)
        write(f"{self._folder}/cgroup.subtree_control", wanted)

    @property
    def controllers(self) -> Collection[str]:
        return read(f"{self._folder}/cgroup.controllers").split()

    @property
    def join_files(self) -> list[str]:
        return [f"{self._folder}/cgroup.procs"]

    def branch(self, name: str) -> Self:
        child = type(self)(f"{self._folder}/{name}")
        make(child._folder)
        child._pass_controllers_down()
        return child

    def beside(self, name: str) -> Self:
        sibling = type(self)(f"{os.path.dirname(self._folder)}/{name}")
        with suppress(FileExistsError):
            make(sibling._folder)
        sibling._pass_controllers_down()
        return sibling

    def _child(self, name: str, limits: CgroupLimits, without: Collection[str]) -> Self:
        return type(self)(f"{self._folder}/{name}")

    def _apply(self, limits: CgroupLimits) -> None:
        if limits.memory:
            self.limit_memory(limits.memory)
            self._write_if_there("memory.oom.group", 1)
        if limits.brake:
            write(f"{self._folder}/memory.high", limits.brake)
        if limits.cpu and limits.cpu != 1:
            self._write_if_there("cpu.weight", max(1, min(round(100 * limits.cpu), 10_000)))
        if limits.cpu_max:
            quota = round(limits.cpu_max * QUOTA_PERIOD)
            self._write_if_there("cpu.max", f"{quota} {QUOTA_PERIOD}")
        if limits.pids:
            self._write_if_there("pids.max", limits.pids_max)

    def _write_if_there(self, name: str, value: object) -> None:
        with suppress(FileNotFoundError):
            write(f"{self._folder}/{name}", value)

    def limit_memory(self, size: int) -> None:
        write(f"{self._folder}/memory.max", size)
        self._write_if_there("memory.swap.max", 0)

    def move_memory_limit(self, size: int, brake: int | None) -> None:
        # A lower memory.max would kill whatever cannot be reclaimed, so only the brake comes down.
        if size > (self.memory_limit() or size):
            write(f"{self._folder}/memory.max", size)
        write(f"{self._folder}/memory.high", brake or "max")

    def reset_memory(self, size: int, brake: int | None) -> None:
        write(f"{self._folder}/memory.max", size)
        write(f"{self._folder}/memory.high", brake or "max")

    def can_page_out(self) -> bool:
        files = (f"{self._folder}/{name}" for name in ("memory.swap.max", "memory.reclaim"))
        return all(map(os.path.exists, files)) and free_swap() >= self.unreclaimable()

    def page_out(self) -> None:
        # The kernel reports a failure unless it has reclaimed all that was asked for.
        with suppress(OSError):
            write(f"{self._folder}/memory.swap.max", "max")
            write(f"{self._folder}/memory.reclaim", read_number(f"{self._folder}/memory.current"))
        with suppress(OSError):
            write(f"{self._folder}/memory.swap.max", 0)

    def memory_limit(self) -> int | None:
        return read_number(f"{self._folder}/memory.max")

    def usage(self) -> MemoryUse | None:
        before = read_number(f"{self._folder}/memory.current") or 0
        if not (stat := read_counters(f"{self._folder}/memory.stat")):
            return None
        after = read_number(f"{self._folder}/memory.current") or 0
        caches = sum(stat.get(name, 0) for name in _RECLAIMABLE)
        return MemoryUse(
            needed=stat["anon"] + stat["shmem"],
            reclaimable=stat["file"] - stat["shmem"] + stat.get("slab_reclaimable", 0),
            mapped=max(0, stat["file_mapped"] - stat["shmem"]),
            shared=stat["shmem"],
            refaulted=refaulted_bytes(stat),
            # The kernel's own memory counts too, or a job could crawl at its brake for ever.
            unreclaimable=max(0, min(before, after) - caches),
        )

    def own_usage(self) -> int:
        # What a process took before it moved to the leaf stays charged here, so go by the rest.
        with os.scandir(self._folder) as entries:
            below = [entry.path for entry in entries if entry.is_dir() and entry.name != CALLERS]
        whole, *parts = (
            read_counters(f"{path}/memory.stat").get("anon", 0) for path in (self._folder, *below)
        )
        return max(0, whole - sum(parts))

    def peak(self) -> int | None:
        return read_number(f"{self._folder}/memory.peak")

    def memory_kill(self) -> Outcome | None:
        events = read_counters(f"{self._folder}/memory.events")
        if self._was_killed_by_oomd():
            return Outcome.OOM if events.get("high") or events.get("max") else Outcome.EVICTED
        if not events.get("oom_kill"):
            return None
        own = read_counters(f"{self._folder}/{self._OWN_EVENTS}") or events
        if own["oom"]:
            return Outcome.OOM
        # A kill at a limit that a nested yurt set is that yurt's business.
        return Outcome.EVICTED if own["oom_kill"] or own.get("oom_group_kill") else None

    def _was_killed_by_oomd(self) -> bool:
        """systemd-oomd sends a plain SIGKILL, and leaves its count on the cgroup."""
        with suppress(OSError):
            return os.getxattr(self._folder, "user.oomd_ooms") not in (b"", b"0")
        return False

    def cpu_seconds(self) -> float | None:
        microseconds = read_counters(f"{self._folder}/cpu.stat").get("usage_usec")
        return None if microseconds is None else microseconds / 1e6

    def refused_a_fork(self) -> bool:
        return bool(read_counters(f"{self._folder}/pids.events").get("max"))

    def caps_swap(self) -> bool:
        return os.path.exists(f"{self._folder}/memory.swap.max")


class ContainerCgroupV2(CgroupV2):
    """A runtime may put the limit, and the processes, in a cgroup further down."""

    _OWN_EVENTS = "memory.events"

    def move_memory_limit(self, size: int, brake: int | None) -> None:
        super().move_memory_limit(size, brake)
        for folder, _, _ in os.walk(self._folder):
            if size > (read_number(f"{folder}/memory.max") or size):
                write(f"{folder}/memory.max", size)


def starting_folder(unified: Hierarchy) -> str:
    """The cgroup that this process was in, before any yurt moved it."""
    return unified.own.removesuffix(f"/{CALLERS}")


def others_in_the_way(unified: Hierarchy) -> list[int]:
    """The other processes that keep this one's cgroup from having limited children."""
    folder = starting_folder(unified)
    if not os.path.exists(f"{folder}/cgroup.type"):  # The true root may hold both.
        return []
    return [pid for pid in _processes(folder) if pid != os.getpid()]


def vacate(unified: Hierarchy, *, with_others: bool, child: int | None = None) -> None:
    """Move this process, and a child, to a leaf, so that its cgroup can have limited children.

    Other processes are moved only `with_others`. Raises NoCgroups.
    """
    base = CgroupV2(folder := starting_folder(unified))
    if "memory" not in base.controllers:
        raise NoCgroups(
            f"the memory controller is not enabled for {folder}",
            "under systemd, set Delegate=cpu memory pids in user@.service; elsewhere, add +memory "
            "to cgroup.subtree_control in the cgroups above",
        )
    try:
        for _ in range(20):  # A process may fork while the others are being moved.
            try:
                base._pass_controllers_down()
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            if not with_others and set(others_in_the_way(unified)) - {child}:
                raise NoCgroups(
                    f"{folder} holds processes that yurt did not start",
                    f"start yurt alone in a cgroup, or first move them to {folder}/{CALLERS}",
                )
            with suppress(FileExistsError):
                make(f"{folder}/{CALLERS}")
            for pid in _processes(folder):
                if with_others or pid in (os.getpid(), child):
                    with suppress(ProcessLookupError):
                        write(f"{folder}/{CALLERS}/cgroup.procs", pid)
        base._pass_controllers_down()
    except OSError as error:
        raise _cannot_make(folder, error) from None


def _processes(folder: str) -> list[int]:
    return list(map(int, read(f"{folder}/cgroup.procs").split()))


def _cannot_make(folder: str, error: OSError) -> NoCgroups:
    return NoCgroups(
        f"cannot make a cgroup in {folder}: {error.strerror}",
        "run as root, or from a cgroup that this user owns; in a container, mount /sys/fs/cgroup "
        "writable",
    )
