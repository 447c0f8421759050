"""The systemd unit that a cgroup belongs to, and whether yurt may make cgroups in it.

A cgroup that can be written is not therefore yurt's. In a unit that is not delegated, such as a
terminal's scope, systemd answers one job's out-of-memory kill by stopping the whole unit.
"""

import os
import re
from collections.abc import Iterator
from enum import Enum

from msgspec import Struct

# The scopes of yurt and of the container runtimes, which always ask for delegation.
_ALWAYS_DELEGATED = r"(yurt|docker|libpod|crio|cri-containerd)-[0-9a-f]{12,}\.scope"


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
