"""Finds commands that are joined by pipes, and so can only finish together."""

import os
import stat
from contextlib import suppress

from yurt.policy.accounts import Account


def own_pipes() -> tuple[int, int]:
    """The inodes of this process's stdin and stdout; 0 for one that is no pipe."""
    return _pipe_at(0), _pipe_at(1)


class Pipeline:
    """The pipes that feed this process, and those that it feeds, also through other programs.

    Commands that only write to the same pipe, as under `make -j | tee`, are not joined.
    """

    def __init__(self, pipes: tuple[int, int]) -> None:
        links = set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if os.getsid(int(pid)) == os.getsid(0):
                    links.add((_pipe_at(f"/proc/{pid}/fd/0"), _pipe_at(f"/proc/{pid}/fd/1")))
        # A shell or make that has both of our pipes is no way from one of its children to another.
        links = {link for link in links if all(link) and link != pipes}
        self._upstream = _reached(pipes[0], {(output, source) for source, output in links})
        self._downstream = _reached(pipes[1], links)

    def includes(self, account: Account) -> bool:
        stdin, stdout = account.pipes
        return stdout in self._upstream or stdin in self._downstream


def _reached(start: int, links: set[tuple[int, int]]) -> set[int]:
    found = {start} - {0}
    while more := {to for source, to in links if source in found} - found:
        found |= more
    return found


def _pipe_at(where: int | str) -> int:
    with suppress(OSError):
        if stat.S_ISFIFO((facts := os.stat(where)).st_mode):
            return facts.st_ino
    return 0
