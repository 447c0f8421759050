"""An amount of each resource: CPU, memory, and any number of named counts."""

from collections.abc import Iterable

from msgspec import Struct

from yurt.base.units import format_size

CPU, MEMORY, GPU = "CPU", "memory", "gpu"
WHOLE_CARD = 1000  # The count of GPUs is in thousandths.


class Resources(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    millicores: int = 0  # Whole numbers, so that sums are exact.
    memory: int = 0
    counts: dict[str, int] = {}

    @staticmethod
    def of(cores: float, memory: int) -> "Resources":
        return Resources(round(cores * 1000), memory)

    @staticmethod
    def total(parts: Iterable["Resources"]) -> "Resources":
        millicores = memory = 0
        counts: dict[str, int] = {}
        for part in parts:
            millicores, memory = millicores + part.millicores, memory + part.memory
            for name in part.counts:
                counts[name] = counts.get(name, 0) + part.counts[name]
        return Resources(millicores, memory, counts)

    @property
    def cpu(self) -> float:
        return self.millicores / 1000

    def amounts(self) -> dict[str, int]:
        """Each dimension by its name."""
        return {CPU: self.millicores, MEMORY: self.memory, **self.counts}

    def __add__(self, other: "Resources") -> "Resources":
        return Resources.total((self, other))

    def __sub__(self, other: "Resources") -> "Resources":
        counts = self.counts
        if other.counts:
            counts = counts | {name: counts.get(name, 0) - n for name, n in other.counts.items()}
        return Resources(self.millicores - other.millicores, self.memory - other.memory, counts)

    def __str__(self) -> str:
        return " and ".join(format_quantity(*amount) for amount in self.amounts().items())

    def holds(self, other: "Resources") -> bool:
        # A need of counts alone is met even while the CPU is overcommitted.
        is_short = self.millicores < other.millicores or self.memory < other.memory
        if is_short and (other.millicores or other.memory):
            return False
        return not (other.counts and self.lacks_counts(other))

    def least(self, other: "Resources") -> "Resources":
        """The smaller amount in each dimension."""
        counts = self.counts | other.counts
        counts = {name: min(count, self.counts.get(name, count)) for name, count in counts.items()}
        millicores = min(self.millicores, other.millicores)
        return Resources(millicores, min(self.memory, other.memory), counts)

    def lacks_counts(self, need: "Resources") -> bool:
        return any(self.counts.get(name, 0) < count for name, count in need.counts.items())


def format_amount(dimension: str, amount: int) -> str:
    """An amount for a place that names its dimension already: 1.5, 2 GiB, 3."""
    if dimension in (CPU, GPU):
        return f"{amount / 1000:g}"
    return format_size(amount) if dimension == MEMORY else str(amount)


def format_quantity(dimension: str, amount: int) -> str:
    """An amount that stands by itself: 1.5 CPU, 2 GiB, 3 licence."""
    text = format_amount(dimension, amount)
    return text if dimension == MEMORY else f"{text} {dimension}"
