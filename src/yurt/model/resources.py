"""An amount of CPU and memory."""

from msgspec import Struct

from yurt.base.units import format_size


class Resources(Struct, frozen=True, array_like=True, gc=False):
    millicores: int  # Whole numbers, so that sums are exact.
    memory: int

    @staticmethod
    def of(cores: float, memory: int) -> "Resources":
        return Resources(round(cores * 1000), memory)

    @property
    def cpu(self) -> float:
        return self.millicores / 1000

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(self.millicores + other.millicores, self.memory + other.memory)

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(self.millicores - other.millicores, self.memory - other.memory)

    def __str__(self) -> str:
        return f"{self.cpu:g} CPU and {format_size(self.memory)}"

    def holds(self, other: "Resources") -> bool:
        return self.millicores >= other.millicores and self.memory >= other.memory
