"""Keeps the tasks that serve one job after another, and hands them to jobs that wait."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from yurt.engines.nomad.task.task import Task
from yurt.model.reasons import startup
from yurt.model.reasons.reason import Reason, Why
from yurt.model.starting import Waiting
from yurt.model.worker import Worker
from yurt.policy.jobs import reuse

IDLE_SECONDS = 3.0
LONGEST_SERVICE = 300.0  # Then its room goes back to Nomad, so that other runs get their turn.
REVIEW_SECONDS = 0.25
HANDOVER_SECONDS = 2.5  # By then Nomad has given a worker's room to another, if it is going to.


@dataclass(eq=False)
class _Waiter:
    worker: Worker
    waiting: Waiting
    given: asyncio.Future["Warm"]


@dataclass(eq=False)
class Warm:
    """A task, and the worker whose size it has."""

    task: Task
    sized: Worker
    kind: "_Kind"
    opening: asyncio.Task[None] | None = None
    opened: float = field(default_factory=time.monotonic)
    since: float | None = None  # When it became idle, or its job began.


@dataclass(eq=False)
class _Kind:
    """The jobs that could share a task, if its size suited them."""

    waiting: list[_Waiter] = field(default_factory=list)
    opening: list[Warm] = field(default_factory=list)
    busy: list[Warm] = field(default_factory=list)
    idle: list[Warm] = field(default_factory=list)
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    overhead: float = math.inf  # The least seen, since more workers would only add to the rest.


class WarmWorkers:
    def __init__(
        self,
        new_task: Callable[[Worker], Task],
        open_task: Callable[[Task, Worker, Waiting], Awaitable[None]],
        release: Callable[[Task], None],
        is_room_wanted: Callable[[], bool],
    ) -> None:
        self._new_task, self._open_task, self._release = new_task, open_task, release
        self._is_room_wanted = is_room_wanted
        self._kinds: dict[Hashable, _Kind] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._withdrawn: set[asyncio.Task[None]] = set()
        self._has_lacked_room = False
        self._made_way = -math.inf  # When the largest worker last left for a job that lacked room.

    async def take(self, key: Hashable, worker: Worker, waiting: Waiting) -> Warm:
        kind = self._kinds.setdefault(key, _Kind())
        waiter = _Waiter(worker, waiting, asyncio.get_running_loop().create_future())
        kind.waiting.append(waiter)
        self._review_in(0)
        try:
            return await waiter.given
        except asyncio.CancelledError:
            if not waiter.given.cancelled() and not waiter.given.exception():
                self.retire(waiter.given.result())
            self._review_in(0)
            raise

    def began(self, warm: Warm) -> None:
        warm.since = time.monotonic()

    def give_back(self, warm: Warm, seconds: float, overhead: float, *, is_clean: bool) -> None:
        kind, now = warm.kind, time.monotonic()
        kind.overhead = min(kind.overhead, overhead)
        kind.recent.append(seconds)
        if not is_clean or now - warm.opened > LONGEST_SERVICE:
            self.retire(warm)
            return
        kind.busy.remove(warm)
        kind.idle.append(warm)
        warm.since = now
        self._review_in(0)

    def retire(self, warm: Warm) -> None:
        warm.kind.busy.remove(warm)
        self._release(warm.task)
        self._review_in(0)

    async def close(self) -> None:
        """Busy ones stay, for `--resume`."""
        if self._timer:
            self._timer.cancel()
        for kind in self._kinds.values():
            for warm in list(kind.opening):
                self._withdraw(warm)
            while kind.idle:
                self._release(kind.idle.pop().task)
        await asyncio.gather(*self._withdrawn, return_exceptions=True)

    def _review_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._review)

    def _review(self) -> None:
        now = time.monotonic()
        for kind in self._kinds.values():
            kind.waiting = [each for each in kind.waiting if not each.given.done()]
            self._hand_out(kind)
        self._free_idle(now)
        least = 0.0
        if now - self._made_way < HANDOVER_SECONDS:
            waiting = [x.worker.memory for kind in self._kinds.values() for x in kind.waiting]
            least = reuse.least_to_offer(waiting, self._placed_sizes())
        for kind in self._kinds.values():
            self._resize(kind, now, least)
            coming = sum(not warm.task.is_blocked for warm in kind.opening)
            for waiter in kind.waiting[coming:]:
                waiter.waiting(startup.NODE)
        if any(kind.waiting or kind.idle for kind in self._kinds.values()):
            self._review_in(REVIEW_SECONDS)

    def _free_idle(self, now: float) -> None:
        is_room_wanted = self._is_room_wanted()
        self._has_lacked_room |= is_room_wanted
        for kind in self._kinds.values():
            for warm in list(kind.idle):
                if is_room_wanted or now - (warm.since or 0) > IDLE_SECONDS:
                    kind.idle.remove(warm)
                    self._release(warm.task)
                    if is_room_wanted and warm.sized.memory >= max(self._placed_sizes(), default=0):
                        self._made_way = now

    def _placed_sizes(self) -> list[int]:
        workers = (each for kind in self._kinds.values() for each in (*kind.opening, *kind.busy))
        return [each.sized.memory for each in workers if each.task.allocation]

    def _hand_out(self, kind: _Kind) -> None:
        fill = reuse.fill_to_go_on(kind.recent, is_room_short=self._has_lacked_room)
        # The one that was used last is the likeliest to hold what a dependent needs.
        for warm in sorted(kind.idle, key=lambda each: (each.task.turn > 0, each.since))[::-1]:
            if waiter := _pop_waiter(kind, warm, fill if warm.task.turn else reuse.LEAST_FILL):
                kind.idle.remove(warm)
                kind.busy.append(warm)
                warm.since = None
                waiter.given.set_result(warm)

    def _resize(self, kind: _Kind, now: float, least: float) -> None:
        overhead = kind.overhead if kind.recent else 0.0
        seconds = reuse.seconds_for_each(
            [each + overhead for each in kind.recent],
            [now - each.since for each in kind.busy if each.since],
        )
        workers = [each.worker for each in kind.waiting if each.worker.memory >= least]
        waiting = [each.memory for each in workers]
        opening, busy = ([each.sized.memory for each in some] for some in (kind.opening, kind.busy))
        changes = reuse.changes(
            waiting, opening, busy, seconds, is_room_short=self._has_lacked_room
        )
        for size, change in changes.items():
            # One that has been placed is nearly paid for, and may yet serve a job.
            unplaced = [x for x in kind.opening if x.sized.memory == size and not x.task.allocation]
            for warm in unplaced[::-1][: max(0, -change)]:
                self._withdraw(warm)
            for _ in range(change):
                first = workers[reuse.next_job(size, waiting) or 0]
                limit = size if first.limit == first.memory else first.limit
                sized = replace(first, memory=size, limit=limit)
                kind.opening.append(warm := Warm(self._new_task(sized), sized, kind))
                warm.opening = asyncio.create_task(self._open(warm))

    def _withdraw(self, warm: Warm) -> None:
        assert warm.opening
        warm.kind.opening.remove(warm)
        warm.task.is_blocked = False
        warm.opening.cancel()
        self._withdrawn.add(warm.opening)
        warm.opening.add_done_callback(self._withdrawn.discard)
        warm.opening.add_done_callback(lambda _: self._release(warm.task))

    async def _open(self, warm: Warm) -> None:
        kind = warm.kind

        def tell(reason: Reason) -> None:
            waiters = [waiter for waiter in kind.waiting if not waiter.given.done()]
            # The task is nobody's until it is open, so the jobs have a node only if all will.
            if len(waiters) > sum(bool(other.task.allocation) for other in kind.opening):
                if reason == startup.PLACED:
                    return
                reason = replace(reason, kind=Why.NODE)
            for waiter in waiters:
                if reuse.suits(warm.sized.memory, waiter.worker.memory):
                    waiter.waiting(reason)

        try:
            await self._open_task(warm.task, warm.sized, tell)
        except Exception as error:
            self._release(warm.task)
            if waiter := _pop_waiter(kind, warm):
                waiter.given.set_exception(error)
        else:
            warm.opened = warm.since = time.monotonic()
            kind.idle.append(warm)
        kind.opening.remove(warm)
        self._review_in(0)


def _pop_waiter(kind: _Kind, warm: Warm, fill: float = reuse.LEAST_FILL) -> _Waiter | None:
    sizes = [0 if each.given.done() else each.worker.memory for each in kind.waiting]
    index = reuse.next_job(warm.sized.memory, sizes, fill)
    return None if index is None else kind.waiting.pop(index)
