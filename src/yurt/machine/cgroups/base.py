"""What a cgroup offers, whichever its version."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Self

from msgspec import Struct

from yurt.machine import sweep
from yurt.machine.cgroups.peak import MemoryUse
from yurt.model.states import Outcome

log = logging.getLogger(__name__)

QUOTA_PERIOD = 100_000  # Microseconds.


class NoCgroups(Exception):
    """This process cannot make cgroups that limit memory."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason)
        self.fix = fix


class CgroupLimits(Struct, frozen=True, kw_only=True):
    memory: int | None = None
    brake: int | None = None  # Where the kernel can, it slows a worker down above this.
    cpu: float | None = None
    cpu_max: float | None = None
    pids: int | None = None

    @property
    def pids_max(self) -> int:
        return min(self.pids or 0, 4 * 1024 * 1024)  # The kernel refuses more.


class Cgroup(ABC):
    """One cgroup; on v1, one folder in each hierarchy. Measurements are None where missing."""

    version: int
    folders: list[str]

    @property
    @abstractmethod
    def controllers(self) -> Collection[str]:
        """The controllers that work in this cgroup."""

    @property
    @abstractmethod
    def join_files(self) -> list[str]:
        """The files to which a single-threaded process writes 0, to join."""

    @abstractmethod
    def branch(self, name: str) -> Self:
        """Make a child that holds other cgroups."""

    @abstractmethod
    def beside(self, name: str) -> Self:
        """A sibling that holds other cgroups, made unless another process has made it."""

    def leaf(self, name: str, limits: CgroupLimits, without: Collection[str] = ()) -> Self:
        """Make a child that holds processes, leaving out the hierarchies of some controllers."""
        child = self._child(name, limits, without)
        try:
            child._make()
            child._apply(limits)
        except OSError:
            child.remove()
            raise
        return child

    @abstractmethod
    def _child(self, name: str, limits: CgroupLimits, without: Collection[str]) -> Self:
        """A leaf that is yet to be made."""

    def _make(self) -> None:
        for folder in self.folders:
            make(folder)

    @abstractmethod
    def _apply(self, limits: CgroupLimits) -> None: ...

    @abstractmethod
    def limit_memory(self, size: int) -> None: ...

    @abstractmethod
    def move_memory_limit(self, size: int, brake: int | None) -> None:
        """Change the limits of a cgroup that is in use. Raises OSError."""

    @abstractmethod
    def reset_memory(self, size: int, brake: int | None) -> None:
        """Set the limits for another job, of a cgroup that holds less than those."""

    def unreclaimable(self) -> int:
        return use.unreclaimable if (use := self.usage()) else 0

    def can_page_out(self) -> bool:
        return False

    def page_out(self) -> None:
        """Move all that can be moved to swap. This blocks."""
        return

    @abstractmethod
    def memory_limit(self) -> int | None: ...

    @abstractmethod
    def usage(self) -> MemoryUse | None: ...

    @abstractmethod
    def own_usage(self) -> int:
        """The memory of the processes that are in no worker's cgroup below this one."""

    @abstractmethod
    def peak(self) -> int | None:
        """The kernel's high-water mark, page cache included."""

    @abstractmethod
    def memory_kill(self) -> Outcome | None:
        """`oom` if a process was killed at this cgroup's limit, `evicted` if at an outer one."""

    @abstractmethod
    def cpu_seconds(self) -> float | None: ...

    @abstractmethod
    def refused_a_fork(self) -> bool: ...

    @abstractmethod
    def caps_swap(self) -> bool: ...

    def pids(self) -> list[int]:
        return sweep.pids_below(self.folders[0])

    def kill(self) -> None:
        sweep.kill_below(self.folders[0])

    def remove_if_empty(self) -> bool:
        """Remove the cgroup. False if it holds a process or another cgroup."""
        try:
            for folder in self.folders:
                os.rmdir(folder)
                log.debug("removed the cgroup %s", folder)
        except OSError:
            return False
        return True

    def remove(self) -> bool:
        """Remove the cgroup and those below it. False if a process is left in any."""
        return all([sweep.remove_tree(folder) for folder in self.folders])  # noqa: C419


def make(folder: str) -> None:
    log.debug("making the cgroup %s", folder)
    os.mkdir(folder)


def write(path: str, value: object) -> None:
    log.debug("writing %s to %s", value, path)
    # Plain descriptors, since a text file object costs more than the system calls do.
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        log.debug("the kernel refused: %s", error.strerror)
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
