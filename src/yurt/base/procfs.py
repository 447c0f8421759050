"""What /proc says of a job's processes. Any of them may have ended by the time it is asked."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from yurt.base.kernel_files import read

_HEAP_RUNTIMES = {b"libjvm": "java", b"libcoreclr": "dotnet", b"libnode": "node", b"node": "node"}
_MAPPED_RUNTIME = re.compile(rb"/(libjvm|libcoreclr|libnode)\.so|/(node)(?:js)?$", re.MULTILINE)


def _stat(pid: int) -> list[str]:
    """The fields after the name: the state first."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def oldest(pids: Iterable[int]) -> int | None:
    """Of a job's processes, the command itself."""
    started = [(int(fields[19]), pid) for pid in pids if (fields := _stat(pid))]
    return min(started)[1] if started else None


def parent_of(pid: int) -> int:
    return int(fields[1]) if (fields := _stat(pid)) else 0


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] == ["T"]


def group_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None


def status_field(pid: int | str, name: str) -> int:
    """A number in the process's `status` file, or 0."""
    words = read(f"/proc/{pid}/status").partition(f"\n{name}:")[2].split(None, 1)
    return int(words[0]) if words else 0


def names(pids: Iterable[int]) -> list[str]:
    """Programs only, since arguments may hold secrets."""
    return [name for pid in pids if (name := read(f"/proc/{pid}/comm").strip())]


def heap_runtime(pids: Iterable[int]) -> str | None:
    """A runtime among these processes that sizes its heap by the memory limit."""
    for pid in pids:
        # By library, since launchers such as Bazel's go by other names.
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            if found := _MAPPED_RUNTIME.search(maps.read()):
                return _HEAP_RUNTIMES[found[1] or found[2]]
    return None
