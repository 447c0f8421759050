"""What a member uses, as the mean of the short samples that are taken beside it."""

from dataclasses import dataclass

from msgspec import Struct

NOT_MEASURED = "it has not been measured yet"


class Load(Struct, frozen=True):
    cores: float
    memory: int | None
    seconds: float = 2.0  # The time that it covers.


@dataclass
class LoadMeter:
    """Gathers one member's samples between two readings."""

    stamp: object = None  # Tells the latest sample from the next.
    _seconds: float = 0.0
    _cpu_seconds: float = 0.0
    _byte_seconds: float = 0.0
    _mean: Load | None = None

    def add(self, sample: Load, stamp: object) -> None:
        if stamp != self.stamp:
            self.stamp = stamp
            self._seconds += sample.seconds
            self._cpu_seconds += sample.cores * sample.seconds
            self._byte_seconds += (sample.memory or 0) * sample.seconds

    def read(self) -> Load | str:
        """The mean since the last reading, or that reading again if no sample has come since."""
        if seconds := self._seconds:
            memory = round(self._byte_seconds / seconds)
            self._mean = Load(self._cpu_seconds / seconds, memory, seconds)
            self._seconds = self._cpu_seconds = self._byte_seconds = 0.0
        return self._mean or NOT_MEASURED
