"""A series that may go on for any time, in a bounded number of samples."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Thinned(Generic[T]):
    """Grows ever coarser, and keeps the highest of the samples that fall together."""

    def __init__(self, most: int, height: Callable[[T], float]) -> None:
        """`most` is even."""
        self.samples: list[T] = []
        self._most, self._height = most, height
        self._interval = self._interval_began = 0.0

    def add(self, seconds: float, sample: T) -> None:
        """`seconds` count from the start of the series."""
        samples = self.samples
        if samples and seconds - self._interval_began < self._interval:
            samples[-1] = max(samples[-1], sample, key=self._height)
            return
        samples.append(sample)
        self._interval_began = seconds
        if len(samples) == self._most:
            pairs = zip(samples[::2], samples[1::2], strict=True)
            samples[:] = [max(pair, key=self._height) for pair in pairs]
            self._interval = seconds / len(samples)
