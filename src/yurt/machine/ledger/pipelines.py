"""Finds commands that are joined by pipes, and so can only finish together."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from yurt.base import procfs
from yurt.base.streams.descriptors import one_way_descriptors, pipes_among
from yurt.policy.capacity.accounts import Account, Pipes, RunHolder


def own_pipes() -> Pipes:
    return pipes_among(one_way_descriptors())


class Pipeline:
    """The pipes that feed this process, and those that it feeds, also through other programs.

    Commands that only write to the same pipe, as under `make -j | tee`, are not joined.
    """

    def __init__(self, pipes: Pipes) -> None:
        self._read, self._written = self._upstream, self._downstream = pipes
        self._known: set[int] = set()  # The pipes that there were at the last trace.

    def holders_among(self, accounts: Iterable[Account]) -> list[Account]:
        """The accounts with grants whose commands are in this pipeline, as far as it is traced."""
        return [
            account
            for account, (read, written) in _pipes_of_holders(accounts)
            if self._upstream & written or self._downstream & read
        ]

    def trace_new(self, accounts: Iterable[Account]) -> bool:
        """Trace again if a holder that could be joined has pipes that are new. True if so.

        A trace reads much of /proc, so call this outside any transaction.
        """
        for _, (read, written) in _pipes_of_holders(accounts):
            could_join = (read and self._written) or (written and self._read)
            if could_join and not self._known >= read | written:
                self._known |= self._trace() | read | written
                return True
        return False

    def _trace(self) -> set[int]:
        """Follow the pipes of this session both ways. Gives all that were seen."""
        links, seen = set(), set[int]()
        for pid in procfs.all_pids():
            with suppress(OSError):
                if os.getsid(pid) == os.getsid(0):
                    sources, outputs = pipes_among(one_way_descriptors(pid))
                    links |= {(source, output) for source in sources for output in outputs}
                    seen |= sources | outputs
        # Ignore a parent that has both our input and our output: it passes no data between them.
        links -= {(source, output) for source in self._read for output in self._written}
        self._upstream = _reached(self._read, {(output, source) for source, output in links})
        self._downstream = _reached(self._written, links)
        return seen


def _pipes_of_holders(accounts: Iterable[Account]) -> Iterator[tuple[Account, Pipes]]:
    for account in accounts:
        if account.grants and isinstance(account.holder, RunHolder):
            yield account, account.holder.pipes


def _reached(found: set[int], links: set[tuple[int, int]]) -> set[int]:
    while more := {to for source, to in links if source in found} - found:
        found = found | more
    return found
