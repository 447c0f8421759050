"""The size of one running worker: it watches the worker's use, and asks for more.

The kernel's limit is the declared size at first, since runtimes size their heaps by it. Once half
is in use, the limit runs ahead of the size by a loan, which covers the time that yurt takes to act.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from yurt.base.ticks import call_within
from yurt.base.units import GIB, MIB, whole_mib
from yurt.model.results import MemoryHold, Resize
from yurt.model.states import Outcome
from yurt.model.worker import Ending, GrowthTerms, Worker
from yurt.policy.capacity.growth import LIKELY_GROWTH

FASTEST_GROWTH = 4 * GIB  # In a second.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.01, 0.1
LEAST_STEP = 4 * MIB
_FACTOR, _USUAL_STEP = 1.25, 16 * MIB
_FIRST_GUESS = 32 * MIB  # What a worker with no history may use before it has to ask.
_LEAST_LOAN, _MOST_LOAN = 48 * MIB, 512 * MIB
_STEADY_SECONDS, _SIGNAL_SECONDS = 0.2, 2.0
_LEAST_LIKELY_PEAK = 384 * MIB  # Of a worker with no history.
_MOST_LOOKING = 0.2  # The share of yurt's time that one worker may take, where a look is slow.
_log = logging.getLogger(__name__)


class Holdable(Protocol):
    """The processes of a running worker."""

    def unreclaimable(self) -> int:
        """Their memory right now, less the page cache."""

    def set_memory_limit(self, limit: int, brake: int | None) -> None:
        """The kernel kills at `limit`, and slows them down above `brake` where it can."""

    def has_brake(self) -> bool:
        """Whether the kernel slows them down before their first limit."""

    def waits_for_children(self) -> bool:
        """Whether it has started processes that have sizes of their own."""

    def freeze(self) -> None: ...

    def thaw(self) -> None: ...

    def is_told_to_end(self) -> bool: ...

    def can_page_out(self) -> bool: ...

    async def page_out(self) -> None: ...

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None: ...


class GrowingSizes:
    """Those of all the workers that one process runs."""

    def __init__(self) -> None:
        self.all: list[GrowingSize] = []
        self.free = 0  # As the ledger last had it.
        self.has_request = False
        #: Set by whoever answers requests.
        self.on_request: Callable[[], None] = lambda: None

    def request(self) -> None:
        self.has_request = True
        self.on_request()


def first_brake(worker: Worker) -> int | None:
    """A brake just below the limit gives yurt the time to raise that."""
    return worker.limit * 7 // 8 if worker.growth and not worker.elastic else None


def pause_for(distance: int) -> float:
    """The seconds until the next look at a worker that is so many bytes from doing harm."""
    return min(max(distance / FASTEST_GROWTH, SHORTEST_PAUSE), LONGEST_PAUSE)


class GrowingSize:
    def __init__(
        self, worker: Worker, terms: GrowthTerms, processes: Holdable, sizes: GrowingSizes
    ) -> None:
        self.terms, self.is_auto, self.processes = terms, worker.elastic, processes
        self.size = self.reserved = worker.memory
        if terms.is_adopted or (self.is_auto and terms.is_guess):
            self.size = 0 if terms.is_adopted else min(self.size, _FIRST_GUESS)
        self.used = 0
        self.growth: list[Resize] = []
        self.holds: list[MemoryHold] = []
        self.held_since: float | None = None
        self.paged_out = 0  # The part of its size that it gave up by going to swap.
        self.has_news = False  # It has grown, been held or gone on, and nobody has been told.
        self._id, self._sizes = worker.id, sizes
        self._loop = asyncio.get_running_loop()
        self._began = self.rose_at = self._loop.time()
        self._highest, self._spare, self._free = 0, sizes.free, sizes.free
        self._has_loan, self._is_braked, self._limits = False, False, (worker.limit, 0)
        self._is_frozen, self._excused_until, self._held_at = False, 0.0, 0
        self._paging: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, began: float) -> None:
        self._began = began
        self._sizes.all.append(self)
        self._look()

    def close(self) -> None:
        """The worker is ending, and gets no more memory."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._sizes.all.remove(self)
            if not self.is_auto:  # At its brake, it could not even tidy up.
                self.processes.set_memory_limit(self._limits[0], None)
            self._go_on()

    def complete(self, ending: Ending) -> None:
        self.close()
        peak = min(whole_mib(ending.peak_bytes or 0), self.terms.cap)
        # It may have ended on its loan, before it could be given that.
        if ending.outcome in (Outcome.OK, Outcome.OOM) and peak > self.size and not self.is_auto:
            self.growth.append(Resize(self._age(), self.size, peak))
        ending.growth, ending.holds = self.growth, self.holds

    # For the ledger

    @property
    def committed(self) -> int:
        return max(self.size - self.paged_out, self.used)

    @property
    def shortfall(self) -> int:
        """The least that it must be given to go on, or 0."""
        if not (self.used > self.size or self.held_since) or self.size >= self.terms.cap:
            return 0
        return self._up_to(max(self.used, self.size) + LEAST_STEP)

    @property
    def wish(self) -> int:
        size = max(self.used, self.size)
        expected = 0 if self.terms.is_guess else self.reserved
        return self._up_to(whole_mib(max(size * _FACTOR, size + _USUAL_STEP, expected)))

    @property
    def likely_peak(self) -> int:
        is_steady = self._loop.time() - self.rose_at > _STEADY_SECONDS
        if is_steady and self.processes.waits_for_children():
            return self.size
        if self.terms.is_guess:
            return min(self.terms.cap, max(LIKELY_GROWTH * self.size, _LEAST_LIKELY_PEAK))
        if self.is_auto and self._highest <= self.reserved:
            return self.reserved
        return min(self.terms.cap, LIKELY_GROWTH * self.size)

    @property
    def held_seconds(self) -> float:
        now = self._loop.time()
        return sum(hold.seconds or 0.0 for hold in self.holds) + now - (self.held_since or now)

    @property
    def is_catching_up(self) -> bool:
        if not self.holds:
            return False
        worked = self._age() - self.held_seconds
        return self._loop.time() - self.rose_at < max(_STEADY_SECONDS, worked / 10)

    @property
    def is_runaway(self) -> bool:
        """A hold does not stop what a process takes inside one system call, such as a read."""
        return bool(self.held_since) and self.used > self._held_at + _LEAST_LOAN

    @property
    def is_paging(self) -> bool:
        return bool(self._paging and not self._paging.done())

    @property
    def may_page_out(self) -> bool:
        return bool(self.held_since and not self._paging and self.processes.can_page_out())

    def _up_to(self, size: int) -> int:
        return max(1, min(size, self.terms.cap) - self.committed)

    # The ledger's answers

    def grow(self, extra: int) -> None:
        size = min((self.committed + extra) // MIB * MIB, self.terms.cap)
        _log.debug("%s uses %d, and grows from %d to %d", self._id, self.used, self.size, size)
        if not self.is_auto:
            self.growth.append(Resize(self._age(), self.size, size))
            self.has_news = True
        self.size, self.paged_out, self._paging = size, 0, None
        self._set_limits()
        self._go_on()

    def hold(self) -> None:
        """Call inside a transaction, or a nested yurt may be stopped with the store's lock."""
        is_excused = self._loop.time() < self._excused_until
        if self._is_frozen or (is_excused and self.used < self._held_at + 2 * LEAST_STEP):
            return
        self._is_frozen = True
        self.processes.freeze()
        if not self.held_since:
            _log.debug("%s uses %d, and is held", self._id, self.used)
            self.held_since, self.has_news, self._held_at = self._loop.time(), True, self.used
            self.holds.append(MemoryHold(self._age()))

    def trim(self, least: int = 0) -> None:
        """Give up what an `auto` worker does not use."""
        if self.is_auto and not self.shortfall:
            self.size = min(self.size, max(least, whole_mib(self.used * 1.05) + LEAST_STEP))

    def expect(self, spare: int, free: int) -> None:
        """`spare` is what it would be given at once, of the memory that is `free`."""
        self._spare, self._free = spare, free
        self._set_limits()

    def page_out(self) -> None:
        async def page_out() -> None:
            await self.processes.page_out()
            if self.held_since:
                self.used = self.processes.unreclaimable()
                self.paged_out = max(0, self.size - self.used)
            self._sizes.request()

        _log.debug("%s is paged out", self._id)
        self._paging = asyncio.create_task(page_out())

    def excuse(self) -> None:
        """Let it act on a signal, for which a moment and a little more memory must do."""
        self._excused_until = self._loop.time() + _SIGNAL_SECONDS
        self._go_on()

    def _go_on(self) -> None:
        if self.held_since:
            self.holds[-1].seconds = round(self._loop.time() - self.held_since, 3)
            self.held_since, self.has_news = None, True
            self._is_frozen, self.rose_at = False, self._loop.time()
            if self._is_braked:
                self._is_braked = False
                self.processes.set_memory_limit(self._limits[0], None)
            self.processes.thaw()
            if self._timer:  # The next look was planned for a worker that stood still.
                self._look_within(SHORTEST_PAUSE)

    def _brake_auto(self) -> None:
        """An `auto` worker has a brake only while it is held, since Node sizes its heap by one."""
        if self.is_auto and not self._is_braked:
            self._is_braked = True
            self.processes.set_memory_limit(self._limits[0], self.used + LEAST_STEP)

    def _age(self) -> float:
        return round(self._loop.time() - self._began, 3)

    # Watching

    def _look(self) -> None:
        began = self._loop.time()
        before, self.used = self.used, self.processes.unreclaimable()
        least_pause = min((self._loop.time() - began) / _MOST_LOOKING, LONGEST_PAUSE)
        if self.used > 1.02 * self._highest + MIB:
            self._highest, self.rose_at = self.used, self._loop.time()
        if self.held_since:
            if self.processes.is_told_to_end():
                self.excuse()
            elif self.used > before:  # A process was missed, or is inside one long call.
                self._is_frozen = False
                self._brake_auto()
                self._sizes.request()
        elif self.shortfall:
            self._sizes.request()
        if not (self._has_loan or self.is_auto) and self.used > self.size / 2:
            self._has_loan = True
            self._set_limits()
            self._sizes.request()  # The answer says how much there is to lend.
        self._look_within(max(self._pause(), least_pause))

    def _look_within(self, pause: float) -> None:
        if self._timer:
            self._timer.cancel()
        # First in its tick, so that the worker's sample can do with the same reading.
        self._timer = call_within(self._loop, pause, self._look, is_first=True)

    def _pause(self) -> float:
        if self.held_since:
            is_rising = self._loop.time() - max(self.rose_at, self.held_since) < _STEADY_SECONDS
            return SHORTEST_PAUSE if is_rising else LONGEST_PAUSE
        if self.size >= self.terms.cap:
            return LONGEST_PAUSE
        if self._has_loan or self.is_auto:
            return pause_for(self.size + min(self._spare, _MOST_LOAN) - self.used + _LEAST_LOAN)
        if self.processes.has_brake():
            return LONGEST_PAUSE
        return pause_for((self.size - self.used) // 2)

    def _set_limits(self) -> None:
        """An `auto` worker's limit is its cap all along."""
        if not self._has_loan:
            return
        brake = self.size + min(max(self._spare, 2 * LEAST_STEP), _MOST_LOAN)
        loan = min(max(self._free, _LEAST_LOAN), _MOST_LOAN)
        limit = min(whole_mib(max(self.size + loan, brake * 8 / 7)), self.terms.cap)
        old_limit, old_brake = self._limits
        limit = max(limit, old_limit)
        # To lower a brake, the kernel drops page cache, so that is worth it only for much.
        if limit > old_limit or not old_brake - _LEAST_LOAN <= brake <= old_brake:
            self._limits = limit, brake
            self.processes.set_memory_limit(limit, brake if brake < limit else None)
