"""Asks systemd about a unit, and for a delegated scope. Imported only under systemd."""

import logging
import os
from contextlib import suppress

from yurt.machine.cgroups.inherited import InheritedLimits
from yurt.machine.systemd import manager as systemd
from yurt.machine.systemd.leaving import INFINITY, UnitSettings
from yurt.machine.systemd.units import Delegation, Unit, is_marked_delegated

log = logging.getLogger(__name__)


def delegation_of(unit: Unit) -> Delegation:
    """Ask the manager, or go by the cgroup's mark. Raises SystemdError if neither tells."""
    is_marked = is_marked_delegated(unit)
    if unit.manager != systemd.own_manager():
        return Delegation.YES if is_marked else Delegation.NO
    try:
        with systemd.connected(unit.manager) as manager:
            if not manager.property_of(unit.name, "Delegate"):
                return Delegation.NO
            goes_on = manager.property_of(unit.name, "OOMPolicy") in ("continue", None)
            return Delegation.YES if goes_on else Delegation.STOPS_ON_OOM
    except systemd.SystemdError as error:
        if error.name.endswith(".NoSuchUnit"):
            return Delegation.UNKNOWN_UNIT
        if is_marked:
            return Delegation.YES
        raise


def settings_of(unit: Unit) -> UnitSettings:
    """The unit's properties. Raises SystemdError."""
    try:
        with systemd.connected(unit.manager) as manager:
            return manager.settings_of(unit.name)
    except systemd.SystemdError as error:
        if error.name.endswith(".NoSuchUnit"):  # A container may see its host's units in the path.
            return {}
        raise


def start_scope(
    name: str, description: str, pid: int, limits: InheritedLimits, *, in_slice: str | None
) -> None:
    """Move one process into a new scope, under the limits that it had. Raises SystemdError."""
    properties: systemd.Properties = {
        "Description": ("s", description),
        "PIDs": ("au", [pid]),
        "Delegate": ("b", True),  # Delegation also makes OOMPolicy "continue".
        "CollectMode": ("s", "inactive-or-failed"),
        # Always given, since the manager's default would add a limit.
        "TasksMax": ("t", limits.pids or INFINITY),
    }
    optional = {
        "MemoryMax": limits.memory,
        "MemoryHigh": limits.memory_high,
        "MemorySwapMax": limits.swap,
        "CPUQuotaPerSecUSec": None if limits.cores is None else round(limits.cores * 1e6),
    }
    properties |= {key: ("t", value) for key, value in optional.items() if value is not None}
    if in_slice:
        properties["Slice"] = ("s", in_slice)
    cpus = os.sched_getaffinity(0)
    with systemd.connected(systemd.own_manager()) as manager:
        manager.start_transient(name, properties)
    with suppress(OSError):  # A move between cpusets resets the affinity.
        os.sched_setaffinity(pid, cpus)
    log.debug("process %d is now in %s", pid, name)


def limit_slice(name: str, memory: int) -> None:
    """Set the slice's memory limit. Raises SystemdError."""
    with systemd.connected(systemd.own_manager()) as manager:
        manager.set_properties(name, {"MemoryMax": ("t", memory)})
