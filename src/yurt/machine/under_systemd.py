"""Decides whether to stay in a systemd unit, and leaves it for a scope if not."""

import logging
import os
import pwd
import re
from pathlib import Path

from yurt.machine import host
from yurt.machine.cgroups import v2
from yurt.machine.cgroups.base import NoCgroups
from yurt.machine.cgroups.find import is_v2, own_cgroup
from yurt.machine.cgroups.inherited import inherited_limits
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy
from yurt.machine.lifeline import UnitRelay
from yurt.machine.systemd import manager as systemd
from yurt.machine.systemd.units import Delegation, Unit, slice_for_scope, unit_of
from yurt.model.starting import SHARE_VARIABLE

log = logging.getLogger(__name__)

_BOOTED = "/run/systemd/system"  # Exists under systemd, but not in a container on its machine.
_LINGERING = "/var/lib/systemd/linger"  # logind keeps a file there for each user who lingers.

_relay: UnitRelay | None = None  # Lasts as long as this process, as its scope does.


def settle(mounted: dict[str, Hierarchy], home: Path) -> str | None:
    """Leave the unit if need be, and say what was found and done. Raises NoCgroups."""
    if not (unit := _own_unit(mounted)):
        return None
    found = _settle_in(unit, mounted, home)
    if _relay:
        _relay.die_with_it()
    return found


def place_lasting(mounted: dict[str, Hierarchy], pid: int, home: Path, description: str) -> bool:
    """Move a child to a scope. True if it stays instead, in a cgroup that yurt may use."""
    if not (unit := _own_unit(mounted)):
        return True
    delegation = Delegation.NO
    try:
        delegation = systemd.delegation_of(unit)
        if delegation is not Delegation.UNKNOWN_UNIT:
            in_slice, limits = _slice_for_scope(unit, mounted), inherited_limits(mounted)
            systemd.start_scope(_scope_name(home), description, pid, limits, in_slice=in_slice)
            return False
    except (systemd.SystemdError, NoCgroups) as error:
        log.debug("process %d stays in %s: %s", pid, unit.name, error)
    return delegation in (Delegation.YES, Delegation.UNKNOWN_UNIT)


def why_a_logout_ends_work(mounted: dict[str, Hierarchy]) -> str | None:
    """Without lingering, a user's manager lasts only while one of their sessions has a process."""
    unit, uid = unit_of(own_cgroup(mounted)), os.geteuid()
    if not (unit and os.path.isdir(_BOOTED)) or _lingers(uid):
        return None
    if unit.manager == uid:
        return "you do not linger, so systemd stops all that you start here when you log out"
    if unit.name.startswith("session-") and systemd.kills_at_logout(uid):
        return "you do not linger, so systemd kills your processes when you log out"
    return None


def _settle_in(unit: Unit, mounted: dict[str, Hierarchy], home: Path) -> str:
    if re.fullmatch(r"yurt-[0-9a-f]{12}\.scope", unit.name):
        return f"{unit.name} {Delegation.YES.value}"
    if os.statvfs(unit.folder).f_flag & os.ST_RDONLY:
        raise NoCgroups(
            "the cgroup filesystem is read-only",
            "in a container, mount /sys/fs/cgroup writable; in a service, unset "
            "ProtectControlGroups",
        )
    try:
        delegation = systemd.delegation_of(unit)
    except systemd.SystemdError as error:
        raise NoCgroups(f"cannot tell if {unit.name} is delegated: {error}", _fix(unit)) from None
    is_shared = is_v2(mounted) and bool(v2.others_in_the_way(mounted[UNIFIED]))
    found = f"{unit.name} {delegation.value}"
    if delegation is Delegation.YES and is_shared:
        found = f"{unit.name} holds other processes"
    elif delegation in (Delegation.YES, Delegation.UNKNOWN_UNIT):
        return found
    try:
        in_slice = _slice_for_scope(unit, mounted)
    except NoCgroups as obstacle:
        log.debug("%s, and yurt stays: %s", found, obstacle)
        if delegation is Delegation.YES:
            return found
        raise NoCgroups(f"{found}, and {obstacle}", obstacle.fix) from None
    if os.geteuid() and not is_v2(mounted):
        fix = "run as root, or boot with systemd.unified_cgroup_hierarchy=1"
        raise NoCgroups(f"{found}, and on cgroup v1 a user's scope has no limits", fix)
    try:
        _leave(mounted, home, in_slice)
    except systemd.SystemdError as error:
        raise NoCgroups(f"{found}, and {error}", _fix(unit)) from None
    return f"{found}, so yurt moved itself to {_scope_name(home)}"


def _leave(mounted: dict[str, Hierarchy], home: Path, in_slice: str | None) -> None:
    global _relay
    limits, relay = inherited_limits(mounted), UnitRelay()
    try:
        systemd.start_scope(_scope_name(home), "yurt", os.getpid(), limits, in_slice=in_slice)
    except BaseException:
        relay.dismiss()
        raise
    _relay = relay
    host.left_behind.append(limits)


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


def _own_unit(mounted: dict[str, Hierarchy]) -> Unit | None:
    own = own_cgroup(mounted)
    if not (unit := unit_of(own)):
        return None
    # On v1 systemd sees no out-of-memory kill, so a cgroup that yurt cannot leave is safe to use.
    return unit if is_v2(mounted) or (own == unit.folder and os.path.isdir(_BOOTED)) else None


def _slice_for_scope(unit: Unit, mounted: dict[str, Hierarchy]) -> str | None:
    """The slice, or None for the manager's default. Raises NoCgroups if yurt must stay."""
    fix = f"give {unit.name} Delegate=yes, and start yurt alone in its cgroup"
    if SHARE_VARIABLE in os.environ:
        raise NoCgroups("a yurt inside a job stays where that job is", fix)
    if own_cgroup(mounted) != unit.folder:  # A batch system puts its jobs below its unit.
        raise NoCgroups("yurt stays in the cgroup below it in which it was put", fix)
    uid = os.geteuid()
    try:
        return slice_for_scope(unit, uid, systemd.settings_of, lingers=_lingers(uid))
    except systemd.SystemdError as error:
        raise NoCgroups(f"yurt cannot tell which limits it has: {error}", _fix(unit)) from None


def _lingers(uid: int) -> bool:
    try:
        return os.path.exists(f"{_LINGERING}/{pwd.getpwuid(uid).pw_name}")
    except KeyError:
        return False
