"""When each queued run may start and end, if all take as long as they did before."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple


class Load(NamedTuple):
    share: float  # Of the machine, in the resource of which it takes most.
    seconds: float | None  # Unknown for work that has never run.


class Estimate(NamedTuple):
    starts_in: float | None
    ends_in: float | None


def estimate(running: Iterable[Load], queued: Iterable[Load]) -> list[Estimate]:
    """Runs start in order as room is freed. One that must wait for unknown work has no estimate."""
    never = float("inf")
    ends = [(never if load.seconds is None else load.seconds, load.share) for load in running]
    heapq.heapify(ends)
    now, taken, found = 0.0, sum(share for _, share in ends), []
    for load in queued:
        while ends and taken + load.share > 1.001:
            end, share = heapq.heappop(ends)
            now, taken = max(now, end), taken - share
        end = never if load.seconds is None else now + load.seconds
        heapq.heappush(ends, (end, load.share))
        taken += load.share
        found.append(Estimate(None if now == never else now, None if end == never else end))
    return found
