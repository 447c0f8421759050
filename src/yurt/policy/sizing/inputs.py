"""How the memory of a matrix's jobs follows the size of their inputs.

The parts of a matrix are often skewed, so that the latest runs hold none of the few large ones.
Runs are therefore kept by the size of their inputs, and only one of a like size pushes another out.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from msgspec import Struct

from yurt.base.units import whole_mib
from yurt.policy.sizing.forecast import ERRORS_KEPT, MIN_HEADROOM, cheapest_margin
from yurt.policy.sizing.growth import next_size

BANDS_PER_DOUBLING = 2
RUNS_PER_BAND = 6
LEAST_CORRELATION = 0.8
LEAST_T = 4  # A few runs can line up by chance, so they must line up better.
LONGEST_REACH = 32  # How far a line is followed, in multiples of the last run on it.
LEAST_MARGIN, MOST_MARGIN = 1.1, 2.0

_Point = tuple[int, int]  # Bytes of input, and of memory.


class InputRun(Struct, frozen=True, array_like=True):
    input_bytes: int
    peak: int
    least: int = 0  # A size that it needed, although its peak does not show why.

    @property
    def need(self) -> int:
        return max(self.peak, self.least)


class InputCurve(Struct, omit_defaults=True):
    bands: dict[int, list[InputRun]] = {}
    shortages: dict[int, int] = {}  # By band, a size that failed, until as large a job succeeds.
    errors: list[float] = []  # Peak over prediction.

    @property
    def _runs(self) -> list[InputRun]:
        return [run for runs in self.bands.values() for run in runs]

    def learn(self, run: InputRun, size: int) -> None:
        """`size` is what the run was given."""
        band = _band_of(run.input_bytes)
        if self._is_telling():
            # The noise in a small job's peak must not become the margin of a large one.
            error = (run.peak + MIN_HEADROOM) / (self._peak_at(run.input_bytes) + MIN_HEADROOM)
            self.errors = [*self.errors[1 - ERRORS_KEPT :], error]
        self.bands[band] = [*self.bands.get(band, [])[1 - RUNS_PER_BAND :], run]
        self.shortages = {
            other: failed
            for other, failed in self.shortages.items()
            if other > band or (other == band and failed >= size)
        }

    def learn_too_small(self, input_bytes: int, size: int) -> None:
        band = _band_of(input_bytes)
        self.shortages[band] = max(size, self.shortages.get(band, 0))

    def is_beyond(self, input_bytes: int) -> bool:
        """Whether it is over twice as large as any input that has been seen."""
        return bool(self.bands) and _band_of(input_bytes) > max(self.bands) + BANDS_PER_DOUBLING

    def size_for(self, input_bytes: int, declared: int = 0) -> int | None:
        """The memory for a job with such inputs, or None if they have not been seen to matter."""
        if not self._is_telling():
            return None
        band, peak = _band_of(input_bytes), self._peak_at(input_bytes)
        failed = max((size for at, size in self.shortages.items() if at <= band), default=0)
        if max(peak, next_size(failed), *(run.need for run in self._runs)) <= declared:
            return declared
        margin = min(max(cheapest_margin(self.errors), 1.0) * LEAST_MARGIN, MOST_MARGIN)
        tops = (max((run.least, run.input_bytes) for run in runs) for runs in self.bands.values())
        least = _along(tops, input_bytes)
        return max(whole_mib(max(peak * margin + MIN_HEADROOM, least, next_size(failed))), declared)

    def _peak_at(self, input_bytes: int) -> float:
        tops = (max((run.peak, run.input_bytes) for run in runs) for runs in self.bands.values())
        return _along(tops, input_bytes)

    def _is_telling(self) -> bool:
        """Whether memory rises with the inputs, by more than noise."""
        points = [(run.input_bytes, run.need) for run in self._runs]
        needs, freedom = [need for _, need in points], len(points) - 2
        if freedom < 1 or len(self.bands) < 2 or max(needs) - min(needs) <= MIN_HEADROOM:
            return False
        significant = LEAST_T / math.sqrt(LEAST_T**2 + freedom)
        # Logarithms show a rise that levels off, and one that a single job departs from.
        logarithms = [(math.log1p(x), math.log(y + MIN_HEADROOM)) for x, y in points]
        enough = max(LEAST_CORRELATION, significant)
        return _correlation(points) >= enough or _correlation(logarithms) >= enough


def _band_of(input_bytes: int) -> int:
    return int(BANDS_PER_DOUBLING * math.log2(input_bytes + 1))


def _along(tops: Iterable[tuple[int, int]], input_bytes: int) -> float:
    """Read off the line through each band's highest memory, which comes with its run's input."""
    points = sorted((x, y) for y, x in tops)
    index = bisect_left(points, (input_bytes, 0))
    if index == 0:
        return points[0][1]
    if index < len(points):
        return _on_line(points[index - 1], points[index], input_bytes)
    # The two ends give a steadier slope than neighbours. At most, memory rises as the input does.
    last_input, last = points[-1]
    highest = last * min(LONGEST_REACH, input_bytes / max(1, last_input))
    return max(last, min(_on_line(points[0], points[-1], input_bytes), highest))


def _on_line(left: _Point, right: _Point, x: int) -> float:
    return left[1] + (right[1] - left[1]) * (x - left[0]) / (right[0] - left[0])


def _correlation(points: Sequence[tuple[float, float]]) -> float:
    mean_x, mean_y = (sum(values) / len(points) for values in zip(*points, strict=True))
    spreads = sum((x - mean_x) ** 2 for x, _ in points) * sum((y - mean_y) ** 2 for _, y in points)
    return sum((x - mean_x) * (y - mean_y) for x, y in points) / math.sqrt(spreads)
