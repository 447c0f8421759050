"""Keeps work that could be repeated for every job from costing the square of their number."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

FREE_TURNS = 20
REST = 20  # In multiples of the time that the last turn took.


class Pace:
    """The first turns come whenever they are wanted. Later ones take 5% of the time at most."""

    def __init__(self) -> None:
        self._turns, self._next = 0, 0.0

    @property
    def is_due(self) -> bool:
        return self._turns < FREE_TURNS or time.monotonic() >= self._next

    @contextmanager
    def turn(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            ended = time.monotonic()
            self._turns, self._next = self._turns + 1, ended + REST * (ended - began)
