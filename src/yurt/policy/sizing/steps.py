"""The sizes of a build's steps, their order, and what follows when one is killed for memory.

A compiler needs nearly the same each time, and running one again is safe. So margins are far
thinner than for jobs: a few percent decide whether a second step fits beside a large one.
"""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from yurt.base.units import MIB, whole_mib
from yurt.model.resources import Resources
from yurt.policy.sizing.forecast import Sample
from yurt.policy.sizing.growth import next_size
from yurt.policy.sizing.jobs import AUTO_GUESS
from yurt.policy.sizing.values import Measurement

SAMPLES_KEPT = 3
SIMILAR_KEPT = 8
MARGIN = 1.01
GROWTH = 1.4
KILLS_AT_ONE_SIZE = 2  # How often a step may give way to another before it gets more.
NEARLY_ALL = 0.9
PLENTY = 4  # A capacity of so many times its size gives a step all the idle cores again.
TINY_BYTES, TINY_SECONDS = 32 * MIB, 0.1
TINY_STEPS_MANAGED = 6  # How many a build measures before the rest may go unmanaged.
OUTGROWN_BYTES, OUTGROWN_SECONDS = 128 * MIB, 2.0
UNMANAGED_ROOM = 256 * MIB  # Room for each, since they are looked at only ten times a second.
_LEAST_SCALE, _MOST_SCALE = 1 / 8, 4
_WEIGHT_PER_DOUBLING = 1 / 3
_INCLUDED = MIB  # What a source's headers are taken to add to its size.


class Estimate(Struct, frozen=True):
    memory: int
    seconds: float


class StepHistory(Struct, kw_only=True, omit_defaults=True):
    """What is known of one step."""

    samples: list[Sample] = []
    runs: int = 0
    too_small: int = 0  # The highest peak at which it was killed since its last success.
    tokens: int | None = None  # The tokens of the step's own jobserver at its last success.
    reached: int = 0  # Its highest peak when a build's end cut it short, since its last success.

    def learn_success(self, sample: Sample) -> None:
        self.samples = [*self.samples[1 - SAMPLES_KEPT :], sample]
        self.too_small = self.reached = 0
        self.runs += 1

    def estimate(self) -> Estimate | None:
        if not (self.samples or self.too_small):
            return None
        peak = max((sample.peak for sample in self.samples), default=0)
        seconds = self.samples[-1].seconds if self.samples else 1.0
        return Estimate(with_margin(max(peak, GROWTH * self.too_small)), seconds)


class Similar(Struct):
    """Recent steps by kind, and by the power of two that their input's size is near."""

    samples: dict[str, dict[int, list[Sample]]] = {}

    def learn(self, kind: str, sample: Sample) -> None:
        alike = self.samples.setdefault(kind, {}).setdefault(magnitude(sample.input_bytes), [])
        alike[:] = [*alike[1 - SIMILAR_KEPT :], sample]

    def estimate(self, kind: str, input_bytes: int | None) -> Estimate | None:
        """The mean, since too low a guess costs only a young step, and too high a one a core.

        A source's size says little of what it includes, so steps of other sizes count too.
        """
        if not (by_size := self.samples.get(kind)):
            return None
        own, peak, seconds, count = magnitude(input_bytes), 0.0, 0.0, 0.0
        for other, alike in by_size.items():
            weight = _WEIGHT_PER_DOUBLING ** abs(other - own)
            peak += weight * _scale(other, own, _INCLUDED) * sum([it.peak for it in alike])
            seconds += weight * _scale(other, own, 0) * sum([it.seconds for it in alike])
            count += weight * len(alike)
        return Estimate(with_margin(peak / count), seconds / count)


def _scale(known: int, wanted: int, included: int) -> float:
    """How many times as large one input is as another, by their magnitudes."""
    if not (known and wanted):
        return 1.0
    return min(max((2.0**wanted + included) / (2.0**known + included), _LEAST_SCALE), _MOST_SCALE)


def magnitude(input_bytes: int | None) -> int:
    return (input_bytes or 0).bit_length()


def with_margin(peak: float) -> int:
    return whole_mib(peak * MARGIN + MIB)


def first_estimate(capacity: Resources, input_bytes: int | None) -> Estimate:
    """A guess with nothing to go by: small enough for every core to start one."""
    memory = min(AUTO_GUESS, capacity.memory / (capacity.cpu + 1))
    return Estimate(whole_mib(memory), 1 + (input_bytes or 0) / MIB)


def priority(estimate: Estimate, capacity: Resources) -> float:
    """Rank by time and share of the machine, since small, short steps can fill gaps later."""
    return estimate.seconds * max(estimate.memory / capacity.memory, 1 / capacity.cpu)


def headroom(capacity: int) -> int:
    return min(capacity // 50, 512 * MIB)


class Rerun(Enum):
    """How a step that was killed for memory runs again."""

    SIZED = auto()  # Beside others, with the reservation that is given.
    ALONE = auto()
    WHEN_FREED = auto()  # Alone, once other programs hold less memory than now.
    NEVER = auto()


class AfterKill(Struct, frozen=True):
    rerun: Rerun
    memory: int
    tokens: int | None


def after_kill(
    killed: Measurement,
    *,
    kills: int,
    tokens: int | None,
    has_threads: bool,
    room: int,
    most_room: int,
    largest: int,
    capacity: Resources,
) -> AfterKill:
    """Try more memory, then running alone, then fewer threads, then a moment with more room.

    `room` is what a step could reach now, and `most_room` the most that it has been in this build.
    """
    if size := _size_after_kill(killed.memory, killed.peak or 0, kills, room, largest):
        return AfterKill(Rerun.ALONE if size == largest else Rerun.SIZED, size, tokens)
    if has_threads and tokens != 0:
        # Cut it to a quarter of its threads, of which it has one more than it has tokens.
        threads = int(capacity.cpu) if tokens is None else tokens + 1
        return AfterKill(Rerun.ALONE, largest, max(0, threads // 4 - 1))
    rerun = Rerun.WHEN_FREED if is_worth_another_try(most_room, room) else Rerun.NEVER
    return AfterKill(rerun, largest, tokens)


def _size_after_kill(reserved: int, peak: int, kills: int, room: int, capacity: int) -> int | None:
    """The next reservation, or None if the step had all the `room` that there is.

    Reserving the whole capacity is how a step gets to run alone.
    """
    if reserved >= capacity or peak >= room:
        return None
    if peak <= reserved and kills <= KILLS_AT_ONE_SIZE:
        return reserved
    size = whole_mib(next_size(max(peak, reserved), factor=GROWTH))
    return capacity if size >= NEARLY_ALL * room else size


def share_tokens(spare_cores: int, limits: Sequence[int | None]) -> list[int]:
    """Share evenly, within each limit. The first steps get what does not divide."""
    shares = [0] * len(limits)
    while spare_cores > 0:
        takers = [n for n, limit in enumerate(limits) if limit is None or shares[n] < limit]
        for number in takers[:spare_cores]:
            shares[number] += 1
        spare_cores = spare_cores - len(takers) if takers else 0
    return shares


def is_tiny(memory: int, seconds: float) -> bool:
    return memory <= TINY_BYTES and seconds <= TINY_SECONDS


def own_seconds(memory: int, seconds: float, cpu_seconds: float | None) -> float:
    """A step's time. A tiny one's is its CPU time, or none would be tiny on a busy machine."""
    if cpu_seconds is not None and is_tiny(memory, cpu_seconds) and seconds <= OUTGROWN_SECONDS:
        return min(seconds, cpu_seconds)
    return seconds


def has_outgrown(memory: int, cpu_seconds: float) -> bool:
    """Whether a step that was taken for tiny, and left unmanaged, is tiny no more."""
    return memory > OUTGROWN_BYTES or cpu_seconds > OUTGROWN_SECONDS


def has_room_for_unmanaged(count: int, free_memory: int) -> bool:
    return free_memory >= (count + 1) * UNMANAGED_ROOM


def is_worth_another_try(room: int, room_at_kill: int) -> bool:
    """Whether enough has been freed since a step ran out of memory alone."""
    return room >= room_at_kill / NEARLY_ALL + 16 * MIB
