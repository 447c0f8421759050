"""Who descends from whom, cheaply enough to ask many times a second."""

import time

from yurt.base import procfs

_FRESH_SECONDS = 0.02


class ProcessTree:
    """Reads only the processes that are new. An orphan stays below its former ancestors."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}
        self._read_at = 0.0

    def below(self, ancestor: int, *, without: frozenset[int] = frozenset()) -> list[int]:
        """The descendants of a process, less those of the processes in `without`."""
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            self.refresh()
        found = list(self._children.get(ancestor, ()))
        for pid in found:
            found += () if pid in without else self._children.get(pid, ())
        return found

    def refresh(self) -> None:
        known, live = self._parents, set(procfs.all_pids())
        self._parents, self._children = {}, {}
        for pid in live:
            parent = known[pid] if pid in known else procfs.parent_of(pid)
            while parent not in live and parent in known:
                parent = known[parent]
            self._parents[pid] = parent
            self._children.setdefault(parent, []).append(pid)
        self._read_at = time.monotonic()
