"""Where the cgroup hierarchies are mounted, and where a process is in each."""

import os
import re

from msgspec import Struct

UNIFIED = ""  # The key of the v2 hierarchy; those of v1 go by their controllers.


class Hierarchy(Struct, frozen=True):
    root: str  # The mount point.
    own: str  # The folder of the process's cgroup.

    def lineage(self) -> list[str]:
        """The process's cgroup and every visible one above it."""
        folders = [self.own]
        while len(folders[-1]) > len(self.root):
            folders.append(os.path.dirname(folders[-1]))
        return folders


def hierarchies(pid: int | str = "self") -> dict[str, Hierarchy]:
    try:
        with open(f"/proc/{pid}/cgroup") as file:
            memberships = [line.rstrip("\n").split(":", 2)[1:] for line in file]
        with open("/proc/self/mountinfo", errors="surrogateescape") as file:
            mounts = [line.split() for line in file if " - cgroup" in line]
    except OSError:
        return {}
    paths = {name: path for names, path in memberships for name in names.split(",")}
    found = {}
    for fields in mounts:
        top, point = _unescape(fields[3]), _unescape(fields[4])
        names = [UNIFIED] if fields[-3] == "cgroup2" else fields[-1].split(",")
        for name in filter(paths.__contains__, names):
            # A container may be given only its own part of the hierarchy.
            path = os.path.normpath(paths[name])
            below = path[1:] if top == "/" else os.path.relpath(path, top)
            own = os.path.normpath(os.path.join(point, below))
            if below.split("/")[0] != ".." and os.path.exists(f"{own}/cgroup.procs"):
                found[name] = Hierarchy(point, own)
    return found


def _unescape(field: str) -> str:
    if "\\" not in field:  # Spares nearly every yurt the compiling of a pattern.
        return field
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
