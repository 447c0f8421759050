"""Whether yurt may leave its systemd unit for a scope, and in which slice that scope must be.

A move is allowed only if the jobs keep every limit, and live as long as they would have.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from yurt.machine.cgroups.base import NoCgroups
from yurt.machine.systemd.units import Unit, units_around

UnitSettings = Mapping[str, Any]  # A unit's properties, by their D-Bus names.

INFINITY = 2**64 - 1

# A scope cannot take these along. Only the system's manager may attach BPF programs, and a copy of
# an I/O limit would be a second allowance. Each is an empty list unless it is set.
_BOUND_TO_THE_UNIT = (
    "IPAddressDeny",
    "IPIngressFilterPath",
    "IPEgressFilterPath",
    "SocketBindDeny",
    "NFTSet",
    "BPFProgram",
    "DeviceAllow",
    "IOReadBandwidthMax",
    "IOWriteBandwidthMax",
    "IOReadIOPSMax",
    "IOWriteIOPSMax",
    "BlockIOReadBandwidth",
    "BlockIOWriteBandwidth",
)
# A scope gets copies of these. Where a slice has them, staying in the slice is better still.
_COPIED = ("MemoryMax", "MemoryHigh", "CPUQuotaPerSecUSec")


def slice_for_scope(
    unit: Unit, uid: int, settings_of: Callable[[Unit], UnitSettings], *, lingers: bool
) -> str | None:
    """The slice, or None for the manager's default. Raises NoCgroups if yurt must stay."""
    # Every scope of a user's manager lies inside these.
    kept = ("user.slice", f"user-{uid}.slice", f"user@{uid}.service") if uid else ()
    for left in units_around(unit.folder):
        if left.manager is None and left.name in kept:
            break
        settings = settings_of(left)
        bound = _bound_limits(settings)
        if left.name.endswith(".slice") and left.manager == (uid or None):
            if bound or any(settings.get(name, INFINITY) != INFINITY for name in _COPIED):
                return left.name
        elif bound:
            raise NoCgroups(
                f"a scope would escape {bound[0]} of {left.name}",
                f"give {unit.name} Delegate=yes and OOMPolicy=continue, and make yurt its only "
                "process",
            )
    if uid and not (lingers or _keeps_manager_running(unit, uid)):
        raise NoCgroups(
            "this user's systemd manager runs only while they are logged in",
            f"keep it running with 'sudo loginctl enable-linger {uid}'",
        )
    return None


def _bound_limits(settings: UnitSettings) -> list[str]:
    names = [name for name in _BOUND_TO_THE_UNIT if settings.get(name)]
    if settings.get("DevicePolicy", "auto") != "auto":
        names.insert(0, "DevicePolicy")
    _, interfaces = settings.get("RestrictNetworkInterfaces", (False, []))
    if interfaces:
        names.append("RestrictNetworkInterfaces")
    return names


def _keeps_manager_running(unit: Unit, uid: int) -> bool:
    """logind stops a user's manager after their last session, unless the user lingers."""
    is_own_session = re.search(rf"/user-{uid}\.slice/session-[^/]+\.scope$", unit.folder)
    return unit.manager == uid or bool(is_own_session)
