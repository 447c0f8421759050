"""A worker's cap, and its next size once it has run out of memory."""

import math

from yurt.model.specs import WorkerSpec

GROWTH = 2  # Unless a job's retry rule says otherwise.


def capped(spec: WorkerSpec, size: int, largest: int) -> int:
    """`largest` is the most that the engine could give one worker."""
    return min(size, spec.memory_cap(spec.cpu, largest))


def next_size(
    tried: float, *, at_least: float = 0, cap: int | None = None, factor: float = GROWTH
) -> int:
    """The size after running out at `tried`. At the cap, it is no larger than `tried`."""
    size = math.ceil(max(factor * tried, at_least))
    return size if cap is None else min(size, cap)
