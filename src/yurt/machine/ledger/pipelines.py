"""Finds commands that are joined by pipes, and so can only finish together."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from yurt.policy.capacity.accounts import Account, Pipes, RunHolder


class Descriptor(Struct, frozen=True):
    number: int
    facts: os.stat_result
    writes: bool


def one_way_descriptors(pid: int | str = "self") -> list[Descriptor]:
    """The descriptors that a child inherits, less a pipe with both ends open, like make's."""
    found = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError), open(f"/proc/{pid}/fdinfo/{name}") as info:
            flags = int(info.read().partition("flags:")[2].split()[0], 8)
            mode = flags & os.O_ACCMODE
            if not flags & os.O_CLOEXEC and mode != os.O_RDWR:
                facts = os.stat(f"/proc/{pid}/fd/{name}")
                found.append(Descriptor(int(name), facts, mode == os.O_WRONLY))
    read, written = _pipes(found)
    return [descriptor for descriptor in found if descriptor.facts.st_ino not in read & written]


def own_pipes() -> Pipes:
    return _pipes(one_way_descriptors())


class Pipeline:
    """The pipes that feed this process, and those that it feeds, also through other programs.

    Commands that only write to the same pipe, as under `make -j | tee`, are not joined.
    """

    def __init__(self, pipes: Pipes) -> None:
        self.has_pipes = any(pipes)
        self._read, self._written = self._upstream, self._downstream = pipes
        self._traced_for: set[str] = set()

    def holders_among(self, accounts: Mapping[str, Account]) -> list[Account]:
        """The accounts with grants whose commands are in this pipeline."""
        if not self.has_pipes:
            return []
        piped = {
            owner: account.holder.pipes
            for owner, account in accounts.items()
            if account.grants and isinstance(account.holder, RunHolder)
            if any(account.holder.pipes)
        }
        if piped.keys() - self._traced_for:
            self._traced_for = set(piped)
            self._trace()
        return [
            accounts[owner]
            for owner, (read, written) in piped.items()
            if self._upstream & written or self._downstream & read
        ]

    def _trace(self) -> None:
        links = set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if os.getsid(int(pid)) == os.getsid(0):
                    sources, outputs = _pipes(one_way_descriptors(pid))
                    links |= {(source, output) for source in sources for output in outputs}
        # Ignore a parent that has both our input and our output: it passes no data between them.
        links -= {(source, output) for source in self._read for output in self._written}
        self._upstream = _reached(self._read, {(output, source) for source, output in links})
        self._downstream = _reached(self._written, links)


def _reached(found: frozenset[int], links: set[tuple[int, int]]) -> frozenset[int]:
    while more := {to for source, to in links if source in found} - found:
        found |= more
    return found


def _pipes(descriptors: list[Descriptor]) -> Pipes:
    pipes = [pipe for pipe in descriptors if stat.S_ISFIFO(pipe.facts.st_mode)]
    return (
        frozenset(pipe.facts.st_ino for pipe in pipes if not pipe.writes),
        frozenset(pipe.facts.st_ino for pipe in pipes if pipe.writes),
    )
