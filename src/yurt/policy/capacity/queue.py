"""The order in which the ready jobs of one process are considered."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from itertools import count
from operator import attrgetter, neg
from typing import NamedTuple

from yurt.model.resources import Resources

PATIENCE = 8  # How often jobs of higher priority may overtake one that is too big for the gaps.
_NAME = attrgetter("name")

#: The counted resources that a job asks for. When one runs out, its whole lane is skipped.
Lane = tuple[str, ...]


class _Place(NamedTuple):
    """The fields are in order of weight, and the lowest goes first."""

    is_patient: bool
    negated_priority: float
    negated_size: tuple[int, ...]
    arrival: int
    name: str
    lane: Lane


class Queue:
    def __init__(self) -> None:
        self._places: dict[str, _Place] = {}
        self._lanes: dict[Lane, list[_Place]] = {}
        self._by_share: list[tuple[float, int, str]] = []  # A heap, with jobs that have left.
        self._arrivals = count()
        self._overtaken = "", 0

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def add(self, name: str, priority: float, size: Resources, capacity: Resources) -> None:
        amounts, whole, arrival = size.amounts(), capacity.amounts(), next(self._arrivals)
        negated_size = tuple(map(neg, amounts.values()))
        self._put(_Place(True, -priority, negated_size, arrival, name, tuple(size.counts)))
        shares = [amount / whole[key] for key, amount in amounts.items() if whole.get(key)]
        heapq.heappush(self._by_share, (-max(shares, default=0), arrival, name))

    def remove(self, name: str) -> None:
        if place := self._places.pop(name, None):
            lane = self._lanes[place.lane]
            del lane[bisect_left(lane, place)]
            if not lane:
                del self._lanes[place.lane]

    def in_order(self, closed: Container[Lane] = ()) -> Iterator[str]:
        """Lanes may be closed during the iteration, but no job may be added or removed."""
        lanes = [_while_open(places, closed) for places in self._lanes.values()]
        return map(_NAME, lanes[0] if len(lanes) == 1 else heapq.merge(*lanes))

    def first(self) -> str | None:
        return min(self._lanes.values())[0].name if self._lanes else None

    def biggest(self) -> str | None:
        """The job that needs the largest share of any resource."""
        while self._by_share and self._by_share[0][-1] not in self._places:
            heapq.heappop(self._by_share)
        return self._by_share[0][-1] if self._by_share else None

    def note_overtaken(self, name: str) -> None:
        """Move a job to the front once its patience is spent."""
        times = self._overtaken[1] + 1 if self._overtaken[0] == name else 1
        self._overtaken = name, times
        if times == PATIENCE and name in self._places:
            self._put(self._places[name]._replace(is_patient=False))

    def _put(self, place: _Place) -> None:
        self.remove(place.name)
        self._places[place.name] = place
        insort(self._lanes.setdefault(place.lane, []), place)


def _while_open(places: list[_Place], closed: Container[Lane]) -> Iterator[_Place]:
    for place in places:
        if place.lane in closed:
            return
        yield place
