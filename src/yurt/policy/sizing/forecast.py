"""Forecasts a job's next peak from its last few.

Four simple predictors compete. Each is padded by the margin that would have cost least over its
own recent errors, and the one that has lately wasted least is believed. All windows are bounded,
so a decision costs the same after any number of runs.
"""

import heapq
import math
from collections.abc import Sequence

from msgspec import Struct, field

from yurt.base.units import MIB
from yurt.policy.sizing.growth import next_size

SAMPLES_KEPT = 64
ERRORS_KEPT = 128
FAILURE_PRICE = 6.0  # What running out costs beyond the memory wasted, in sizes of the job.
COST_DECAY = 0.98
MIN_HEADROOM = 8 * MIB  # Room for the shell and other helpers that share the job's limit.
MAX_OVERSHOOT = 1.05
LARGEST_DECAY = 0.995
LONGEST_JUMP = 32
MIN_MARGIN = 1.01
NOVICE_MARGIN = 0.25  # Extra margin with one sample. The margin fades as samples arrive.


class Sample(Struct, frozen=True, array_like=True):
    peak: int
    input_bytes: int | None
    seconds: float


def _typical(samples: Sequence[Sample], input_bytes: int | None) -> float:
    return sum(sample.peak for sample in samples) / len(samples)


def _recent_maximum(samples: Sequence[Sample], input_bytes: int | None) -> float:
    return max(sample.peak for sample in samples[-10:])


def _line_through_inputs(samples: Sequence[Sample], input_bytes: int | None) -> float:
    points = [(past.input_bytes, past.peak) for past in samples if past.input_bytes is not None]
    if input_bytes is None or len(points) < 2:
        return _recent_maximum(samples, input_bytes)
    mean_input = sum(x for x, _ in points) / len(points)
    peaks = [y for _, y in points]
    spread = sum((x - mean_input) ** 2 for x, _ in points)
    slope = max(0.0, sum((x - mean_input) * y for x, y in points) / spread) if spread else 0.0
    on_line = sum(peaks) / len(peaks) + slope * (input_bytes - mean_input)
    # A line fitted to similar inputs can point anywhere: at most, memory moves as the input does.
    inputs = [max(1, x) for x, _ in points]
    lowest = min(peaks) * min(1.0, max(0.5, input_bytes / min(inputs)))
    highest = max(peaks) * max(1.0, min(8.0, input_bytes / max(inputs)))
    return min(max(on_line, lowest), highest)


def _nearest_inputs(samples: Sequence[Sample], input_bytes: int | None) -> float:
    if input_bytes is None:
        return max(sample.peak for sample in samples[-3:])
    distances = (
        (abs(past.input_bytes - input_bytes), -age, past.peak)
        for age, past in enumerate(samples)
        if past.input_bytes is not None
    )
    nearest = heapq.nsmallest(3, distances)
    return max(peak for *_, peak in nearest) if nearest else _recent_maximum(samples, None)


_PREDICTORS = (_recent_maximum, _line_through_inputs, _nearest_inputs, _typical)


class TrackRecord(Struct, array_like=True):
    """How one predictor has done."""

    errors: list[float] = []  # Peak over prediction.
    margin: float = 1.0
    cost: float = 0.0


class Forecaster(Struct):
    samples: list[Sample] = []
    largest: float = 0  # The largest peak, fading with each run.
    records: list[TrackRecord] = field(default_factory=lambda: [TrackRecord() for _ in _PREDICTORS])

    def size_for(self, input_bytes: int | None) -> float | None:
        """The memory that the next run should get, or None with nothing to go by."""
        if not self.samples:
            return None
        rivals = zip(self.records, _PREDICTORS, strict=True)
        record, predict = min(rivals, key=lambda rival: rival[0].cost)
        return self._padded(predict(self.samples, input_bytes), record)

    def learn(self, sample: Sample) -> None:
        if self.samples:
            self._score_predictors(sample)
        self.samples = [*self.samples[1 - SAMPLES_KEPT :], sample]
        self.largest = max(self.largest * LARGEST_DECAY, *(past.peak for past in self.samples))

    def _score_predictors(self, sample: Sample) -> None:
        for record, predict in zip(self.records, _PREDICTORS, strict=True):
            predicted = max(1.0, predict(self.samples, sample.input_bytes))
            cost = _cost(self._padded(predicted, record), sample.peak)
            record.cost = COST_DECAY * record.cost + cost
            # One sample says nothing of how a predictor follows the inputs.
            if len(self.samples) > 1 or sample.input_bytes is None:
                record.errors = [*record.errors[1 - ERRORS_KEPT :], sample.peak / predicted]
                record.margin = cheapest_margin(record.errors)

    def _padded(self, predicted: float, record: TrackRecord) -> float:
        # Errors from a job with two modes are huge, and must not multiply its larger mode.
        size = min(predicted * record.margin, max(predicted, self.largest) * MAX_OVERSHOOT)
        return size * (MIN_MARGIN + NOVICE_MARGIN / len(self.samples)) + MIN_HEADROOM

    def size_after(self, too_small: int) -> float:
        """The next size to try: what the job's largest runs took, or else double."""
        known = self.largest * MAX_OVERSHOOT + MIN_HEADROOM
        return known if too_small * 1.1 < known < too_small * LONGEST_JUMP else next_size(too_small)


def _cost(size: float, peak: int) -> float:
    """The memory wasted by starting at `size` and doubling, plus the price of running out."""
    if size >= peak:
        return size - peak
    doublings = math.ceil(math.log2(peak / size))
    return float(size * (2 ** (doublings + 1) - 1) - peak + FAILURE_PRICE * peak)


def cheapest_margin(errors: list[float]) -> float:
    best, least, cost_of_misses = 1.0, math.inf, 0.0
    for margin in sorted(errors, reverse=True):
        if cost_of_misses >= least:
            break
        if (cost := margin * len(errors) + cost_of_misses) < least:
            best, least = margin, cost
        cost_of_misses += (2 + FAILURE_PRICE) * margin
    # A handful of errors, all low, is no reason to go below the prediction.
    return best if len(errors) >= 10 else max(best, 1.0)
