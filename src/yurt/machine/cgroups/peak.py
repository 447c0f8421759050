"""The most memory that a job needed, as opposed to the page cache that it happened to fill."""

import resource

from msgspec import Struct


class MemoryUse(Struct):
    """A job's memory at one moment, in bytes."""

    needed: int = 0  # Anonymous and shared memory, which only swap could take away.
    reclaimable: int = 0  # Page cache and the kernel's own caches.
    mapped: int = 0  # The part of the page cache that counts towards a process's RSS.
    shared: int = 0  # The part of `needed` that is in a tmpfs or in shared memory.
    refaulted: int = 0  # Page cache that has been dropped, and then read in again.
    unreclaimable: int = 0  # All that the kernel cannot take back, its own memory included.

    def raise_to(self, other: "MemoryUse") -> None:
        self.needed = max(self.needed, other.needed)
        self.reclaimable = max(self.reclaimable, other.reclaimable)
        self.mapped = max(self.mapped, other.mapped)
        self.refaulted = max(self.refaulted, other.refaulted)


def refaulted_bytes(stat: dict[str, int], prefix: str = "") -> int:
    """Read memory.stat's counter, which Linux 5.9 split into files and anonymous memory."""
    name = f"{prefix}workingset_refault"
    return resource.getpagesize() * stat.get(f"{name}_file", stat.get(name, 0))


def needed_peak(
    highest: MemoryUse, *, kernel_peak: int | None, largest_process: int = 0, file_traffic: int = 0
) -> int | None:
    """The best of three lower bounds, since each is blind to something.

    Samples miss short spikes. The largest process's RSS misses the other processes. The kernel's
    peak misses nothing but includes cache, so all the cache that there can have been comes off it:
    the most that was seen, or else all that was read from disk and written.
    """
    bounds = [highest.needed, largest_process - highest.mapped]
    if kernel_peak is None:
        return max(bounds) or None
    bounds.append(kernel_peak - max(highest.reclaimable, file_traffic))
    return min(kernel_peak, max(bounds)) or None
