"""Finds commands that are joined by pipes, and so can only finish together."""

import os
from collections.abc import Mapping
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
        for pid in procfs.all_pids():
            with suppress(OSError):
                if os.getsid(pid) == os.getsid(0):
                    sources, outputs = pipes_among(one_way_descriptors(pid))
                    links |= {(source, output) for source in sources for output in outputs}
        # Ignore a parent that has both our input and our output: it passes no data between them.
        links -= {(source, output) for source in self._read for output in self._written}
        self._upstream = _reached(self._read, {(output, source) for source, output in links})
        self._downstream = _reached(self._written, links)


def _reached(found: set[int], links: set[tuple[int, int]]) -> set[int]:
    while more := {to for source, to in links if source in found} - found:
        found = found | more
    return found
