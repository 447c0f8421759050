"""A worker's cap, and its next size once it has run out of memory."""

from yurt.model.specs import WorkerSpec

GROWTH = 2  # For jobs too, unless a retry rule says otherwise.


def capped(spec: WorkerSpec, size: int, largest: int) -> int:
    """`largest` is the most that the engine could give one worker."""
    return min(size, spec.memory_cap(spec.cpu, largest))


def doubled(spec: WorkerSpec, size: int, largest: int) -> int:
    """No more than `size` if that is at the cap already."""
    return capped(spec, GROWTH * size, largest)
