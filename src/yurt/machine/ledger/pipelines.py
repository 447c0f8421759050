"""Finds commands that are joined by pipes, and so can only finish together."""

import os
import stat
from contextlib import suppress

from msgspec import Struct

from yurt.policy.capacity.accounts import Account


class Descriptor(Struct, frozen=True):
    number: int
    facts: os.stat_result
    writes: bool


def one_way_descriptors(pid: int | str = "self") -> list[Descriptor]:
    """Those that a process would hand on, less a pipe of which it has both ends, like make's."""
    found = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError), open(f"/proc/{pid}/fdinfo/{name}") as info:
            flags = int(info.read().partition("flags:")[2].split()[0], 8)
            mode = flags & os.O_ACCMODE
            if not flags & os.O_CLOEXEC and mode != os.O_RDWR:
                facts = os.stat(f"/proc/{pid}/fd/{name}")
                found.append(Descriptor(int(name), facts, mode == os.O_WRONLY))
    read, written = _pipes(found)
    return [each for each in found if each.facts.st_ino not in read & written]


def own_pipes() -> tuple[list[int], list[int]]:
    """The inodes of the pipes that this process was given to read, and to write."""
    read, written = _pipes(one_way_descriptors())
    return sorted(read), sorted(written)


class Pipeline:
    """The pipes that feed this process, and those that it feeds, also through other programs.

    Commands that only write to the same pipe, as under `make -j | tee`, are not joined.
    """

    def __init__(self, pipes: tuple[list[int], list[int]]) -> None:
        read, written, links = set(pipes[0]), set(pipes[1]), set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if os.getsid(int(pid)) == os.getsid(0):
                    sources, outputs = _pipes(one_way_descriptors(pid))
                    links |= {(source, output) for source in sources for output in outputs}
        # A shell or make that has the same pipes is no way from one of its children to another.
        links = {link for link in links if not (link[0] in read and link[1] in written)}
        self._upstream = _reached(read, {(output, source) for source, output in links})
        self._downstream = _reached(written, links)

    def includes(self, account: Account) -> bool:
        read, written = account.pipes
        return not (self._upstream.isdisjoint(written) and self._downstream.isdisjoint(read))


def _reached(start: set[int], links: set[tuple[int, int]]) -> set[int]:
    found = set(start)
    while more := {to for source, to in links if source in found} - found:
        found |= more
    return found


def _pipes(descriptors: list[Descriptor]) -> tuple[set[int], set[int]]:
    pipes = [each for each in descriptors if stat.S_ISFIFO(each.facts.st_mode)]
    return (
        {each.facts.st_ino for each in pipes if not each.writes},
        {each.facts.st_ino for each in pipes if each.writes},
    )
