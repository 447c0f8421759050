"""Whether there are processes and open files enough for one more job.

Jobs declare neither, and a job that cannot fork fails. So each one is assumed to need many until
it has run long enough for its use to show in a measurement.
"""

from msgspec import Struct


class Allowance(Struct, frozen=True, kw_only=True):
    """What is left below one limit, as it was measured."""

    what: str  # "processes" or "open files".
    limit: str  # The limit's name and size, for people.
    free: int
    for_yurt: int  # Kept free for yurt's own threads or files.
    for_new: int  # Kept free for each worker whose use does not show yet.
    for_settled: int  # Kept free for each of the others, to grow into.
    least: int  # What the next worker needs at the least.

    def __str__(self) -> str:
        return f"{self.what} ({self.limit})"


def has_room(allowance: Allowance, most_free: int, *, new: int, settled: int, wanted: int) -> bool:
    """`new`, `settled` and `wanted` count workers. `most_free` dates from when no job ran."""
    usual = (most_free - allowance.free) // max(1, new + settled)
    kept = allowance.for_yurt + new * allowance.for_new + settled * allowance.for_settled
    return allowance.free - kept >= wanted * max(allowance.least, usual)
