"""The systemd unit that a cgroup belongs to, and whether yurt may make cgroups in it, or leave it.

A cgroup that can be written is not therefore yurt's. In a unit that is not delegated, such as a
terminal's scope, systemd answers one job's out-of-memory kill by stopping the whole unit.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

from msgspec import Struct

from yurt.machine.cgroups.base import NoCgroups

# The scopes of yurt and of the container runtimes, which always ask for delegation.
_ALWAYS_DELEGATED = r"(yurt|docker|libpod|crio|cri-containerd)-[0-9a-f]{12,}\.scope"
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


class Unit(Struct, frozen=True):
    name: str
    folder: str
    manager: int | None  # The uid of the user's manager that it belongs to; None for the system's.


class Delegation(Enum):
    YES = "is delegated"
    NO = "is not delegated"
    STOPS_ON_OOM = "has an OOMPolicy that stops it when a job runs out of memory"
    UNKNOWN_UNIT = "is not systemd's"  # Nomad names its cgroups like scopes.


def unit_of(folder: str) -> Unit | None:
    """The innermost scope or service that holds this cgroup."""
    return next((unit for unit in units_around(folder) if not unit.name.endswith(".slice")), None)


def units_around(folder: str) -> Iterator[Unit]:
    """The scopes, services and slices that hold this cgroup, from the innermost outwards."""
    while match := re.fullmatch(r"((.*)/([^/]+\.(?:scope|service|slice)))(?:/.*)?", folder):
        folder = match[2]
        manager = re.search(r"/user@(\d+)\.service(/|$)", folder)
        # systemd puts "_" before a name that could clash with a file of the kernel's.
        yield Unit(match[3].removeprefix("_"), match[1], int(manager[1]) if manager else None)


def is_marked_delegated(unit: Unit) -> bool:
    """Whether the cgroup itself shows delegation. A user's manager leaves no such mark."""
    if re.fullmatch(_ALWAYS_DELEGATED, unit.name):
        return True
    try:
        # The system's manager hands a unit's cgroup to its User= only to delegate it.
        if unit.manager is None and os.stat(unit.folder).st_uid == os.geteuid() != 0:
            return True
        return bool({"user.delegate", "trusted.delegate"} & set(os.listxattr(unit.folder)))
    except OSError:
        return False


def slice_for_scope(
    unit: Unit, uid: int, settings_of: Callable[[Unit], UnitSettings], *, lingers: bool
) -> str | None:
    """The slice, or None for the manager's default. Raises NoCgroups if yurt must stay.

    A move is allowed only if the jobs keep every limit, and live as long as they would have.
    """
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
