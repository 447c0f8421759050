"""Puts this process, or a pool member's, where it may make cgroups."""

import logging
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from yurt.engines.base import SHARE_VARIABLE
from yurt.engines.local import machine
from yurt.engines.local.cgroups import v2
from yurt.engines.local.cgroups.base import NoCgroups
from yurt.engines.local.cgroups.inherited import inherited_limits
from yurt.engines.local.cgroups.mounts import UNIFIED, Hierarchy, hierarchies
from yurt.engines.local.cgroups.units import Delegation, Plan, Unit, plan_for, unit_of

if TYPE_CHECKING:
    from yurt.engines.local.relay import Relay

log = logging.getLogger(__name__)

_BOOTED = "/run/systemd/system"  # There if systemd runs, and this is no container of its machine.

_lock = threading.Lock()  # The whole process moves, whichever thread calls `yurt.run`.
_relay: "Relay | None" = None


def settle(home: Path) -> str | None:
    """Call it before starting any process. Says what was found of systemd. Raises NoCgroups."""
    with _lock:
        mounted, found = hierarchies(), None
        if unit := _own_unit(mounted):
            found, mounted = _settle_in(unit, mounted, home), hierarchies()
        if _relay:
            _relay.watch()
        if _is_v2(mounted):
            v2.vacate(mounted[UNIFIED], with_others=_is_in_a_job(mounted))
        return found


def is_in_login_session() -> bool:
    """And so would end at logout, if it were left to a scope of the user's manager."""
    unit = _own_unit(hierarchies())
    return bool(unit and os.geteuid() and re.fullmatch(r"session-\w+\.scope", unit.name))


def place_member(pid: int, home: Path) -> None:
    """Give a child a scope, in which it outlives this process's unit.

    Failing that, let it make cgroups where it is, if this process could.
    """
    with _lock, suppress(NoCgroups):
        mounted = hierarchies()
        if unit := _own_unit(mounted):
            from yurt.engines.local.cgroups import scopes, systemd

            delegation, limits = Delegation.NO, inherited_limits(mounted)
            try:
                delegation = scopes.delegation_of(unit)
                if not (delegation is Delegation.UNKNOWN_UNIT or _why_it_must_stay(unit, mounted)):
                    scopes.start_scope(_scope_name(home), "yurt pool member", pid, limits)
                    return
            except systemd.SystemdError as error:
                log.debug("the member stays in %s: %s", unit.name, error)
            if plan_for(delegation, is_shared=False, may_leave=False) is not Plan.STAY:
                return
        if _is_v2(mounted):
            v2.vacate(mounted[UNIFIED], child=pid, with_others=_is_in_a_job(mounted))


def _settle_in(unit: Unit, mounted: dict[str, Hierarchy], home: Path) -> str:
    if re.fullmatch(r"yurt-[0-9a-f]{12}\.scope", unit.name):
        return f"{unit.name} {Delegation.YES.value}"
    if os.statvfs(unit.folder).f_flag & os.ST_RDONLY:
        raise NoCgroups(
            "the cgroup filesystem is read-only",
            "in a container, mount /sys/fs/cgroup writable; in a service, unset "
            "ProtectControlGroups",
        )
    from yurt.engines.local.cgroups import scopes, systemd

    try:
        delegation = scopes.delegation_of(unit)
    except systemd.SystemdError as error:
        raise NoCgroups(f"cannot tell if {unit.name} is delegated: {error}", _fix(unit)) from None
    is_shared = _is_v2(mounted) and bool(v2.others_in_the_way(mounted[UNIFIED]))
    found = f"{unit.name} {delegation.value}"
    if delegation is Delegation.YES and is_shared:
        found = f"{unit.name} holds other processes"
    must_stay = _why_it_must_stay(unit, mounted)
    plan = plan_for(delegation, is_shared=is_shared, may_leave=not must_stay)
    log.debug("%s, so yurt will %s", found, plan.value)
    if plan is Plan.STAY:
        return found
    if plan is Plan.SAMPLE:
        raise NoCgroups(f"{found}, and {must_stay}", f"give {unit.name} Delegate=yes")
    if os.geteuid() and not _is_v2(mounted):
        fix = "run as root, or boot with systemd.unified_cgroup_hierarchy=1"
        raise NoCgroups(f"{found}, and on cgroup v1 a user's scope has no limits", fix)
    try:
        _leave(mounted, home)
    except systemd.SystemdError as error:
        raise NoCgroups(f"{found}, and {error}", _fix(unit)) from None
    return f"{found}, so yurt moved itself to {_scope_name(home)}"


def _leave(mounted: dict[str, Hierarchy], home: Path) -> None:
    from yurt.engines.local.cgroups import scopes
    from yurt.engines.local.relay import Relay

    global _relay
    limits, relay = inherited_limits(mounted), Relay()
    try:
        scopes.start_scope(_scope_name(home), "yurt", os.getpid(), limits)
    except BaseException:
        relay.dismiss()
        raise
    _relay = relay
    machine.left_behind.append(limits)


def _scope_name(home: Path) -> str:
    return f"yurt-{home.name}.scope"


def _fix(unit: Unit) -> str:
    if not os.path.isdir(_BOOTED):
        return "run yurt outside this container or chroot, or give it a cgroup namespace"
    if (uid := os.geteuid()) and not os.path.exists(f"/run/user/{uid}/systemd"):
        return f"start this user's systemd manager with 'sudo loginctl enable-linger {uid}'"
    if unit.name.endswith(".service"):
        return f"give {unit.name} Delegate=yes, and make yurt its only process"
    user = " --user" if uid else ""
    return f"start yurt with 'systemd-run{user} --scope -p Delegate=yes yurt ...'"


def _is_v2(mounted: dict[str, Hierarchy]) -> bool:
    return "memory" not in mounted and UNIFIED in mounted


def _own_cgroup(mounted: dict[str, Hierarchy]) -> str:
    """The one that governs memory."""
    if "memory" in mounted:
        return mounted["memory"].own
    return v2.starting_folder(mounted[UNIFIED]) if UNIFIED in mounted else ""


def _is_in_a_job(mounted: dict[str, Hierarchy]) -> bool:
    """In a cgroup that an outer yurt made, where every process is one that yurt started."""
    return bool(re.search(r"/yurt-[0-9a-f]{12}/", _own_cgroup(mounted)))


def _own_unit(mounted: dict[str, Hierarchy]) -> Unit | None:
    """None also inside a job, for which the outer yurt has dealt with systemd."""
    own = _own_cgroup(mounted)
    if _is_in_a_job(mounted) or not (unit := unit_of(own)):
        return None
    # On v1 systemd sees no out-of-memory kill, so a cgroup that yurt cannot leave is safe to use.
    return unit if _is_v2(mounted) or (own == unit.folder and os.path.isdir(_BOOTED)) else None


def _why_it_must_stay(unit: Unit, mounted: dict[str, Hierarchy]) -> str | None:
    if SHARE_VARIABLE in os.environ:
        return "a yurt inside a job stays where that job is"
    if _own_cgroup(mounted) != unit.folder:  # As in a batch system's job.
        return "yurt stays in the cgroup below it in which it was put"
    return None
