"""What /proc says of processes, any of which may have ended by the time it is read."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from yurt.base.kernel_files import read

Pid = int | Literal["self"]

_PF_FORKNOEXEC = 0x40
_HEAP_RUNTIMES = {b"libjvm": "java", b"libcoreclr": "dotnet", b"libnode": "node", b"node": "node"}
_MAPPED_RUNTIME = rb"(?m)/(libjvm|libcoreclr|libnode)\.so|/(node)(?:js)?$"


class Stat(Struct, frozen=True):
    """The useful part of /proc/PID/stat. Times are in clock ticks."""

    state: str
    parent: int
    cpu: int
    children_cpu: int  # Only children that have been waited for count.
    started: int
    flags: int


class DescriptorInfo(Struct, frozen=True):
    position: int
    flags: int


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def exists(pid: int) -> bool:
    return os.access(f"/proc/{pid}", os.F_OK)


def stat_of(pid: Pid) -> Stat | None:
    # The program's name comes first, in brackets, and may itself hold any character.
    fields = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if not fields:
        return None
    user, system, children_user, children_system = map(int, fields[11:15])
    cpu, children_cpu = user + system, children_user + children_system
    return Stat(fields[0], int(fields[1]), cpu, children_cpu, int(fields[19]), int(fields[6]))


def parent_of(pid: int) -> int:
    """The parent's id, or 0 for a process that has gone."""
    return stat.parent if (stat := stat_of(pid)) else 0


def ancestors_of(pid: int) -> Iterator[int]:
    """The parent first, and without init."""
    while (pid := parent_of(pid)) > 1:
        yield pid


def is_stopped(pid: int) -> bool:
    stat = stat_of(pid)
    return stat is not None and stat.state == "T"


def threads_of(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def is_fork(pid: int) -> bool:
    """Whether the process still runs its parent's program."""
    stat = stat_of(pid)
    return stat is not None and bool(stat.flags & _PF_FORKNOEXEC)


def oldest(pids: Iterable[int]) -> int | None:
    """The first of these processes to have started: among a job's, the command itself."""
    started = [(stat.started, pid) for pid in pids if (stat := stat_of(pid))]
    return min(started)[1] if started else None


def group_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None


def status_field(pid: Pid, name: str, base: int = 10) -> int:
    """A number in the process's `status` file, or 0."""
    words = read(f"/proc/{pid}/status").partition(f"\n{name}:")[2].split(None, 1)
    return int(words[0], base) if words else 0


def free_swap() -> int:
    words = read("/proc/meminfo").partition("SwapFree:")[2].split(None, 1)
    return int(words[0]) * 1024 if words else 0


def program_of(pid: int) -> str:
    """The path of the process's executable. Raises OSError."""
    return os.readlink(f"/proc/{pid}/exe")


def folder_of(pid: int) -> str:
    """The process's current folder. Raises OSError, for a zombie too."""
    return os.readlink(f"/proc/{pid}/cwd")


def arguments_of(pid: Pid) -> list[str]:
    """The process's command line. Raises OSError."""
    return _strings(f"/proc/{pid}/cmdline")


def environment_of(pid: Pid) -> dict[str, str]:
    """The environment that the process started with. Raises OSError."""
    return dict(entry.partition("=")[::2] for entry in _strings(f"/proc/{pid}/environ"))


def _strings(path: str) -> list[str]:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall()).split("\0")[:-1]


def descriptors_of(pid: Pid) -> list[int]:
    """The numbers of the process's open descriptors. Raises OSError."""
    return [int(name) for name in os.listdir(f"/proc/{pid}/fd")]


def descriptor_info(pid: Pid, number: int) -> DescriptorInfo:
    """Where a descriptor stands in its file, and how it was opened. Raises OSError."""
    with open(f"/proc/{pid}/fdinfo/{number}", "rb", buffering=0) as file:
        _, position, _, flags, *_ = file.read(128).split()
    return DescriptorInfo(int(position), int(flags, 8))


def file_at(pid: Pid, descriptor: int) -> str:
    """The path that a descriptor leads to, or `pipe:[INODE]` and the like. Raises OSError."""
    return os.readlink(f"/proc/{pid}/fd/{descriptor}")


def open_files(pid: int) -> Iterator[str]:
    """The paths of what the process has open, read without touching a mount that may be dead."""
    with suppress(OSError):
        for number in descriptors_of(pid):
            with suppress(OSError):
                yield file_at(pid, number)


def path_to(descriptor: int) -> str:
    """The path by which another process can open a descriptor of this one."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


def name_of(pid: int) -> str:
    """The program's name, or nothing for a process that has gone."""
    return read(f"/proc/{pid}/comm").strip()


def names(pids: Iterable[int]) -> list[str]:
    """The programs' names, without arguments, which may hold secrets."""
    return [name for pid in pids if (name := name_of(pid))]


def heap_runtime(pids: Iterable[int]) -> str | None:
    """A runtime among these processes that sizes its heap by the memory limit."""
    for pid in pids:
        # Look for its library, since launchers such as Bazel's go by other names.
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            if found := re.search(_MAPPED_RUNTIME, maps.read()):
                return _HEAP_RUNTIMES[found[1] or found[2]]
    return None
