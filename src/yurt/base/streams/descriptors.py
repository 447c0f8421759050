"""What a process's descriptors lead to."""

import fcntl
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from yurt.base import procfs


class Descriptor(Struct, frozen=True):
    number: int
    facts: os.stat_result
    writes: bool


def one_way_descriptors(pid: procfs.Pid = "self") -> list[Descriptor]:
    """What a process would hand on to a child, less any pipe of which it has both ends.

    make's jobserver is such a pipe.
    """
    found = []
    for number in procfs.descriptors_of(pid):
        with suppress(OSError):
            flags = procfs.descriptor_info(pid, number).flags
            mode = flags & os.O_ACCMODE
            if not flags & os.O_CLOEXEC and mode != os.O_RDWR:
                facts = os.stat(f"/proc/{pid}/fd/{number}")
                found.append(Descriptor(number, facts, mode == os.O_WRONLY))
    read, written = pipes_among(found)
    return [descriptor for descriptor in found if descriptor.facts.st_ino not in read & written]


def pipes_among(descriptors: Iterable[Descriptor]) -> tuple[set[int], set[int]]:
    """The inodes of the pipes that are read, and of those that are written."""
    pipes = [pipe for pipe in descriptors if stat.S_ISFIFO(pipe.facts.st_mode)]
    return (
        {pipe.facts.st_ino for pipe in pipes if not pipe.writes},
        {pipe.facts.st_ino for pipe in pipes if pipe.writes},
    )


def appends(descriptor: int) -> bool:
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def is_open_elsewhere(descriptor: int) -> bool:
    """Whether another process has the file. A parent that hides its own, as sudo does, counts."""
    if not os.access(f"/proc/{os.getppid()}/fd", os.R_OK):
        return True
    path = procfs.file_at("self", descriptor)
    return any(path in procfs.open_files(pid) for pid in procfs.all_pids() if pid != os.getpid())


def is_named_pipe(path: str | None) -> bool:
    """Links are not followed, so /dev/stdin and /dev/fd/63 do not count."""
    with suppress(OSError, ValueError):
        return stat.S_ISFIFO(os.lstat(path or "").st_mode)
    return False
