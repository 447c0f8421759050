"""Work that grows with a run or a project: done in a thread, and repeated only when it must be."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from yurt.store.store import Store

T = TypeVar("T")
MOST_KEPT = 32
SLOW_SECONDS = 0.25  # Work that takes less is repeated for each request.
REST = 10  # Slower work is repeated only after this many times its own length.


class Answer(Struct, Generic[T], frozen=True):
    value: T
    began: float
    seconds: float  # The CPU time that it took.
    as_of: float | None = None  # When it was worked out, if it may be out of date.


class Memo:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = OrderedDict[Hashable, Answer[Any]]()
        self._under_way: dict[Hashable, asyncio.Task[Answer[Any]]] = {}

    async def get(
        self, key: Hashable, work: Callable[[Store], T], *, is_final: bool = False
    ) -> Answer[T]:
        """The result of `work`. Once slow work has an answer, nobody waits for a newer one."""
        entry = self._entries.get(key)
        if not entry or not (is_final or entry.seconds > SLOW_SECONDS):
            return await asyncio.shield(self._start(key, work))
        self._entries.move_to_end(key)
        if is_final:
            return entry
        if not 0 <= time.time() - entry.began < (REST + 1) * entry.seconds:
            self._start(key, work)
        return replace(entry, as_of=entry.began)

    def _start(self, key: Hashable, work: Callable[[Store], object]) -> asyncio.Task[Answer[Any]]:
        def finish(task: asyncio.Task[Answer[Any]]) -> None:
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

    def _do(self, work: Callable[[Store], object]) -> Answer[Any]:
        began, cpu = time.time(), time.thread_time()
        with Store(self._folder) as store:  # A connection belongs to one thread.
            return Answer(work(store), began, time.thread_time() - cpu)
