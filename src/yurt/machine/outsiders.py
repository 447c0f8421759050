"""The memory of programs that are no yurt's workers, as far as it eats into the capacity."""

import math
from collections.abc import Callable, Sequence

from yurt.base.units import MIB
from yurt.model.resources import Resources
from yurt.policy.capacity.accounts import Account, Claim, Grant, grants_of

OTHER_PROGRAMS = "other programs"
FRESH_SECONDS = 0.25
_OF_A_YURT = 48 * MIB  # A capacity is what jobs get, so yurt's own processes are no outsiders.


class OthersMemory:
    def __init__(self, available: Callable[[], int | None]) -> None:
        self._available = available
        self._size, self._measured_at = 0, -math.inf

    def size(self, accounts: Sequence[Account], now: float) -> int:
        """`accounts` begin with the caller's own."""
        if now - self._measured_at >= FRESH_SECONDS and (left := self._available()) is not None:
            capacity, self._measured_at = accounts[0].capacity.memory, now
            of_jobs = (it.measured(grant) for it in accounts for grant in it.grants.values())
            size = capacity - left - sum(of_jobs) - _OF_A_YURT * len(accounts)
            step = max(1, capacity // 100)  # Or each look would seem to change something.
            self._size = max(0, size) // step * step
        return self._size


def leaving_room(
    name: str, size: int, first: Claim, accounts: Sequence[Account]
) -> dict[str, Grant]:
    """A grant for that memory. One job may always run, since outsiders may never end."""
    if all(grant.claim.lasting for grant in grants_of(accounts)):
        taken = sum(grant.resources.memory for grant in grants_of(accounts))
        size = min(size, accounts[0].usable.memory - taken - first.resources.memory)
    return {name: Grant(Claim(Resources(0, size)), since=0.0)} if size > 0 else {}
