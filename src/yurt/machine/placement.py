"""Puts this process, or one that is to outlive it, where it may make cgroups."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from yurt.machine.cgroups import v2
from yurt.machine.cgroups.base import NoCgroups
from yurt.machine.cgroups.find import is_in_a_job, is_v2, own_cgroup
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy, hierarchies

_lock = threading.Lock()  # The whole process moves, whichever thread calls `yurt.run`.


def settle(home: Path) -> str | None:
    """Call before any process starts. Says what was found of systemd. Raises NoCgroups."""
    with _lock:
        mounted, found = hierarchies(), None
        if _may_be_in_a_unit(mounted):
            from yurt.machine import under_systemd

            found, mounted = under_systemd.settle(mounted, home), hierarchies()
        if is_v2(mounted):
            v2.vacate(mounted[UNIFIED], with_others=is_in_a_job(mounted))
        return found


def place_lasting(pid: int, home: Path, description: str) -> None:
    """Give a child a scope, in which it outlives this process's unit.

    Failing that, let it make cgroups where it is, if this process could.
    """
    with _lock, suppress(NoCgroups):
        mounted = hierarchies()
        if _may_be_in_a_unit(mounted):
            from yurt.machine import under_systemd

            if not under_systemd.place_lasting(mounted, pid, home, description):
                return
        if is_v2(mounted):
            v2.vacate(mounted[UNIFIED], child=pid, with_others=is_in_a_job(mounted))


def is_in_login_session() -> bool:
    """Whether a logout would stop this user's manager, and its scopes with it."""
    name = os.path.basename(own_cgroup(hierarchies()))
    return os.geteuid() != 0 and name.startswith("session-") and name.endswith(".scope")


def why_a_logout_ends_work() -> str | None:
    """Why systemd would end even a process that `place_lasting` has placed."""
    if os.geteuid() == 0 or not _may_be_in_a_unit(mounted := hierarchies()):
        return None
    from yurt.machine import under_systemd

    return under_systemd.why_a_logout_ends_work(mounted)


def _may_be_in_a_unit(mounted: dict[str, Hierarchy]) -> bool:
    """Inside a job the answer is no, since the outer yurt has dealt with systemd."""
    own = own_cgroup(mounted)
    return (".scope" in own or ".service" in own) and not is_in_a_job(mounted)
