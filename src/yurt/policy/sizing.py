"""How much memory a job starts with. Live runs and `sizes replay` both decide here."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct, field

from yurt.policy.forecast import MIN_HEADROOM, Forecaster, Sample
from yurt.spec.units import GIB, MIB, whole_mib

if TYPE_CHECKING:
    from yurt.spec.trace import TraceRow

AUTO_GUESS = 256 * MIB  # What an `auto` job is taken to ask for.
TRACE_GUESS = 4 * GIB  # The same, for a row of a trace with no request.
SHARES_KEPT = 200
SMALLEST_FIRST_SIZE = 128 * MIB
FIRST_RUN_QUANTILE = 0.85
FIRST_RUN_MARGIN = 1.2
RUNS_BEFORE_FALLING = 5
FALL_PER_RUN = 0.95
ADVICE_MARGIN = 1.15


class Peers(Struct):
    """What share of its request each of a project's jobs used on its first run."""

    shares: list[float] = []

    def first_size(self, requested: int) -> float:
        if not self.shares:
            return requested
        share = sorted(self.shares)[int(FIRST_RUN_QUANTILE * len(self.shares))]
        return max(requested * share * FIRST_RUN_MARGIN, min(requested, SMALLEST_FIRST_SIZE))

    def learn(self, peak: int, requested: int) -> None:
        self.shares = [*self.shares[1 - SHARES_KEPT :], peak / requested]


class History(Struct, kw_only=True, omit_defaults=True):
    """What is known of one job's appetite under one declared size (None for `auto`)."""

    declared: int | None = None
    forecaster: Forecaster = field(default_factory=Forecaster)
    runs: int = 0
    cores: list[float] = []  # Used by the last few runs.
    too_small: int = 0  # The largest size that has failed since the last success.
    floor: int = 0  # A size that was reached by growing, and now falls slowly.
    runs_since_growth: int = 0

    @property
    def samples(self) -> list[Sample]:
        return self.forecaster.samples

    @property
    def is_blank(self) -> bool:
        return not (self.samples or self.too_small or self.floor)

    @property
    def outgrew_declared(self) -> bool:
        declared = self.declared or 0
        peaks = (sample.peak for sample in self.samples[-20:])
        return max(self.too_small * 2, self.floor, *peaks) > declared

    def redeclare(self, size: int | None) -> None:
        """Take a size that was advised from this history, and so covers all that it has seen."""
        self.declared, self.too_small = size, 0
        self.floor = self.floor if self.floor == size else 0

    def learn_too_small(self, size: int) -> None:
        """An attempt ran out at `size`. That bounds the need from below, and measures nothing."""
        self.too_small = max(self.too_small, size)

    def learn_success(self, size: int, sample: Sample | None, cores: float | None = None) -> None:
        """An attempt of `size` succeeded. `sample` is None if its peak is unknown."""
        self.runs += 1
        self.runs_since_growth += 1
        # A job that reports a shortage itself may never use what it insists on having.
        peak_explains_growth = sample is not None and sample.peak > 0.9 * self.too_small
        if self.too_small and (self.declared or not peak_explains_growth):
            # A sibling that was already running may succeed below what another found too small.
            reached = size if size >= self.too_small else 2 * self.too_small
            self.floor, self.runs_since_growth = max(self.floor, reached), 0
        elif self.runs_since_growth >= RUNS_BEFORE_FALLING:
            fallen = int(self.floor * FALL_PER_RUN)
            self.floor = fallen if fallen > (self.declared or MIN_HEADROOM) else 0
        self.too_small = 0
        if sample:
            self.forecaster.learn(sample)
        if cores is not None:
            self.cores = [*self.cores[-9:], cores]


def starting_size(
    history: History, peers: Peers, *, input_bytes: int | None = None, requested: int = AUTO_GUESS
) -> int:
    """The size of a job's first attempt, before any cap."""
    declared = history.declared
    if declared and not history.outgrew_declared:
        return declared
    forecast = history.forecaster.size_for(input_bytes) or declared or peers.first_size(requested)
    grown = history.forecaster.size_after(history.too_small)
    return max(whole_mib(max(forecast, history.floor, grown)), declared or 0)


def learn_from_success(
    history: History,
    peers: Peers,
    size: int,
    sample: Sample | None,
    *,
    cores: float | None = None,
    requested: int = AUTO_GUESS,
) -> None:
    if sample and not history.samples and history.declared is None:
        peers.learn(sample.peak, requested)
    history.learn_success(size, sample, cores)


def advised_size(history: History) -> int | None:
    """A size to declare: one that holds every recent run with room to spare, in round numbers."""
    peak = max((sample.peak for sample in history.samples[-20:]), default=0)
    unexplained_floor = history.floor if history.floor > 2.3 * peak else 0
    if not (need := max(peak, unexplained_floor, history.too_small)):
        return None
    size = max(
        peak * ADVICE_MARGIN, peak + 2 * MIN_HEADROOM, unexplained_floor, 2 * history.too_small
    )
    step = 10 * MIB if need < 200 * MIB else 50 * MIB if need < GIB else 256 * MIB
    return -(-whole_mib(size) // step) * step


def replay(rows: Iterable["TraceRow"]) -> Iterator[list[int]]:
    """The sizes tried for each row, if running out meant starting again."""
    histories: dict[str, History] = {}
    peers = Peers()
    for row in rows:
        if (history := histories.get(row.job)) is None:
            history = histories[row.job] = History()
        requested = row.requested_bytes or TRACE_GUESS
        sizes: list[int] = []
        while not sizes or sizes[-1] < row.peak_bytes:
            if sizes:
                history.learn_too_small(sizes[-1])
            sizes.append(
                starting_size(history, peers, input_bytes=row.input_bytes, requested=requested)
            )
        sample = Sample(row.peak_bytes, row.input_bytes, row.seconds or 0.0)
        learn_from_success(history, peers, sizes[-1], sample, requested=requested)
        yield sizes
