"""cgroup v2: one hierarchy, in which a cgroup holds either processes or limited children."""

import errno
import os
from collections.abc import Collection
from contextlib import suppress
from typing import Self

from yurt.engines.local.cgroups.base import (
    MOST_PIDS,
    QUOTA_PERIOD,
    Cgroup,
    CgroupLimits,
    NoCgroups,
    read,
    read_counters,
    read_number,
    write,
)
from yurt.engines.local.cgroups.mounts import Hierarchy
from yurt.engines.peak import Usage, refaulted_bytes
from yurt.spec.states import Outcome

CONTROLLERS = ("memory", "cpu", "pids")
CALLERS = "yurt-callers"  # Where the processes of the cgroup that yurt starts in are moved.
_DELEGATE = (
    "start yurt with 'systemd-run --user --scope -p Delegate=yes yurt ...', or give its service "
    "Delegate=yes; in a container, mount /sys/fs/cgroup writable"
)


class CgroupV2(Cgroup):
    version = 2
    _OWN_EVENTS = "memory.events.local"

    def __init__(self, folder: str) -> None:
        self.folders, self._folder = [folder], folder

    @classmethod
    def make_root(cls, unified: Hierarchy, name: str) -> Self:
        """A new cgroup below the one that this process was started in."""
        base = cls(starting_folder(unified))
        if "memory" not in base.controllers:
            raise NoCgroups(f"the memory controller is not enabled for {base._folder}", _DELEGATE)
        try:
            base._make_room_for_children()
            return base.branch(name)
        except OSError as error:
            reason = f"cannot make a cgroup in {base._folder}: {error.strerror}"
            raise NoCgroups(reason, _DELEGATE) from None

    def _make_room_for_children(self) -> None:
        for _ in range(20):  # A process may fork while the others are being moved.
            try:
                self._pass_controllers_down()
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            if _is_systemds_own(self._folder):
                raise NoCgroups(f"systemd has not delegated {self._folder}", _DELEGATE)
            os.makedirs(f"{self._folder}/{CALLERS}", exist_ok=True)
            for pid in read(f"{self._folder}/cgroup.procs").split():
                with suppress(ProcessLookupError):
                    write(f"{self._folder}/{CALLERS}/cgroup.procs", pid)
        self._pass_controllers_down()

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
        os.mkdir(child._folder)
        child._pass_controllers_down()
        return child

    def _child(self, name: str, limits: CgroupLimits, without: Collection[str]) -> Self:
        return type(self)(f"{self._folder}/{name}")

    def _apply(self, limits: CgroupLimits) -> None:
        if limits.memory:
            self.limit_memory(limits.memory)
        self._write_if_there("memory.oom.group", 1)
        if limits.cpu and limits.cpu != 1:
            self._write_if_there("cpu.weight", max(1, min(round(100 * limits.cpu), 10_000)))
        if limits.cpu_max:
            self._write_if_there(
                "cpu.max", f"{round(limits.cpu_max * QUOTA_PERIOD)} {QUOTA_PERIOD}"
            )
        if limits.pids:
            self._write_if_there("pids.max", min(limits.pids, MOST_PIDS))

    def _write_if_there(self, name: str, value: object) -> None:
        with suppress(FileNotFoundError):
            write(f"{self._folder}/{name}", value)

    def limit_memory(self, size: int) -> None:
        write(f"{self._folder}/memory.max", size)
        self._write_if_there("memory.swap.max", 0)

    def usage(self) -> Usage | None:
        if not (stat := read_counters(f"{self._folder}/memory.stat")):
            return None
        return Usage(
            needed=stat["anon"] + stat["shmem"],
            reclaimable=stat["file"] - stat["shmem"] + stat.get("slab_reclaimable", 0),
            mapped=max(0, stat["file_mapped"] - stat["shmem"]),
            refaulted=refaulted_bytes(stat),
        )

    def peak(self) -> int | None:
        return read_number(f"{self._folder}/memory.peak")

    def memory_kill(self) -> Outcome | None:
        events = read_counters(f"{self._folder}/memory.events")
        if not events.get("oom_kill"):
            return None
        own = read_counters(f"{self._folder}/{self._OWN_EVENTS}") or events
        if own["oom"]:
            return Outcome.OOM
        # A kill at a limit that a nested yurt set is that yurt's business.
        return Outcome.EVICTED if own["oom_kill"] or own.get("oom_group_kill") else None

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


def starting_folder(unified: Hierarchy) -> str:
    """The cgroup that this process was in, before any yurt moved it."""
    return unified.own.removesuffix(f"/{CALLERS}")


def _is_systemds_own(folder: str) -> bool:
    """A service's cgroup that systemd still starts processes in, and so must stay a leaf."""
    if not folder.endswith(".service"):
        return False
    return not {"user.delegate", "trusted.delegate"} & set(os.listxattr(folder))
