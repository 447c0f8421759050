"""One cgroup, with one memory limit, for the `auto` workers of all yurts that share a state folder.

Under systemd it is a slice, in which each yurt has a second scope for those workers. Elsewhere it
is a plain cgroup beside each yurt's own. Yurts in different cgroups then have different groups,
whose limits add up. Workers with a declared size stay outside, and so are never its victims.
"""

import logging
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from yurt.base.digests import short_digest
from yurt.base.units import MIB
from yurt.machine.cgroups import inherited, v2
from yurt.machine.cgroups.base import Cgroup, NoCgroups
from yurt.machine.cgroups.find import memory_cgroup
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy, hierarchies
from yurt.machine.cgroups.peak import MemoryUse
from yurt.machine.lifeline import CleanupProcess, WaitingShell

log = logging.getLogger(__name__)

_SLACK = 8 * MIB  # Lets a worker that is alone meet its own limit before the shared one.
_OUTER_MARGIN = 24 * MIB  # Room for what starts in an enclosing job between two looks at it.
_SLICE_PAUSE = 0.1  # Seconds between raises of a slice's limit, since each is a call to systemd.
_OWN_SCOPE = r"(.*)/yurt-[0-9a-f]{12}\.scope"


class LimitGroup:
    def __init__(
        self, root: Cgroup, home: Path, cleanup: CleanupProcess, outer: str | None
    ) -> None:
        """`outer` is the cgroup of the job that this yurt is in, if it is in one."""
        self._root, self._cleanup, self._outer = root, cleanup, outer
        self._base, self._owner = os.path.split(root.folders[0])
        self._name = inherited.GROUP_PREFIX + short_digest(bytes(home.parent.parent.resolve()), 6)
        #: The limits of the second scope, which has a TasksMax of its own.
        self.pids_limits: dict[str, int] = {}
        self._own: Cgroup | None = None
        self._anchor: WaitingShell | None = None
        self._folder = f"{self._base}/{self._name}"
        if root.version == 2 and (scope := re.fullmatch(_OWN_SCOPE, self._base)) and not outer:
            self._folder = _slice_below(scope[1], self._name)
        self.id = _id_of(self._folder)

    def own_part(self, limit: int, mounted: dict[str, Hierarchy]) -> Cgroup:
        """The parent for this process's `auto` workers. Raises OSError."""
        if self._own is None:
            if self._folder.endswith(".slice"):
                self._own = self._join_slice(mounted)
            self._own = self._own or self._join_cgroup()
            set_limit_of(self.id, self.within_outer(limit), 0, may_defer=False)
        return self._own

    def within_outer(self, limit: int) -> int:
        """Inside a job, the group must fill before the job does, or the whole job is killed."""
        if not self._outer:
            return limit
        outer = memory_cgroup(self._outer)
        most, all_of_it = outer.memory_limit(), outer.usage()
        if not (most and all_of_it):
            return limit
        ours = memory_cgroup(self._folder).usage()
        left = most - (all_of_it.needed - (ours.needed if ours else 0))
        return min(limit, max(left - min(_OUTER_MARGIN, left // 4), 4 * MIB) // MIB * MIB - _SLACK)

    def close(self) -> None:
        if self._anchor:
            self._anchor.dismiss()

    def _join_cgroup(self) -> Cgroup:
        self._cleanup.register(cgroups=[f"{self._folder}/{self._owner}"], shared=[self._folder])
        while True:
            # The last yurt to leave removes it, perhaps just now.
            with suppress(FileNotFoundError):
                return self._root.beside(self._name).branch(self._owner)
            os.stat(self._base)

    def _join_slice(self, mounted: dict[str, Hierarchy]) -> Cgroup | None:
        """A scope lasts only while it holds a process, so an idle shell keeps it between jobs."""
        from yurt.machine.systemd import manager as systemd

        self._anchor = WaitingShell("read -r _")
        pid, scope = self._anchor.pid, f"{self._owner}-auto.scope"
        self._cleanup.register(cgroups=[f"{self._folder}/{scope}/{self._owner}"])
        try:
            limits = inherited.inherited_limits(mounted)
            in_slice = os.path.basename(self._folder)
            systemd.start_scope(scope, "yurt auto jobs", pid, limits, in_slice=in_slice)
            v2.vacate(unified := hierarchies(pid)[UNIFIED], with_others=False, child=pid)
            self.pids_limits = inherited.pids_limits({UNIFIED: unified})
            return v2.CgroupV2.make_root(unified, self._owner)
        except (systemd.SystemdError, NoCgroups) as error:
            log.debug("no scope in the slice, so this process has a group of its own: %s", error)
            self._folder = f"{self._base}/{self._name}"
            self.id = _id_of(self._folder)
            return None


def _slice_below(parent: str, name: str) -> str:
    """The folder of a slice beside yurt's scope, and so under the same slices' limits."""
    outer = os.path.basename(parent).removeprefix("_")
    prefix = f"{outer.removesuffix('.slice')}-" if outer.endswith(".slice") else ""
    return f"{parent}/{prefix}{name}.slice"


def _id_of(folder: str) -> str:
    """The folder with its parent's inode: in another container the same path is another cgroup."""
    return f"{os.stat(os.path.dirname(folder)).st_ino}:{folder}"


def set_limit_of(group: str, limit: int, leftovers: int, *, may_defer: bool) -> bool:
    """Set a group's memory limit. False if the group is out of reach, or the kernel refuses."""
    folder = group.partition(":")[2]
    # v1 refuses a limit below present use; an eviction follows, and then this call again.
    with suppress(OSError):
        if inherited.is_limit_group(folder) and _id_of(folder) == group:
            stranded = min(leftovers, _stranded(folder)) if leftovers else 0
            _set_limit(folder, limit + stranded, may_defer=may_defer)
            return True
    return False


_raised_at: dict[str, float] = {}


def _set_limit(folder: str, memory: int, *, may_defer: bool) -> None:
    cgroup, size = memory_cgroup(folder), (memory + _SLACK) // MIB * MIB
    if not os.path.isdir(folder) or (before := cgroup.memory_limit()) == size:
        return
    if not folder.endswith(".slice"):
        cgroup.limit_memory(size)
        return
    from yurt.machine.systemd import manager as systemd

    if before and size > before:
        if may_defer and time.monotonic() - _raised_at.get(folder, 0) < _SLICE_PAUSE:
            return
        _raised_at[folder] = time.monotonic()
    try:
        systemd.limit_slice(os.path.basename(folder), size)
    except systemd.SystemdError as error:
        log.debug("the slice keeps its limit, and sampling must do: %s", error)


def _stranded(folder: str) -> int:
    """Shared memory that the group is still charged for workers that are gone."""
    leaves = [path for path, children, _ in os.walk(folder) if not children and path != folder]
    # A yurt's own part, when it has no worker, still counts those that it had.
    live = [cgroup for cgroup in map(memory_cgroup, leaves) if cgroup.pids()]
    whole, *parts = (
        (cgroup.usage() or MemoryUse()).shared for cgroup in (memory_cgroup(folder), *live)
    )
    return max(0, whole - sum(parts))
