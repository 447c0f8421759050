"""An amount of each resource: CPU, memory, and any number of named counts."""

from msgspec import Struct

from yurt.base.units import format_size

CPU, MEMORY = "CPU", "memory"


class Resources(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    millicores: int = 0  # Whole numbers, so that sums are exact.
    memory: int = 0
    counts: dict[str, int] = {}

    @staticmethod
    def of(cores: float, memory: int) -> "Resources":
        return Resources(round(cores * 1000), memory)

    @property
    def cpu(self) -> float:
        return self.millicores / 1000

    def amounts(self) -> dict[str, int]:
        """Each dimension by its name."""
        return {CPU: self.millicores, MEMORY: self.memory, **self.counts}

    def __add__(self, other: "Resources") -> "Resources":
        counts = self._counts_with(other, 1) if other.counts else self.counts
        return Resources(self.millicores + other.millicores, self.memory + other.memory, counts)

    def __sub__(self, other: "Resources") -> "Resources":
        counts = self._counts_with(other, -1) if other.counts else self.counts
        return Resources(self.millicores - other.millicores, self.memory - other.memory, counts)

    def __str__(self) -> str:
        return " and ".join(format_quantity(*amount) for amount in self.amounts().items())

    def holds(self, other: "Resources") -> bool:
        if self.millicores < other.millicores or self.memory < other.memory:
            return False
        return not (other.counts and self.counts_short_of(other))

    def counts_short_of(self, need: "Resources") -> list[str]:
        return [name for name, count in need.counts.items() if self.counts.get(name, 0) < count]

    def _counts_with(self, other: "Resources", sign: int) -> dict[str, int]:
        counts = dict(self.counts)
        for name, count in other.counts.items():
            counts[name] = counts.get(name, 0) + sign * count
        return counts


def format_amount(dimension: str, amount: int) -> str:
    """An amount for a place that names its dimension already: 1.5, 2 GiB, 3."""
    if dimension == CPU:
        return f"{amount / 1000:g}"
    return format_size(amount) if dimension == MEMORY else str(amount)


def format_quantity(dimension: str, amount: int) -> str:
    """An amount that stands by itself: 1.5 CPU, 2 GiB, 3 licence."""
    text = format_amount(dimension, amount)
    return text if dimension == MEMORY else f"{text} {dimension}"
