"""Work that grows with a run or a project: done in a thread, and repeated only when it must be."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from yurt.store.store import Store

T = TypeVar("T")
MOST_KEPT = 32
SLOW_SECONDS = 0.25  # Work that takes less is repeated for each request.
REST = 10  # Slower work is repeated only after this many times its own length.


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T
    as_of: float | None = None  # When it was worked out, if it may be out of date.


@dataclass(frozen=True)
class _Result:
    value: Any
    began: float
    seconds: float


class Memo:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = OrderedDict[Hashable, _Result]()
        self._under_way: dict[Hashable, asyncio.Task[_Result]] = {}

    async def get(
        self, key: Hashable, work: Callable[[Store], T], *, is_final: bool = False
    ) -> Answer[T]:
        """Once slow work has an answer, nobody waits for a newer one."""
        entry = self._entries.get(key)
        if not entry or not (is_final or entry.seconds > SLOW_SECONDS):
            return Answer((await asyncio.shield(self._start(key, work))).value)
        self._entries.move_to_end(key)
        if is_final:
            return Answer(entry.value)
        if not 0 <= time.time() - entry.began < (REST + 1) * entry.seconds:
            self._start(key, work)
        return Answer(entry.value, entry.began)

    def _start(self, key: Hashable, work: Callable[[Store], object]) -> asyncio.Task[_Result]:
        def finish(task: asyncio.Task[_Result]) -> None:
            del self._under_way[key]
            self._entries.pop(key, None)  # After a failure, the next request hears of it.
            if not task.cancelled() and not task.exception():
                self._entries[key] = task.result()
            if len(self._entries) > MOST_KEPT:
                self._entries.popitem(last=False)

        if key not in self._under_way:
            self._under_way[key] = asyncio.create_task(asyncio.to_thread(self._do, work))
            self._under_way[key].add_done_callback(finish)
        return self._under_way[key]

    def _do(self, work: Callable[[Store], object]) -> _Result:
        began, cpu = time.time(), time.thread_time()
        with Store(self._folder) as store:  # A connection belongs to one thread.
            return _Result(work(store), began, time.thread_time() - cpu)
